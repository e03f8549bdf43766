//! A connected socket, as the fabric of a link.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rustix::net::{Shutdown, shutdown};
use verbstream_cq::Signal;
use verbstream_pages::Memory;
use verbstream_proto::{Hello, Link, PACKET_LEN, Tick};

use super::inbound::Inbound;
use super::landing::Landing;
use super::liveness::Liveness;
use super::outbound::{Outbound, SEND_DEPTH};
use super::stream::Stream;
use super::window::Window;
use crate::Wait;
use crate::bulk::PeerPool;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::link::{Completion, Fabric, Packet, Proof, Request, SendContexts, SlotKeeper, Traits};
use crate::remote::Served;

/// A writer that never yields makes one system call for a whole send context of the default size.
const PACKETS_PER_WRITE: usize = 16;

/// Fewer bytes than this are no progress, or keepalives would pass for it.
const LEAST_PROGRESS: u64 = 1024;
/// While bytes arrive, the peer hears so this often in its `close_timeout`. Its own socket cannot
/// tell it, since a proxy may hold them.
const REPORTS_PER_CLOSE_TIMEOUT: u32 = 4;

/// Whoever moves remote memory gives way after this many bytes: a fraction of a millisecond.
const BYTES_PER_TURN: u64 = 512 << 10;

pub(super) struct TcpFabric {
    stream: Stream,
    pub(super) inbound: Inbound,
    outbound: Outbound,
    window: Window,
    /// The socket has left part of a stream, and has not become writable since. Writing sooner would
    /// take little, and copy much.
    is_full: bool,
    /// Nobody waits for it to become so.
    is_busy_polled: bool,
    /// A writer waits to stream.
    is_room_awaited: bool,
    /// While both wait for room, that writer and remote memory have it in turn.
    is_remotes_turn: bool,
    /// The bytes that had moved, both ways, when a task last gave way for them.
    turn_began: u64,
    /// Notifies of what the socket cannot: a completion, or that there is room to wait for.
    signal: Signal,
    /// The socket was seen empty, and no notification has been consumed since.
    is_quiet: bool,
    /// The receiver finds its packets before the runtime hears of them, as one that spins does.
    is_ahead: bool,
    liveness: Liveness,
    link_timeout: Duration,
    context_len: usize,
    /// What had arrived at our last report, when that was, and how long to wait between two.
    reported: u64,
    reported_at: Instant,
    report_period: Duration,
}

impl TcpFabric {
    pub(super) fn new(
        stream: Stream,
        config: &Config,
        peer: &Hello,
        window: Window,
        pool: Option<Arc<PeerPool>>,
    ) -> Result<Self> {
        Ok(Self {
            stream,
            inbound: Inbound::new(Link::slots(window.most), pool.map(Landing::new))?,
            outbound: Outbound::default(),
            window,
            is_full: false,
            is_busy_polled: config.wait == Wait::Busy,
            is_room_awaited: false,
            is_remotes_turn: false,
            turn_began: 0,
            signal: Signal::new(),
            is_quiet: false,
            is_ahead: false,
            liveness: Liveness::default(),
            link_timeout: config.link_timeout,
            context_len: config.network.context_len(0),
            reported: 0,
            reported_at: Instant::now(),
            report_period: peer.close_timeout / REPORTS_PER_CLOSE_TIMEOUT,
        })
    }

    /// Whether the socket had no room for all that was sent.
    #[inline]
    fn is_blocked(&self) -> bool {
        self.outbound.is_blocked() || self.stream.has_unsent()
    }

    fn report_progress(&mut self) -> Result<()> {
        let received = self.inbound.received;
        let is_due = received >= self.reported + LEAST_PROGRESS
            && self.reported_at.elapsed() >= self.report_period;
        if !is_due || self.is_blocked() {
            return Ok(());
        }
        (self.reported, self.reported_at) = (received, Instant::now());
        self.send(|outbound| outbound.push_progress(received))
    }

