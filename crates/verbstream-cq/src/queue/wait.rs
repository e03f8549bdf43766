//! The wait loop: serve, drain, spin, arm, drain again, sleep.

use std::task::{Context, Poll, ready};

use tokio::task::coop;

use super::{Locked, MAX_PASSES, Queue};
use crate::cursor::Cursor;
use crate::error::Cause;
use crate::spinner::shares_thread;
use crate::spinner::yield_now;
use crate::waiters::{Interest, SleeperSlot};
use crate::{CompletionSource, Drained, Error, Options, Room, Spinner, Spun, TryRecvError, Wait};

/// A call waits for `least` messages and has a use for `most`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub(crate) least: usize,
    most: usize,
    /// A lone message may go straight to the cursor, as its batch.
    pub(crate) exchanges: bool,
}

impl Demand {
    #[inline]
    pub(crate) fn up_to(n: usize) -> Self {
        Self { least: n.min(1), most: n, exchanges: false }
    }

    #[inline]
    pub(crate) fn batch(n: usize) -> Self {
        Self { exchanges: n > 0, ..Self::up_to(n) }
    }

    pub(crate) fn exactly(n: usize) -> Self {
        Self { least: n, most: n, exchanges: false }
    }
}

/// What one caller keeps between polls.
#[derive(Debug)]
pub(crate) struct Caller {
    slot: SleeperSlot,
    pub(crate) spinner: Spinner,
    /// Its last poll went to sleep, so this one probably follows a notification.
    has_slept: bool,
}

impl Caller {
    pub(crate) fn new(wait: Wait) -> Self {
        Self {
            slot: SleeperSlot::new(Interest::Messages),
            spinner: Spinner::new(wait),
            has_slept: false,
        }
    }
}

/// The locked queue with messages to take, or `None` at the end.
type Served<'a, S> = Result<Option<Locked<'a, S>>, Error>;

impl<S: CompletionSource> Queue<S> {
    /// Waits until `demand` is met or the source has stopped. It empties `cursor` first.
    #[inline]
    pub(crate) fn poll_serve(
        &self,
        cx: &mut Context<'_>,
        caller: &mut Caller,
        demand: Demand,
        mut cursor: Option<&mut Cursor<S::Item>>,
    ) -> Poll<Served<'_, S>> {
        let budget = ready!(coop::poll_proceed(cx));
        let mut locked = self.lock();
        cursor.iter_mut().for_each(|cursor| locked.take_back(cursor));
        if demand.most == 0 {
            budget.made_progress();
            return Poll::Ready(Err(Error(Cause::ZeroCount)));
        }
        let is_woken = std::mem::take(&mut caller.has_slept);
        let mut cursor = cursor.filter(|_| demand.exchanges);
        if is_woken && cursor.as_mut().is_some_and(|cursor| locked.exchange(cursor)) {
            budget.made_progress();
            return Poll::Ready(Ok(Some(locked)));
        }
        // Where each look is a system call, a caller that is not to spin leaves it to the notification.
        let is_shared = shares_thread(cx, false) && self.wait == Wait::Adaptive;
        let is_patient = !is_woken && (is_shared || self.wait == Wait::Sleep) && locked.len() == 0;
        if is_patient && locked.state.source.is_quiet() && locked.state.outcome.is_none() {
            shares_thread(cx, true);
            ready!(locked.poll_demand(cx, caller, demand))?;
            budget.made_progress();
            return Poll::Ready(locked.serve());
        }
        locked.fill(demand.most);
        let served = if locked.can_serve(demand) {
            caller.spinner.found_at_once();
            locked.serve()
        } else {
            ready!(self.poll_wait(cx, caller, demand, locked, cursor))
        };
        budget.made_progress();
        Poll::Ready(served)
    }

    fn poll_wait<'a>(
        &'a self,
        cx: &mut Context<'_>,
        caller: &mut Caller,
        demand: Demand,
        mut locked: Locked<'a, S>,
        mut cursor: Option<&mut Cursor<S::Item>>,
    ) -> Poll<Served<'a, S>> {
        locked.make_room(demand)?;
        drop(locked);
        let look = || {
            let mut locked = self.lock();
            locked.state.source.watch();
            if cursor.as_mut().is_some_and(|cursor| locked.exchange(cursor)) {
                return Some(locked);
            }
            locked.fill(demand.most);
            locked.can_serve(demand).then_some(locked)
        };
        let (mut locked, found, yielded) = match caller.spinner.spin(cx, look) {
            Spun::Found(locked) => (locked, true, false),
            Spun::Yielded => (self.lock(), false, true),
            Spun::Sleep => (self.lock(), false, false),
        };
        locked.state.buffer.stats.spins += caller.spinner.take_spins();
        if yielded {
            return Poll::Pending;
        }
        if !found && !locked.can_serve(demand) {
            ready!(locked.poll_demand(cx, caller, demand))?;
        }
        Poll::Ready(locked.serve())
    }

    /// Like `poll_serve`, without waiting.
    #[inline]
    pub(crate) fn try_serve(
        &self,
        n: usize,
        prepare: impl FnOnce(&mut Locked<'_, S>),
    ) -> Result<Locked<'_, S>, TryRecvError> {
        let mut locked = self.lock();
        prepare(&mut locked);
        if n == 0 {
            return Err(Error(Cause::ZeroCount).into());
        }
        locked.fill(n);
        if !locked.can_serve(Demand::up_to(n)) {
            return Err(TryRecvError::Empty);
        }
        locked.serve()?.ok_or(TryRecvError::Closed)
    }

    /// Keeps the source drained and armed for a task that wants no messages. Ready only if the
    /// source can no longer be waited on.
    pub(crate) fn poll_pump(&self, cx: &mut Context<'_>, slot: &mut SleeperSlot) -> Poll<Error> {
        let mut locked = self.lock();
        if self.wait == Wait::Busy {
            locked.drain(0);
            yield_now(cx);
            return Poll::Pending;
        }
        // Its task has another reason to run, such as a timer, which must not cover for a lost wake-up.
        if locked.state.armed && slot.renew(cx.waker()) {
            return Poll::Pending;
        }
        let slept = locked.poll_sleep(cx, slot, |locked| match locked.drain(0) {
            Drained::More => Look::More,
            _ => Look::Empty,
        });
        slept.map(|result| result.err().unwrap_or(Error(Cause::Closed)))
    }
}

