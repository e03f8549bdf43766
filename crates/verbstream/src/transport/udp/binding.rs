//! What a `udp://` queue says about itself.

use std::fmt;
use std::net::SocketAddr;

use crate::RecvQueue;
use crate::config::UdpPath;

/// How a `udp://` queue receives; see [`RecvQueue::udp`](crate::RecvQueue::udp).
#[derive(Clone, Debug)]
pub struct UdpBinding {
    pub(super) path: UdpPath,
    pub(super) reason: String,
    pub(super) destinations: Vec<SocketAddr>,
    pub(super) socket_buffer: Option<usize>,
}

impl UdpBinding {
    /// The path in use.
    pub fn path(&self) -> UdpPath {
        self.path
    }

    /// Why that path is in use, for people to read.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// The addresses and groups, in the order given, with the ports that were picked. The further
    /// addresses of host names follow them.
    pub fn destinations(&self) -> &[SocketAddr] {
        &self.destinations
    }

    /// On the kernel path, how much of [`Config::socket_buffer`](crate::Config::socket_buffer)
    /// each socket was granted.
    pub fn socket_buffer(&self) -> Option<usize> {
        self.socket_buffer
    }
}

impl fmt::Display for UdpBinding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} path: {}", self.path, self.reason)
    }
}

impl RecvQueue {
    /// The path that a `udp://` queue uses and why, and its destinations.
    pub fn udp(&self) -> Option<&UdpBinding> {
        self.extension.as_ref()?.downcast_ref()
    }
}