    /// See `Carrier::stream`.
    pub(super) fn stream(&mut self, offset: usize, bytes: &[u8]) -> Result<usize> {
        let mut taken = 0;
        if !self.is_full && !self.is_blocked() {
            taken = self.outbound.stream(&mut self.stream, offset, bytes)?;
            self.is_full = taken < bytes.len() || self.is_blocked();
            if self.is_full {
                self.signal.notify();
            }
        }
        self.is_room_awaited |= taken == 0;
        Ok(taken)
    }

    /// Writes one chunk of remote memory if there is room, and sees that a poll follows for the next.
    pub(super) fn write_remote(&mut self) -> Result<()> {
        if let Some(served) =
            self.inbound.served.as_deref().filter(|_| !self.is_full && !self.is_blocked())
        {
            self.outbound.write_remote(&mut self.stream, served)?;
            (self.is_full, self.is_remotes_turn) = (self.is_blocked(), false);
            if self.is_full || served.has_output() {
                self.is_quiet = false;
                self.signal.notify();
            }
        }
        Ok(())
    }

    fn has_remote_output(&self) -> bool {
        self.inbound.served.as_deref().is_some_and(Served::has_output)
    }

    #[inline]
    fn poll_socket(&mut self, take: &mut impl FnMut(Completion<'_>)) -> Result<()> {
        // Readiness that has come since a lone read is left for the next.
        let is_unprompted =
            !self.inbound.has_seen_empty && !self.stream.take_readiness() && self.is_quiet;
        let before = self.inbound.received;
        self.is_quiet = self.inbound.read(&mut self.stream, take)?;
        self.is_ahead |= is_unprompted && self.inbound.received != before;
        if !self.is_quiet {
            self.signal.notify();
        }
        if self.is_blocked() {
            self.outbound.write(&mut self.stream)?;
        }
        self.is_full &= !self.is_busy_polled;
        if let Some(id) = self.outbound.take_completion() {
            take(Completion::Sent { id, answered: false });
        }
        if self.has_remote_output() {
            if self.is_remotes_turn || !self.is_room_awaited {
                self.write_remote()?;
            } else if !self.is_full && !self.is_blocked() {
                // The next turn comes after the writer's.
                self.turn_began = 0;
                self.signal.notify();
            }
            take(Completion::Other { answered: false });
        }
        if self.is_room_awaited && !self.is_full && !self.is_blocked() {
            (self.is_room_awaited, self.is_remotes_turn) = (false, true);
            take(Completion::Room);
        }
        self.report_progress()
    }

    /// Runs `queue`, and writes what that adds unless earlier requests are waiting for room.
    pub(super) fn send(&mut self, queue: impl FnOnce(&mut Outbound)) -> Result<()> {
        let was_blocked = self.is_blocked();
        queue(&mut self.outbound);
        let written = if was_blocked { Ok(()) } else { self.outbound.write(&mut self.stream) };

        if !was_blocked && (self.is_blocked() || self.outbound.is_completion_awaited()) {
            self.signal.notify();
        }
        written
    }
}

// SAFETY: a buffer is not written or unmapped while a slot has a packet in it, and the keeper holds
// the buffers. A request is reported only once it has left the queue.
unsafe impl Fabric for TcpFabric {
    const CAN_BE_QUIET: bool = true;
    const CAN_PEEK: bool = true;

    fn traits(&self) -> Traits {
        Traits {
            send_depth: SEND_DEPTH,
            send_window: self.context_len,
            slots: self.inbound.slots(),
            proof: Proof::Echo,
            signals_every_chain: false,
            packets_per_post: PACKETS_PER_WRITE,
            chains_in_flight: 1,
            max_reply_len: PACKET_LEN,
            has_locked_contexts: false,
        }
    }

    fn open_context(&mut self, index: usize) -> Result<Arc<Memory>> {
        self.outbound.open_context(index, self.context_len)
    }

    unsafe fn post<'a>(&mut self, requests: impl Iterator<Item = &'a Request>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.send(|outbound| requests.for_each(|&request| unsafe { outbound.push(request) }))
    }

