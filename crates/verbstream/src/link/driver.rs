//! The task of one link. It ends when both directions have, or at a fault, and then drops the
//! fabric, whatever handles the user still holds.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, sleep_until};
use verbstream_cq::{Pump, Wait, Watcher};
use verbstream_proto::{Keepalive, PoolAddress, PoolMessage};

use super::engine::SharedEngine;
use super::fabric::Fabric;
use super::peer_loans::PeerLoans;
use super::standby::Standby;
use crate::config::Config;
use crate::driver::{self, Driver};
use crate::error::{Error, Result};
use crate::recv::{AnySource, RecvQueue};
use crate::send::{CloseDeadline, Outbox};

/// How long a link outlives an abort, unless the peer hangs up sooner, having heard the reason.
const LAST_WORD_LIMIT: Duration = Duration::from_secs(1);

/// The part of a transport that only the driver uses, with no lock held.
pub(crate) trait Monitor<F: Fabric>: Send + Sized + 'static {
    /// A fault that no completion reports. It is polled at each turn of the driver.
    fn poll_fault(&mut self, _cx: &mut Context<'_>, _engine: &SharedEngine<F>) -> Poll<Error> {
        Poll::Pending
    }

    /// Makes the pool that the peer's loans land in, if their route is locked. It has a task of its own.
    fn open_landing(
        _engine: SharedEngine<F>,
        _loans: PeerLoans,
    ) -> impl Future<Output = Result<PoolAddress>> + Send {
        async { Err(Error::closed()) }
    }

    /// Disposes of the fabric of a link that is over.
    fn retire(self, fabric: F) -> impl Future<Output = ()> + Send {
        async move { drop(fabric) }
    }
}

/// For a fabric whose polls report every fault.
impl<F: Fabric> Monitor<F> for () {}

struct LinkDriver<F, M> {
    watch: FabricWatch<F>,
    outbox: Arc<Outbox>,
    deadline: CloseDeadline,
    /// When to give up on the last word of an abort.
    abort_ends: Option<Instant>,
    ticks: Interval,
    link_timeout: Duration,
    /// Once the link has stopped. It goes before the monitor.
    fabric: Option<F>,
    monitor: Option<M>,
}

/// Drains the fabric whenever it notifies, unless the receiver is doing so.
struct FabricWatch<F> {
    engine: SharedEngine<F>,
    queue: Watcher<AnySource>,
    pump: Pump<AnySource>,
    wait: Wait,
    standby: Standby,
    polls_at_last_turn: u64,
    /// Until the peer asks for them to land. It is asked only once.
    unrequested: Option<PeerLoans>,
}

async fn answer_pool_request<F: Fabric, M: Monitor<F>>(engine: SharedEngine<F>, loans: PeerLoans) {
    let pool = M::open_landing(engine.clone(), loans).await;
    let mut engine = engine.lock();
    if let (Err(error), false) = (&pool, engine.protocol.lifecycle.is_over()) {
        tracing::warn!("the peer's large messages will be copied: {error}");
    }
    engine.protocol.link.session.say_of_pool(PoolMessage::Answer(pool.ok()));
    engine.post();
}

impl<F: Fabric> FabricWatch<F> {
    /// Ready only if the fabric can no longer be waited on.
    fn poll<M: Monitor<F>>(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let mut engine = self.engine.lock();
        let requested = self.unrequested.take_if(|_| engine.protocol.is_pool_requested);
        if std::mem::take(&mut engine.protocol.is_pool_refused) {
            engine.fabric.iter_mut().for_each(F::deregister_pool);
        }
        if engine.protocol.loans.as_ref().is_some_and(|loans| loans.news.is_due()) {
            engine.advance();
        }
        let polls = engine.reader_polls;
        let has_polled = std::mem::replace(&mut self.polls_at_last_turn, polls) != polls;
        let stands_by = self.wait != Wait::Busy && self.standby.holds(cx, polls);
        engine.driver_stands_by = stands_by && !engine.needs_watching();
        let is_needed = !engine.driver_stands_by;
        drop(engine);
        if let Some(loans) = requested {
            tokio::spawn(answer_pool_request::<F, M>(self.engine.clone(), loans));
        }
        if !is_needed {
            // A receiver with a backlog does not drain, and control messages must not wait for that.
            self.queue.drain();
            return Poll::Pending;
        }
        // A sender cannot wait for the grace, so the receiver must show at each turn that it polls.
        if stands_by && has_polled && self.wait != Wait::Sleep {
            let _ = pin!(tokio::task::yield_now()).poll(cx);
            return Poll::Pending;
        }
        self.pump.poll_drain(cx).map(Error::from_queue)
    }
}

