//! Waiting between messages.

use std::time::{Duration, Instant};

use verbstream_udp::pace::Schedule;

/// Blocks until the message that is due `gap` after the last one may go.
pub(crate) fn wait(schedule: &mut Schedule, gap: Duration) {
    std::thread::sleep(schedule.wait(gap, Instant::now()));
}

pub(crate) fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}
