//! The messages that the consumer holds, and hands over without the queue's lock.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{CompletionSource, Stats};

/// Running totals of what the cursor has handed over. Only the consumer writes them. Relaxed: they
/// are counts, and publish no memory.
#[derive(Debug, Default)]
pub(crate) struct Hits {
    messages: AtomicU64,
    bytes: AtomicU64,
    batches: AtomicU64,
    copied: AtomicU64,
}

#[inline(always)]
fn add(total: &AtomicU64, more: usize) {
    total.store(total.load(Relaxed) + more as u64, Relaxed);
}

impl Hits {
    #[inline(always)]
    pub(crate) fn messages(&self) -> u64 {
        self.messages.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn batches(&self) -> u64 {
        self.batches.load(Relaxed)
    }

    /// Counts one batch.
    #[inline(always)]
    pub(crate) fn count(&self, messages: usize, bytes: usize) {
        add(&self.bytes, bytes);
        add(&self.batches, 1);
        add(&self.messages, messages);
    }

    #[inline(always)]
    pub(crate) fn count_copied(&self, messages: usize) {
        add(&self.copied, messages);
    }

    pub(crate) fn add_to(&self, mut stats: Stats) -> Stats {
        stats.messages += self.messages();
        stats.bytes += self.bytes.load(Relaxed);
        stats.batches += self.batches();
        stats.copied += self.copied.load(Relaxed);
        stats
    }
}

/// The items behind the last batch and the next few, with the place of the next message.
///
/// They are out of the buffer, so no other task can move their data, but the messages that were not
/// handed over still count as waiting.
#[derive(Debug)]
pub(crate) struct Cursor<T> {
    pub(crate) items: Vec<T>,
    /// The one item is a copy of the front of the buffer, where the messages themselves still are.
    pub(crate) is_copy: bool,
    /// The last batch: its items, the messages of the first that it skips, and its length, which
    /// is 0 once it has gone back.
    pub(crate) batch: Range<usize>,
    pub(crate) skip: usize,
    pub(crate) len: usize,
    /// The item of the last message that was handed over, and how many of its messages are gone.
    pub(crate) item: usize,
    pub(crate) gone: usize,
    /// The messages that may be handed over without the lock: of that item, and of later ones.
    pub(crate) in_item: usize,
    pub(crate) beyond: usize,
    /// [`bytes_each`](CompletionSource::bytes_each) of that item, while it has messages left.
    pub(crate) bytes_each: usize,
    /// The messages that have left the buffer other than by a hit, and those of a peek.
    pub(crate) removed: u64,
}

impl<T> Cursor<T> {
    pub(crate) fn new() -> Self {
        Self {
            items: Vec::new(),
            is_copy: false,
            batch: 0..0,
            skip: 0,
            len: 0,
            item: 0,
            gone: 0,
            in_item: 0,
            beyond: 0,
            bytes_each: 0,
            removed: 0,
        }
    }

    /// Whether it holds `n` more messages, and `n` is not 0.
    #[inline(always)]
    pub(crate) fn holds(&self, n: usize) -> bool {
        n.wrapping_sub(1) < self.in_item + self.beyond
    }

    /// Makes a batch of the next `n` messages, which it [holds](Self::holds). Gives their bytes.
    #[inline(always)]
    pub(crate) fn advance<S: CompletionSource<Item = T>>(&mut self, n: usize) -> usize {
        self.len = n;
        if n > self.in_item {
            return self.advance_across::<S>(n);
        }
        (self.batch.start, self.skip) = (self.item, self.gone);
        self.gone += n;
        self.in_item -= n;
        match self.bytes_each {
            0 => S::bytes(&self.items[self.item], self.skip..self.gone),
            each => each * n,
        }
    }

    #[inline(never)]
    fn advance_across<S: CompletionSource<Item = T>>(&mut self, mut n: usize) -> usize {
        let mut bytes = 0;
        (self.batch.start, self.skip) =
            if self.in_item > 0 { (self.item, self.gone) } else { (self.item + 1, 0) };
        loop {
            let taken = n.min(self.in_item);
            bytes += S::bytes(&self.items[self.item], self.gone..self.gone + taken);
            (self.gone, self.in_item, n) = (self.gone + taken, self.in_item - taken, n - taken);
            if n == 0 {
                self.batch.end = self.item + 1;
                return bytes;
            }
            self.item += 1;
            (self.gone, self.in_item) = (0, S::count(&self.items[self.item]));
            self.beyond -= self.in_item;
            self.bytes_each = S::bytes_each(&self.items[self.item]);
        }
    }
}
