//! The clock of `Config::peer_timeout`.

use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use crate::{Error, Result};

/// The ticks in one timeout. They are counted, and not timed, so that an end which was itself stopped blames nobody.
const TICKS: u32 = 8;

pub(crate) struct PeerClock {
    ticks: Option<Interval>,
    heard: u64,
    quiet_ticks: u32,
}

impl PeerClock {
    pub(crate) fn new(limit: Option<Duration>) -> Self {
        let mut ticks =
            limit.map(|limit| interval_at(Instant::now() + limit / TICKS, limit / TICKS));
        ticks
            .iter_mut()
            .for_each(|ticks| ticks.set_missed_tick_behavior(MissedTickBehavior::Delay));
        Self { ticks, heard: 0, quiet_ticks: 0 }
    }

    /// Waits until the peer is to be pinged, or has failed to answer. `heard` rises with all that its runtime sends.
    pub(crate) async fn ping_due(&mut self, heard: impl Fn() -> u64) -> Result<()> {
        let Some(ticks) = &mut self.ticks else { return std::future::pending().await };
        loop {
            ticks.tick().await;
            let is_quiet = std::mem::replace(&mut self.heard, heard()) == self.heard;
            self.quiet_ticks = if is_quiet { self.quiet_ticks + 1 } else { 0 };
            if self.quiet_ticks == 1 {
                return Ok(());
            } else if self.quiet_ticks > TICKS {
                return Err(Error::timed_out(
                    "the peer did not answer",
                    ticks.period() * TICKS,
                    "peer_timeout",
                ));
            }
        }
    }
}
