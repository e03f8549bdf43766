//! The writers' view of a connection.

use std::sync::Arc;

use tokio::runtime::Handle;
use verbstream_cq::Watcher;
use verbstream_proto::HEADROOM;
use verbstream_ring::{BLOCK, Context};
use verbstream_verbs::{Memory, MemoryRegion};

use super::engine::{Engine, SharedEngine};
use super::feed::{CONTEXT_LEN, Feed};
use super::hardware::{Queues, register};
use super::hub::Seat;
use super::one_sided::Port;
use crate::recv::AnySource;
use crate::send::{FlushTicket, Geometry, Wire};
use crate::{Error, ErrorKind, Result};

pub(super) struct RdmaWire {
    pub(super) engine: SharedEngine,
    /// Completions are taken only through the receive queue, which owns the pre-fetch buffer.
    pub(super) queue: Watcher<AnySource>,
    /// Registered during the handshake, so that a lack of memory shows there.
    pub(super) first_context: Arc<Context>,
}

pub(super) fn geometry(max_message: usize, packet_len: usize) -> Geometry {
    let payload = packet_len - BLOCK;
    Geometry {
        headroom: HEADROOM,
        max_body: packet_len - HEADROOM,
        max_whole: payload.min(max_message),
        max_message,
        // About once a packet.
        immediates: false,
        reap_mask: !((payload / BLOCK).next_power_of_two() as u64 - 1),
    }
}

/// In a hub a context is plain memory, and `region` is `None`.
pub(super) fn add_context(
    engine: &mut Engine,
    index: usize,
    region: Option<MemoryRegion>,
) -> Result<Arc<Context>> {
    let hardware = engine.hardware.as_mut().ok_or_else(|| over(&engine.fault))?;
    let (memory, len) = match (&mut hardware.queues, region) {
        (Queues::Own(own), Some(region)) => {
            (own.contexts[index].insert(region).memory().clone(), CONTEXT_LEN)
        }
        _ => {
            let len = hardware.seat().map_or(CONTEXT_LEN, Seat::context_len);
            (Arc::new(Memory::new(len).map_err(Error::verbs)?), len)
        }
    };
    let (feed, context) = Feed::new(memory, len, engine.peer_packet_len);
    let feeds = &mut engine.poster.feeds;
    feeds.resize_with(feeds.len().max(index + 1), || None);
    feeds[index] = Some(feed);
    Ok(context)
}

pub(super) fn over(fault: &Option<Error>) -> Error {
    fault.clone().unwrap_or_else(|| {
        Error::fatal(ErrorKind::Closed, "the connection is closed; connect again")
    })
}

impl RdmaWire {
    fn change<R>(&self, change: impl FnOnce(&mut Engine) -> R) -> R {
        let mut engine = self.engine.lock();
        let result = change(&mut engine);
        engine.advance();
        result
    }
}

impl Wire for RdmaWire {
    fn open_context(&self, index: usize) -> Result<Arc<Context>> {
        if index == 0 {
            return Ok(self.first_context.clone());
        }
        let engine = self.engine.lock();
        let hardware = engine.hardware.as_ref().ok_or_else(|| over(&engine.fault))?;
        let domain = hardware.seat().is_none().then(|| hardware.domain.clone());
        drop(engine);
        let region = domain.map(|domain| register(&domain, CONTEXT_LEN)).transpose()?;
        add_context(&mut self.engine.lock(), index, region)
    }

    fn wake(&self) {
        self.change(|_| ());
    }

    fn reap(&self) {
        self.queue.drain();
        self.wake();
    }

    /// Credit comes as a completion. Skipped blocks bring none, so they are freed here.
    fn await_credit(&self) {
        self.wake();
    }

    fn abort_message(&self, context: usize, id: u32) {
        self.change(|engine| engine.link.session.abort(context, id));
    }

    fn fail(&self, error: Error) {
        self.engine.lock().fail(error);
    }

    fn start_flush(&self) -> FlushTicket {
        self.change(|engine| engine.poster.start_flush())
    }

    fn is_flushed(&self, ticket: &FlushTicket) -> bool {
        self.engine.lock().poster.is_flushed(ticket)
    }

    fn end(&self) {
        self.change(|engine| {
            engine.poster.closing = true;
            engine.attention.notify_one();
        });
    }

    fn remote_memory(&self, runtime: &Handle) -> Result<Port> {
        Port::open(&self.engine, runtime)
    }

    fn doorbells(&self) -> u64 {
        self.engine.lock().poster.doorbells
    }
}
