//! The short way of a lone message: from the source straight to the cursor.

use std::sync::atomic::Ordering::Relaxed;

use super::{Locked, Queue, State};
use crate::cursor::Cursor;
use crate::{CompletionSource, lock};

impl<S: CompletionSource> Queue<S> {
    /// Makes a batch of the source's only message, if nothing waits and the source has a short way.
    #[inline(always)]
    pub(crate) fn exchange(&self, cursor: &mut Cursor<S::Item>) -> bool {
        // The buffer does not change, so no reader is to be woken. With hits that it does not know
        // of yet, it does not look empty.
        lock(&self.state).exchange(self, cursor)
    }
}

impl<S: CompletionSource> Locked<'_, S> {
    /// See [`Queue::exchange`].
    #[inline]
    pub(super) fn exchange(&mut self, cursor: &mut Cursor<S::Item>) -> bool {
        self.state.exchange(self.queue, cursor)
    }
}

impl<S: CompletionSource> State<S> {
    #[inline(always)]
    fn exchange(&mut self, queue: &Queue<S>, cursor: &mut Cursor<S::Item>) -> bool {
        let is_idle = self.buffer.is_empty() && self.outcome.is_none();
        if !is_idle || !self.source.exchange(&mut cursor.items) {
            return false;
        }
        (cursor.batch, cursor.skip, cursor.len) = (0..1, 0, 1);
        (cursor.item, cursor.gone) = (0, 1);
        queue.hits.count(1, S::bytes(&cursor.items[0], 0..1));
        self.known_hits += 1;
        self.buffer.pass_through();
        cursor.removed = self.buffer.removed() - self.known_hits;
        queue.added.store(self.buffer.added(), Relaxed);
        true
    }
}
