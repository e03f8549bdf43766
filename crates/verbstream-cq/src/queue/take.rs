//! The ways that messages leave the buffer: lent in place, visited, moved out or discarded.

use std::ops::Range;

use super::{Locked, MAX_PASSES};
use crate::{CompletionSource, Discarded, Drained, Options, Prefetch};

/// The items behind a batch. They are out of the buffer, so no other task can move their data.
#[derive(Debug)]
pub(crate) struct Lent<T> {
    pub(crate) items: Vec<T>,
    /// Messages of the first item that belong to earlier batches.
    pub(crate) skip: usize,
    pub(crate) len: usize,
    pub(crate) backlog: usize,
    /// How many of `items` are used up. The rest go back to the buffer.
    spent: usize,
}

impl<T> Lent<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { items: Vec::with_capacity(capacity), skip: 0, len: 0, backlog: 0, spent: 0 }
    }
}

/// The front of the buffer that holds some number of messages.
struct Prefix {
    /// Items that are used up by them.
    whole: usize,
    /// Messages that are then gone from the next item.
    skip: usize,
    messages: usize,
    bytes: u64,
}

impl<S: CompletionSource> Locked<'_, S> {
    #[inline]
    fn prefix(&self, n: usize, mut visit: impl FnMut(&S::Item, Range<usize>)) -> Prefix {
        let buffer = &self.state.buffer;
        let mut prefix = Prefix { whole: 0, skip: buffer.skip, messages: 0, bytes: 0 };
        for item in &buffer.items {
            let left = S::count(item) - prefix.skip;
            let taken = left.min(n - prefix.messages);
            if taken == 0 {
                break;
            }
            visit(item, prefix.skip..prefix.skip + taken);
            prefix.messages += taken;
            prefix.bytes += (taken * S::bytes_each(item)) as u64;
            if taken < left {
                prefix.skip += taken;
                break;
            }
            prefix.whole += 1;
            prefix.skip = 0;
        }
        prefix
    }

    #[inline]
    fn hand_over(&mut self, prefix: &Prefix) {
        let buffer = &mut self.state.buffer;
        buffer.skip = prefix.skip;
        buffer.remove(prefix.messages);
        buffer.stats.messages += prefix.messages as u64;
        buffer.stats.bytes += prefix.bytes;
        buffer.stats.batches += 1;
    }

    #[inline]
    fn release_front(&mut self, items: usize) {
        if items > 0 {
            let state = &mut *self.state;
            state.source.release(&mut state.buffer.items.drain(..items));
            state.changed = true;
        }
    }

    /// Lends up to `n` messages, which leave the queue unless this is a peek.
    #[inline]
    pub(crate) fn lend(&mut self, n: usize, peek: bool, lent: &mut Lent<S::Item>) {
        let prefix = self.prefix(n, |_, _| {});
        lent.skip = self.state.buffer.skip;
        lent.len = prefix.messages;
        lent.backlog = self.len() - prefix.messages;
        lent.spent = if peek { 0 } else { prefix.whole };
        let touched = prefix.whole + usize::from(prefix.skip > 0);
        let items = &mut self.state.buffer.items;
        lent.items.extend((0..touched).map_while(|_| items.pop_front()));
        if !peek {
            self.hand_over(&prefix);
        }
    }

    /// Ends a loan.
    #[inline]
    pub(crate) fn take_back(&mut self, lent: &mut Lent<S::Item>) {
        if lent.items.is_empty() {
            return;
        }
        let state = &mut *self.state;
        while lent.items.len() > lent.spent {
            if let Some(item) = lent.items.pop() {
                state.buffer.items.push_front(item);
            }
        }
        if lent.spent > 0 {
            state.source.release(&mut lent.items.drain(..));
        }
        // A watcher may have waited for the room that the loan held.
        state.changed = true;
    }

    /// Shows up to `n` messages to `copy`, and releases them.
    #[inline]
    pub(crate) fn copy_out(&mut self, n: usize, copy: impl FnMut(&S::Item, Range<usize>)) -> usize {
        let prefix = self.prefix(n, copy);
        self.hand_over(&prefix);
        self.state.buffer.count_copied(prefix.messages);
        self.release_front(prefix.whole);
        prefix.messages
    }

    /// Moves out up to `n` whole items, which the source never gets back.
    pub(crate) fn move_out(&mut self, n: usize) -> impl Iterator<Item = S::Item> {
        let buffer = &self.state.buffer;
        let messages: usize = buffer.items.iter().take(n).map(S::count).sum();
        let prefix = self.prefix(messages - buffer.skip, |_, _| {});
        self.hand_over(&prefix);
        self.state.buffer.items.drain(..prefix.whole)
    }

    /// Drains the source, and moves whole items to `next` while that has room.
    #[inline]
    pub(crate) fn pass_on(
        &mut self,
        next: &mut Prefetch<S::Item>,
    ) -> Result<Drained, crate::Error> {
        let room = next.room();
        let seen_empty = self.fill(room);
        let prefix = self.prefix(room, |_, _| {});
        if prefix.messages > 0 {
            self.move_out(prefix.whole + usize::from(prefix.skip > 0))
                .for_each(|item| next.push(item));
            next.stats.copied += std::mem::take(&mut self.state.buffer.stats.copied);
        }
        match &self.state.outcome {
            _ if self.len() > 0 => Ok(Drained::More),
            Some(outcome) => outcome.clone().map(|()| Drained::Ended),
            None if seen_empty => Ok(Drained::Empty),
            None => Ok(Drained::More),
        }
    }

    pub(super) fn clear(&mut self) -> Discarded {
        let prefix = self.prefix(usize::MAX, |_, _| {});
        self.state.buffer.skip = 0;
        self.state.buffer.remove(prefix.messages);
        self.release_front(prefix.whole);
        Discarded { messages: prefix.messages as u64, bytes: prefix.bytes }
    }

    /// Empties the buffer and the source.
    pub(crate) fn discard(&mut self) -> Result<Discarded, crate::Error> {
        let mut total = self.clear();
        let state = &mut *self.state;
        if state.outcome.is_none() {
            match state.source.discard(&mut state.buffer) {
                Ok(Some(discarded)) => total.add(discarded),
                Ok(None) => self.drain_away(&mut total),
                Err(error) => drop(self.fail(error)),
            }
        }
        self.state.buffer.stats.discarded += total.messages;
        match &self.state.outcome {
            Some(Err(error)) if total.messages == 0 => Err(error.clone()),
            _ => Ok(total),
        }
    }

    /// Each drain takes at least one of the completions that were in the source at the start, which
    /// bounds the passes under continuing traffic.
    fn drain_away(&mut self, total: &mut Discarded) {
        for _ in 0..self.queue.capacity.max(MAX_PASSES) {
            let more =
                self.state.outcome.is_none() && self.drain(Options::MAX_PREFETCH) == Drained::More;
            let cleared = self.clear();
            total.add(cleared);
            // A source that had stopped for want of room has room now.
            if !more && cleared.messages == 0 {
                break;
            }
        }
    }
}
