//! The task of one connection. The handshake starts it; it ends when both directions have, or at
//! a fault, and then destroys the verbs objects, whatever handles the user still holds.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tracing::Instrument;
use verbstream_cq::{Pump, Watcher};
use verbstream_proto::Keepalive;
use verbstream_verbs::{CmEvent, DeviceEvent, DeviceEvents, QueuePairControl, Transport};

use super::cm::Cm;
use super::engine::SharedEngine;
use super::hardware::Hardware;
use super::one_sided::await_answers;
use super::{device_removed, verbs_error};
use crate::recv::AnySource;
use crate::send::CloseDeadline;
use crate::{Config, Error, ErrorKind, Result};

/// How long a failed queue pair may take to let go of a shared receive queue. Some drivers never
/// say that it has. A guess.
const RETIREMENT_LIMIT: Duration = Duration::from_millis(100);

/// What the connection manager and the device say about one connection.
pub(crate) struct Events {
    device: DeviceEvents,
    pub(crate) cm: Cm,
    pub(super) transport: Transport,
    /// The queue pair takes no more receives from its shared queue.
    retired: bool,
}

impl Events {
    pub(crate) fn new(queue_pair: &QueuePairControl, cm: Cm) -> Result<Self> {
        let transport = cm.id.device().map_err(verbs_error)?.transport();
        Ok(Self {
            device: queue_pair.events().map_err(verbs_error)?,
            cm,
            transport,
            retired: false,
        })
    }

    /// Waits for the end of a handshake, and gives the peer's private data. `explain` gets that of
    /// a rejection.
    pub(crate) async fn established(
        &mut self,
        explain: impl Fn(verbstream_verbs::Error, &[u8]) -> Error,
    ) -> Result<Vec<u8>> {
        loop {
            return match poll_fn(|cx| self.poll_next(cx)).await? {
                CmEvent::Established { private_data } => Ok(private_data),
                CmEvent::Rejected { error, private_data } => Err(explain(error, &private_data)),
                CmEvent::Failed(error) => Err(verbs_error(error)),
                CmEvent::Disconnected => Err(Error::peer_lost("it hung up during the handshake")),
                CmEvent::DeviceRemoved => Err(device_removed()),
                _ => continue,
            };
        }
    }

    /// The next event of the connection manager. Those of the device are dealt with here.
    pub(crate) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<CmEvent>> {
        while let Poll::Ready(event) = self.device.poll_next(cx) {
            match event {
                DeviceEvent::CommunicationEstablished => {
                    self.cm.id.notify_established().map_err(verbs_error)?
                }
                DeviceEvent::LastReceiveReached => self.retired = true,
                // siw raises these when TCP refuses a request, or the answer to one.
                DeviceEvent::QueuePairFatal | DeviceEvent::QueuePairRequestError
                    if self.transport == Transport::Iwarp =>
                {
                    return Poll::Ready(Err(Error::peer_lost("its TCP connection broke")));
                }
                event if event.is_fatal() => {
                    return Poll::Ready(Err(Error::fatal(ErrorKind::Device, event)));
                }
                event => tracing::info!(%event, "device event"),
            }
        }
        self.cm.poll_event(cx)
    }

    /// Waits until every receive that a queue pair in a hub has taken is in the completion queue.
    async fn retire(&mut self, hardware: &Hardware) {
        if hardware.qp.control.fail().is_ok() && !self.retired {
            let last = poll_fn(|cx| {
                while ready!(self.device.poll_next(cx)) != DeviceEvent::LastReceiveReached {}
                Poll::Ready(())
            });
            let _ = tokio::time::timeout(RETIREMENT_LIMIT, last).await;
        }
    }

    fn poll_fault(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        loop {
            return Poll::Ready(match ready!(self.poll_next(cx)) {
                Ok(CmEvent::Disconnected) => {
                    Error::peer_lost("it disconnected, or its process died")
                }
                Ok(CmEvent::DeviceRemoved) => device_removed(),
                Ok(CmEvent::Failed(error) | CmEvent::Rejected { error, .. }) => {
                    Error::peer_lost(error)
                }
                Ok(_) => continue,
                Err(error) => error,
            });
        }
    }
}

/// Fails every waiter if the task is dropped with its runtime.
struct Stopper {
    engine: SharedEngine,
    queue: Watcher<AnySource>,
}

impl Stopper {
    fn stop(&self, error: Error) -> Option<Hardware> {
        self.engine.lock().fail(error);
        self.queue.drain();
        let mut engine = self.engine.lock();
        let hardware = engine.hardware.take();
        engine.advance();
        hardware
    }
}

impl Drop for Stopper {
    fn drop(&mut self) {
        self.stop(Error::runtime_gone());
    }
}

pub(super) fn spawn(
    config: Config,
    engine: SharedEngine,
    queue: Watcher<AnySource>,
    mut pump: Pump<AnySource>,
    mut events: Events,
) {
    let stopper = Stopper { engine, queue };
    let task = async move {
        let error = drive(&config, &stopper.engine, &mut pump, &mut events).await;
        if error.kind() == ErrorKind::PeerLost {
            await_answers(&stopper.engine, &mut pump).await;
        }
        drop(pump);
        let hardware = stopper.stop(error.clone());
        if stopper.engine.lock().link.session.is_finished() {
            tracing::debug!("closed");
        } else {
            tracing::warn!(%error, "failed");
        }
        if let Some(hardware) = hardware.as_ref().filter(|hardware| hardware.seat().is_some()) {
            events.retire(hardware).await;
        }
        // Destroying a queue pair and its regions can take milliseconds.
        tokio::task::spawn_blocking(move || drop((hardware, events)));
    };
    tokio::spawn(task.in_current_span());
}

/// Gives what later calls fail with, which after an orderly close none sees.
async fn drive(
    config: &Config,
    engine: &SharedEngine,
    pump: &mut Pump<AnySource>,
    events: &mut Events,
) -> Error {
    let (attention, outbox) = {
        let engine = engine.lock();
        (engine.attention.clone(), engine.outbox.clone())
    };
    let mut deadline = CloseDeadline::new(config.close_timeout);
    let period = config.link_timeout / Keepalive::TICKS;
    let mut ticks = interval_at(Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut stopped = pin!(poll_fn(|cx| match pump.poll_drain(cx) {
        Poll::Ready(error) => Poll::Ready(Error::from_queue(error)),
        Poll::Pending => events.poll_fault(cx),
    }));
    loop {
        // Draining comes first, so that a tick judges the link by all that has arrived.
        let ticked = tokio::select! {
            biased;
            error = &mut stopped => return error,
            () = attention.notified() => false,
            _ = ticks.tick() => true,
            error = deadline.expired(&outbox) => return error,
        };
        let engine = &mut *engine.lock();
        if let Some(fault) = &engine.fault {
            return fault.clone();
        }
        if engine.is_finished() {
            return Error::fatal(ErrorKind::Closed, "the connection is closed; connect again");
        }
        if ticked && !engine.tick() {
            return Error::timed_out(
                "the link did not answer",
                config.link_timeout,
                "link_timeout",
            );
        }
    }
}
