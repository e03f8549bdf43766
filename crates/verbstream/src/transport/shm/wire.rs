//! The sending side: a commit is already in the peer's memory.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use tokio::runtime::Handle;
use verbstream_proto::{FeedOffer, Session};
use verbstream_ring::{BLOCK, Context};

use super::control::ControlSocket;
use super::segment::Segment;
use crate::driver::Lifecycle;
use crate::remote::RemoteDevice;
use crate::send::{Geometry, SharedDoorbell, Wire};
use crate::{Error, Result, SendQueue};

/// A writer starts the idle clock each time that it has used this many blocks: 64 KiB. Less is not
/// worth a timer.
const BLOCKS_PER_REPORT: u64 = 1024;

struct ShmWire {
    segment: Arc<Segment>,
    credit_bell: SharedDoorbell,
    /// The driver keeps it while the connection runs, and a sender that is kept must not.
    control_socket: Weak<ControlSocket>,
    lifecycle: Arc<Lifecycle>,
    /// A statistic, so relaxed.
    doorbells: AtomicU64,
}

pub(super) fn send_queue(
    control_socket: &Arc<ControlSocket>,
    segment: Arc<Segment>,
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
    let control_socket = Arc::downgrade(control_socket);
    let wire = ShmWire {
        segment,
        credit_bell,
        control_socket,
        lifecycle: outbox.account.lifecycle.clone(),
        doorbells: AtomicU64::new(0),
    };
    SendQueue::new(outbox, Arc::new(wire), data_bell, geometry)
}

impl ShmWire {
    fn control<R>(&self, work: impl FnOnce(&ControlSocket) -> R) -> Option<R> {
        self.control_socket.upgrade().as_deref().map(work)
    }
}

impl Wire for ShmWire {
    fn open_context(&self, index: usize) -> Result<Arc<Context>> {
        self.segment.open_contexts().fetch_or(1 << index, Relaxed);
        // SAFETY: the outbox opens each index once, and this side makes no other use of the segment.
        Ok(Arc::new(Context::new(unsafe { self.segment.context(index) })))
    }

    fn wake(&self) {
        self.control(ControlSocket::nudge);
        self.doorbells.fetch_add(1, Relaxed);
    }

    fn fail(&self, error: Error, reason: Option<&str>) {
        self.control(|control| {
            if let Some(reason) = reason.filter(|_| !control.lifecycle.is_over()) {
                control.abort_with(error.clone(), reason);
            }
            control.fail(error);
        });
    }

    fn stop_peer(&self) -> bool {
        self.control(|control| control.say(Session::stop_peer));
        true
    }

    fn has_sent_end(&self) -> bool {
        self.control(|control| control.session(Session::has_ended)) == Some(true)
    }

    fn await_credit(&self) {
        self.credit_bell.arm();
    }

    fn abort_message(&self, context: usize, id: u32) {
        self.control(|control| control.say(|session| session.abort(context, id)));
    }

    fn end(&self) {
        self.control(ControlSocket::end);
    }

    fn remote_device(&self, _: &Handle) -> Option<Result<Arc<dyn RemoteDevice>>> {
        let fault = self.lifecycle.fault();
        let control = self.control_socket.upgrade().filter(|_| fault.is_none());
        Some(
            control
                .map(|control| control.served().clone().device(control))
                .ok_or_else(|| fault.unwrap_or_else(Error::closed)),
        )
    }

    fn offer_feed(
        &self,
        offer: FeedOffer,
        files: &[BorrowedFd<'_>],
    ) -> Option<[SharedDoorbell; 2]> {
        self.control(|control| control.offer_feed(offer, files))?
            .then(|| [self.segment.data_bell(), self.credit_bell.clone()])
    }

    fn doorbells(&self) -> u64 {
        self.doorbells.load(Relaxed)
    }
}
