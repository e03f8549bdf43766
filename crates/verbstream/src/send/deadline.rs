//! The bound on a shutdown.

use std::time::Duration;

use tokio::time::Instant;

use super::Outbox;
use crate::Error;

/// Kept by a driver, so that the deadline holds for a shutdown that nobody awaits.
pub(crate) struct CloseDeadline {
    pub(crate) limit: Duration,
    at: Option<Instant>,
}

impl CloseDeadline {
    pub(crate) fn new(limit: Duration) -> Self {
        Self { limit, at: None }
    }

    pub(crate) fn has_started(&self) -> bool {
        self.at.is_some()
    }

    pub(crate) fn restart(&mut self) {
        self.at = Some(Instant::now() + self.limit);
    }

    /// Never ready unless a shutdown is under way when it is called.
    pub(crate) async fn expired(&mut self, outbox: &Outbox) -> Error {
        if outbox.is_closing() {
            tokio::time::sleep_until(*self.at.get_or_insert_with(|| Instant::now() + self.limit))
                .await;
        }
        if self.at.is_none() || !outbox.is_closing() {
            std::future::pending::<()>().await;
        }
        Error::timed_out("the peer did not acknowledge the shutdown", self.limit, "close_timeout")
    }
}
