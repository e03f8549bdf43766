//! The peers of a listener that has become one queue, whether it receives from them or publishes to them.

mod events;
mod membership;
mod roster;

pub use events::{PeerEvent, PeerStats};
pub(crate) use membership::Membership;
pub use roster::Peers;
