//! Keeping to a schedule.

use std::time::{Duration, Instant};

/// Counts from its first use, and blocks the calling thread.
#[derive(Debug, Default)]
pub(crate) struct Schedule(Option<Instant>);

impl Schedule {
    /// Returns no earlier than `offset` after the start. After a delay, what is overdue goes at once.
    pub(crate) fn wait_until(&mut self, offset: Duration) {
        let elapsed = self.0.get_or_insert_with(Instant::now).elapsed();
        std::thread::sleep(offset.saturating_sub(elapsed));
    }
}

/// When message `number` is due, at `rate` a second.
pub(crate) fn due(number: u64, rate: f64) -> Duration {
    Duration::try_from_secs_f64(number as f64 / rate).unwrap_or(Duration::MAX)
}

pub(crate) fn parse_positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&value: &f64| value > 0.0 && value.is_finite())
        .ok_or("give a number above 0")
}
