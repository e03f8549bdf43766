//! One connection's fabric and protocol, under the lock that the receiver, the writers and the driver share.
//!
//! Any of them may drain the fabric. Messages go straight to the receiver's buffer if it drains, and
//! otherwise wait here for its next call.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use verbstream_cq::{Drained, Prefetch};
use verbstream_proto::{PoolMessage, Tick, lone_message_of};

use super::contexts::SendContexts;
use super::fabric::{Fabric, Proof};
use super::poster::Backlog;
use super::protocol::Protocol;
use super::sleepers::{Sleeper, Sleepers};
use crate::driver::lock;
use crate::error::{Error, ErrorKind, Result};
use crate::recv::{AnySource, Run};

/// No device reads less of a loan between two of its reports.
const LEAST_FETCHED: u64 = 8 << 10;

/// Locked after the receive queue's lock, and before the outbox's.
pub(crate) struct SharedEngine<F>(Arc<Mutex<Engine<F>>>);

impl<F> SharedEngine<F> {
    pub(super) fn new(fabric: F, protocol: Protocol) -> Self {
        let sleepers = Sleepers::new();
        Self(Arc::new(Mutex::new(Engine {
            fabric: Some(fabric),
            protocol,
            early: Some(Prefetch::of::<AnySource>()),
            is_armed: false,
            waker: Waker::from(sleepers.clone()),
            sleepers,
            reader_polls: 0,
            driver_stands_by: false,
            is_writer_ahead: false,
        })))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, Engine<F>> {
        lock(&self.0)
    }
}

impl<F> Clone for SharedEngine<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

pub(crate) struct Engine<F> {
    /// Taken by the driver when the connection is over.
    pub(super) fabric: Option<F>,
    pub(super) protocol: Protocol,
    /// What others have drained for the receiver, until that is dropped.
    pub(super) early: Option<Prefetch<Run>>,
    /// The fabric will notify of its next completion.
    is_armed: bool,
    pub(super) sleepers: Arc<Sleepers>,
    /// Of `sleepers`.
    waker: Waker,
    /// Counts the drains that looked for messages.
    pub(super) reader_polls: u64,
    /// The driver has left the fabric to the receiver, and must be woken if a sender needs it.
    pub(super) driver_stands_by: bool,
    /// A writer has had to drain the fabric itself since anybody else did, so it is sending flat out.
    pub(super) is_writer_ahead: bool,
}

impl<F: Fabric> Engine<F> {
    /// The fabric, while the connection runs.
    pub(crate) fn fabric(&mut self) -> Result<&mut F> {
        self.fabric
            .as_mut()
            .filter(|_| self.protocol.is_running())
            .ok_or_else(|| self.protocol.fault())
    }

    /// Runs `change` and posts what it made due, unless the connection is over.
    pub(crate) fn change<R>(
        &mut self,
        change: impl FnOnce(&mut F, &mut SendContexts) -> R,
    ) -> Result<R> {
        let (false, Some(fabric)) = (self.protocol.lifecycle.is_over(), &mut self.fabric) else {
            return Err(self.fault());
        };
        let result = change(fabric, &mut self.protocol.poster.contexts);
        self.post();
        Ok(result)
    }

    /// Like [`change`](Self::change), for a writer's work, whose failure ends the connection.
    pub(crate) fn write<R>(&mut self, write: impl FnOnce(&mut F) -> Result<R>) -> Result<R> {
        let written = write(self.fabric()?).map_err(|error| self.protocol.fail(error));
        self.post_and_hurry();
        written.map_err(|()| self.fault())
    }

    pub(crate) fn ask_for_loan_window(&mut self, len: usize) {
        self.protocol.link.session.say_of_pool(PoolMessage::Request(len));
        self.post_and_hurry();
    }

    /// What calls fail with once the connection is over.
    pub(crate) fn fault(&self) -> Error {
        self.protocol.fault()
    }

    /// The receiver's drain.
    #[inline]
    pub(super) fn drain(&mut self, buffer: &mut Prefetch<Run>) -> Result<Drained> {
        if buffer.is_short() {
            self.note_poll();
        }
        if let Some(early) = self.early.as_mut().filter(|early| !early.is_empty()) {
            buffer.append(early);
            // That poll was as good as one now.
            if self.is_quiet() {
                return Ok(Drained::Empty);
            }
        }
        match (self.poll(buffer), self.protocol.link.session.peer_ending()) {
            (_, Some(ending)) => Error::of_ending(ending).map(|()| Drained::Ended),
            (Some(outcome), None) => outcome.map(|()| Drained::Ended),
            (None, None) if self.protocol.lifecycle.is_over() => Ok(Drained::More),
            (None, None) => Ok(Drained::Empty),
        }
    }

    #[inline]
    fn note_poll(&mut self) {
        self.reader_polls += 1;
        self.sleepers.note_poll();
    }

