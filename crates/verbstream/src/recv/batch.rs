//! A borrowed view of messages.

use std::cell::Cell;
use std::iter::FusedIterator;

use super::message::{MessageRef, no_peer};
use super::replies::Answers;
use super::run::Payloads;
use super::source::AnySource;
use crate::error::{ErrorKind, Result};

thread_local! {
    /// Kept between calls, so that they allocate nothing.
    static ANSWERS: Cell<Option<Box<Answers>>> = const { Cell::new(None) };
}

/// One or more messages, read in place.
///
/// It has no destructor, so the queue stays usable in the other arms of a `select!`. Its buffers
/// go back at the queue's next receive call, or at once with [`release`](Self::release). Under small
/// batches they go back some 16 KiB at a time.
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
    #[inline(always)]
    pub fn iter(&self) -> Messages<'_> {
        let payloads = self.0.first().payloads(self.0.skip(), self.len());
        Messages { left: self.len() - payloads.len(), payloads, batch: &self.0, run: 0 }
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

    /// Gives each message one [`reply`](MessageRef::reply): what `answer` writes to its empty buffer.
    /// Neighbours from one peer are answered together, which wakes that peer once for them all.
    ///
    /// It never waits. A peer that has gone gets nothing. One whose answer is too large for it is
    /// aborted, so that it cannot take a later answer for that one. Its
    /// [`Failed`](crate::PeerEvent::Failed) event then has [`MessageTooLarge`](ErrorKind::MessageTooLarge).
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> verbstream::Result<()> {
    /// let mut rx = verbstream::Listener::bind("shm://shout").await?.into_recv_queue();
    /// # let (mut back, tx) = verbstream::Connection::connect("shm://shout").await?.into_split();
    /// # tx.send(b"hello").await?;
    /// if let Some(batch) = rx.next_batch(256).await? {
    ///     batch.reply_with(|request, answer| answer.extend(request.to_ascii_uppercase()))?;
    /// }
    /// # assert_eq!(back.recv().await?.unwrap(), "HELLO");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) unless it is from a queue of many peers.
    pub fn reply_with(&self, mut answer: impl FnMut(MessageRef<'_>, &mut Vec<u8>)) -> Result<()> {
        let mut answers = ANSWERS.take().unwrap_or_default();
        let mut requests = self.iter().peekable();
        while let Some(request) = requests.next() {
            let peer = request.run.peer().ok_or_else(no_peer)?;
            answer(request, &mut answers.next);
            let is_last = requests.peek().is_none_or(|next| {
                !std::ptr::eq(next.run, request.run) && next.peer() != Some(peer.id)
            });
            if let Err(error) = answers.take_next(&peer.replies, is_last)
                && error.kind() == ErrorKind::MessageTooLarge
            {
                peer.replies.evict("an answer is above the connection's `max_message_size`", error);
            }
        }
        ANSWERS.set(Some(answers));
        Ok(())
    }

    /// Returns the buffers now, so that the sender can go on. Peeked messages stay queued.
    pub fn release(self) {
        self.0.release();
    }
}

impl<'a> IntoIterator for &'a Batch<'_> {
    type Item = MessageRef<'a>;
    type IntoIter = Messages<'a>;

    #[inline(always)]
    fn into_iter(self) -> Messages<'a> {
        self.iter()
    }
}

/// The iterator over a [`Batch`].
#[derive(Clone, Debug)]
pub struct Messages<'a> {
    payloads: Payloads<'a>,
    batch: &'a verbstream_cq::Batch<'a, AnySource>,
    /// The index of the run of `payloads`, and the batch's messages in later ones.
    run: usize,
    left: usize,
}

impl<'a> Iterator for Messages<'a> {
    type Item = MessageRef<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<MessageRef<'a>> {
        loop {
            if let Some(payload) = self.payloads.next() {
                return Some(MessageRef {
                    payload,
                    run: self.payloads.run,
                    index: self.payloads.end - self.payloads.len() - 1,
                });
            }
            if self.left == 0 {
                return None;
            }
            self.run += 1;
            self.payloads = self.batch.items().get(self.run)?.payloads(0, self.left);
            self.left -= self.payloads.len();
        }
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        let len = self.payloads.len() + self.left;
        (len, Some(len))
    }
}

impl ExactSizeIterator for Messages<'_> {}
impl FusedIterator for Messages<'_> {}
