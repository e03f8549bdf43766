//! What the driver of a connection hears from rdma_cm and from the device.

use std::pin::Pin;
use std::sync::Arc;

use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

use super::carrier::open_landing;
use super::fabric::RcFabric;
use crate::bulk::PeerPool;

use crate::driver::destroy;
use crate::error::{Error, ErrorKind};
use crate::link::{Monitor, SharedEngine};
use crate::nic::Events;
use crate::transport::rdma::srq::SrqMember;

/// A peer that was killed never answers, so this is how late its remote operations fail. A guess.
const ANSWER_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct RcMonitor {
    events: Events,
    /// Until the peer has asked for it.
    unopened: Option<Arc<PeerPool>>,
    /// A disconnect, and the end of the wait for the answers that it may have overtaken.
    hang_up: Option<(Error, Pin<Box<Sleep>>)>,
}

impl RcMonitor {
    pub(super) fn new(events: Events, unopened: Option<Arc<PeerPool>>) -> Self {
        Self { events, unopened, hang_up: None }
    }
}

impl Monitor<RcFabric> for RcMonitor {
    fn poll_fault(&mut self, cx: &mut Context<'_>, engine: &SharedEngine<RcFabric>) -> Poll<Error> {
        if let Some(pool) = self.unopened.take_if(|pool| pool.take_wanted()) {
            tokio::spawn(open_landing(engine.clone(), pool));
        }
        let (error, limit) = match &mut self.hang_up {
            Some(hang_up) => hang_up,
            None => match ready!(self.events.poll_fault(cx)) {
                error if error.kind() == ErrorKind::PeerLost => {
                    self.hang_up.insert((error, Box::pin(sleep(ANSWER_LIMIT))))
                }
                error => return Poll::Ready(error),
            },
        };
        // A disconnect travels apart from the queue pair's packets, so it can overtake the refusal
        // that caused it.
        let mut engine = engine.lock();
        let one_sided = engine.fabric().ok().and_then(|fabric| fabric.one_sided.as_deref());
        let Some(one_sided) = one_sided.filter(|one_sided| one_sided.awaits_answer()) else {
            return Poll::Ready(error.clone());
        };
        ready!(limit.as_mut().poll(cx));
        // A queue pair with shared receives may have had nothing to flush.
        Poll::Ready(one_sided.infer_refusal(false).unwrap_or_else(|| error.clone()))
    }

    async fn retire(self, fabric: RcFabric) {
        // In this order, even if the task is dropped here.
        let mut objects = (fabric, self);
        if objects.0.queues.member().is_some_and(SrqMember::has_srq) {
            objects.1.events.retire(&objects.0.qp.control).await;
        }
        destroy(objects);
    }
}
