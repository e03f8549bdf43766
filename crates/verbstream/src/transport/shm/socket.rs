//! The Unix socket of a connection, and what the kernel passes with its bytes.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::c_int;
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, sockopt};
use tokio::net::UnixStream;

use crate::PeerCred;

/// From Linux 6.5. Neither libc nor rustix has it.
const SCM_PIDFD: c_int = 4;
/// Room for the kernel's most descriptors in one message, 253, and for who sent it. The kernel would
/// close any that did not fit on our thread.
const ANCILLARY_WORDS: usize = 144;

/// A socket whose closing never blocks, whatever descriptors wait in it unread.
#[derive(Debug)]
pub(super) struct Socket(Option<UnixStream>);

/// The outcome of one read.
#[derive(Debug, Default)]
pub(super) struct Received {
    pub(super) len: usize,
    pub(super) descriptors: Descriptors,
    /// Descriptors were lost, since this process may open no more.
    pub(super) truncated: bool,
    /// The sending process, while [`identify_senders`] is on.
    pub(super) sender: Option<PeerCred>,
    /// The same process, from kernels that can pass it.
    pub(super) pidfd: Option<Result<OwnedFd, Errno>>,
}

/// Descriptors that a peer has passed. Even closing one can block, as with a socket that lingers or a
/// file on FUSE, so those that nobody takes out are closed on another thread.
#[derive(Debug, Default)]
pub(super) struct Descriptors(pub(super) Vec<OwnedFd>);

impl Drop for Descriptors {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            close_elsewhere(std::mem::take(&mut self.0));
        }
    }
}

impl Descriptors {
    /// Takes them if there are any, and all are memory files or pipes. The checks do not ask a file's own file system.
    pub(super) fn take_harmless(&mut self) -> Option<Vec<OwnedFd>> {
        let is_harmless = |file| {
            rustix::fs::fcntl_get_seals(file).is_ok()
                || rustix::pipe::fcntl_getpipe_size(file).is_ok()
        };
        (!self.0.is_empty() && self.0.iter().all(is_harmless)).then(|| std::mem::take(&mut self.0))
    }
}

/// Drops `descriptors` on a new thread. Not one of Tokio's, whose shutdown would wait for it.
fn close_elsewhere(descriptors: impl Send + 'static) {
    let thread = std::thread::Builder::new().name("verbstream-close".into()).stack_size(64 << 10);
    // With no thread to be had, they are closed here after all.
    let _ = thread.spawn(move || drop(descriptors));
}

impl Socket {
    pub(super) fn new(stream: UnixStream) -> Self {
        // A read would otherwise drop an urgent byte, and close its descriptors.
        let _ = sockopt::set_socket_oobinline(&stream, true);
        Self(Some(stream))
    }

    /// Reads without waiting.
    pub(super) fn receive(&self, spaces: &mut [IoSliceMut<'_>]) -> io::Result<Received> {
        let mut ancillary = [0u64; ANCILLARY_WORDS];

        // SAFETY: all zeros are a header with no buffers.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        (header.msg_iov, header.msg_iovlen) = (spaces.as_mut_ptr().cast(), spaces.len() as _);
        header.msg_control = ancillary.as_mut_ptr().cast();
        header.msg_controllen = size_of_val(&ancillary) as _;
        let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
        // SAFETY: the header points at live buffers, with their lengths, and an `IoSliceMut` is an `iovec`.
        let len = unsafe { libc::recvmsg(self.as_raw_fd(), &raw mut header, flags) };
        let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
        let truncated = header.msg_flags & libc::MSG_CTRUNC != 0;
        let mut received = Received { len, truncated, ..Received::default() };
        // SAFETY: the kernel wrote whole, aligned messages. The three kinds hold only integers, and
        // each descriptor among them is new, so it has no other owner.
        unsafe {
            let mut next = libc::CMSG_FIRSTHDR(&raw const header);
            while !next.is_null() {
                let count = (next.read().cmsg_len - libc::CMSG_LEN(0) as SocketLen) / 4;
                let values = libc::CMSG_DATA(next).cast::<c_int>();
                match (next.read().cmsg_type, std::slice::from_raw_parts(values, count as _)) {
                    (libc::SCM_RIGHTS, all) => received
                        .descriptors
                        .0
                        .extend(all.iter().map(|&fd| OwnedFd::from_raw_fd(fd))),
                    (libc::SCM_CREDENTIALS, &[pid, uid, gid]) => {
                        let (uid, gid) = (uid.cast_unsigned(), gid.cast_unsigned());
                        received.sender = Some(PeerCred { uid, gid, pid });
                    }
                    (SCM_PIDFD, &[fd]) if fd >= 0 => {
                        received.pidfd = Some(Ok(OwnedFd::from_raw_fd(fd)))
                    }
                    (SCM_PIDFD, &[error]) => {
                        received.pidfd = Some(Err(Errno::from_raw_os_error(-error)))
                    }
                    _ => {}
                }
                next = libc::CMSG_NXTHDR(&raw const header, next);
            }
        }
        Ok(received)
    }

    /// The kernel memory of what we have sent and the peer has not read.
    pub(super) fn unread_by_peer(&self) -> io::Result<usize> {
        let mut bytes: c_int = 0;
        // SAFETY: this request writes one integer.
        match unsafe { libc::ioctl(self.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) } {
            0 => Ok(bytes as usize),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// The type of `cmsg_len`.
#[cfg(target_env = "musl")]
type SocketLen = libc::socklen_t;
#[cfg(not(target_env = "musl"))]
type SocketLen = usize;

impl Deref for Socket {
    type Target = UnixStream;

    fn deref(&self) -> &UnixStream {
        self.0.as_ref().expect("it is taken only by `drop`")
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // First, so that nothing comes after the count.
        let _ = rustix::net::shutdown(&*self, Shutdown::Both);
        if rustix::io::ioctl_fionread(&*self) != Ok(0) {
            close_elsewhere(self.0.take().map(UnixStream::into_std));
        }
    }
}

/// Writes without waiting, and passes `descriptors`, of which there are at most three.
pub(super) fn send_with_descriptors(
    socket: impl AsFd,
    slices: &[IoSlice<'_>],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    Ok(rustix::net::sendmsg(socket, slices, &mut ancillary, flags)?)
}

/// Has the kernel say which process sent each message, as far as it can. Accepted sockets inherit it.
pub(super) fn identify_senders(socket: impl AsFd, on: bool) {
    let _ = sockopt::set_socket_passcred(&socket, on);
    let (socket, on) = (socket.as_fd().as_raw_fd(), c_int::from(on));
    let (value, len) = ((&raw const on).cast(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the option is an integer, which is only read.
    unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_PASSPIDFD, value, len) };
}
