//! The two eventfds of a connection. The peer has both open, so it can fill them, drain them and
//! make them blocking. We therefore never read or write one on a caller's thread.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::{io, thread};

use rustix::event::{EventfdFlags, eventfd};
use rustix::net::Shutdown;
use tokio::io::unix::AsyncFd;

use super::aio::Aio;
use super::foreign::{Foreign, STACK_SIZE};
use crate::{Error, Result};

/// The eventfd that our receiver sleeps on.
#[derive(Debug)]
pub(super) struct Wakeups(AsyncFd<Arc<OwnedFd>>);

impl Wakeups {
    pub(super) fn new() -> Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let eventfd = eventfd.map_err(|error| Error::io("cannot make an eventfd", error))?;
        // SAFETY: an `OwnedFd` stays open and the same for as long as the `AsyncFd` shares it.
        let registered = unsafe { AsyncFd::register(Arc::new(eventfd)) };
        registered.map(Self).map_err(|error| Error::io("cannot wait on an eventfd", error))
    }

    pub(super) fn descriptor(&self) -> &Arc<OwnedFd> {
        self.0.get_ref()
    }

    /// Consumes an edge of either kind: epoll drops one that is no longer true when it is collected,
    /// and an eventfd that was drained by then is writable in place of readable.
    pub(super) fn poll(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let readable = self.0.poll_read_ready(cx)?.map(|mut edge| edge.clear_ready());
        let writable = self.0.poll_write_ready(cx)?.map(|mut edge| edge.clear_ready());
        if readable.is_ready() { readable.map(Ok) } else { writable.map(Ok) }
    }
}

/// The eventfd that the peer's receiver sleeps on.
#[derive(Debug)]
pub(super) struct PeerWaker {
    eventfd: Arc<Foreign>,
    aio: Option<Aio>,
    /// Where the system refuses AIO, a thread of this connection's own writes, and may block.
    writer: OnceLock<Option<SyncSender<()>>>,
}

impl PeerWaker {
    pub(super) fn new(eventfd: Foreign) -> Self {
        let aio = Aio::get().inspect_err(|error| tracing::debug!(%error, "no AIO")).ok();
        Self { eventfd: Arc::new(eventfd), aio, writer: OnceLock::new() }
    }

    /// Never blocks. If the peer cannot be woken at all, the connection's `socket` is shut down.
    pub(super) fn wake(&self, socket: BorrowedFd<'_>) {
        if self.aio.is_some_and(|aio| aio.signal(self.eventfd.as_fd(), socket).is_ok()) {
            return;
        }
        match self.writer.get_or_init(|| self.start_writer()) {
            // If the control_socket is full, a write is still to come.
            Some(writer) => _ = writer.try_send(()),
            None => _ = rustix::net::shutdown(socket, Shutdown::Both),
        }
    }

    #[cold]
    fn start_writer(&self) -> Option<SyncSender<()>> {
        let ((writer, requests), eventfd) = (mpsc::sync_channel(1), self.eventfd.clone());
        let write = move || {
            for () in requests {
                let _ =
                    rustix::io::retry_on_intr(|| rustix::io::write(&eventfd, &1u64.to_ne_bytes()));
            }
        };
        let thread = thread::Builder::new().name("verbstream-wake".into()).stack_size(STACK_SIZE);
        let failed = |error: &io::Error| {
            tracing::warn!(%error, "cannot wake the peer; raise `fs.aio-max-nr` or `ulimit -u`");
        };
        thread.spawn(write).inspect_err(failed).ok().map(|_| writer)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn blocking_eventfd() -> (OwnedFd, PeerWaker) {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        (eventfd.try_clone().unwrap(), PeerWaker::new(Foreign::new(eventfd)))
    }

    fn take_count(eventfd: &OwnedFd) -> u64 {
        let mut count = [0; 8];
        rustix::io::read(eventfd, &mut count).unwrap();
        u64::from_ne_bytes(count)
    }

    #[test]
    fn many_more_wake_ups_than_the_aio_ring_holds_need_no_thread() {
        let ((eventfd, waker), (socket, _)) = (blocking_eventfd(), UnixStream::pair().unwrap());
        (0..10_000).for_each(|_| waker.wake(socket.as_fd()));
        assert!(waker.writer.get().is_none());
        assert_eq!(take_count(&eventfd), 10_000);
    }

    #[test]
    fn without_aio_a_full_eventfd_blocks_no_caller_and_the_wake_up_follows() {
        let ((eventfd, waker), (socket, _)) = (blocking_eventfd(), UnixStream::pair().unwrap());
        let waker = PeerWaker { aio: None, ..waker };
        rustix::io::write(&eventfd, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        (0..100).for_each(|_| waker.wake(socket.as_fd()));
        assert_eq!(take_count(&eventfd), u64::MAX - 1);
        assert!((1..=2).contains(&take_count(&eventfd)));
    }
}
