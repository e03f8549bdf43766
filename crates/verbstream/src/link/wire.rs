//! The writers' view of a link.

use std::sync::Arc;

use tokio::runtime::Handle;

use verbstream_ring::Context;

use super::engine::SharedEngine;
use super::fabric::Fabric;
use super::packetizer::Packetizer;
use super::protocol::Protocol;
use crate::error::{Error, Result};

use crate::remote::RemoteDevice;
use crate::send::{FlushTicket, Wire, free_pages};

/// Opens the way to the peer's memory. Slow work goes to the runtime.
pub(super) type OpenRemote<F> = fn(&SharedEngine<F>, &Handle) -> Result<Arc<dyn RemoteDevice>>;

pub(super) struct LinkWire<F> {
    pub(super) engine: SharedEngine<F>,

    pub(super) packet_len: usize,

    pub(super) open_remote: OpenRemote<F>,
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
        let (packetizer, context) = Packetizer::new(index, memory, self.packet_len);
        if !engine.fabric()?.traits().has_locked_contexts {
            // Its commit words were written with zeros, and need no pages until they are used.
            free_pages(&context);
        }
        engine.protocol.poster.contexts.open.push(packetizer);
        Ok(Arc::new(context))
    }

    fn wake(&self) {
        self.engine.lock().post_on_idle_link();
    }

    fn reap(&self) {
        let mut engine = self.engine.lock();
        engine.reap();
        engine.is_writer_ahead = true;
        engine.post_and_hurry();
    }

    /// Credit comes as a completion. Skipped blocks bring none, so they are freed here.
    fn await_credit(&self) {
        self.change(|_| ());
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
        let engine = self.engine.lock();
        engine.protocol.poster.is_idle() && !engine.is_writer_ahead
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
        Some((self.open_remote)(&self.engine, runtime))
    }

    fn expect_end(&self) {
        self.change(|protocol| protocol.poster.contexts.expects_end = true);
    }

    fn progress(&self) -> u64 {
        self.engine.lock().progress().0
    }

    fn doorbells(&self) -> u64 {
        self.engine.lock().protocol.poster.requests.doorbells
    }
}