enum Look {
    Done(Result<(), Error>),
    Empty,
    More,
}

impl<S: CompletionSource> Locked<'_, S> {
    #[inline]
    fn can_serve(&self, demand: Demand) -> bool {
        self.len() >= demand.least
            || self.state.outcome.is_some()
            || (self.state.buffer.is_complete && self.len() > 0)
    }

    /// Messages come first; the end or the fault shows only once they are gone.
    #[inline]
    fn serve(self) -> Result<Option<Self>, Error> {
        match &self.state.outcome {
            Some(outcome) if self.len() == 0 => outcome.clone().map(|()| None),
            _ => Ok(Some(self)),
        }
    }

    #[inline]
    fn make_room(&mut self, demand: Demand) -> Result<Room, Error> {
        let state = &mut *self.state;
        let waiting = state.buffer.len();
        let room = match waiting {
            0 => Room::Enough,
            Options::MAX_PREFETCH.. => Room::Full,
            _ => state.source.make_room(&mut state.buffer),
        };
        if room == Room::Full {
            return Err(Error(Cause::Overflow { asked: demand.least, waiting }));
        }
        Ok(room)
    }

    /// Sleeps until `demand` is met.
    #[inline]
    fn poll_demand(
        &mut self,
        cx: &mut Context<'_>,
        caller: &mut Caller,
        demand: Demand,
    ) -> Poll<Result<(), Error>> {
        let slept = self.poll_sleep(cx, &mut caller.slot, |locked| {
            let empty = locked.state.source.is_quiet() || locked.fill(demand.most);
            if locked.can_serve(demand) {
                return Look::Done(Ok(()));
            }
            match locked.make_room(demand) {
                Ok(Room::Enough) if empty => Look::Empty,
                Ok(_) => Look::More,
                Err(overflow) => Look::Done(Err(overflow)),
            }
        });
        caller.has_slept = slept.is_pending();
        slept
    }

    /// Waits for a message or the outcome, and never spins.
    pub(crate) fn poll_any(&mut self, cx: &mut Context<'_>, slot: &mut SleeperSlot) -> Poll<()> {
        let slept = self.poll_sleep(cx, slot, |locked| match locked.fill(1) {
            _ if locked.can_serve(Demand::up_to(1)) => Look::Done(Ok(())),
            true => Look::Empty,
            false => Look::More,
        });
        slept.map(drop)
    }

    /// Sleeps only when the source is armed and a look made after the arming found it empty.
    fn poll_sleep(
        &mut self,
        cx: &mut Context<'_>,
        slot: &mut SleeperSlot,
        mut look: impl FnMut(&mut Self) -> Look,
    ) -> Poll<Result<(), Error>> {
        let queue = self.queue;
        for _ in 0..MAX_PASSES {
            let mut failure = None;
            if !self.state.armed {
                self.state.buffer.stats.arms += 1;
                failure = self.state.source.arm().err();
                self.state.armed = failure.is_none();
            }
            match look(self) {
                Look::Done(result) => return Poll::Ready(result),
                Look::More => continue,
                Look::Empty => {}
            }
            if failure.is_none() {
                slot.register(&queue.waiters, cx.waker());
                let Poll::Ready(notified) =
                    self.state.source.poll_notified(&mut Context::from_waker(&queue.waker))
                else {
                    self.state.buffer.stats.sleeps +=
                        u64::from(slot.interest == Interest::Messages);
                    return Poll::Pending;
                };
                // Other sleepers are safe: the notification woke them, and they arm again.
                slot.leave();
                self.state.armed = false;
                failure = notified.err();
            }
            if let Some(error) = failure {
                // What is still in the source arrived before the fault.
                self.fill(Options::MAX_PREFETCH);
                let error = self.fail(error);
                return Poll::Ready(match slot.interest {
                    Interest::Notifications => Err(error),
                    Interest::Messages => Ok(()),
                });
            }
        }
        yield_now(cx);
        Poll::Pending
    }
}
