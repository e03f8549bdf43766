//! Descriptors that a peer has passed. Even closing one can block, as with a socket that lingers
//! or a file on FUSE, so only a memfd or an eventfd is closed on the caller's thread.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{fs, thread};

/// For threads that only make one system call.
pub(super) const STACK_SIZE: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Memory,
    Eventfd,
    Other,
    /// It is not memory, and without `/proc` no more can be told.
    Unknown,
}

/// A descriptor of the peer's choice.
#[derive(Debug)]
pub(super) struct Foreign {
    /// `None` only while it is dropped.
    descriptor: Option<OwnedFd>,
    pub(super) kind: Kind,
}

impl Foreign {
    /// Neither check asks the file's own file system, as `fstat` would.
    pub(super) fn new(descriptor: OwnedFd) -> Self {
        let kind = if rustix::fs::fcntl_get_seals(&descriptor).is_ok() {
            Kind::Memory
        } else {
            match fs::read_link(format!("/proc/thread-self/fd/{}", descriptor.as_raw_fd())) {
                Ok(name) if name.as_os_str() == "anon_inode:[eventfd]" => Kind::Eventfd,
                Ok(_) => Kind::Other,
                Err(_) => Kind::Unknown,
            }
        };
        Self { descriptor: Some(descriptor), kind }
    }
}

impl AsFd for Foreign {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_ref().expect("it is taken only by `drop`").as_fd()
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        if !matches!(self.kind, Kind::Memory | Kind::Eventfd) {
            close_elsewhere(self.descriptor.take());
        }
    }
}

/// Drops `descriptors` on a new thread. Not one of Tokio's, whose shutdown would wait for it.
pub(super) fn close_elsewhere(descriptors: impl Send + 'static) {
    let thread = thread::Builder::new().name("verbstream-close".into()).stack_size(STACK_SIZE);
    // With no thread to be had, they are closed here after all.
    let _ = thread.spawn(move || drop(descriptors));
}
