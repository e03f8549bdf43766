//! What a publisher does about a slow subscriber.

use std::time::Duration;

/// What happens once a subscriber is a [window](crate::Config::queue_depth) behind its
/// [publisher](crate::Listener::into_send_queue).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lag {
    /// The publisher waits, and nothing is lost.
    #[default]
    Wait,
    /// The subscriber loses the oldest messages that are not yet on their way to it, so it always ends with the
    /// newest. [`Drops::lagged`](crate::Drops::lagged) counts them.
    Skip,
    /// The publisher waits so long for it to read, and then aborts it with a reason.
    Evict(Duration),
}
