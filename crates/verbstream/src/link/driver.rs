//! The task of one link. It ends when both directions have, or at a fault, and then drops the
//! fabric, whatever handles the user still holds.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, sleep_until};
use verbstream_cq::Wait;
use verbstream_proto::Keepalive;

use super::engine::SharedEngine;
use super::fabric::Fabric;
use super::sleepers::Sleeper;
use super::standby::SHARED_TURNS;
use crate::config::Config;
use crate::driver::{self, Activity, Driver, IdleClock, PeerClock, Use};
use crate::error::{Error, Result};
use crate::send::{CloseDeadline, CloseProgress, Outbox};

/// Notifications in a row before the driver gives way. A guess.
const MAX_PASSES: usize = 16;

/// The part of a transport that only the driver uses, with no lock held.
pub(crate) trait Monitor<F: Fabric>: Send + Sized + 'static {
    /// A fault that no completion reports. It is polled at each turn of the driver.
    fn poll_fault(&mut self, _cx: &mut Context<'_>, _engine: &SharedEngine<F>) -> Poll<Error> {
        Poll::Pending
    }

    /// Disposes of the fabric of a link that is over.
    fn retire(self, fabric: F) -> impl Future<Output = ()> + Send {
        async move { drop(fabric) }
    }
}

struct LinkDriver<F, M> {
    watch: FabricWatch<F>,
    outbox: Arc<Outbox>,
    deadline: CloseDeadline,
    peer_clock: PeerClock,
    /// How much had come for the receiver, when the deadline last looked.
    received: u64,
    /// When to give up on the last word of an abort.
    abort_ends: Option<Instant>,
    ticks: Interval,
    link_timeout: Duration,
    idle: IdleClock,
    sending: Activity,
    receiving: Activity,
    /// Once the link has stopped. It goes before the monitor.
    fabric: Option<F>,
    monitor: Option<M>,
}

/// Drains the fabric whenever it notifies, unless the receiver is doing so.
struct FabricWatch<F> {
    engine: SharedEngine<F>,
    wait: Wait,
    /// Those of its turns since it was last called back in which the receiver had polled too.
    shared_turns: u32,
    polls_at_last_turn: u64,
}

impl<F: Fabric> FabricWatch<F> {
    /// Ready only if the fabric can no longer be waited on.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let mut engine = self.engine.lock();
        engine.is_writer_ahead = false;
        let polls = engine.reader_polls;
        let has_polled = std::mem::replace(&mut self.polls_at_last_turn, polls) != polls;
        let is_called_back = engine.sleepers.resume();
        self.shared_turns = if is_called_back {
            0
        } else {
            SHARED_TURNS.min(self.shared_turns + u32::from(has_polled))
        };
        let stands_by = self.wait != Wait::Busy && self.shared_turns == SHARED_TURNS;
        engine.driver_stands_by = stands_by && !engine.needs_watching();
        if engine.driver_stands_by {
            engine.sleepers.stand_by(cx.waker());
            return Poll::Pending;
        }
        if self.wait == Wait::Busy {
            engine.reap();
        // A sender cannot wait for the grace, so the receiver must show at each turn that it polls.
        } else if !(stands_by && has_polled && self.wait != Wait::Sleep) {
            // A timer that has woken us must not cover for a lost wake-up.
            if engine.renew_driver(cx.waker()) {
                return Poll::Pending;
            }
            for _ in 0..MAX_PASSES {
                engine.arm()?;
                if !engine.is_quiet() {
                    engine.reap();
                }
                ready!(engine.poll_notified(Sleeper::Driver, cx))?;
            }
        }
        let _ = pin!(tokio::task::yield_now()).poll(cx);
        Poll::Pending
    }
}

