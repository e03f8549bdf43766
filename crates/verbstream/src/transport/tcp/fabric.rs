//! A connected socket, as the fabric of a link.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::net::{Shutdown, shutdown};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use verbstream_cq::Signal;
use verbstream_proto::{Link, Tick};
use verbstream_verbs::Memory;

use super::inbound::Inbound;
use super::liveness::Liveness;
use super::outbound::{Outbound, SEND_DEPTH};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::link::{Completion, Fabric, Proof, Request, SlotKeeper, Traits};

/// A writer that never yields makes a system call for this many full packets. A guess.
const PACKETS_PER_WRITE: usize = 4;

pub(super) struct TcpFabric {
    socket: AsyncFd<Arc<OwnedFd>>,
    inbound: Inbound,
    outbound: Outbound,
    /// Notifies of what the socket cannot: a completion, or that there is room to wait for.
    signal: Signal,
    /// The socket was seen empty, and no notification has been consumed since.
    is_quiet: bool,
    liveness: Liveness,
    link_timeout: Duration,
}

impl TcpFabric {
    pub(super) fn new(socket: Arc<OwnedFd>, config: &Config) -> Result<Self> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        // SAFETY: an `OwnedFd` stays open and the same for as long as the `AsyncFd` shares it.
        let socket = unsafe { AsyncFd::register_with_interest(socket, interest) };
        Ok(Self {
            socket: socket.map_err(|error| Error::io("cannot wait on a socket", error))?,
            inbound: Inbound::new(Link::slots(config.queue_depth))?,
            outbound: Outbound::default(),
            signal: Signal::new(),
            is_quiet: false,
            liveness: Liveness::default(),
            link_timeout: config.link_timeout,
        })
    }

    /// Queues `requests`, and writes them unless earlier ones are waiting for room.
    ///
    /// # Safety
    ///
    /// As for [`Fabric::post`].
    unsafe fn send(&mut self, requests: impl Iterator<Item = Option<Request>>) -> Result<()> {
        let was_blocked = self.outbound.is_blocked();
        // SAFETY: the caller's promise.
        requests.for_each(|request| unsafe { self.outbound.push(request) });
        if !was_blocked {
            self.outbound.write(self.socket.as_fd())?;
            if self.outbound.is_blocked() || self.outbound.is_completion_awaited() {
                self.signal.notify();
            }
        }
        Ok(())
    }
}

// SAFETY: a chunk is not written or unmapped while a slot has a packet in it, and the keeper holds
// the chunks. A request is reported only once it has left the queue.
unsafe impl Fabric for TcpFabric {
    const CAN_BE_QUIET: bool = true;

    fn traits(&self) -> Traits {
        Traits {
            send_depth: SEND_DEPTH,
            slots: self.inbound.slots(),
            proof: Proof::EchoOnDemand,
            signals_every_chain: false,
            packets_per_post: PACKETS_PER_WRITE,
            chains_in_flight: 1,
        }
    }

    fn open_context(&mut self, index: usize) -> Result<Arc<Memory>> {
        self.outbound.open_context(index)
    }

    unsafe fn post<'a>(&mut self, requests: impl Iterator<Item = &'a Request>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.send(requests.copied().map(Some)) }
    }

    unsafe fn post_receives(&mut self, slots: &[usize]) -> Result<()> {
        self.inbound.free(slots);
        Ok(())
    }

    fn poll(&mut self, mut take: impl FnMut(Completion<'_>)) -> Result<()> {
        self.is_quiet = self.inbound.read(self.socket.as_fd(), &mut take)?;
        if !self.is_quiet {
            self.signal.notify();
        }
        if self.outbound.is_blocked() {
            self.outbound.write(self.socket.as_fd())?;
        }
        if let Some(id) = self.outbound.take_completion() {
            take(Completion::Sent { id, answered: false });
        }
        Ok(())
    }

    fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let mut is_notified = self.signal.poll_notified(cx).is_ready();
        let writable = self.outbound.is_blocked().then(|| self.socket.poll_write_ready(cx));
        for polled in [self.socket.poll_read_ready(cx)].into_iter().chain(writable) {
            if let Poll::Ready(readiness) = polled {
                readiness.map_err(|_| Error::runtime_gone())?.clear_ready();
                is_notified = true;
            }
        }
        self.is_quiet &= !is_notified;
        if is_notified { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn is_busy(&self) -> bool {
        self.outbound.is_blocked()
    }

    fn tick(&mut self, _: &mut Link) -> Result<()> {
        let tick = self.liveness.tick(self.socket.as_fd());
        match tick.map_err(|error| Error::io("cannot query a socket", error))? {
            Tick::Dead => {
                Err(Error::timed_out("the link did not answer", self.link_timeout, "link_timeout"))
            }
            Tick::Probe if !self.outbound.is_blocked() => {
                self.inbound.shrink();
                // SAFETY: there is no packet.
                unsafe { self.send(std::iter::once(None)) }
            }
            _ => Ok(()),
        }
    }

    fn slot_keeper(&mut self) -> Box<dyn SlotKeeper> {
        Box::new(std::mem::take(&mut self.inbound))
    }
}

impl Drop for TcpFabric {
    /// A fan-in queue or a forked child may keep the descriptor open.
    fn drop(&mut self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
    }
}
