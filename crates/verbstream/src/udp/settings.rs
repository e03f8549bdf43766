//! The settings of `udp://`, and their setters.

use std::net::SocketAddr;

use verbstream_udp::socket::Interface;

use super::UdpPath;
use crate::config::check;
use crate::{Config, Error, ErrorKind, Result};

pub(super) const DEFAULT_SLOTS: usize = 8192;
const MAX_SLOTS: usize = 1 << 20;
/// The payload of any jumbo frame.
const DEFAULT_SLOT_SIZE: usize = 9000;
/// Of the default slots, about what packets of 1,472 bytes fill. A guess.
const DEFAULT_SOCKET_BUFFER: usize = 8 << 20;
/// The kernel doubles it, into an `int`.
const MAX_SOCKET_BUFFER: usize = (1 << 30) - 1;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// If it was set, since the verbs path may lower the default to fit locked memory.
    pub(super) slots: Option<usize>,
    pub(super) slot_size: usize,
    pub(super) path: Option<UdpPath>,
    interface: Option<String>,
    pub(super) socket_buffer: Option<usize>,
    pub(super) offload: bool,
    pub(super) multicast_hops: u8,
    pub(super) packets_per_second: Option<u64>,
    pub(super) bytes_per_second: Option<u64>,
}

impl Settings {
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
        check("slots", self.slots.unwrap_or(DEFAULT_SLOTS), 1..=MAX_SLOTS)?;
        check("slot_size", self.slot_size, 1..=u16::MAX.into())?;
        check("socket_buffer", self.buffer(), 1..=MAX_SOCKET_BUFFER)?;
        check("packets_per_second", self.packets_per_second.unwrap_or(1), 1..=u64::MAX)?;
        check("bytes_per_second", self.bytes_per_second.unwrap_or(1), 1..=u64::MAX)
    }

    /// The socket buffer to ask for.
    pub(super) fn buffer(&self) -> usize {
        self.socket_buffer.unwrap_or(DEFAULT_SOCKET_BUFFER)
    }
}

/// The interface that was chosen for `address`: by name or, for a group, by its own address.
pub(super) fn interface(config: &Config, address: SocketAddr) -> Result<Option<Interface>> {
    let local = config.local_addr.filter(|ip| address.ip().is_multicast() && !ip.is_unspecified());
    let (found, setting) = match (&config.udp.interface, local) {
        (Some(name), _) => (Interface::named(name), format!("`Config::interface` is {name:?}")),
        (None, Some(ip)) => (Interface::with_address(ip), format!("`Config::local_addr` is {ip}")),
        (None, None) => return Ok(None),
    };
    found.map(Some).map_err(|error| {
        let text =
            format!("{setting}, which finds no interface ({error}); `ip address` lists them");
        Error::new(ErrorKind::InvalidInput, text)
    })
}

/// The settings of `udp://`.
impl Config {
    /// How many slots a `udp://` receiver has: from 1 to 1,048,576, and by default 8,192, or on the
    /// verbs path as many of those as locked memory allows. They are allocated once.
    pub fn slots(mut self, count: usize) -> Self {
        self.udp.slots = Some(count);
        self
    }

    /// The longest payload that a `udp://` slot holds: 9,000 bytes by default, from 1 to 65,535.
    /// A longer packet is dropped, and counted as [too long](crate::Drops::too_long).
    pub fn slot_size(mut self, bytes: usize) -> Self {
        self.udp.slot_size = bytes;
        self
    }

    /// Insists on one path for a `udp://` receiver, so that binding fails if it cannot be had. By
    /// default the verbs path is tried, and then the kernel's.
    pub fn udp_path(mut self, path: UdpPath) -> Self {
        self.udp.path = Some(path);
        self
    }

    /// The network interface, such as `eth0`, that `udp://` receives on, joins groups on and sends
    /// through. By default [`local_addr`](Self::local_addr) decides for a group, and else the route.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.udp.interface = Some(name.into());
        self
    }

    /// The kernel's buffer for each `udp://` socket, which holds packets between receive calls:
    /// 8 MiB by default, and under 1 GiB. Without `CAP_NET_ADMIN` the kernel cuts it to
    /// `net.core.rmem_max`, or for a sender to `net.core.wmem_max`.
    pub fn socket_buffer(mut self, bytes: usize) -> Self {
        self.udp.socket_buffer = Some(bytes);
        self
    }

    /// Whether `udp://` packets of one length may cross the kernel joined (GSO and GRO). On by
    /// default. Packets that were joined share an arrival time, and count as one if they find no
    /// room.
    pub fn udp_offload(mut self, offload: bool) -> Self {
        self.udp.offload = offload;
        self
    }

    /// The time to live of what `udp://` sends to a group: 1 by default, which no router passes on.
    pub fn multicast_hops(mut self, hops: u8) -> Self {
        self.udp.multicast_hops = hops;
        self
    }

    /// Paces a `udp://` sender to this many packets a second, at least 1. It sends what is due about
    /// once a millisecond, and after a pause at most 4 ms' worth at once.
    pub fn packets_per_second(mut self, rate: u64) -> Self {
        self.udp.packets_per_second = Some(rate);
        self
    }

    /// Like [`packets_per_second`](Self::packets_per_second), in bytes of payload. If both are set,
    /// both hold.
    pub fn bytes_per_second(mut self, rate: u64) -> Self {
        self.udp.bytes_per_second = Some(rate);
        self
    }
}
