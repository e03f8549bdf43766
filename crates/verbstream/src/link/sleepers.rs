//! Who waits for a fabric's notifications. The fabric sees one waker for them both.

use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use crate::driver::lock;

#[derive(Clone, Copy)]
pub(super) enum Sleeper {
    Receiver,
    Driver,
}

#[derive(Default)]
pub(super) struct Sleepers(Mutex<[Option<Waker>; 2]>);

impl Sleepers {
    /// Has `waker` woken once. Returns whether the one that it replaces was still waiting.
    #[inline]
    pub(super) fn set(&self, sleeper: Sleeper, waker: &Waker) -> bool {
        match &mut lock(&self.0)[sleeper as usize] {
            Some(waiting) => waiting.clone_from(waker),
            woken => return woken.replace(waker.clone()).is_some(),
        }
        true
    }

    pub(super) fn take(&self, sleeper: Sleeper) -> Option<Waker> {
        lock(&self.0)[sleeper as usize].take()
    }
}

impl Wake for Sleepers {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    /// The receiver first, so that the driver's system calls come after a reply and not before it.
    fn wake_by_ref(self: &Arc<Self>) {
        let wakers = std::mem::take(&mut *lock(&self.0));
        wakers.into_iter().flatten().for_each(Waker::wake);
    }
}