    /// Anybody else's drain.
    pub(super) fn reap(&mut self) {
        let has_receiver = self.early.is_some();
        let mut early = self.early.take().unwrap_or_else(Prefetch::of::<AnySource>);
        self.poll(&mut early);
        if has_receiver {
            self.early = Some(early);
        } else {
            early.take_all().for_each(|mut run| self.protocol.release(&mut run));
            self.advance();
        }
        if self.has_news() {
            self.sleepers.take(Sleeper::Receiver).into_iter().for_each(Waker::wake);
        }
    }

    /// Gives the connection's outcome if that was known before the poll, which has then found
    /// everything that came first.
    #[inline]
    fn poll(&mut self, buffer: &mut Prefetch<Run>) -> Option<Result<()>> {
        self.is_writer_ahead = false;
        let was_over = self.protocol.lifecycle.is_over();
        if self.fabric.as_mut().is_some_and(|fabric| self.protocol.poll(fabric, buffer)) {
            self.advance();
        }
        if was_over || self.protocol.abort.is_some() {
            return Some(self.conclude());
        }
        if self.protocol.link.session.peer_ended() {
            self.protocol.inbox.end();
        }
        None
    }

    /// Ends both directions of a connection that is over or aborted, and gives its outcome.
    #[cold]
    fn conclude(&mut self) -> Result<()> {
        let Protocol { poster, inbox, outbox, abort, lifecycle, .. } = &mut self.protocol;
        let outcome = abort.clone().map(Err).or(lifecycle.outcome().cloned()).unwrap_or(Ok(()));
        let fault = outcome.clone().err().unwrap_or_else(Error::closed);
        let is_lost = fault.kind() == ErrorKind::PeerLost && abort.is_none();
        let is_proven =
            self.fabric.as_ref().is_some_and(|it| it.traits().proof == Proof::Completion);
        if is_lost && poster.has_end_completed && is_proven {
            // The peer saw the end and exited before its acknowledgement could leave.
            outbox.delivered();
        }
        outbox.fail(fault);
        self.fabric.iter_mut().filter(|_| lifecycle.is_over()).for_each(F::stop);
        inbox.end();
        outcome
    }

    /// The short way of a lone message; see `CompletionSource::exchange`.
    #[inline]
    pub(super) fn exchange(&mut self, runs: &mut Vec<Run>) -> bool {
        let (true, Some(fabric)) =
            (self.protocol.is_running() && !self.has_news(), &mut self.fabric)
        else {
            return false;
        };
        let (protocol, mut is_made) = (&mut self.protocol, false);
        fabric.poll_lone(
            #[inline(always)]
            |slot, packet| {
                let message = lone_message_of(packet);
                let message = message.filter(|it| protocol.inbox.reads_in_place(it.len()));
                let Some(message) = message else { return false };
                let Protocol { link, slots, .. } = protocol;
                // SAFETY: a `Fabric` promises it.
                match unsafe { slots.exchange((slot, packet), message, link, runs) } {
                    Ok(()) => is_made = true,
                    Err(violation) => protocol.distrust(violation),
                }
                true
            },
        );
        if is_made {
            protocol.note_data();
            let is_due = protocol.link.is_repost_due() || protocol.link.is_control_due();
            self.note_poll();
            if is_due || self.needs_watching() {
                self.advance();
            }
        } else if F::CAN_BE_QUIET && !self.is_quiet() {
            self.reap();
        }
        is_made
    }

    /// Whether the receiver has something to take, or to hear of, that is no longer in the fabric.
    #[inline]
    fn has_news(&self) -> bool {
        self.early.as_ref().is_some_and(|early| !early.is_empty())
            || self.protocol.inbox.has_ended()
    }

    /// Whether a drain would find nothing that will not notify.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        self.protocol.is_running()
            && !self.has_news()
            && self.fabric.as_ref().is_some_and(F::is_quiet)
    }

    /// Asks for a notification, unless one is due. A drain must follow before anybody sleeps.
    pub(super) fn arm(&mut self) -> Result<()> {
        let is_due = !std::mem::replace(&mut self.is_armed, true);
        self.fabric.as_mut().filter(|_| is_due).map_or(Ok(()), F::arm)
    }

    /// Has `sleeper` woken by the next notification, unless it must first arm and drain again.
    pub(super) fn poll_notified(
        &mut self,
        sleeper: Sleeper,
        cx: &mut Context<'_>,
    ) -> Poll<Result<()>> {
        if !self.is_armed || (matches!(sleeper, Sleeper::Receiver) && self.has_news()) {
            return Poll::Ready(Ok(()));
        }
        self.sleepers.set(sleeper, cx.waker());
        // The fabric goes only after a drain has given the outcome, which wakes the receiver.
        let Some(fabric) = &mut self.fabric else { return Poll::Pending };
        let polled = fabric.poll_notified(&mut Context::from_waker(&self.waker));
        if polled.is_ready() {
            self.is_armed = false;
            self.sleepers.take(sleeper);
        }
        polled
    }

    /// Whether the driver still waits for a notification, so that it has been polled for another reason.
    pub(super) fn renew_driver(&self, waker: &Waker) -> bool {
        self.is_armed && self.sleepers.set(Sleeper::Driver, waker)
    }

