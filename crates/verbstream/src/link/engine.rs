//! The state of one connection, which the receiver, the writers and the driver all advance.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard};

use rustix::mm::Advice;
use verbstream_cq::{Drained, Prefetch};
use verbstream_proto::{Control, Keepalive, Link, PoolMessage, Tick, Violation, lone_message_of};
use verbstream_ring::Context;

use super::activity::Activity;
use super::contexts::SendContexts;
use super::fabric::{Completion, Fabric, Proof};
use super::packetizer::Packetizer;
use super::peer_loans::PeerLoans;
use super::poster::Poster;
use super::slots::LeasedSlots;
use crate::config::Config;
use crate::driver::{Lifecycle, lock};
use crate::error::{Error, ErrorKind, Result};
use crate::recv::{Inbox, Run, drain_then_report};
use crate::send::{CloseProgress, Outbox, free_pages};

/// No device reads less of a loan between two of its reports.
const LEAST_FETCHED: u64 = 8 << 10;

/// Locked after the receive queue's lock, and before the outbox's.
pub(crate) struct SharedEngine<F>(Arc<Mutex<Engine<F>>>);

impl<F> SharedEngine<F> {
    pub(super) fn new(engine: Engine<F>) -> Self {
        Self(Arc::new(Mutex::new(engine)))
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
    /// Counts the drains that looked for messages, and the times that messages were given back.
    pub(super) reader_polls: u64,
    /// The driver has left the fabric to the receiver, and must be woken if a sender needs it.
    pub(super) driver_stands_by: bool,
    sending: Activity,
    receiving: Activity,
    /// How much had come for the receiver, when the close deadline last looked.
    received: u64,
    has_reported_end: bool,
}

/// The part of an [`Engine`] that is the same over every fabric.
pub(super) struct Protocol {
    pub(super) link: Link,
    pub(super) poster: Poster,
    pub(super) slots: LeasedSlots,
    pub(super) inbox: Inbox,
    pub(super) outbox: Arc<Outbox>,
    /// Nothing is posted once it has an outcome.
    pub(super) lifecycle: Arc<Lifecycle>,
    /// Unless either end offers no pool.
    pub(super) loans: Option<PeerLoans>,
    /// The peer has asked for a pool, which the driver makes.
    pub(super) is_pool_requested: bool,
    /// It has refused our loans, so the driver unlocks our pool.
    pub(super) is_pool_refused: bool,
    /// The control messages that came while the peer was fetching ours.
    fetch_reports: u64,
    keepalive: Keepalive,
    proof: Proof,
    has_locked_contexts: bool,
    /// The peer broke the protocol, so its later packets mean nothing.
    distrusted: bool,
    /// What every call fails with, since either end aborted with a reason. After our own abort the
    /// link lives on until the peer has heard.
    pub(super) abort: Option<Error>,
}

impl<F: Fabric> Engine<F> {
    pub(super) fn new(mut fabric: F, link: Link, config: &Config, pool_len: usize) -> Self {
        let (lifecycle, mut inbox) = (Lifecycle::new(), Inbox::reusing_buffers(config));
        let loans = (pool_len > 0).then(|| PeerLoans::new(pool_len, lifecycle.clone()));
        if let Some(loans) = &loans {
            inbox.pool = Some(loans.pool.clone());
            fabric.start_loans(loans.clone());
        }
        let (traits, outbox) = (fabric.traits(), Outbox::new(config));
        let protocol = Protocol {
            link,
            poster: Poster::new(traits, outbox.loans.clone()),
            slots: LeasedSlots::new(traits.slots, Link::slots(config.queue_depth)),
            inbox,
            outbox,
            lifecycle,
            loans,
            is_pool_requested: false,
            is_pool_refused: false,
            fetch_reports: 0,
            keepalive: Keepalive::default(),
            proof: traits.proof,
            has_locked_contexts: traits.has_locked_contexts,
            distrusted: false,
            abort: None,
        };
        let (sending, receiving) = Default::default();
        Self {
            fabric: Some(fabric),
            protocol,
            reader_polls: 0,
            driver_stands_by: false,
            sending,
            receiving,
            received: 0,
            has_reported_end: false,
        }
    }

