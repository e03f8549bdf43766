//! The writers that wait for blocks, oldest first.

use std::collections::{BTreeMap, VecDeque};
use std::task::Waker;

use tokio::time::Instant;

/// Each waiter is asleep, or awake and expected to claim its blocks soon.
///
/// While any is asleep, either one is awake or the last to fall asleep has asked for credit. So
/// credit wakes only the writers that it can serve, and none is left behind.
#[derive(Debug, Default)]
pub(super) struct RoomQueue {
    /// By ticket: the blocks that each needs, and its waker.
    asleep: BTreeMap<u64, (usize, Waker)>,
    /// By ticket: the blocks that each needs, and when it was last woken or polled.
    awake: BTreeMap<u64, (usize, Instant)>,
    asleep_need: usize,
    awake_need: usize,
}

impl RoomQueue {
    /// The blocks that all waiters need.
    pub(super) fn need(&self) -> usize {
        self.asleep_need + self.awake_need
    }

    pub(super) fn is_asleep(&self, ticket: u64) -> bool {
        self.asleep.contains_key(&ticket)
    }

    /// Whether sleepers depend on a waiter that has yet to be polled.
    pub(super) fn awaits_a_poll(&self) -> bool {
        !self.asleep.is_empty() && !self.awake.is_empty()
    }

    /// Since when the oldest waiter that is awake has been.
    pub(super) fn first_awake(&self) -> Option<Instant> {
        self.awake.values().next().map(|&(_, since)| since)
    }

    /// Adds or updates a waiter. Returns whether it may claim; if not, it is asleep.
    pub(super) fn poll(&mut self, ticket: u64, need: usize, waker: &Waker) -> bool {
        let was_awake = self.remove(ticket);
        let is_first = self.asleep.keys().next().is_none_or(|&first| ticket < first);
        let may_claim = was_awake || (is_first && self.awake.is_empty());
        if may_claim {
            self.add_awake(ticket, need)
        } else {
            self.sleep(ticket, need, waker)
        }
        may_claim
    }

    fn add_awake(&mut self, ticket: u64, need: usize) {
        self.awake.insert(ticket, (need, Instant::now()));
        self.awake_need += need;
    }

    pub(super) fn sleep(&mut self, ticket: u64, need: usize, waker: &Waker) {
        self.remove(ticket);
        self.asleep.insert(ticket, (need, waker.clone()));
        self.asleep_need += need;
    }

    /// Returns whether the waiter was awake.
    pub(super) fn remove(&mut self, ticket: u64) -> bool {
        self.asleep_need -= self.asleep.remove(&ticket).map_or(0, |(need, _)| need);
        self.awake.remove(&ticket).map(|(need, _)| self.awake_need -= need).is_some()
    }

    /// Wakes the sleepers that the `free` blocks can serve. If none is awake, the first is woken
    /// anyway, to ask for more credit.
    pub(super) fn wake(&mut self, free: impl FnOnce() -> usize, due: &mut VecDeque<Waker>) {
        let free = if self.asleep.is_empty() { return } else { free() };
        while let Some(first) = self.asleep.first_entry()
            && (self.awake.is_empty() || self.awake_need + first.get().0 <= free)
        {
            let (ticket, (need, waker)) = first.remove_entry();
            self.asleep_need -= need;
            self.add_awake(ticket, need);
            due.push_back(waker);
        }
    }

    /// Wakes and forgets every waiter. Those that are polled again get their old places back.
    pub(super) fn clear(&mut self, due: &mut VecDeque<Waker>) {
        due.extend(std::mem::take(self).asleep.into_values().map(|(_, waker)| waker));
    }
}
