//! Faults that any use of a device can meet.

use std::io;

use verbstream_verbs::raw::PostError;

use crate::error::{Error, ErrorKind};

/// We post only what fits, so if a driver refuses that on a live connection, the fault is the device's.
#[cold]
pub(crate) fn post_error(error: PostError) -> Error {
    let Some(errno) = error.error.raw_os_error() else { return Error::verbs(error.into()) };
    let cause = io::Error::from_raw_os_error(errno);
    // siw's answer while its connection is going.
    if cause.kind() == io::ErrorKind::NotConnected {
        return Error::peer_lost(cause);
    }
    let text =
        format!("the device refused a post: {cause}; see `dmesg`, and then bind or connect again");
    Error::fatal(ErrorKind::Device, text)
}

pub(crate) fn device_removed() -> Error {
    Error::fatal(
        ErrorKind::Device,
        "the RDMA device was removed; restore it, and then bind or connect again",
    )
}
