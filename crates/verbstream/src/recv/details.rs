//! What a transport knows about a message besides its payload.

use std::net::SocketAddr;
use std::time::SystemTime;

/// Shared by the messages of a run, and by the owned messages made from them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Details {
    pub(crate) source: Option<SocketAddr>,
    pub(crate) destination: Option<SocketAddr>,
    pub(crate) timestamp: Option<SystemTime>,
    pub(crate) immediate: Option<u32>,
}
