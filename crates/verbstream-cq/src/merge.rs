//! What a source needs in order to merge several others, and to choose among them as messages are
//! handed over.

use std::io;

use crate::prefetch::KEPT_ITEMS;
use crate::{CompletionSource, Drained, Prefetch, Room};

/// The items of one source, which wait apart from the buffer that they are merged into. They count as
/// waiting there, but join it only in [`CompletionSource::select`].
#[derive(Debug)]
pub struct Branch<T> {
    queue: Prefetch<T>,
    paused: bool,
}

impl<T> Branch<T> {
    /// A branch that is not paused.
    pub fn of<S: CompletionSource<Item = T>>() -> Self {
        Self { queue: Prefetch::of::<S>(), paused: false }
    }

    /// The messages that were drained and not yet selected.
    #[inline]
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Whether its messages are left out of the merged count.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.paused
    }

    /// Leaves its messages out of the count of `merged`, or counts them again.
    pub fn set_paused(&mut self, merged: &mut Prefetch<T>, paused: bool) {
        match (std::mem::replace(&mut self.paused, paused), paused) {
            (false, true) => merged.unhold(self.queued()),
            (true, false) => merged.hold(self.queued()),
            _ => {}
        }
    }

    /// Drains as many as `merged` has room for, and in any case until `least` are queued. `arrived`
    /// sees each new item.
    #[inline]
    pub fn drain(
        &mut self,
        source: &mut impl CompletionSource<Item = T>,
        merged: &mut Prefetch<T>,
        least: usize,
        arrived: impl FnMut(&mut T),
    ) -> io::Result<Drained> {
        let (items, messages) = (self.queue.items.len(), self.queued());
        self.queue.set_wanted(if self.paused {
            least
        } else {
            least.max(messages + merged.room())
        });
        let drained = source.drain(&mut self.queue);
        if self.queued() > messages {
            self.queue.items.range_mut(items..).for_each(arrived);
            merged.stats.copied += std::mem::take(&mut self.queue.stats.copied);
            if !self.paused {
                merged.hold(self.queued() - messages);
            }
        }
        drained
    }

    /// The oldest item, unless the branch is paused.
    #[inline]
    pub fn front(&self) -> Option<&T> {
        self.queue.items.front().filter(|_| !self.paused)
    }

    /// Moves that item to `merged`. `split` may leave only its first messages in it, and return the
    /// rest. Says how many messages moved.
    #[inline]
    pub fn select(
        &mut self,
        merged: &mut Prefetch<T>,
        split: impl FnOnce(&mut T) -> Option<T>,
    ) -> usize {
        let Some(mut item) = (!self.paused).then(|| self.queue.items.pop_front()).flatten() else {
            return 0;
        };
        if let Some(rest) = split(&mut item) {
            self.queue.items.push_front(rest);
        }
        let messages = (self.queue.count)(&item);
        self.queue.remove(messages);
        self.queue.rewind();
        merged.held -= messages;
        merged.items.push_back(item);
        messages
    }

    /// Makes an item that was [withdrawn](Prefetch::withdraw) the oldest again.
    pub fn put_back(&mut self, merged: &mut Prefetch<T>, item: T) {
        if !self.paused {
            merged.hold((self.queue.count)(&item));
        }
        self.queue.push(item);
        self.queue.items.rotate_right(1);
    }

    /// Takes out all of its items. It must be paused.
    pub fn take_all(&mut self) -> impl Iterator<Item = T> {
        self.queue.take_all()
    }

    /// Frees the room that a burst made it take.
    pub fn shrink(&mut self) {
        self.queue.shrink();
    }

    /// [`CompletionSource::make_room`] for its queued items, and for the selected ones that `is_ours` picks.
    pub fn make_room(
        &mut self,
        source: &mut impl CompletionSource<Item = T>,
        merged: &mut Prefetch<T>,
        is_ours: impl Fn(&T) -> bool,
    ) -> Room {
        let places =
            Vec::from_iter((0..merged.items.len()).filter(|&at| is_ours(&merged.items[at])));
        let selected = places.iter().rev().filter_map(|&at| merged.items.remove(at));
        selected.for_each(|item| self.queue.items.push_front(item));
        let room = source.make_room(&mut self.queue);
        for (&at, item) in places.iter().zip(self.queue.items.drain(..places.len())) {
            merged.items.insert(at, item);
        }
        merged.stats.copied += std::mem::take(&mut self.queue.stats.copied);
        room
    }
}

#[doc(hidden)]
impl<T> Prefetch<T> {
    /// An empty buffer for the items of an `S`.
    pub fn of<S: CompletionSource<Item = T>>() -> Self {
        Self::new(0, 0, S::count)
    }

    /// Takes out every item of a buffer that no consumer reads.
    pub fn take_all(&mut self) -> impl Iterator<Item = T> {
        self.remove(self.len());
        self.items.drain(..)
    }

    /// Moves the items of such a buffer here.
    pub fn append(&mut self, other: &mut Self) {
        self.stats.copied += std::mem::take(&mut other.stats.copied);
        self.stats.drops.lagged += std::mem::take(&mut other.stats.drops.lagged);
        other.take_all().for_each(|item| self.push(item));
    }

    /// Frees the room that a burst made it take.
    pub fn shrink(&mut self) {
        self.items.shrink_to(KEPT_ITEMS);
        self.arrivals.shrink_to(KEPT_ITEMS);
    }

    /// The waiting messages that are no longer in any branch.
    #[inline]
    pub fn selected(&self) -> usize {
        self.len() - self.held
    }

    /// Says whether every branch has given all that it ever will, and none can join. A call that waits
    /// for more then gives what there is, although the source ends only once that is read.
    #[inline]
    pub fn set_complete(&mut self, complete: bool) {
        self.is_complete = complete;
    }

    /// Has each call that does not insist on more take just one message. The source must keep its
    /// [`interrupt`](CompletionSource::interrupt) set meanwhile.
    #[inline]
    pub fn set_rationed(&mut self, is_rationed: bool) {
        self.ration = if is_rationed { 1 } else { usize::MAX };
    }

    /// Takes out the selected items that `pick` picks, newest first, each with the number of its
    /// messages that were handed over already.
    ///
    /// While a consumer holds any item this gives `None`, and `hidden` of the selected
    /// messages are not counted until it is called again.
    pub fn withdraw(
        &mut self,
        hidden: usize,
        pick: impl Fn(&T) -> bool,
    ) -> Option<Vec<(T, usize)>> {
        self.hidden = if self.is_lent { hidden } else { 0 };
        if self.is_lent {
            return None;
        }
        let mut withdrawn = Vec::new();
        for index in (0..self.items.len()).rev() {
            if let Some(item) = pick(&self.items[index]).then(|| self.items.remove(index)).flatten()
            {
                let skip = if index == 0 { std::mem::take(&mut self.skip) } else { 0 };
                self.remove((self.count)(&item) - skip);
                withdrawn.push((item, skip));
            }
        }
        Some(withdrawn)
    }
}
