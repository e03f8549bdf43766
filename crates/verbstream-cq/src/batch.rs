//! A borrowed view of completions.

use std::{fmt, slice};

use crate::{CompletionSource, CompletionStream};

/// Completions read in place. Never empty.
///
/// It has no destructor: the items go back to the source at the stream's next call, or at
/// [`release`](Self::release). See also [`CompletionSource::lookahead`].
pub struct Batch<'a, S: CompletionSource> {
    pub(crate) stream: &'a mut CompletionStream<S>,
}

#[expect(clippy::len_without_is_empty, reason = "a batch is never empty")]
impl<S: CompletionSource> Batch<'_, S> {
    /// The number of messages.
    #[inline]
    pub fn len(&self) -> usize {
        self.stream.cursor.len
    }

    /// The number of messages in the pre-fetch buffer behind these.
    pub fn backlog(&self) -> usize {
        let CompletionStream { queue, cursor, .. } = &*self.stream;
        (queue.added() - cursor.removed - queue.hits.messages()) as usize
    }

    /// The completions, oldest first. If they [carry several messages](CompletionSource::count),
    /// the batch is the [`len`](Self::len) messages after the first [`skip`](Self::skip).
    #[inline]
    pub fn items(&self) -> &[S::Item] {
        self.stream.lent()
    }

    /// The first of [`items`](Self::items).
    #[inline]
    pub fn first(&self) -> &S::Item {
        &self.stream.cursor.items[self.stream.cursor.batch.start]
    }

    /// The messages of the first item that an earlier batch held.
    #[inline]
    pub fn skip(&self) -> usize {
        self.stream.cursor.skip
    }

    /// Iterates over [`items`](Self::items).
    pub fn iter(&self) -> slice::Iter<'_, S::Item> {
        self.items().iter()
    }

    /// Gives the items back now. Peeked ones stay queued.
    pub fn release(self) {
        self.stream.release();
    }
}

impl<'b, S: CompletionSource> IntoIterator for &'b Batch<'_, S> {
    type Item = &'b S::Item;
    type IntoIter = slice::Iter<'b, S::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<S: CompletionSource> fmt::Debug for Batch<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("len", &self.len()).field("backlog", &self.backlog()).finish()
    }
}
