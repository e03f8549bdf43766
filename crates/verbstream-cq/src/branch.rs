//! One of several streams that a source merges, choosing among them as messages are handed over.

use std::{fmt, io};

use crate::{CompletionSource, CompletionStream, Drained, Prefetch, Relay, Room};

/// A stream whose items wait apart from the buffer that it is merged into. They count as waiting
/// there, but join it only in [`CompletionSource::select`], so the source can be fair to each branch.
pub struct Branch<S: CompletionSource> {
    relay: Relay<S>,
    queue: Prefetch<S::Item>,
    paused: bool,
}

impl<S: CompletionSource> Branch<S> {
    /// A branch that is not paused.
    pub fn new(stream: CompletionStream<S>) -> Self {
        Self { relay: stream.into_relay(), queue: Prefetch::new(0, 0, S::count), paused: false }
    }

    /// The stream, to wait on it and to release its items.
    pub fn relay(&mut self) -> &mut Relay<S> {
        &mut self.relay
    }

    /// The messages that were drained and not yet selected.
    #[inline]
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Their items, oldest first.
    pub fn items(&self) -> impl Iterator<Item = &S::Item> {
        self.queue.items.iter()
    }

    /// Whether its messages are left out of the merged count.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.paused
    }

    /// Leaves its messages out of the count of `merged`, or counts them again.
    pub fn set_paused(&mut self, merged: &mut Prefetch<S::Item>, paused: bool) {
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
        merged: &mut Prefetch<S::Item>,
        least: usize,
        arrived: impl FnMut(&mut S::Item),
    ) -> io::Result<Drained> {
        let (items, messages) = (self.queue.items.len(), self.queued());
        self.queue.set_wanted(if self.paused {
            least
        } else {
            least.max(messages + merged.room())
        });
        let drained = self.relay.drain(&mut self.queue);
        if self.queued() > messages {
            self.queue.items.range_mut(items..).for_each(arrived);
            merged.stats.copied += std::mem::take(&mut self.queue.stats.copied);
            if !self.paused {
                merged.hold(self.queued() - messages);
            }
        }
        drained
    }

    /// The oldest item.
    #[inline]
    pub fn front(&self) -> Option<&S::Item> {
        self.queue.items.front()
    }

    /// Moves the oldest item to `merged`, unless the branch is paused. `split` may leave only its
    /// first messages in it, and return the rest. Says how many messages moved.
    #[inline]
    pub fn select(
        &mut self,
        merged: &mut Prefetch<S::Item>,
        split: impl FnOnce(&mut S::Item) -> Option<S::Item>,
    ) -> usize {
        let Some(mut item) = (!self.paused).then(|| self.queue.items.pop_front()).flatten() else {
            return 0;
        };
        if let Some(rest) = split(&mut item) {
            self.queue.items.push_front(rest);
        }
        let messages = S::count(&item);
        self.queue.remove(messages);
        merged.held -= messages;
        merged.items.push_back(item);
        messages
    }

    /// Makes an item that was [withdrawn](Prefetch::withdraw) the oldest again.
    pub fn put_back(&mut self, merged: &mut Prefetch<S::Item>, item: S::Item) {
        if !self.paused {
            merged.hold(S::count(&item));
        }
        self.queue.push(item);
        self.queue.items.rotate_right(1);
    }

    /// Frees the room that a burst made it and its stream take.
    pub fn shrink(&mut self) {
        self.queue.shrink();
        self.relay.shrink();
    }

    /// [`CompletionSource::make_room`] for its queued items, and for those of its that are selected.
    pub fn make_room(&mut self, merged: &mut Prefetch<S::Item>) -> Room {
        let queued = self.relay.make_room(&mut self.queue);
        merged.stats.copied += std::mem::take(&mut self.queue.stats.copied);
        if queued == Room::Full || merged.items.is_empty() {
            return queued;
        }
        Some(self.relay.make_room(merged)).filter(|&room| room != Room::Enough).unwrap_or(queued)
    }
}

impl<S: CompletionSource> fmt::Debug for Branch<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Branch").field("queued", &self.queued()).finish_non_exhaustive()
    }
}

/// What a source that merges [`Branch`]es does with its buffer.
impl<T> Prefetch<T> {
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
