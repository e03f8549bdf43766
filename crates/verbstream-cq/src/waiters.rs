//! The tasks asleep on one queue. A source keeps one waker, and this one stands for them all.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use crate::lock;

/// What a sleeper must be woken for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interest {
    /// Notifications, and whatever another task changes in the buffer.
    Messages,
    /// Notifications alone.
    Notifications,
}

#[derive(Debug)]
struct Sleeper {
    key: u64,
    interest: Interest,
    waker: Waker,
}

#[derive(Debug, Default)]
pub(crate) struct Waiters {
    sleepers: Mutex<Vec<Sleeper>>,
    /// Sleepers interested in messages. Relaxed, since it rises only under the queue's lock, and
    /// is read by the next holder of that lock.
    readers: AtomicUsize,
    /// Relaxed: keys only have to differ.
    last_key: AtomicU64,
}

impl Waiters {
    /// With room for a receiver and a driver, so that their first sleep allocates nothing.
    pub(crate) fn new() -> Self {
        Self { sleepers: Mutex::new(Vec::with_capacity(2)), ..Self::default() }
    }

    #[inline]
    pub(crate) fn has_readers(&self) -> bool {
        self.readers.load(Relaxed) > 0
    }

    pub(crate) fn wake_readers(&self) {
        self.wake_where(|sleeper| sleeper.interest == Interest::Messages);
    }

    pub(crate) fn wake_all(&self) {
        // Readers first, so that a pump's system calls come after the reply and not before it.
        self.wake_readers();
        self.wake_where(|_| true);
    }

    /// Wakes outside the lock, oldest first, and no more than were asleep at the start.
    fn wake_where(&self, chosen: impl Fn(&Sleeper) -> bool) {
        let mut budget = usize::MAX;
        while budget > 0 {
            let Some((sleeper, left)) = self.take(&chosen) else { return };
            budget = left.min(budget - 1);
            sleeper.waker.wake();
        }
    }

    /// Removes the first match, and says how many sleepers remain.
    fn take(&self, chosen: impl Fn(&Sleeper) -> bool) -> Option<(Sleeper, usize)> {
        let mut sleepers = lock(&self.sleepers);
        let index = sleepers.iter().position(chosen)?;
        let sleeper = sleepers.remove(index);
        if sleeper.interest == Interest::Messages {
            self.readers.fetch_sub(1, Relaxed);
        }
        Some((sleeper, sleepers.len()))
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.wake_all();
    }
}

/// One caller's place among the sleepers. Dropping it leaves no waker behind.
#[derive(Debug)]
pub(crate) struct SleeperSlot {
    pub(crate) interest: Interest,
    taken: Option<(Arc<Waiters>, u64)>,
}

impl SleeperSlot {
    pub(crate) fn new(interest: Interest) -> Self {
        Self { interest, taken: None }
    }

    pub(crate) fn register(&mut self, waiters: &Arc<Waiters>, waker: &Waker) {
        let new_key = || (waiters.clone(), waiters.last_key.fetch_add(1, Relaxed));
        let key = self.taken.get_or_insert_with(new_key).1;
        let mut sleepers = lock(&waiters.sleepers);
        if let Some(sleeper) = sleepers.iter_mut().find(|sleeper| sleeper.key == key) {
            return sleeper.waker.clone_from(waker);
        }
        sleepers.push(Sleeper { key, interest: self.interest, waker: waker.clone() });
        if self.interest == Interest::Messages {
            waiters.readers.fetch_add(1, Relaxed);
        }
    }

    /// If it has not been woken since it was registered, gives it `waker` and returns `true`.
    pub(crate) fn renew(&self, waker: &Waker) -> bool {
        let Some((waiters, key)) = &self.taken else { return false };
        let mut sleepers = lock(&waiters.sleepers);
        let sleeper = sleepers.iter_mut().find(|sleeper| sleeper.key == *key);
        sleeper.map(|sleeper| sleeper.waker.clone_from(waker)).is_some()
    }

    pub(crate) fn leave(&mut self) {
        if let Some((waiters, key)) = &self.taken {
            waiters.take(|sleeper| sleeper.key == *key);
        }
    }
}

impl Drop for SleeperSlot {
    fn drop(&mut self) {
        self.leave();
    }
}