    #[inline]
    unsafe fn post_packet(&mut self, id: u64, packet: Packet, _: bool) -> Result<bool> {
        // SAFETY: the caller's promise.
        let has_left = unsafe { self.outbound.write_packet(&mut self.stream, id, packet) }?;
        if self.is_blocked() {
            self.signal.notify();
        }
        Ok(has_left)
    }

    fn progress(&self) -> (u64, u64) {
        let delivered = self.inbound.delivered.min(self.outbound.bytes_written());
        (delivered / LEAST_PROGRESS, self.inbound.received / LEAST_PROGRESS)
    }

    unsafe fn post_receives(&mut self, slots: &[usize]) -> Result<()> {
        self.inbound.free(slots);
        Ok(())
    }

    fn poll(&mut self, mut take: impl FnMut(Completion<'_>)) -> Result<()> {
        self.poll_socket(&mut take).map_err(|error| {
            self.inbound.served.iter().fold(error, |error, served| served.explain(error))
        })
    }

    #[inline]
    fn poll_lone(&mut self, take: impl FnOnce(usize, &[u8]) -> bool) -> bool {
        if self.is_blocked() || !(self.is_ahead || self.stream.take_readiness()) {
            return false;
        }
        let taken = self.inbound.read_lone(&mut self.stream, take);
        (self.is_quiet, self.is_ahead) = (taken.is_some(), self.is_ahead && taken != Some(false));
        taken == Some(true)
    }

    fn watch(&mut self) {
        self.is_ahead = true;
    }

    fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let moved = self.inbound.received + self.outbound.bytes_written();
        if self.inbound.served.is_some() && moved >= self.turn_began + BYTES_PER_TURN {
            self.turn_began = moved;
            return pin!(tokio::task::yield_now()).poll(cx).map(Ok);
        }
        let mut is_notified = self.signal.poll_notified(cx).is_ready();
        let writable =
            (self.is_full || self.is_blocked()).then(|| self.stream.socket.poll_write_ready(cx));
        self.is_full &= writable.as_ref().is_some_and(Poll::is_pending);
        for polled in [self.stream.socket.poll_read_ready(cx)].into_iter().chain(writable) {
            if let Poll::Ready(readiness) = polled {
                readiness.map_err(|_| Error::runtime_gone())?.clear_ready();
                is_notified = true;
            }
        }
        self.is_quiet &= !is_notified;
        if is_notified { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    #[inline]
    fn advance(&mut self, link: &mut Link, _: &SendContexts) -> Result<()> {
        self.window.balance(link);
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.is_blocked()
            || self.is_room_awaited
            || self.inbound.served.as_deref().is_some_and(|it| it.is_asking() || it.has_output())
    }

    fn tick(&mut self) -> Result<()> {
        let tick = self.liveness.tick(self.stream.socket.as_fd(), self.link_timeout);
        match tick.map_err(|error| Error::io("cannot query a socket", error))? {
            Tick::Dead if self.liveness.hears_but_is_stuck => {
                let what = "the peer's packets arrived, but as on a path with too low an MTU, none of ours was acknowledged";
                Err(Error::timed_out(what, self.link_timeout, "link_timeout"))
            }
            Tick::Dead => {
                Err(Error::timed_out("the link did not answer", self.link_timeout, "link_timeout"))
            }
            Tick::Probe if !self.is_blocked() => self.send(Outbound::push_keepalive),
            _ => Ok(()),
        }
    }

    fn shrink(&mut self, link: &mut Link) -> Result<()> {
        self.window.shrink(link);
        self.stream.shrink();
        self.inbound.shrink()
    }

    fn stop(&mut self) {
        self.inbound.served.iter().for_each(|served| served.close());
    }

    fn slot_keeper(&mut self) -> Box<dyn SlotKeeper> {
        Box::new(std::mem::take(&mut self.inbound))
    }
}

impl Drop for TcpFabric {
    /// A fan-in queue or a forked child may keep the descriptor open.
    fn drop(&mut self) {
        let _ = shutdown(&self.stream.socket, Shutdown::Both);
    }
}
