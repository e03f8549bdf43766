//! Sending at a rate, or at a capture's pace. Nothing here reads a clock or sleeps.
//!
//! ```
//! use std::time::{Duration, Instant, SystemTime};
//! use verbstream_udp::pace::{RecordedGaps, Schedule};
//!
//! let (mut gaps, mut schedule) = (RecordedGaps::default(), Schedule::default());
//! for recorded in [SystemTime::now(), SystemTime::now()] {
//!     let gap = gaps.before(recorded).min(Duration::from_secs(1));
//!     std::thread::sleep(schedule.wait(gap, Instant::now()));
//!     // Send the packet here.
//! }
//! ```

use std::time::{Duration, Instant, SystemTime};

/// How far behind its schedule a sender may be and still catch up: a few of the scheduler's time
/// slices, so that a busy machine keeps the average rate.
const CATCH_UP: Duration = Duration::from_millis(10);

/// When packets are due. After a pause it catches up by at most 10 ms, so there is no burst.
#[derive(Clone, Copy, Debug, Default)]
pub struct Schedule {
    start: Option<Instant>,
    /// When the last packet was due, since `start`.
    due: Duration,
}

impl Schedule {
    /// How long to wait from `now` for a packet that is due `gap` after the one before it. The first
    /// is due at once.
    pub fn wait(&mut self, gap: Duration, now: Instant) -> Duration {
        let Some(start) = self.start else {
            self.start = Some(now);
            return Duration::ZERO;
        };
        let elapsed = now.saturating_duration_since(start);
        self.due = self.due.saturating_add(gap).max(elapsed.saturating_sub(CATCH_UP));
        self.due.saturating_sub(elapsed)
    }
}

/// The gaps between the packets of a capture, whose clock may have been set back, and whose times
/// may be out of order.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecordedGaps {
    /// The time of the last packet, and the latest of all.
    seen: Option<(SystemTime, SystemTime)>,
}

impl RecordedGaps {
    /// The gap before the packet that was recorded at `time`. A step back is no gap, and neither is
    /// the return from one. A step forward cannot be told from a silence.
    pub fn before(&mut self, time: SystemTime) -> Duration {
        let (last, latest) = self.seen.unwrap_or((time, time));
        self.seen = Some((time, latest.max(time)));
        let since_last = time.duration_since(last).unwrap_or_default();
        match time.duration_since(latest) {
            Ok(beyond) => beyond,
            Err(short) if short.duration() < since_last => Duration::ZERO,
            Err(_) => since_last,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gaps<const N: usize>(times: [u64; N]) -> [u128; N] {
        let mut gaps = RecordedGaps::default();
        times.map(|time| {
            gaps.before(SystemTime::UNIX_EPOCH + Duration::from_millis(time)).as_millis()
        })
    }

    #[test]
    fn the_pace_goes_on_after_a_step_back_and_strays_add_no_time() {
        assert_eq!(gaps([9000, 9050, 100, 150, 200]), [0, 50, 0, 50, 50]);
        assert_eq!(gaps([9000, 9050, 0, 9100, 0, 9099]), [0, 50, 0, 50, 0, 0]);
        assert_eq!(gaps([0, 20, 10, 30]), [0, 20, 0, 10]);
        assert_eq!(gaps([0, 9000, 50, 100]), [0, 9000, 0, 50]);
    }

    #[test]
    fn a_late_packet_is_made_up_for_and_a_pause_is_not() {
        let (start, mut schedule) = (Instant::now(), Schedule::default());
        let mut wait = |now| {
            let now = start + Duration::from_millis(now);
            schedule.wait(Duration::from_millis(20), now).as_millis()
        };
        assert_eq!([0, 0, 45, 45, 5000, 5000, 5010].map(&mut wait), [0, 20, 0, 15, 0, 10, 20]);
    }
}
