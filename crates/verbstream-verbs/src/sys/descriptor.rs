//! What the three kinds of event descriptor have in common.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::error::{Error, Result, errno};

pub(crate) fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    let mut enable: c_int = 1;
    // SAFETY: the descriptor is open, and FIONBIO reads one int.
    match unsafe { libc::ioctl(fd.as_raw_fd(), libc::FIONBIO, &raw mut enable) } {
        0 => Ok(()),
        _ => Err(Error::os("make a descriptor non-blocking", errno())),
    }
}

/// Calls one of the libraries' event getters, and says whether it gave an event.
pub(crate) fn take_event(action: &str, mut get: impl FnMut() -> c_int) -> Result<bool> {
    while get() != 0 {
        match errno() {
            libc::EINTR => {}
            libc::EAGAIN => return Ok(false),
            errno => return Err(Error::os(action, errno)),
        }
    }
    Ok(true)
}
