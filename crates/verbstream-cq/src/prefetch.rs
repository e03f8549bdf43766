//! The pre-fetch buffer.

use std::collections::VecDeque;
use std::{fmt, io};

use tokio::time::Instant;

use crate::{CompletionSource, Drained, Drops, Options, Stats};

/// The items that a buffer keeps room for when it shrinks: a few KiB.
pub(crate) const KEPT_ITEMS: usize = 64;

/// Completions that have left their source and wait to be handed over. Counts are in messages.
pub struct Prefetch<T> {
    pub(crate) items: VecDeque<T>,
    /// Messages of the oldest item that were handed over already.
    pub(crate) skip: usize,
    pub(crate) stats: Stats,
    /// Running totals. Peeked messages are out of `items`, but not yet `removed`.
    added: u64,
    removed: u64,
    /// `(added, time)`: the messages up to that total were here at that time.
    pub(crate) arrivals: VecDeque<(u64, Instant)>,
    /// The total at the newest of `arrivals`, or at an older one that has gone.
    stamped: u64,
    wanted: usize,
    /// How many messages this drain should leave waiting.
    target: usize,
    pub(crate) ahead: usize,
    pub(crate) count: fn(&T) -> usize,
    /// The waiting messages that are still in a branch, and not in `items`.
    pub(crate) held: usize,
    /// The messages that a watcher is not to count, since they are about to be withdrawn.
    pub(crate) hidden: usize,
    /// The consumer's cursor holds some of the items, or a copy of the first.
    pub(crate) is_lent: bool,
    /// No more will be added, though the source has not ended.
    pub(crate) is_complete: bool,
    /// The most that a call takes, unless it insists on more.
    pub(crate) ration: usize,
}

impl<T> Prefetch<T> {
    pub(crate) fn new(capacity: usize, ahead: usize, count: fn(&T) -> usize) -> Self {
        Self {
            items: VecDeque::with_capacity(capacity),
            skip: 0,
            stats: Stats::default(),
            added: 0,
            removed: 0,
            arrivals: VecDeque::with_capacity(capacity),
            stamped: 0,
            wanted: 0,
            target: ahead.min(Options::MAX_PREFETCH),
            ahead,
            count,
            held: 0,
            hidden: 0,
            is_lent: false,
            is_complete: false,
            ration: usize::MAX,
        }
    }

    /// Appends a completion. The buffer never refuses one, since it could not be put back.
    #[inline]
    pub fn push(&mut self, item: T) {
        self.added += (self.count)(&item) as u64;
        self.items.push_back(item);
    }

    /// The number of messages waiting.
    #[inline]
    pub fn len(&self) -> usize {
        (self.added - self.removed) as usize
    }

    /// Whether no message is waiting.
    pub fn is_empty(&self) -> bool {
        self.added == self.removed
    }

    /// How many more messages this drain should add, at most.
    #[inline]
    pub fn room(&self) -> usize {
        self.target.saturating_sub(self.len())
    }

    /// Whether this drain has added enough.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.len() >= self.target
    }

    /// Whether the caller of this drain has a use for more than is waiting.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.visible() < self.wanted
    }

    /// The messages that a call may count. A hit that raced with a pause may have taken hidden ones.
    #[inline]
    pub(crate) fn visible(&self) -> usize {
        self.len().saturating_sub(self.hidden)
    }

    /// For a source that wraps another: drains about `most` of its items through `staging`, and
    /// appends them converted. Its drops become this buffer's.
    pub fn drain_from<S: CompletionSource>(
        &mut self,
        source: &mut S,
        staging: &mut Prefetch<S::Item>,
        most: usize,
        mut convert: impl FnMut(S::Item) -> T,
    ) -> io::Result<Drained> {
        staging.set_wanted(most.min(self.room()));
        let drained = source.drain(staging);
        self.stats.drops = staging.stats.drops;
        staging.take_all().for_each(|item| self.push(convert(item)));
        drained
    }

    /// The items that no batch is reading, oldest first, so that a source can move their data.
    /// Their counts must not change.
    pub fn iter_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut T> + ExactSizeIterator {
        self.items.iter_mut()
    }

    /// Adds to [`Stats::copied`].
    pub fn count_copied(&mut self, messages: usize) {
        self.stats.copied += messages as u64;
    }

    /// The totals of [`Stats::drops`], for a source to add to.
    pub fn drops(&mut self) -> &mut Drops {
        &mut self.stats.drops
    }

    #[inline]
    pub(crate) fn set_wanted(&mut self, wanted: usize) {
        self.target = wanted.saturating_add(self.ahead).min(Options::MAX_PREFETCH);
        self.wanted = wanted;
    }

    #[inline]
    pub(crate) fn removed(&self) -> u64 {
        self.removed
    }

    #[inline]
    pub(crate) fn added(&self) -> u64 {
        self.added
    }

    #[inline]
    pub(crate) fn remove(&mut self, messages: usize) {
        self.removed += messages as u64;
        while self.arrivals.front().is_some_and(|a| a.0 <= self.removed) {
            self.arrivals.pop_front();
        }
    }

    /// Has an empty buffer start at its first line again, which is still in the cache.
    #[inline]
    pub(crate) fn rewind(&mut self) {
        if self.items.is_empty() {
            self.items.clear();
        }
    }

    /// Counts a poll whose one message went straight to the consumer.
    #[inline]
    pub(crate) fn pass_through(&mut self) {
        (self.added, self.removed, self.is_lent) = (self.added + 1, self.removed + 1, true);
        self.stats.polls += 1;
    }

    #[inline]
    pub(crate) fn hold(&mut self, messages: usize) {
        self.added += messages as u64;
        self.held += messages;
    }

    pub(crate) fn unhold(&mut self, messages: usize) {
        self.remove(messages);
        self.held -= messages;
    }

    /// Notes the time for messages that stay behind. Those taken at once cost no clock read.
    #[inline]
    pub(crate) fn stamp(&mut self) {
        if self.removed < self.added && self.stamped < self.added {
            self.stamp_now();
        }
    }

    #[inline(never)]
    fn stamp_now(&mut self) {
        self.stamped = self.added;
        self.arrivals.push_back((self.added, Instant::now()));
    }

    pub(crate) fn oldest_arrival(&mut self) -> Option<Instant> {
        self.stamp();
        self.arrivals.front().map(|arrival| arrival.1)
    }
}

impl<T> fmt::Debug for Prefetch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prefetch").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// An empty buffer, to stage items in for [`Prefetch::drain_from`].
impl<T> Default for Prefetch<T> {
    fn default() -> Self {
        Self::new(0, 0, |_| 1)
    }
}
