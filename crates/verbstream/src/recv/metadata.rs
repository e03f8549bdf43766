//! What a transport knows about a message besides its payload.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use super::peer::PeerId;
use super::replies::Replies;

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
    pub(crate) replies: Arc<Replies>,
}
