//! What a transport knows about a message besides its payload.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::membership::Membership;
use super::peer::PeerId;
use super::replies::Replies;
use crate::SendQueue;

/// Shared by the messages of a run, and by the owned messages made from them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata {
    pub(crate) peer: Option<Peer>,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) destination: Option<SocketAddr>,
    pub(crate) timestamp: Option<SystemTime>,
    pub(crate) immediate: Option<u32>,
}

/// Who sent a run, in a queue of many peers.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    pub(crate) id: PeerId,
    /// Its place among the members, which it keeps while the queue holds any run of its.
    pub(crate) index: usize,
    pub(super) reply_to: SendQueue,
    pub(super) replies: Arc<Replies>,
}

impl Peer {
    pub(crate) fn new(
        id: PeerId,
        index: usize,
        reply_to: SendQueue,
        membership: Arc<Membership>,
    ) -> Self {
        Self { id, index, reply_to, replies: Arc::new(Replies::new(membership)) }
    }
}
