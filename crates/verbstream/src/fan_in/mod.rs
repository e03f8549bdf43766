//! Many peers in one queue, above the transports.
//!
//! Each peer is a whole connection with a pre-fetch buffer of its own. The queue's source moves runs
//! on from the peers that are busy, and leaves the others armed, so an idle peer costs nothing.

mod budget;
mod idle_peers;
mod mailbox;
mod member;
mod peers;
mod source;
mod task;

pub use peers::{PeerEvent, Peers};
