//! The one clock by which memory that has gone unused is given back.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

/// What was not used for one to two of these is idle. Faulting a ring in again takes well under a
/// thousandth of it.
const PERIOD: Duration = Duration::from_secs(1);

/// It sets no timer while there is nothing to give back.
#[derive(Default)]
pub(crate) struct IdleClock {
    timer: Option<Pin<Box<Sleep>>>,
    is_running: bool,
}

impl IdleClock {
    /// Waits for the end of a period and clears `is_in_use`, or for ever if that is not set. The
    /// caller then frees what is idle, and sets it again if anything is not.
    pub(crate) async fn tick(&mut self, is_in_use: &AtomicBool) {
        // Relaxed: it is a hint, and another task that sets it wakes this one.
        if !is_in_use.load(Relaxed) {
            return std::future::pending().await;
        }
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(PERIOD)));
        if !std::mem::replace(&mut self.is_running, true) {
            timer.as_mut().reset(Instant::now() + PERIOD);
        }
        timer.await;
        self.is_running = false;
        is_in_use.store(false, Relaxed);
    }
}

/// How something was used in the last period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    Busy,
    /// It was busy in the period before.
    Stopped,
    Idle,
}

/// Judges use by a count that rises with it.
#[derive(Debug, Default)]
pub(crate) struct Activity {
    count: u64,
    was_busy: bool,
}

impl Activity {
    /// Call it once at each tick.
    pub(crate) fn judge(&mut self, count: u64) -> Use {
        let is_busy = std::mem::replace(&mut self.count, count) != count;
        match (std::mem::replace(&mut self.was_busy, is_busy), is_busy) {
            (_, true) => Use::Busy,
            (true, false) => Use::Stopped,
            (false, false) => Use::Idle,
        }
    }
}
