//! Lets a background task leave a completion queue to a receiver that keeps polling it.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

/// A receiver that has not polled for one to two of these has stopped, and the task takes over.
/// Until then the peer's flush or shutdown may wait. A guess: twice the resolution of Tokio's timers.
pub(super) const GRACE: Duration = Duration::from_millis(2);
/// The task stands by only after this many turns in which the receiver had polled too, so that
/// sparse traffic sets few timers and meets few graces. A guess.
pub(super) const SHARED_TURNS: u32 = 8;

/// While it stands by, a task neither arms the queue nor is woken by it.
pub(crate) struct Standby {
    shared_turns: u32,
    polls_seen: u64,
    timer: Pin<Box<Sleep>>,
}

impl Standby {
    pub(crate) fn new() -> Self {
        Self { shared_turns: 0, polls_seen: 0, timer: Box::pin(sleep(GRACE)) }
    }

    /// Whether to stand by, given the receiver's count of `polls`. If so, `cx` is woken to ask again.
    pub(crate) fn holds(&mut self, cx: &mut Context<'_>, polls: u64) -> bool {
        let mut has_polled = || std::mem::replace(&mut self.polls_seen, polls) != polls;
        if self.shared_turns < SHARED_TURNS {
            self.shared_turns += u32::from(has_polled());
            if self.shared_turns < SHARED_TURNS {
                return false;
            }
            self.timer.as_mut().reset(Instant::now() + GRACE);
        }
        while self.timer.as_mut().poll(cx).is_ready() {
            if !has_polled() {
                self.shared_turns = 0;
                return false;
            }
            self.timer.as_mut().reset(Instant::now() + GRACE);
        }
        true
    }
}
