//! The network interface that the settings choose.

use std::net::SocketAddr;

use verbstream_udp::socket::Interface;

use crate::{Config, Error, ErrorKind, Result};

/// The interface that was chosen for `address`: by name or, for a group, by its own address.
pub(super) fn chosen_interface(config: &Config, address: SocketAddr) -> Result<Option<Interface>> {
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
