//! What a `udp://` queue says about itself.

use std::fmt;
use std::net::SocketAddr;

/// The way that UDP packets reach a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum UdpPath {
    /// The card writes frames into the slots, through a raw-packet queue pair.
    Verbs,
    /// The kernel's sockets, many packets to a system call.
    Kernel,
}

impl fmt::Display for UdpPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Verbs => "verbs",
            Self::Kernel => "kernel",
        })
    }
}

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

    /// The addresses and groups, in the order given, with the ports that were picked.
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
