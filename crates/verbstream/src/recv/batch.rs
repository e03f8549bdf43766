//! A borrowed view of messages.

use std::iter::FusedIterator;

use super::{AnySource, MessageRef, Run};

/// One or more messages, read in place.
///
/// It has no destructor, so the queue stays usable in the other arms of a `select!`. Its buffers
/// go back at the queue's next receive call, or at once with [`release`](Self::release).
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// # let (near, far) = verbstream::Connection::pair()?;
/// # let ((_, tx), (mut rx, _)) = (near.into_split(), far.into_split());
/// tx.send_batch(["one", "three"]).await?;
/// let batch = rx.next_batch(64).await?.unwrap();
/// assert_eq!(batch.iter().map(|message| message.len()).sum::<usize>(), 8);
/// batch.release();
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Batch<'a>(pub(super) verbstream_cq::Batch<'a, AnySource>);

impl Batch<'_> {
    /// The number of messages.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Always `false`.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of messages in the pre-fetch buffer behind these.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.0.backlog()
    }

    /// The messages, oldest first.
    #[inline]
    pub fn iter(&self) -> Messages<'_> {
        Messages { runs: self.0.items(), index: self.0.skip(), left: self.len() }
    }

    /// Message `index`, counting from the oldest.
    pub fn get(&self, index: usize) -> Option<MessageRef<'_>> {
        let mut index = (index < self.len()).then(|| self.0.skip() + index)?;
        self.0.items().iter().find_map(|run| {
            let message = MessageRef::new(run, index);
            index = index.saturating_sub(run.count());
            message
        })
    }

    /// Returns the buffers now, so that the sender can go on. Peeked messages stay queued.
    pub fn release(self) {
        self.0.release();
    }
}

impl<'a> IntoIterator for &'a Batch<'_> {
    type Item = MessageRef<'a>;
    type IntoIter = Messages<'a>;

    #[inline]
    fn into_iter(self) -> Messages<'a> {
        self.iter()
    }
}

/// The iterator over a [`Batch`].
#[derive(Clone, Debug)]
pub struct Messages<'a> {
    runs: &'a [Run],
    index: usize,
    left: usize,
}

impl<'a> Iterator for Messages<'a> {
    type Item = MessageRef<'a>;

    #[inline]
    fn next(&mut self) -> Option<MessageRef<'a>> {
        self.left = self.left.checked_sub(1)?;
        loop {
            let (run, rest) = self.runs.split_first()?;
            if let Some(message) = MessageRef::new(run, self.index) {
                self.index += 1;
                return Some(message);
            }
            (self.runs, self.index) = (rest, 0);
        }
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Messages<'_> {}
impl FusedIterator for Messages<'_> {}
