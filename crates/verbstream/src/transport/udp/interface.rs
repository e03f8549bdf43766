//! The network interface that the settings choose.

use std::net::SocketAddr;

use verbstream_udp::socket::{Interface, LinkState};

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

/// What keeps `interface` from carrying packets, and the remedy.
pub(super) fn obstacle(interface: &Interface, state: LinkState) -> Option<String> {
    let name = interface.name();
    match state {
        LinkState::Down => {
            Some(format!("the interface {name} is down; bring it up with `ip link set {name} up`"))
        }
        LinkState::NoCarrier => {
            Some(format!("the link of the interface {name} is down; check its cable and its peer"))
        }
        LinkState::Removed => {
            Some(format!("the interface {name} was removed; start again once it is back"))
        }
        _ => None,
    }
}

/// An interface that is down may yet come up, so this is no error.
pub(super) fn warn_unless_up(interface: &Interface, state: LinkState) {
    if let Some(obstacle) = obstacle(interface, state) {
        tracing::warn!(target: "verbstream::udp", "{obstacle}");
    }
}
