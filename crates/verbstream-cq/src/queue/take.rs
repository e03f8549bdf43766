//! The ways that messages leave the buffer: lent in place, visited, moved out or discarded.

use std::ops::Range;

use super::{Locked, MAX_PASSES};
use crate::cursor::Cursor;
use crate::{CompletionSource, Discarded, Drained, Options, Prefetch};

/// The consumer stops looking ahead once it holds this many bytes beyond its batch: one slot of a
/// connection's window.
const LOOKAHEAD_BYTES: usize = 16 << 10;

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
            prefix.bytes += S::bytes(item, prefix.skip..prefix.skip + taken) as u64;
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

    /// How many of `n` messages a call may take.
    #[inline]
    pub(crate) fn ration(&self, n: usize) -> usize {
        n.min(self.state.buffer.ration)
    }

    /// Moves up to `n` messages to `cursor`, which is empty, as its batch. They leave the queue
    /// unless this is a peek.
    #[inline]
    pub(crate) fn lend(&mut self, n: usize, peek: bool, cursor: &mut Cursor<S::Item>) {
        let len = n.min(self.len());
        self.select(len);
        let state = &mut *self.state;
        let buffer = &mut state.buffer;
        buffer.is_lent = true;
        (cursor.skip, cursor.len) = (buffer.skip, len);
        cursor.removed = buffer.removed() + len as u64 - state.known_hits;
        let (mut gone, mut left, mut bytes, mut in_item) = (buffer.skip, len, 0, 0);
        while let Some(item) = buffer.items.pop_front() {
            let taken = left.min(S::count(&item) - gone);
            bytes += S::bytes(&item, gone..gone + taken);
            (gone, left, in_item) = (gone + taken, left - taken, S::count(&item) - gone - taken);
            cursor.items.push(item);
            if left == 0 {
                break;
            }
            gone = 0;
        }
        cursor.batch = 0..cursor.items.len();
        buffer.rewind();
        if peek {
            (cursor.item, cursor.gone) = (0, buffer.skip);
            return;
        }
        (cursor.item, cursor.gone) = (cursor.items.len() - 1, gone);
        buffer.remove(len);
        buffer.stats.messages += len as u64;
        buffer.stats.bytes += bytes as u64;
        buffer.stats.batches += 1;
        if !buffer.is_empty() && buffer.ahead > 0 {
            cursor.in_item = in_item;
            cursor.bytes_each = S::bytes_each(&cursor.items[cursor.item]);
            // It is of use only if it holds the whole of the next batch.
            let next = buffer.items.front().map_or(0, S::count);
            if n <= self.queue.lookahead.max(next) {
                self.look_ahead(cursor);
            }
        }
    }

    #[inline(never)]
    fn look_ahead(&mut self, cursor: &mut Cursor<S::Item>) {
        let mut bytes =
            S::bytes(&cursor.items[cursor.item], cursor.gone..cursor.gone + cursor.in_item);
        let items = &mut self.state.buffer.items;
        for _ in 0..self.queue.lookahead {
            let Some(item) = items.front() else { break };
            bytes += S::bytes(item, 0..S::count(item));
            if bytes > LOOKAHEAD_BYTES {
                break;
            }
            cursor.beyond += S::count(item);
            cursor.items.extend(items.pop_front());
        }
    }

    /// Gives `cursor`, which is empty, a copy of more than `n` messages, if the source makes one.
    #[inline]
    pub(crate) fn copy_ahead(&mut self, n: usize, cursor: &mut Cursor<S::Item>) -> bool {
        self.select(1);
        let state = &mut *self.state;
        let buffer = &mut state.buffer;
        let copy = buffer.items.front().and_then(|item| {
            let messages = buffer.skip..S::count(item);
            (messages.len() > n && buffer.ahead > 0 && n <= buffer.ration)
                .then(|| S::copy_ahead(item, messages))?
        });
        let Some(copy) = copy.filter(|copy| S::count(copy) > n) else { return false };
        (cursor.is_copy, cursor.item, cursor.gone, cursor.in_item) = (true, 0, 0, S::count(&copy));
        cursor.removed = buffer.removed() - state.known_hits;
        cursor.bytes_each = S::bytes_each(&copy);
        cursor.items.push(copy);
        cursor.batch = 0..1;
        buffer.is_lent = true;
        true
    }

    /// Empties `cursor`: what was read goes to the source, and the rest back to the buffer.
    #[inline]
    pub(crate) fn take_back(&mut self, cursor: &mut Cursor<S::Item>) {
        let Some(item) = cursor.items.get(cursor.item) else { return };
        let is_spent = cursor.gone == S::count(item);
        if cursor.is_copy || !is_spent || cursor.item + 1 < cursor.items.len() {
            self.take_back_unread(cursor, is_spent);
        } else {
            self.state.buffer.skip = 0;
        }
        (cursor.batch, cursor.len, self.state.buffer.is_lent) = (0..0, 0, false);
        if !cursor.items.is_empty() {
            self.state.source.release_all(&mut cursor.items);
        }
        // A watcher may have waited for the room that the cursor held.
        self.state.changed = true;
    }

    #[inline(never)]
    fn take_back_unread(&mut self, cursor: &mut Cursor<S::Item>, is_spent: bool) {
        let buffer = &mut self.state.buffer;
        (cursor.in_item, cursor.beyond) = (0, 0);
        if std::mem::take(&mut cursor.is_copy) {
            cursor.items.clear();
            buffer.skip += cursor.gone;
            if buffer.items.front().is_some_and(|item| S::count(item) == buffer.skip) {
                buffer.skip = 0;
                cursor.items.extend(buffer.items.pop_front());
            }
            return;
        }
        buffer.skip = if is_spent { 0 } else { cursor.gone };
        let unread = cursor.items.drain(cursor.item + usize::from(is_spent)..);
        unread.rev().for_each(|item| buffer.items.push_front(item));
    }

    /// Shows up to `n` messages to `copy`, and releases them.
    #[inline]
    pub(crate) fn copy_out(&mut self, n: usize, copy: impl FnMut(&S::Item, Range<usize>)) -> usize {
        let n = self.ration(n);
        self.select(n);
        let prefix = self.prefix(n, copy);
        self.hand_over(&prefix);
        self.state.buffer.count_copied(prefix.messages);
        self.release_front(prefix.whole);
        prefix.messages
    }

    /// Moves out up to `n` whole items, which the source never gets back.
    pub(crate) fn move_out(&mut self, n: usize) -> impl Iterator<Item = S::Item> {
        self.select(n);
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
        self.select(room);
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

    #[inline(never)]
    pub(super) fn clear(&mut self) -> Discarded {
        self.select(usize::MAX);
        let prefix = self.prefix(usize::MAX, |_, _| {});
        self.state.buffer.skip = 0;
        self.state.buffer.remove(prefix.messages);
        self.release_front(prefix.whole);
        Discarded { messages: prefix.messages as u64, bytes: prefix.bytes }
    }

    /// Empties the buffer and the source.
    pub(crate) fn discard(&mut self) -> Result<Discarded, crate::Error> {
        if self.queue.is_interrupted() {
            self.fill(0);
        }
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
