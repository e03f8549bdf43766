//! The errors of sockets, with their remedies.

use std::io;

use rustix::io::Errno;
use verbstream_udp::socket::Interface;

use super::interface::obstacle;
use crate::{Error, ErrorKind};

/// A socket call failed while we were `doing` something, on `interface` if one was chosen.
pub(super) fn socket_error(doing: &str, error: io::Error, interface: Option<&Interface>) -> Error {
    let obstacle = interface.and_then(|interface| obstacle(interface, interface.state().ok()?));
    let remedy = match Errno::from_io_error(&error) {
        Some(
            Errno::ADDRNOTAVAIL
            | Errno::NODEV
            | Errno::NXIO
            | Errno::NETDOWN
            | Errno::NETUNREACH
            | Errno::HOSTUNREACH
            | Errno::INVAL,
        ) if obstacle.is_some() => obstacle.as_deref().unwrap_or_default(),
        Some(Errno::ADDRNOTAVAIL) => "use an address of this machine; `ip address` lists them",
        Some(Errno::NODEV | Errno::NETUNREACH | Errno::HOSTUNREACH) => {
            "check the route, or name an interface with `Config::interface`"
        }
        Some(Errno::INVAL) => {
            "a link-local address or group needs its interface, as in [fe80::1%eth0]:7148, or \
             `Config::interface`"
        }
        Some(Errno::AFNOSUPPORT) => "enable IPv6, or use IPv4",
        _ => return Error::io(doing, error),
    };
    Error::new(ErrorKind::InvalidAddress, format_args!("{doing}: {error}; {remedy}"))
        .caused_by(error)
}