    /// The fabric, while the connection runs.
    pub(crate) fn fabric(&mut self) -> Result<&mut F> {
        match &mut self.fabric {
            Some(fabric) if !self.protocol.lifecycle.is_over() && self.protocol.abort.is_none() => {
                Ok(fabric)
            }
            _ => Err(self.protocol.fault()),
        }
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

    /// What calls fail with once the connection is over.
    pub(crate) fn fault(&self) -> Error {
        self.protocol.fault()
    }

    /// Empties the fabric, which is bounded since nothing is posted meanwhile. `lifecycle` is ours.
    #[inline]
    pub(super) fn drain(
        &mut self,
        lifecycle: &Lifecycle,
        buffer: &mut Prefetch<Run>,
    ) -> Result<Drained> {
        self.reader_polls += u64::from(buffer.is_short());
        let drained = drain_then_report(lifecycle, || {
            self.poll(buffer);
            Ok(Drained::Empty)
        });
        let is_open = !self.protocol.link.session.peer_ended() && self.protocol.abort.is_none();
        match drained {
            Ok(Drained::Empty | Drained::More) if is_open => drained,
            _ => self.end_receiving(drained),
        }
    }

    #[inline]
    fn poll(&mut self, buffer: &mut Prefetch<Run>) {
        let (protocol, mut any, mut any_sent) = (&mut self.protocol, false, false);
        let Some(fabric) = &mut self.fabric else { return };
        let polled = fabric.poll(|completion| {
            any = true;
            any_sent |= matches!(completion, Completion::Sent { .. });
            // SAFETY: a `Fabric` promises it.
            unsafe { protocol.take(completion, buffer) };
        });
        polled.unwrap_or_else(|error| protocol.fail(error));
        if any_sent {
            protocol.outbox.wake_writers();
            protocol.outbox.notify();
        }
        // In a queue of many peers, the others change what this one may have.
        if any || protocol.inbox.membership.peer().is_some() {
            self.advance();
        }
    }

    /// The peer's end mark has come, an end has aborted, or `drained` is the outcome of the whole
    /// connection.
    fn end_receiving(&mut self, drained: Result<Drained>) -> Result<Drained> {
        let Protocol { link, poster, inbox, outbox, proof, abort, lifecycle, .. } =
            &mut self.protocol;
        let drained = abort.clone().map_or(drained, Err);
        if let Ok(Drained::Ended) | Err(_) = drained {
            let fault = drained.clone().err().unwrap_or_else(Error::closed);
            let is_lost = fault.kind() == ErrorKind::PeerLost && abort.is_none();
            if is_lost && poster.end_completed && *proof == Proof::Completion {
                // The peer saw the end and exited before its acknowledgement could leave.
                outbox.delivered();
            }
            outbox.fail(fault);
            self.fabric.iter_mut().filter(|_| lifecycle.is_over()).for_each(F::stop);
        }
        inbox.end();
        match link.session.peer_ending() {
            None => drained,
            // The queue keeps its first outcome, and an error would be made for each drain.
            Some(_) if std::mem::replace(&mut self.has_reported_end, true) => Ok(Drained::Ended),
            Some(ending) => Error::of_ending(ending).map(|()| Drained::Ended),
        }
    }

    /// Ends the connection with `error` for this end, and has the driver see `reason` to the peer.
    pub(super) fn abort_with(&mut self, error: Error, reason: &str) {
        let Protocol { link, poster, lifecycle, abort, .. } = &mut self.protocol;
        if abort.is_none() && !lifecycle.is_over() {
            (*abort, poster.is_over) = (Some(error), true);
            link.session.abort_with(reason);
            lifecycle.wake();
            self.post();
        }
    }

    /// [`advance`](Self::advance), after a change that the poster has not seen.
    #[inline]
    pub(super) fn post(&mut self) {
        self.protocol.poster.is_idle = false;
        self.advance();
    }

    /// [`post`](Self::post), for a writer that has found the link idle.
    #[inline]
    pub(super) fn post_for_writer(&mut self) {
        let Protocol { link, poster, lifecycle, .. } = &mut self.protocol;
        let fabric = self.fabric.as_mut().filter(|it| !lifecycle.is_over() && !it.is_busy());
        match fabric.map_or(Ok(false), |fabric| poster.post_reply(link, fabric)) {
            Ok(true) => {}
            Ok(false) => self.post_and_hurry(),
            Err(error) => self.protocol.fail(error),
        }
    }

    /// [`post`](Self::post), for a writer. What that leaves behind must not wait for its task to yield.
    pub(super) fn post_and_hurry(&mut self) {
        self.post();
        if self.protocol.poster.has_left_behind || self.fabric.as_ref().is_some_and(F::is_busy) {
            self.protocol.lifecycle.hurry();
        }
    }

    /// The short way of a lone message; see `CompletionSource::exchange`.
    #[inline]
    pub(super) fn exchange(&mut self, runs: &mut Vec<Run>) -> bool {
        let protocol = &mut self.protocol;
        let (false, Some(fabric)) =
            (protocol.lifecycle.is_over() || protocol.abort.is_some(), &mut self.fabric)
        else {
            return false;
        };
        let mut is_made = false;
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
            protocol.keepalive.heard();
            (protocol.poster.answered, self.reader_polls) = (true, self.reader_polls + 1);
            let is_due = protocol.link.is_repost_due() || protocol.link.is_control_due();
            if is_due || self.needs_watching() {
                self.advance();
            }
        }
        is_made
    }

