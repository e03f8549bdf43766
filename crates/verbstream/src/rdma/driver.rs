//! The task of one connection. The handshake starts it; it ends when both directions have, or at
//! a fault, and then destroys the verbs objects, whatever handles the user still holds.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use tokio::time::{Instant, MissedTickBehavior, interval_at};
use tracing::Instrument;
use verbstream_cq::{Pump, Watcher};
use verbstream_proto::Keepalive;

use super::engine::SharedEngine;
use super::hardware::Hardware;
use super::one_sided::await_answers;
use crate::nic::Events;
use crate::recv::AnySource;
use crate::send::CloseDeadline;
use crate::{Config, Error, ErrorKind};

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
            events.retire(&hardware.qp.control).await;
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
