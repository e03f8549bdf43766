//! Many peers in one queue, above the transports.
//!
//! Each peer is a whole connection with a pre-fetch buffer of its own. The queue's source polls the
//! peers that are busy and leaves the others armed, so an idle peer costs nothing. It chooses among
//! their messages only as it hands them over, so that it can be fair, and can pause one.

mod budget;
mod events;
mod idle_peers;
mod mailbox;
mod member;
mod peers;
mod source;
mod task;
mod work_list;

pub use events::{PeerEvent, PeerStats};
pub use peers::Peers;