    /// Posts whatever is due: receives, the fabric's own requests, data and control messages.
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

    /// Whether something other than the receiver waits for a completion.
    #[inline]
    pub(super) fn needs_watching(&self) -> bool {
        !self.protocol.poster.is_idle || self.fabric.as_ref().is_some_and(F::is_busy)
    }

    pub(super) fn close_progress(&mut self) -> CloseProgress {
        let Protocol { link, fetch_reports, poster, outbox, .. } = &self.protocol;
        let (delivered, received) = self.fabric.as_ref().map_or((0, 0), F::progress);
        let fetched = (*fetch_reports).min(outbox.loans.bytes_sent() / LEAST_FETCHED);
        // The acknowledgement may be behind the peer's own data.
        if link.session.is_receiving() {
            self.received = received + u64::from(link.packets_received());
        }
        let moved = delivered + fetched + poster.progress() + self.received;
        CloseProgress { awaits_peer: link.session.awaits_peer_end(), moved }
    }

    /// Called a few times in each `link_timeout`. Returns whether the link still counts as alive.
    pub(super) fn tick(&mut self) -> Result<bool> {
        self.shrink_if_idle()?;
        let Protocol { link, poster, keepalive, proof, .. } = &mut self.protocol;
        self.fabric.as_mut().map_or(Ok(()), |fabric| fabric.tick(link))?;
        if *proof != Proof::Echo {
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

    /// Frees the memory of a direction in which no data has passed since the last tick.
    fn shrink_if_idle(&mut self) -> Result<()> {
        let protocol = &mut self.protocol;
        if self.sending.has_just_stopped(protocol.link.packets_sent()) {
            protocol.outbox.rings().for_each(|ring| protocol.free_pages(ring));
        }
        if !self.sending.was_busy {
            protocol.outbox.loans.free_pages();
        }
        if self.receiving.is_idle(protocol.link.packets_received()) {
            protocol.inbox.free_spare_buffers();
            if let Some(fabric) = &mut self.fabric {
                // Even one slot that is not posted again can hold much memory.
                protocol.link.repost();
                protocol.slots.post_free(fabric)?;
                fabric.shrink()?;
            }
        }
        Ok(())
    }

    /// Gives the fabric up. What was received stays readable.
    pub(super) fn detach(&mut self) -> Option<F> {
        let mut fabric = self.fabric.take()?;
        self.protocol.slots.keeper = Some(fabric.slot_keeper());
        self.protocol.slots.wind_up();
        Some(fabric)
    }
}

impl Protocol {
    /// # Safety
    ///
    /// A packet's bytes last as [`Fabric`] promises.
    #[inline]
    unsafe fn take(&mut self, completion: Completion<'_>, buffer: &mut Prefetch<Run>) {
        let Self { link, inbox, slots, poster, .. } = self;
        let taken = match completion {
            Completion::Packet { slot, .. } | Completion::Immediate { slot, .. }
                if self.distrusted =>
            {
                return slots.discard(slot);
            }
            Completion::Packet { slot, bytes } if self.abort.is_some() => {
                // Only its credit matters, which the last word may wait for.
                let _ = link.receive(bytes);
                return slots.discard(slot);
            }
            Completion::Immediate { slot, .. } if self.abort.is_some() => {
                return slots.discard(slot);
            }
            Completion::Packet { slot, bytes } => {
                // SAFETY: the caller's promise.
                let taken = unsafe { slots.take_packet((slot, bytes), link, inbox, buffer) };
                if let Ok(Some(control)) = &taken
                    && let Some(reason) = control.reason(bytes)
                {
                    self.lifecycle.fail(self.abort.insert(Error::peer_aborted(reason)).clone());
                }
                taken
            }
            Completion::Immediate { slot, immediate } => {
                slots.take_immediate((slot, immediate), link, inbox, buffer).map(|()| None)
            }
            Completion::Sent { id, answered } => {
                poster.complete(id);
                return self.note_progress(answered);
            }
            Completion::Other { answered } => return self.note_progress(answered),
            Completion::Failed { slot, error } => {
                slot.into_iter().for_each(|slot| slots.discard(slot));
                return self.fail(error);
            }
        };
        self.keepalive.heard();
        match taken {
            Ok(None) => self.poster.answered = true,
            Ok(Some(control)) => self.obey(&control),
            Err(violation) => self.distrust(violation),
        }
    }

    #[cold]
    fn distrust(&mut self, violation: Violation) {
        self.distrusted = true;
        self.fail(Error::violation(violation));
    }

    pub(super) fn free_pages(&self, ring: &Context) {
        if !self.has_locked_contexts {
            free_pages(ring, Advice::LinuxDontNeed);
        }
    }

    /// The end mark is to follow what the contexts have accepted.
    pub(super) fn close_contexts(&mut self) {
        self.poster.contexts.ending = self.outbox.ending();
        self.lifecycle.wake();
    }

    fn note_progress(&mut self, answered: bool) {
        self.poster.is_idle = false;
        if answered {
            self.keepalive.heard();
        }
    }

    fn obey(&mut self, control: &Control) {
        self.poster.is_idle = false;
        self.poster.is_over |= control.end_ack || control.gone.is_some();
        if let Some((context, id)) = control.abort {
            self.inbox.abort(context, id);
        }
        for &(first, status) in control.loans.iter().flatten() {
            self.outbox.loans.report(first, status);
            self.outbox.notify();
        }
        match control.pool {
            Some(PoolMessage::Request) => {
                self.is_pool_requested = true;
                self.lifecycle.wake();
            }
            Some(PoolMessage::Answer(pool)) if self.outbox.loans.take_answer(pool.is_some()) => {
                self.poster.loan_writes.to = pool.unwrap_or_default();
                self.is_pool_refused = pool.is_none();
                self.lifecycle.wake();
            }
            _ => {}
        }
        self.fetch_reports += u64::from(self.link.names_loans());
        if control.stop && self.outbox.disconnected() {
            self.close_contexts();
        }
        if control.end_ack {
            self.outbox.loans.take_all_back();
            self.outbox.delivered();
        }
        if let Some(gone) = control.gone {
            // A send either sees this, and fails, or is seen below.
            self.poster.bell.close();
            let all_sent = !self.poster.contexts.iter().any(Packetizer::has_unposted);
            self.outbox
                .peer_closed(gone.read_all && all_sent && gone.packets == self.link.packets_sent());
        }
    }

    #[inline]
    fn advance(&mut self, fabric: &mut impl Fabric) -> Result<()> {
        let Self { link, poster, .. } = self;
        if link.take_repost() {
            self.slots.post_free(fabric)?;
        }
        if let Some(loans) = self.loans.as_ref().filter(|loans| loans.news.is_due()) {
            loans.news.pass_to(&mut link.session);
        }
        link.withhold_credit(self.inbox.is_full(link.peer_urgency()));
        loop {
            fabric.advance(link, &poster.contexts)?;
            if poster.is_idle && !link.is_control_due() {
                return Ok(());
            }
            if !poster.post(link, fabric)? {
                break;
            }
            self.outbox.wake_writers();
            self.outbox.notify();
            // The fabric's own work may have been waiting for those blocks.
            if !fabric.is_busy() {
                break;
            }
        }
        if link.session.is_finished() {
            poster.is_idle = false;
            // Our last word must arrive first.
            if !poster.awaits_answer() {
                self.lifecycle.finish(Ok(()));
            }
        }
        Ok(())
    }

    /// Waiters learn of it at the next drain, which the driver sees to.
    #[cold]
    pub(super) fn fail(&self, error: Error) {
        // Once all was said, the peer may hang up first.
        let is_orderly = error.kind() == ErrorKind::PeerLost && self.link.session.is_finished();
        self.lifecycle.finish(if is_orderly {
            Ok(())
        } else {
            Err(self.abort.clone().unwrap_or(error))
        });
    }

    fn fault(&self) -> Error {
        let fault = self.lifecycle.outcome().cloned().and_then(Result::err);
        self.abort.clone().or(fault).unwrap_or_else(Error::closed)
    }
}
