//! Many peers in one queue, above the transports.
//!
//! Each peer is a whole connection with a pre-fetch buffer of its own. The queue's source moves runs
//! on from the peers that are busy, and leaves the others armed, so an idle peer costs nothing.

mod admission;
mod budget;
mod lookout;
mod member;
mod news;
mod peers;
mod source;
mod task;
mod tie;

pub(crate) use admission::{Admission, Fitting, Ticket};
pub(crate) use lookout::Watch;
pub(crate) use member::Peer;
pub use peers::{PeerEvent, PeerId, Peers};
pub(crate) use task::start;
pub(crate) use tie::Tie;
