//! What a transport knows about a message besides its payload.

use std::net::SocketAddr;
use std::time::SystemTime;

use super::peer::Peer;

/// Shared by the messages of a run, and by the owned messages made from them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata {
    pub(crate) peer: Option<Peer>,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) destination: Option<SocketAddr>,
    pub(crate) timestamp: Option<SystemTime>,
    pub(crate) immediate: Option<u32>,
}
