//! The errors of sockets, with their remedies.

use std::io;

use rustix::io::Errno;

use crate::{Error, ErrorKind};

/// A socket call failed while we were `doing` something.
pub(super) fn socket_error(doing: &str, error: io::Error) -> Error {
    let remedy = match Errno::from_io_error(&error) {
        Some(Errno::ADDRNOTAVAIL) => "use an address of this machine; `ip address` lists them",
        Some(Errno::NODEV | Errno::NETUNREACH | Errno::HOSTUNREACH) => {
            "check the route, or name an interface with `Config::interface`"
        }
        Some(Errno::INVAL) => "a link-local address or group needs `Config::interface`",
        Some(Errno::AFNOSUPPORT) => "enable IPv6, or use IPv4",
        _ => return Error::io(doing, error),
    };
    Error::new(ErrorKind::InvalidAddress, format_args!("{doing}: {error}; {remedy}"))
        .caused_by(error)
}
