//! How long something has gone without progress.

use std::time::Duration;

use tokio::time::Instant;

/// A count of progress, and since when it has stood there.
#[derive(Debug, Default)]
pub(crate) struct Stall(Option<(u64, Instant)>);

impl Stall {
    /// Whether `progress` has risen by less than `least` for `limit`. With `None` the wait is not
    /// its fault, and the time starts again.
    pub(crate) fn has_lasted(
        &mut self,
        progress: Option<u64>,
        least: u64,
        limit: Duration,
    ) -> bool {
        self.0.take_if(|(mark, _)| progress.is_none_or(|progress| progress >= *mark + least));
        progress.is_some_and(|progress| {
            self.0.get_or_insert((progress, Instant::now())).1.elapsed() >= limit
        })
    }
}
