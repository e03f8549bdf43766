//! `rdma://`: a reliable connection through rdma_cm.
//!
//! Writers fill send contexts in registered memory, and whoever finds the link idle posts what is
//! committed. One completion queue serves both directions, so any task that drains it advances all.

mod cm;
mod dial;
mod driver;
mod engine;
mod feed;
mod handshake;
mod hardware;
mod hub;
mod listening;
mod one_sided;
mod poster;
mod prober;
mod removals;
mod slots;
mod source;
mod wire;

pub(crate) use cm::{Channel, Cm};
pub(crate) use dial::dial;
pub(crate) use driver::Events;
pub(crate) use feed::MAX_SEND_MEMORY;
pub(crate) use handshake::{RETRY_FOR_EVER, ack_timeout, connect, listen, rdma_addr, reject};
pub(crate) use hardware::register;
pub(crate) use hub::{Hubs, MAX_PEERS};
pub(crate) use one_sided::{Granted, Port, Registration, Work};

use std::io;

use verbstream_verbs::raw::PostError;

use crate::{Error, ErrorKind};

/// The largest page of a supported machine. Memory is locked in whole pages.
const MAX_PAGE_LEN: usize = 64 << 10;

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

/// We post only what fits, so if a driver refuses that on a live connection, the fault is the device's.
#[cold]
pub(crate) fn post_error(error: PostError) -> Error {
    let Some(errno) = error.error.raw_os_error() else { return verbs_error(error.into()) };
    let cause = io::Error::from_raw_os_error(errno);
    // siw's answer while its connection is going.
    if cause.kind() == io::ErrorKind::NotConnected {
        return Error::peer_lost(cause);
    }
    let text =
        format!("the device refused a post: {cause}; see `dmesg`, and then bind or connect again");
    Error::fatal(ErrorKind::Device, text)
}

/// Adds to an error about locked memory how much `who` takes, in regions of these lengths.
pub(crate) fn needing(error: Error, who: &str, regions: &[usize]) -> Error {
    if error.kind() != ErrorKind::LockedMemory {
        return error;
    }
    let pages = regions.iter().map(|len| len.div_ceil(MAX_PAGE_LEN));
    let total = pages.sum::<usize>().saturating_mul(MAX_PAGE_LEN);
    Error::new(error.kind(), format_args!("{who} needs {total} bytes of locked memory: {error}"))
}

pub(crate) fn device_removed() -> Error {
    Error::fatal(
        ErrorKind::Device,
        "the RDMA device was removed; restore it, and then bind or connect again",
    )
}