pub(super) fn spawn<F: Fabric>(config: &Config, engine: SharedEngine<F>, monitor: impl Monitor<F>) {
    let period = config.link_timeout / Keepalive::TICKS;
    let mut ticks = interval_at(Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let outbox = engine.lock().protocol.outbox.clone();
    let (lifecycle, (idle, sending, receiving)) =
        (outbox.account.lifecycle.clone(), Default::default());
    let driver = LinkDriver {
        watch: FabricWatch { engine, wait: config.wait, shared_turns: 0, polls_at_last_turn: 0 },
        outbox,
        deadline: CloseDeadline::new(config.close_timeout),
        peer_clock: PeerClock::new(config.port.peer_timeout),
        received: 0,
        abort_ends: None,
        ticks,
        link_timeout: config.link_timeout,
        idle,
        sending,
        receiving,
        fabric: None,
        monitor: Some(monitor),
    };
    driver::spawn(lifecycle, driver);
}

impl<F: Fabric, M: Monitor<F>> LinkDriver<F, M> {
    /// Waits for a tick of either clock, or for a fault.
    async fn next_tick(&mut self) -> Result<()> {
        let engine = self.watch.engine.clone();
        {
            let mut engine = engine.lock();
            if self.abort_ends.is_none() && engine.protocol.abort.is_some() {
                self.abort_ends = Some(Instant::now() + driver::LAST_WORD_LIMIT);
                engine.reap();
            }
            // Whoever woke us may have left news of loans, or of the budget.
            engine.advance();
        }
        let fault = poll_fn(|cx| match (self.watch.poll(cx), &mut self.monitor) {
            (Poll::Pending, Some(monitor)) => monitor.poll_fault(cx, &self.watch.engine).map(Err),
            (polled, _) => polled,
        });
        let progress = || {
            let engine = engine.lock();
            let ((delivered, received), session) =
                (engine.progress(), &engine.protocol.link.session);
            // The acknowledgement may be behind the peer's own data.
            if session.is_receiving() {
                self.received = received;
            }
            CloseProgress {
                awaits_peer: session.awaits_peer_end(),
                moved: delivered + self.received,
            }
        };
        let abort_ends = self.abort_ends;
        // Notifications come first, so that a tick judges the link by all that has arrived.
        tokio::select! {
            biased;
            failed = fault => failed,
            _ = self.ticks.tick() => match engine.lock().tick()? {
                true => Ok(()),
                false => Err(Error::timed_out("the link did not answer", self.link_timeout, "link_timeout")),
            },
            () = self.idle.tick(&self.outbox.account.lifecycle.is_in_use) => self.shrink_what_is_idle(),
            error = self.deadline.expired(&self.outbox, progress) => Err(error),
            due = self.peer_clock.ping_due(|| engine.lock().heard()) => due.map(|()| engine.lock().ping()),
            () = async { sleep_until(abort_ends.unwrap_or_else(Instant::now)).await }, if abort_ends.is_some() => Err(Error::closed()),
        }
    }

    fn shrink_what_is_idle(&mut self) -> Result<()> {
        let mut engine = self.watch.engine.lock();
        let sending = self.sending.judge(self.outbox.released());
        let receiving = self.receiving.judge(
            u64::from(engine.protocol.link.packets_received()) + engine.protocol.slots.freed,
        );
        if sending == Use::Stopped
            && engine.fabric.as_ref().is_some_and(|it| !it.traits().has_locked_contexts)
        {
            self.outbox.free_pages();
        }
        if receiving == Use::Stopped {
            engine.shrink()?;
        }
        drop(engine);
        if self.outbox.loans.trim() || [sending, receiving].contains(&Use::Busy) {
            self.outbox.account.lifecycle.note_use();
        }
        Ok(())
    }
}

impl<F: Fabric, M: Monitor<F>> Driver for LinkDriver<F, M> {
    async fn step(&mut self) -> Result<()> {
        if let Err(error) = self.next_tick().await {
            let mut engine = self.watch.engine.lock();
            // A failed request tells more than its event, and an end mark may be waiting.
            engine.reap();
            engine.protocol.fail(error);
        }
        Ok(())
    }

    fn stop(&mut self, _: &Result<()>) {
        let mut engine = self.watch.engine.lock();
        engine.reap();
        self.fabric = engine.detach();
        // A message that is kept may hold a sender, and so the contexts.
        self.outbox.free_pages();
    }

    async fn linger(&mut self) {
        if let Some((fabric, monitor)) = self.fabric.take().zip(self.monitor.take()) {
            monitor.retire(fabric).await;
        }
    }
}