pub(super) fn spawn<F: Fabric>(
    config: &Config,
    engine: SharedEngine<F>,
    rx: &RecvQueue,
    monitor: impl Monitor<F>,
) {
    let period = config.link_timeout / Keepalive::TICKS;
    let mut ticks = interval_at(Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (lifecycle, outbox, unrequested) = {
        let protocol = &engine.lock().protocol;
        (protocol.lifecycle.clone(), protocol.outbox.clone(), protocol.loans.clone())
    };
    let (queue, pump, standby) = (rx.stream.watcher(), rx.stream.pump(), Standby::new());
    let driver = LinkDriver {
        watch: FabricWatch {
            engine,
            queue,
            pump,
            wait: config.wait,
            standby,
            polls_at_last_turn: 0,
            unrequested,
        },
        outbox,
        deadline: CloseDeadline::new(config.close_timeout),
        abort_ends: None,
        ticks,
        link_timeout: config.link_timeout,
        fabric: None,
        monitor: Some(monitor),
    };
    driver::spawn(lifecycle, driver);
}

impl<F: Fabric, M: Monitor<F>> LinkDriver<F, M> {
    /// Waits for a tick, or for a fault.
    async fn next_tick(&mut self) -> Result<()> {
        let engine = self.watch.engine.clone();
        if self.abort_ends.is_none() && engine.lock().protocol.abort.is_some() {
            self.abort_ends = Some(Instant::now() + LAST_WORD_LIMIT);
            self.watch.queue.drain();
        }
        let abort_ends = self.abort_ends;
        let fault = poll_fn(|cx| match (self.watch.poll::<M>(cx), &mut self.monitor) {
            (Poll::Pending, Some(monitor)) => monitor.poll_fault(cx, &self.watch.engine),
            (polled, _) => polled,
        });
        // Notifications come first, so that a tick judges the link by all that has arrived.
        tokio::select! {
            biased;
            error = fault => return Err(error),
            _ = self.ticks.tick() => {}
            error = self.deadline.expired(&self.outbox, || engine.lock().close_progress()) => return Err(error),
            () = sleep_until(abort_ends.unwrap_or_else(Instant::now)), if abort_ends.is_some() => return Err(Error::closed()),
        }
        if !self.watch.engine.lock().tick()? {
            let what = "the link did not answer";
            return Err(Error::timed_out(what, self.link_timeout, "link_timeout"));
        }
        Ok(())
    }
}

impl<F: Fabric, M: Monitor<F>> Driver for LinkDriver<F, M> {
    async fn step(&mut self) -> Result<()> {
        if let Err(error) = self.next_tick().await {
            // A failed request tells more than its event, and an end mark may be waiting.
            self.watch.queue.drain();
            self.watch.engine.lock().protocol.fail(error);
        }
        Ok(())
    }

    fn stop(&mut self, _: &Result<()>) {
        self.watch.queue.drain();
        self.fabric = self.watch.engine.lock().detach();
    }

    async fn linger(&mut self) {
        if let Some((fabric, monitor)) = self.fabric.take().zip(self.monitor.take()) {
            monitor.retire(fabric).await;
        }
    }
}
