//! The sending side: a commit is already in the peer's memory.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use verbstream_proto::Session;
use verbstream_ring::{BLOCK, Context};

use super::control::ControlSocket;
use super::eventfd::PeerWaker;
use super::idle::BLOCKS_PER_REPORT;
use super::segment::Segment;
use crate::send::{Geometry, LoanRoute, LoanStatuses, PoolMemory, SharedDoorbell, Wire};
use crate::{Error, Result, SendQueue};

struct ShmWire {
    segment: Arc<Segment>,
    credit_bell: SharedDoorbell,
    wake_peer: PeerWaker,
    control_socket: Arc<ControlSocket>,
    /// A statistic, so relaxed.
    doorbells: AtomicU64,
}

pub(super) fn send_queue(
    control_socket: Arc<ControlSocket>,
    segment: Arc<Segment>,
    wake_peer: PeerWaker,
    max_message: usize,
) -> Result<SendQueue> {
    let max_body = segment.max_claim() * BLOCK;
    let geometry = Geometry {
        headroom: 0,
        max_body,
        max_whole: max_body.min(max_message),
        max_message,
        immediates: false,
        is_shared: true,
        reap_mask: !(BLOCKS_PER_REPORT - 1),
    };
    let (outbox, data_bell, credit_bell) =
        (control_socket.outbox.clone(), segment.data_bell(), segment.credit_bell());
    let wire =
        ShmWire { segment, credit_bell, wake_peer, control_socket, doorbells: AtomicU64::new(0) };
    SendQueue::new(outbox, Arc::new(wire), data_bell, geometry)
}

impl Wire for ShmWire {
    fn open_context(&self, index: usize) -> Result<Arc<Context>> {
        self.segment.open_contexts().fetch_or(1 << index, Relaxed);
        // SAFETY: the outbox opens each index once, and this side makes no other use of the segment.
        Ok(Arc::new(Context::new(unsafe { self.segment.context(index) })))
    }

    fn wake(&self) {
        self.wake_peer.wake(self.control_socket.socket.as_fd());
        self.doorbells.fetch_add(1, Relaxed);
    }

    fn note_use(&self) {
        // Relaxed: the wake-up orders it.
        if !self.control_socket.has_pages.load(Relaxed) {
            self.control_socket.has_pages.store(true, Relaxed);
            self.control_socket.lifecycle.wake();
        }
    }

    fn fail(&self, error: Error, reason: Option<&str>) {
        if let Some(reason) = reason.filter(|_| !self.control_socket.lifecycle.is_over()) {
            self.control_socket.abort_with(error.clone(), reason);
        }
        self.control_socket.fail(error);
    }

    fn stop_peer(&self) -> bool {
        self.control_socket.say(Session::stop_peer);
        true
    }

    fn has_sent_end(&self) -> bool {
        self.control_socket.session(Session::has_ended)
    }

    fn await_credit(&self) {
        self.credit_bell.arm();
    }

    fn loan_route(&self) -> (LoanRoute, usize) {
        let pools = self.control_socket.pools.as_ref();
        pools.map_or((LoanRoute::Copied, 0), |pools| (LoanRoute::Mapped, pools.pool_len()))
    }

    fn open_pool(&self, _len: usize) -> Result<PoolMemory> {
        let pools = self.control_socket.pools.as_ref().ok_or_else(Error::closed)?;
        Ok(PoolMemory {
            memory: pools.take_outgoing()?,
            statuses: LoanStatuses(self.segment.clone()),
            route: LoanRoute::Mapped,
        })
    }

    fn abort_message(&self, context: usize, id: u32) {
        self.control_socket.say(|session| session.abort(context, id));
    }

    fn end(&self) {
        self.control_socket.end();
    }

    fn doorbells(&self) -> u64 {
        self.doorbells.load(Relaxed)
    }
}
