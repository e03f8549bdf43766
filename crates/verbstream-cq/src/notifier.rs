//! Notifications that come through a descriptor.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Waits on a non-blocking descriptor, such as a completion channel, through Tokio's epoll.
#[derive(Debug)]
pub struct Notifier(AsyncFd<OwnedFd>);

impl Notifier {
    /// Registers `descriptor` with the current runtime. Pass a duplicate of one that a library
    /// owns, and drop the notifier first.
    ///
    /// # Errors
    ///
    /// Outside a Tokio runtime, or if epoll refuses the descriptor.
    pub fn new(descriptor: OwnedFd) -> io::Result<Self> {
        tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
        // SAFETY: an `OwnedFd` stays open and the same for as long as the `AsyncFd` owns it.
        Ok(Self(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?))
    }

    /// Once the descriptor is readable, calls `take_events` and returns what it gave.
    ///
    /// Readiness is edge-triggered, so `take_events` must read until the descriptor would block.
    /// Only the waker of the latest call is kept.
    pub fn poll_notified<R>(
        &self,
        cx: &mut Context<'_>,
        take_events: impl FnOnce() -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        let mut readiness = ready!(self.0.poll_read_ready(cx))?;
        let taken = take_events();
        readiness.clear_ready();
        Poll::Ready(taken)
    }

    /// Forgets the notifications so far. Read until the descriptor would block before you sleep.
    pub fn clear(&self) {
        let _ =
            self.0.try_io(Interest::READABLE, |_| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
