//! The writers' view of a link.

use std::sync::Arc;

use tokio::runtime::Handle;
use verbstream_cq::Watcher;
use verbstream_proto::{PIECE_HEAD_LEN, Piece, PoolMessage};
use verbstream_ring::Context;

use super::engine::{Protocol, SharedEngine};
use super::fabric::Fabric;
use super::packetizer::Packetizer;
use crate::error::{Error, Result};
use crate::recv::AnySource;
use crate::remote::RemoteDevice;
use crate::send::{FlushTicket, LoanRoute, LoanStatuses, Outgoing, PoolMemory, Wire};

/// Opens the way to the peer's memory. Slow work goes to the runtime.
pub(super) type OpenRemote<F> = fn(&SharedEngine<F>, &Handle) -> Result<Arc<dyn RemoteDevice>>;

pub(super) struct LinkWire<F> {
    pub(super) engine: SharedEngine<F>,
    /// Completions are taken only through the receive queue, which owns the pre-fetch buffer.
    pub(super) queue: Watcher<AnySource>,
    pub(super) packet_len: usize,
    pub(super) pool_len: usize,
    pub(super) loan_route: LoanRoute,
    pub(super) open_remote: Option<OpenRemote<F>>,
}

impl<F: Fabric> LinkWire<F> {
    #[inline]
    fn change<R>(&self, change: impl FnOnce(&mut Protocol) -> R) -> R {
        let mut engine = self.engine.lock();
        let result = change(&mut engine.protocol);
        engine.post_and_hurry();
        result
    }
}

impl<F: Fabric> Wire for LinkWire<F> {
    fn open_context(&self, index: usize) -> Result<Arc<Context>> {
        let engine = &mut *self.engine.lock();
        let memory = engine.fabric()?.open_context(index)?;
        let (mut packetizer, context) = Packetizer::new(index, memory, self.packet_len);
        packetizer.writes_loans = self.loan_route == LoanRoute::Written;
        // Its commit words were written with zeros, and need no pages until they are used.
        engine.protocol.free_pages(&context);
        engine.protocol.poster.contexts.open.push(packetizer);
        Ok(Arc::new(context))
    }

    fn wake(&self) {
        self.engine.lock().post_for_writer();
    }

    fn reap(&self) {
        self.queue.drain();
        self.change(|_| ());
    }

    /// Credit comes as a completion. Skipped blocks bring none, so they are freed here.
    fn await_credit(&self) {
        self.change(|_| ());
    }

    fn send_in_place(&self, context: usize, position: u64, piece: Piece, data: &[u8]) -> usize {
        if !F::CAN_BORROW {
            return 0;
        }
        if piece.first {
            // For the credit that has come.
            self.queue.drain();
        }
        let engine = &mut *self.engine.lock();
        let Protocol { link, poster, lifecycle, .. } = &mut engine.protocol;
        let fabric = engine.fabric.as_mut().filter(|it| !lifecycle.is_over() && !it.is_busy());
        let Some(fabric) = fabric.filter(|_| link.can_send_data()) else { return 0 };
        let pieces = (piece, data, self.packet_len - PIECE_HEAD_LEN);
        let posted = poster.post_in_place(link, fabric, (context, position), pieces);
        let sent = posted.map_err(|error| engine.protocol.fail(error));
        engine.post();
        sent.unwrap_or(0)
    }

    fn loan_route(&self) -> (LoanRoute, usize) {
        (self.loan_route, self.pool_len)
    }

    fn open_pool(&self, len: usize) -> Result<PoolMemory> {
        let open = self.engine.lock().fabric()?.pool_opener();
        let (memory, route) = (open(len)?, self.loan_route);
        if route.is_locked() {
            self.change(|protocol| protocol.link.session.say_of_pool(PoolMessage::Request));
        }
        Ok(PoolMemory { memory, statuses: LoanStatuses::on_heap(), route })
    }

    fn expose_loan(&self, loan: &mut Outgoing<'_>) -> Result<bool> {
        if self.loan_route == LoanRoute::Written {
            loan.pool.statuses.set_unwritten(loan.frame.first);
            // The poster finds it in its record.
            loan.frame.address = loan.offset as u64;
            return Ok(true);
        }
        let mut engine = self.engine.lock();
        let exposed = engine.change(|fabric, _| fabric.expose_loan(loan))?;
        exposed.map_err(|error| {
            engine.protocol.fail(error);
            engine.fault()
        })
    }

    fn abort_message(&self, context: usize, id: u32) {
        self.change(|protocol| protocol.link.session.abort(context, id));
    }

    fn fail(&self, error: Error, reason: Option<&str>) {
        let mut engine = self.engine.lock();
        match reason {
            Some(reason) => engine.abort_with(error, reason),
            // A reason that is on its way is let through.
            None if engine.protocol.abort.is_some() => {}
            None => engine.protocol.fail(error),
        }
    }

    fn stop_peer(&self) -> bool {
        self.change(|protocol| {
            protocol.link.session.stop_peer();
            protocol.lifecycle.wake();
        });
        true
    }

    fn has_sent_end(&self) -> bool {
        self.engine.lock().protocol.link.session.has_ended()
    }

    fn is_idle(&self) -> bool {
        self.engine.lock().protocol.poster.is_idle
    }

    fn start_flush(&self) -> FlushTicket {
        self.change(|protocol| protocol.poster.contexts.start_flush())
    }

    fn is_flushed(&self, ticket: &FlushTicket) -> bool {
        self.engine.lock().protocol.poster.is_flushed(ticket)
    }

    fn end(&self) {
        self.change(Protocol::close_contexts);
    }

    fn remote_device(&self, runtime: &Handle) -> Option<Result<Arc<dyn RemoteDevice>>> {
        self.open_remote.map(|open| open(&self.engine, runtime))
    }

    fn doorbells(&self) -> u64 {
        self.engine.lock().protocol.poster.doorbells
    }
}
