//! Reads and writes of a socket that never wait.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags};

use crate::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug)]
pub(super) struct Received {
    pub(super) len: usize,
    /// Nothing more was to be had, so whatever comes now will notify.
    pub(super) is_all: bool,
}

#[inline]
pub(super) fn receive(socket: BorrowedFd<'_>, spaces: &mut [IoSliceMut<'_>]) -> Result<Received> {
    let room: usize = spaces.iter().map(|space| space.len()).sum();
    let received = match spaces {
        [space] => net::recv(socket, &mut **space, RecvFlags::DONTWAIT).map(|(len, _)| len),
        _ => net::recvmsg(socket, spaces, &mut RecvAncillaryBuffer::default(), RecvFlags::DONTWAIT)
            .map(|it| it.bytes),
    };
    match received {
        Ok(0) => Err(hung_up()),
        Ok(len) => Ok(Received { len, is_all: len < room }),
        Err(Errno::AGAIN) => Ok(Received { len: 0, is_all: true }),
        Err(error) => Err(broken(error)),
    }
}

/// Whether the peer has hung up, and all that it sent has been read.
#[cfg(feature = "tls")]
pub(super) fn has_ended(socket: BorrowedFd<'_>) -> bool {
    matches!(net::recv(socket, &mut [0; 1], RecvFlags::DONTWAIT | RecvFlags::PEEK), Ok((0, _)))
}

/// Says how many bytes the socket has taken.
#[inline]
pub(super) fn send(socket: BorrowedFd<'_>, slices: &[IoSlice<'_>]) -> Result<usize> {
    const FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);
    let written = match slices {
        [slice] => net::send(socket, slice, FLAGS),
        _ => net::sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), FLAGS),
    };
    written.or_else(|error| if error == Errno::AGAIN { Ok(0) } else { Err(broken(error)) })
}

#[cold]
pub(super) fn hung_up() -> Error {
    Error::peer_lost("it disconnected, or its process died")
}

#[cold]
fn broken(error: Errno) -> Error {
    let error = io::Error::from(error);
    if error.kind() == io::ErrorKind::TimedOut {
        let text = "the kernel gave up on a link that did not answer; check that the peer runs and \
                    can be reached, or raise `Config::link_timeout`";
        return Error::fatal(ErrorKind::TimedOut, text).caused_by(error);
    }
    Error::peer_lost(&error).caused_by(error)
}
