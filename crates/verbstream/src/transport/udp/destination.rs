//! One address or group that a queue receives for.

use std::net::{IpAddr, SocketAddr};

use verbstream_udp::socket::{Interface, RecvSocket};

use super::errors::socket_error;
use super::interface::chosen_interface;
use crate::addr::{HostPort, Target};
use crate::{Config, Result};

/// One address or group of a queue. Either path keeps its socket, which holds the port and the
/// membership.
pub(super) struct Destination {
    pub(super) socket: RecvSocket,
    /// The only sender that a group is joined for.
    pub(super) source: Option<IpAddr>,
    /// The one that the user chose, if any.
    pub(super) interface: Option<Interface>,
}

impl Destination {
    /// This blocks.
    pub(super) fn bind(
        config: &Config,
        address: SocketAddr,
        source: Option<IpAddr>,
    ) -> Result<Self> {
        let interface = chosen_interface(config, address)?;
        let doing = if address.ip().is_multicast() { "cannot join" } else { "cannot bind" };
        let socket = RecvSocket::bind(address, source, interface.as_ref(), config.udp.buffer())
            .map_err(|error| socket_error(doing, error, interface.as_ref()))?;
        Ok(Self { socket, source, interface })
    }

    pub(super) fn target(&self) -> Target {
        Target { endpoint: HostPort::Ip(self.socket.local_addr()), source: self.source }
    }
}