    /// Ends the connection with `error` for this end, and has the driver see `reason` to the peer.
    pub(super) fn abort_with(&mut self, error: Error, reason: &str) {
        if self.protocol.is_running() {
            let Protocol { link, poster, lifecycle, abort, .. } = &mut self.protocol;
            (*abort, poster.is_over) = (Some(error), true);
            link.session.abort_with(reason);
            lifecycle.wake();
            self.post();
        }
    }

    /// Posts whatever is due.
    #[inline(never)]
    pub(super) fn advance(&mut self) {
        let protocol = &mut self.protocol;
        let (false, Some(fabric)) = (protocol.lifecycle.is_over(), &mut self.fabric) else {
            return protocol.slots.wind_up();
        };
        protocol.advance(fabric).unwrap_or_else(|error| protocol.fail(error));
        if self.driver_stands_by && self.needs_watching() {
            self.driver_stands_by = false;
            self.protocol.lifecycle.wake();
        }
    }

    /// [`advance`](Self::advance), after a change that the poster has not seen.
    #[inline]
    pub(super) fn post(&mut self) {
        self.protocol.poster.stir();
        self.advance();
    }

    /// [`post`](Self::post), for a writer. What that leaves behind must not wait for its task to yield.
    pub(super) fn post_and_hurry(&mut self) {
        self.post();
        if self.protocol.poster.backlog == Backlog::LeftBehind
            || self.fabric.as_ref().is_some_and(F::is_busy)
        {
            self.protocol.lifecycle.hurry();
        }
    }

    /// The same for a writer that has found the link idle.
    #[inline]
    pub(super) fn post_on_idle_link(&mut self) {
        let Protocol { link, poster, lifecycle, .. } = &mut self.protocol;
        let fabric = self.fabric.as_mut().filter(|it| !lifecycle.is_over() && !it.is_busy());
        match fabric.map_or(Ok(false), |fabric| poster.post_reply(link, fabric)) {
            Ok(true) => {}
            Ok(false) => self.post_and_hurry(),
            Err(error) => self.protocol.fail(error),
        }
    }

    /// Whether something other than the receiver waits for a completion.
    #[inline]
    pub(super) fn needs_watching(&self) -> bool {
        !self.protocol.poster.is_idle() || self.fabric.as_ref().is_some_and(F::is_busy)
    }

    /// Counts that rise while our bytes reach the peer, and while its bytes reach us.
    pub(super) fn progress(&self) -> (u64, u64) {
        let Protocol { link, fetch_reports, poster, outbox, .. } = &self.protocol;
        let (delivered, received) = self.fabric.as_ref().map_or((0, 0), F::progress);
        let fetched = (*fetch_reports).min(outbox.loans.bytes_sent() / LEAST_FETCHED);
        (delivered + fetched + poster.progress(), received + u64::from(link.packets_received()))
    }

    /// A count that rises with whatever the peer's runtime sends.
    pub(super) fn heard(&self) -> u64 {
        let (link, (delivered, received)) =
            (&self.protocol.link, self.fabric.as_ref().map_or((0, 0), F::progress));
        link.session.heard() + u64::from(link.packets_received()) + delivered + received
    }

    pub(super) fn ping(&mut self) {
        self.protocol.link.session.ping();
        self.advance();
    }

    /// Called a few times in each `link_timeout`. Returns whether the link still counts as alive.
    pub(super) fn tick(&mut self) -> Result<bool> {
        let (Protocol { link, poster, keepalive, .. }, Some(fabric)) =
            (&mut self.protocol, &mut self.fabric)
        else {
            return Ok(true);
        };
        fabric.tick()?;
        if fabric.traits().proof != Proof::Echo {
            // An end that may not send yet is waiting for the peer's first packet.
            match keepalive.tick(poster.awaits_answer() || !link.may_send()) {
                Tick::Dead => return Ok(false),
                Tick::Probe => poster.request_probe(),
                Tick::Alive => {}
            }
        }
        self.post();
        Ok(true)
    }

    /// Frees the memory of the receiving direction, which has gone idle.
    pub(super) fn shrink(&mut self) -> Result<()> {
        let Protocol { link, slots, inbox, .. } = &mut self.protocol;
        inbox.shrink();
        self.early.iter_mut().for_each(Prefetch::shrink);
        if let Some(fabric) = &mut self.fabric {
            // Even one slot that is not posted again can hold much memory.
            link.repost();
            slots.post_free(fabric)?;
            fabric.shrink(link)?;
        }
        self.advance();
        Ok(())
    }

    /// Gives the fabric up. What was received stays readable.
    pub(super) fn detach(&mut self) -> Option<F> {
        let mut fabric = self.fabric.take()?;
        self.protocol.slots.keeper = Some(fabric.slot_keeper());
        self.protocol.slots.wind_up();
        self.sleepers.take(Sleeper::Driver);
        Some(fabric)
    }
}
