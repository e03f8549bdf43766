//! Who waits for a fabric's notifications. The fabric sees one waker for them both.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use super::rota::{Post, Rota};
use crate::lock;

#[derive(Clone, Copy)]
pub(super) enum Sleeper {
    Receiver,
    Driver,
}

pub(super) struct Sleepers {
    state: Mutex<State>,
    /// The receiver has drained since the rota last looked. Relaxed: a late view only calls the driver back.
    has_polled: AtomicBool,
    rota: Arc<Rota>,
}

#[derive(Default)]
struct State {
    wakers: [Option<Waker>; 2],
    /// The driver has left the fabric to the receiver. Then that is asleep on it, or we are on the rota.
    stands_by: bool,
    is_on_rota: bool,
    /// The driver had stood by for nothing.
    is_called_back: bool,
}

impl Sleepers {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), has_polled: false.into(), rota: Rota::current() })
    }

    /// Has `waker` woken once. Returns whether the one that it replaces was still waiting.
    #[inline]
    pub(super) fn set(&self, sleeper: Sleeper, waker: &Waker) -> bool {
        match &mut lock(&self.state).wakers[sleeper as usize] {
            Some(waiting) => waiting.clone_from(waker),
            woken => return woken.replace(waker.clone()).is_some(),
        }
        true
    }

    pub(super) fn take(self: &Arc<Self>, sleeper: Sleeper) -> Option<Waker> {
        let mut state = lock(&self.state);
        let (taken, driver) =
            (state.wakers[sleeper as usize].take(), self.keep_watched(&mut state));
        drop(state);
        driver.into_iter().for_each(Waker::wake);
        taken
    }

    #[inline]
    pub(super) fn note_poll(&self) {
        self.has_polled.store(true, Relaxed);
    }

    /// Has `driver` woken only once the receiver neglects the fabric.
    pub(super) fn stand_by(self: &Arc<Self>, driver: &Waker) {
        let mut state = lock(&self.state);
        (state.wakers[Sleeper::Driver as usize], state.stands_by) = (Some(driver.clone()), true);
        if !std::mem::replace(&mut state.is_on_rota, true) {
            drop(state);
            self.rota.start(Arc::downgrade(self) as _);
        }
    }

    /// Ends a standby. Returns whether the receiver's neglect had ended it already.
    pub(super) fn resume(&self) -> bool {
        let mut state = lock(&self.state);
        if std::mem::take(&mut state.stands_by) {
            state.wakers[Sleeper::Driver as usize] = None;
        }
        std::mem::take(&mut state.is_called_back)
    }

    /// The receiver is not asleep. Gives the driver's waker if it has stood by, and now cannot.
    fn keep_watched(self: &Arc<Self>, state: &mut State) -> Option<Waker> {
        if state.stands_by && !state.is_on_rota {
            state.is_on_rota = self.rota.join(Arc::downgrade(self) as _);
        }
        (state.stands_by && !state.is_on_rota).then(|| state.call_back())?
    }
}

impl State {
    fn call_back(&mut self) -> Option<Waker> {
        self.is_called_back |= std::mem::take(&mut self.stands_by);
        self.wakers[Sleeper::Driver as usize].take()
    }
}

impl Post for Sleepers {
    fn check(&self) -> bool {
        let mut state = lock(&self.state);
        let is_unwatched = state.stands_by && state.wakers[Sleeper::Receiver as usize].is_none();
        let has_polled = self.has_polled.swap(false, Relaxed);
        state.is_on_rota = is_unwatched && has_polled;
        let driver = (is_unwatched && !has_polled).then(|| state.call_back());
        drop(state);
        driver.flatten().into_iter().for_each(Waker::wake);
        is_unwatched && has_polled
    }
}

impl Wake for Sleepers {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    /// The receiver first, so that the driver's system calls come after a reply and not before it.
    fn wake_by_ref(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        let receiver = state.wakers[Sleeper::Receiver as usize].take();
        if receiver.is_some() && !state.is_on_rota {
            // It has a whole period to come.
            self.note_poll();
        }
        let driver =
            if state.stands_by { self.keep_watched(&mut state) } else { state.call_back() };
        drop(state);
        receiver.into_iter().chain(driver).for_each(Waker::wake);
    }
}
