//! `rdma://`: a reliable connection through rdma_cm.
//!
//! Writers fill send contexts in registered memory, and whoever finds the link idle posts what is
//! committed. One completion queue serves both directions, so any task that drains it advances all.

mod cm;
mod driver;
mod engine;
mod feed;
mod handshake;
mod hardware;
mod hub;
mod one_sided;
mod poster;
mod slots;
mod source;
mod wire;

pub(crate) use cm::{Channel, Cm};
pub(crate) use driver::Events;
pub(crate) use feed::MAX_SEND_MEMORY;
pub(crate) use handshake::{RETRY_FOR_EVER, ack_timeout, connect, listen, rdma_addr};
pub(crate) use hardware::register;
pub(crate) use hub::{Hubs, MAX_PEERS};
pub(crate) use one_sided::{Granted, Port, Registration, Work};

use crate::{Error, ErrorKind};

pub(crate) fn verbs_error(error: verbstream_verbs::Error) -> Error {
    use verbstream_verbs::ErrorKind as Verbs;
    let kind = match error.kind() {
        Verbs::LibraryMissing => ErrorKind::LibraryMissing,
        Verbs::NoDevice => ErrorKind::NoDevice,
        Verbs::LockedMemory => ErrorKind::LockedMemory,
        Verbs::PermissionDenied => ErrorKind::PermissionDenied,
        Verbs::AddressInUse => ErrorKind::AddrInUse,
        Verbs::AddressNotAvailable => ErrorKind::InvalidAddress,
        Verbs::Unsupported => ErrorKind::Unsupported,
        Verbs::InvalidInput => ErrorKind::InvalidInput,
        Verbs::ConnectionRefused => ErrorKind::ConnectionRefused,
        Verbs::Unreachable => ErrorKind::TimedOut,
        Verbs::QueuePairFailed => return Error::peer_lost(error),
        Verbs::DeviceFailed => ErrorKind::Device,
        _ => ErrorKind::Io,
    };
    Error::new(kind, error)
}

pub(crate) fn device_removed() -> Error {
    Error::fatal(
        ErrorKind::Device,
        "the RDMA device was removed; restore it, and then bind or connect again",
    )
}
