//! How long to poll before yielding or sleeping.
//!
//! A task that has its thread to itself spins. One that shares it with other users of queues would
//! starve them, so it looks once each time that the runtime comes round to it.

use std::cell::Cell;
use std::pin::pin;
use std::task::Context;
use std::time::{Duration, Instant};

use crate::Wait;

/// About twice a wake-up through epoll, so that two ends which both slept find each other again.
const SPIN_LIMIT: Duration = Duration::from_micros(25);
/// Spinning between yields. A yield costs about 1 µs; the ratio is a guess.
const YIELD_AFTER: Duration = Duration::from_micros(50);
/// A clock read costs about as much as a look, so it is spread over this many.
const LOOKS_PER_CLOCK_READ: u32 = 4;
/// At worst one wait in 256 spins in vain: 0.1 µs a wait.
const MAX_BACKOFF: u32 = 511;
/// On a shared thread, this many turns cost about what a sleep costs the two ends.
const MAX_TURNS: u32 = 64;
/// A thread counts as shared until one task has waited this often in a row.
const LONE_WAITS: u8 = 4;

thread_local! {
/// The task that last used a queue here, and the waits after which it counts as alone.
static LAST_TASK: Cell<(*const (), u8)> = const { Cell::new((std::ptr::null(), 0)) };
}

/// Notes that the task of `cx` uses a queue, and says whether others on this thread do.
#[inline]
pub(crate) fn shares_thread(cx: &Context<'_>, is_wait: bool) -> bool {
    let (task, (last, waits)) = (cx.waker().data(), LAST_TASK.get());
    let waits = if last == task || last.is_null() {
        waits.saturating_sub(is_wait.into())
    } else {
        LONE_WAITS
    };
    LAST_TASK.set((task, waits));
    waits > 0
}

/// How a [`Spinner::spin`] ended.
#[derive(Debug)]
pub enum Spun<T> {
    /// The look succeeded.
    Found(T),
    /// The task is scheduled again: return `Pending`.
    Yielded,
    /// It is time to sleep.
    Sleep,
}

/// The polling policy of one waiter, which learns whether spinning pays.
#[derive(Debug)]
pub struct Spinner {
    wait: Wait,
    since_yield: Duration,
    /// Grows with each spin in vain; half as many waits then go without one.
    backoff: u32,
    skip: u32,
    /// Under `Busy`: the last spin found nothing, and the task yielded.
    yielded_empty: bool,
    /// The yields in this wait, on a shared thread.
    turns: u32,
    spins: u64,
}

impl Spinner {
    /// A spinner that follows `wait`.
    pub fn new(wait: Wait) -> Self {
        Self {
            wait,
            since_yield: Duration::ZERO,
            backoff: 0,
            skip: 0,
            yielded_empty: false,
            turns: 0,
            spins: 0,
        }
    }

    /// Reports that the first look of a poll succeeded.
    #[inline]
    pub fn found_at_once(&mut self) {
        // What comes only once we yield probably comes from this thread, which spinning starves.
        if self.yielded_empty {
            self.yielded_empty = false;
            self.back_off();
        } else if self.turns > 0 {
            (self.turns, self.backoff) = (0, 0);
        }
    }

    /// Repeats `look` for as long as the policy allows: 25 µs at most.
    #[inline]
    pub fn spin<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut look: impl FnMut() -> Option<T>,
    ) -> Spun<T> {
        self.yielded_empty = false;
        if self.wait == Wait::Sleep {
            return Spun::Sleep;
        }
        if self.skip > 0 {
            self.skip -= 1;
            return self.give_up(cx);
        }
        if shares_thread(cx, true) {
            return self.give_way(cx);
        }
        self.turns = 0;
        if self.since_yield >= YIELD_AFTER {
            return self.yield_now(cx);
        }
        self.spins += 1;
        let start = Instant::now();
        let mut spent = Duration::ZERO;
        while spent < SPIN_LIMIT {
            for _ in 0..LOOKS_PER_CLOCK_READ {
                std::hint::spin_loop();
                if let Some(found) = look() {
                    self.since_yield += spent;
                    self.backoff = 0;
                    return Spun::Found(found);
                }
            }
            spent = start.elapsed();
        }
        match self.wait {
            Wait::Busy => self.yielded_empty = true,
            _ => self.back_off(),
        }
        self.give_up(cx)
    }

    /// The spins since the last call.
    pub(crate) fn take_spins(&mut self) -> u64 {
        std::mem::take(&mut self.spins)
    }

    fn give_way<T>(&mut self, cx: &mut Context<'_>) -> Spun<T> {
        self.turns = (self.turns + 1) % MAX_TURNS;
        if self.turns > 0 || self.wait == Wait::Busy {
            return self.yield_now(cx);
        }
        self.back_off();
        Spun::Sleep
    }

    fn back_off(&mut self) {
        self.backoff = (self.backoff * 2 + 1).min(MAX_BACKOFF);
        self.skip = self.backoff / 2;
    }

    fn give_up<T>(&mut self, cx: &mut Context<'_>) -> Spun<T> {
        if self.wait == Wait::Busy {
            return self.yield_now(cx);
        }
        self.since_yield = Duration::ZERO;
        Spun::Sleep
    }

    fn yield_now<T>(&mut self, cx: &mut Context<'_>) -> Spun<T> {
        self.since_yield = Duration::ZERO;
        yield_now(cx);
        Spun::Yielded
    }
}

/// Schedules the task again. Unlike a plain wake, this lets Tokio's I/O and timers run first.
pub(crate) fn yield_now(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}
