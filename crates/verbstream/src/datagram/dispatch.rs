//! The state of one sender, which its writers and its driver both advance.
//!
//! A lone message is transmitted at once, by its writer. Those that pile up behind one in flight
//! leave together when it completes, or when a writer stops by.
#![allow(unsafe_code)]

use std::sync::Arc;

use verbstream_ring::{BLOCK, Context, Memory};
use verbstream_udp::socket::Losses;

use super::Transmitter;
use super::arrivals::{Arrivals, reaches};
use super::backlog::Backlog;
use crate::driver::Lifecycle;
use crate::send::{FlushTicket, Outbox, SharedDoorbell};
use crate::{Error, ErrorKind, Result};

/// Locked before the outbox.
pub(super) struct Dispatch<T> {
    /// Taken by the driver when the sender is over. Before `backlog`, whose memory it reads.
    pub(super) transmitter: Option<T>,
    pub(super) backlog: Backlog,
    arrivals: Option<Box<Arrivals>>,
    /// Armed unless datagrams wait already.
    pub(super) bell: SharedDoorbell,
    pub(super) outbox: Arc<Outbox>,
    /// Nothing is transmitted once it is over: after a failure, or a shutdown that is complete.
    pub(super) lifecycle: Arc<Lifecycle>,
    pub(super) closing: bool,
    pub(super) doorbells: u64,
    /// The totals of a transmitter that is gone.
    pub(super) losses: Losses,
}

impl<T: Transmitter> Dispatch<T> {
    pub(super) fn new(transmitter: T, outbox: Arc<Outbox>) -> Self {
        let bell = SharedDoorbell::on_heap();
        bell.arm();
        Self {
            arrivals: transmitter.needs_receipts().then(Box::default),
            transmitter: Some(transmitter),
            backlog: Backlog::default(),
            bell,
            outbox,
            lifecycle: Lifecycle::new(),
            closing: false,
            doorbells: 0,
            losses: Losses::default(),
        }
    }

    pub(super) fn open_context(&mut self, index: usize) -> Result<Arc<Context>> {
        let (None, Some(transmitter)) = (self.lifecycle.outcome(), &mut self.transmitter) else {
            return Err(self.outbox.refusal());
        };
        let owner = transmitter.open_context(index)?;
        let start = owner.at(0);
        // SAFETY: a transmitter promises such memory, and reads only records that are not released.
        let memory = unsafe { Memory::private(start, transmitter.context_len() / BLOCK, owner) };
        let (context, reader) = Context::with_reader(memory);
        self.backlog.add_context(index, reader);
        Ok(Arc::new(context))
    }

    /// Frees what has left, and transmits what is committed.
    pub(super) fn advance(&mut self) {
        if self.lifecycle.is_over() {
            return;
        }
        let mut progress = self.exchange();
        if self.arrivals.is_some() {
            progress = progress.and_then(|freed| Ok(self.confirm()? | freed));
        }
        match progress {
            Ok(_) if self.closing && self.is_finished() => {
                self.outbox.delivered();
                self.stop(self.outbox.refusal());
            }
            Ok(true) => {
                self.outbox.wake_writers();
                self.outbox.notify();
            }
            Ok(false) => {}
            Err(error) => self.stop(error),
        }
    }

    /// What it leaves behind must not wait for the writer's task to yield.
    pub(super) fn advance_for_writer(&mut self) {
        self.advance();
        if self.backlog.has_waiting() || self.backlog.has_unread() {
            self.lifecycle.hurry();
        }
    }

    pub(super) fn start_flush(&mut self) -> FlushTicket {
        let ticket = self.backlog.start_flush();
        self.arrivals.iter_mut().for_each(|arrivals| arrivals.wanted = ticket);
        self.advance();
        ticket
    }

    pub(super) fn is_flushed(&self, ticket: &FlushTicket) -> bool {
        let done = self.arrivals.as_ref().map_or(self.backlog.released(), |it| it.arrived);
        reaches(&done, ticket)
    }

    fn is_finished(&self) -> bool {
        self.backlog.is_finished() && self.is_flushed(&self.backlog.released())
    }

    /// Returns whether more is known to have arrived.
    fn confirm(&mut self) -> Result<bool> {
        let (Some(arrivals), Some(transmitter)) = (&mut self.arrivals, &mut self.transmitter)
        else {
            return Ok(false);
        };
        if self.closing && self.backlog.is_finished() {
            arrivals.wanted = self.backlog.released();
        }
        arrivals.advance(self.backlog.released(), transmitter)
    }

    /// Returns whether blocks were freed.
    fn exchange(&mut self) -> Result<bool> {
        let Some(transmitter) = &mut self.transmitter else { return Ok(false) };
        let mut freed = !self.backlog.is_idle() && self.backlog.completed(transmitter.completed()?);
        // It goes round again only past skipped records, or for one committed during the arming.
        loop {
            self.backlog.gather();
            if self.backlog.has_waiting() {
                let accepted = transmitter.transmit(self.backlog.waiting())?;
                self.doorbells += u64::from(accepted > 0);
                self.backlog.accepted(accepted);
            }
            freed |= self.backlog.completed(0);
            if self.backlog.has_waiting() {
                return Ok(freed);
            }
            self.bell.arm();
            if !self.backlog.is_idle() || !self.backlog.has_unread() {
                return Ok(freed);
            }
        }
    }

    /// Fails every call from now on, unless the shutdown was complete.
    pub(super) fn stop(&mut self, error: Error) {
        // A peer that leaves once it has everything does not fail the shutdown.
        if error.kind() == ErrorKind::PeerClosed
            && self.backlog.is_idle()
            && !self.backlog.has_unread()
        {
            self.outbox.fail(error.clone());
            self.outbox.peer_closed(true);
        }
        if let Err(first) = self.lifecycle.finish(Err(error)) {
            self.outbox.fail(first.clone());
        }
    }
}
