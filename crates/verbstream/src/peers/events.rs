//! What a queue reports of its peers.

use crate::{Addr, Error, PeerId, SendStats};

/// A change in a queue's peers.
///
/// Each peer has one `Joined`, queued before its first message, and then one `Left` or `Failed`,
/// queued once the batch with its last message has gone back. It may still be answered after that.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PeerEvent {
    /// A peer has connected.
    #[non_exhaustive]
    Joined {
        /// Who.
        peer: PeerId,
        /// Its address, over RDMA and TCP.
        addr: Option<Addr>,
    },
    /// A peer has finished sending, a subscriber has dropped its receiver or reached the end, or either was
    /// [disconnected](crate::Peers::disconnect) or [aborted](crate::Peers::abort).
    #[non_exhaustive]
    Left {
        /// Who.
        peer: PeerId,
    },
    /// A peer has died, aborted, broken the protocol or dropped its sender without finishing, its link
    /// has failed, or an answer could not be given to it.
    #[non_exhaustive]
    Failed {
        /// Who.
        peer: PeerId,
        /// Why.
        error: Error,
    },
    /// This end did not take a peer: for want of a place or of locked memory, for its TLS, or since
    /// [`Config::admit`](crate::Config::admit) said no.
    #[non_exhaustive]
    Refused {
        /// Why.
        error: Error,
    },
    /// Events were read too slowly, and the oldest were dropped.
    #[non_exhaustive]
    Missed {
        /// How many.
        events: u64,
    },
}

/// Running totals of one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerStats {
    /// Its messages that have reached the pre-fetch buffer, whether or not they were read.
    pub messages: u64,
    /// Their payload bytes.
    pub bytes: u64,
    /// Whether it is paused, by [`Peers::pause`](crate::Peers::pause) or until its [replies](crate::Message::reply) leave.
    pub paused: bool,
    /// What was sent to it. A subscriber that reads its feed in place is sent nothing.
    pub sent: SendStats,
}
