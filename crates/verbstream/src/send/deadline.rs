//! The bound on an ending that has stopped moving.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::Outbox;
use crate::Error;

/// Looks in each `close_timeout`, so an ending fails at most a quarter of that late.
const LOOKS: u32 = 4;

/// What only the transport knows of an ending.
#[derive(Clone, Copy, Default)]
pub(crate) struct CloseProgress {
    /// The peer was disconnected, and its end mark has yet to come.
    pub(crate) awaits_peer: bool,
    /// It rises while bytes move, and no peer can make it rise otherwise.
    pub(crate) moved: u64,
}

/// Kept by a driver, so that the deadline holds for an ending that nobody awaits.
pub(crate) struct CloseDeadline {
    pub(crate) limit: Duration,
    next_look: Option<Instant>,
    most_moved: u64,
    looks_in_vain: u32,
}

impl CloseDeadline {
    pub(crate) fn new(limit: Duration) -> Self {
        Self { limit, next_look: None, most_moved: 0, looks_in_vain: 0 }
    }

    /// Never ready unless an ending is under way when it is called.
    pub(crate) async fn expired(
        &mut self,
        outbox: &Outbox,
        mut progress: impl FnMut() -> CloseProgress,
    ) -> Error {
        loop {
            let CloseProgress { awaits_peer, moved } = progress();
            if !awaits_peer && !outbox.is_closing() {
                self.next_look = None;
                return std::future::pending().await;
            }
            let now = Instant::now();
            if self.next_look.is_none_or(|at| at <= now) {
                let moved = moved + outbox.released();
                let is_stuck = self.next_look.is_some() && moved <= self.most_moved;
                self.looks_in_vain = if is_stuck { self.looks_in_vain + 1 } else { 0 };
                (self.most_moved, self.next_look) =
                    (moved.max(self.most_moved), Some(now + self.limit / LOOKS));
            }
            if self.looks_in_vain >= LOOKS {
                let what = "the peer did not acknowledge the shutdown, and nothing moved";
                return Error::timed_out(what, self.limit, "close_timeout");
            }
            sleep_until(self.next_look.unwrap_or(now)).await;
        }
    }
}
