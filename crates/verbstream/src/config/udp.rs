//! The settings of `udp://`.

use std::fmt;

use super::check::check;
use crate::error::Result;

const DEFAULT_SLOTS: usize = 8192;
const MAX_SLOTS: usize = 1 << 20;
/// The payload of any jumbo frame.
const DEFAULT_SLOT_SIZE: usize = 9000;
/// Of the default slots, about what packets of 1,472 bytes fill. A guess.
const DEFAULT_SOCKET_BUFFER: usize = 8 << 20;
/// The kernel doubles it, into an `int`.
const MAX_SOCKET_BUFFER: usize = (1 << 30) - 1;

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

#[derive(Clone, Debug)]
pub(crate) struct UdpSettings {
    /// If it was set, since the verbs path may lower the default to fit locked memory.
    pub(crate) slots: Option<usize>,
    pub(crate) slot_size: usize,
    pub(crate) path: Option<UdpPath>,
    pub(crate) interface: Option<String>,
    pub(crate) socket_buffer: Option<usize>,
    pub(crate) offload: bool,
    pub(crate) multicast_hops: u8,
    pub(crate) packets_per_second: Option<u64>,
    pub(crate) bytes_per_second: Option<u64>,
}

impl UdpSettings {
    pub(crate) fn new() -> Self {
        Self {
            slots: None,
            slot_size: DEFAULT_SLOT_SIZE,
            path: None,
            interface: None,
            socket_buffer: None,
            offload: true,
            multicast_hops: 1,
            packets_per_second: None,
            bytes_per_second: None,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        check("slots", self.slot_count(), 1..=MAX_SLOTS)?;
        check("slot_size", self.slot_size, 1..=u16::MAX.into())?;
        check("socket_buffer", self.buffer(), 1..=MAX_SOCKET_BUFFER)?;
        check("packets_per_second", self.packets_per_second.unwrap_or(1), 1..=u64::MAX)?;
        check("bytes_per_second", self.bytes_per_second.unwrap_or(1), 1..=u64::MAX)
    }

    pub(crate) fn slot_count(&self) -> usize {
        self.slots.unwrap_or(DEFAULT_SLOTS)
    }

    /// The socket buffer to ask for.
    pub(crate) fn buffer(&self) -> usize {
        self.socket_buffer.unwrap_or(DEFAULT_SOCKET_BUFFER)
    }
}
