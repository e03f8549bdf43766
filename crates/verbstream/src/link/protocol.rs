//! What a link does with each completion, and what it then posts. It is the same over every fabric.
#![allow(unsafe_code)]

use std::sync::Arc;

use verbstream_cq::Prefetch;
use verbstream_proto::{Control, Keepalive, Link, PoolMessage, Violation};

use super::fabric::{Completion, Fabric};
use super::packetizer::Packetizer;
use super::peer_loans::PeerLoans;
use super::poster::Poster;
use super::slots::LeasedSlots;
use crate::driver::Lifecycle;
use crate::error::{Error, ErrorKind, Result};
use crate::recv::{Inbox, Run};
use crate::send::Outbox;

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
    /// The control messages that came while the peer was fetching our loans.
    pub(super) fetch_reports: u64,
    pub(super) keepalive: Keepalive,
    /// The peer broke the protocol, so its later packets mean nothing.
    pub(super) is_distrusted: bool,
    /// What every call fails with, since either end aborted with a reason. After our own abort the
    /// link lives on until the peer has heard.
    pub(super) abort: Option<Error>,
}

impl Protocol {
    #[inline]
    pub(super) fn is_running(&self) -> bool {
        !self.lifecycle.is_over() && self.abort.is_none()
    }

    /// Empties the fabric, which is bounded since nothing is posted meanwhile. Returns whether it had anything.
    #[inline]
    pub(super) fn poll(&mut self, fabric: &mut impl Fabric, buffer: &mut Prefetch<Run>) -> bool {
        let (mut has_any, mut frees_room) = (false, false);
        let polled = fabric.poll(|completion| {
            has_any = true;
            frees_room |= matches!(completion, Completion::Sent { .. } | Completion::Room);
            // SAFETY: a `Fabric` promises it.
            unsafe { self.take(completion, buffer) };
        });
        polled.unwrap_or_else(|error| self.fail(error));
        if frees_room {
            self.outbox.wake_writers();
            self.outbox.notify();
        }
        has_any
    }

    /// # Safety
    ///
    /// A packet's bytes last as [`Fabric`] promises.
    #[inline]
    unsafe fn take(&mut self, completion: Completion<'_>, buffer: &mut Prefetch<Run>) {
        let Self { link, inbox, slots, poster, .. } = self;
        let taken = match completion {
            Completion::Packet { slot, bytes } if self.abort.is_some() && !self.is_distrusted => {
                // Only its credit matters, which the last word may wait for.
                let _ = link.receive(bytes);
                return slots.discard(slot);
            }
            Completion::Packet { slot, .. } | Completion::Immediate { slot, .. }
                if self.is_distrusted || self.abort.is_some() =>
            {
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
                if poster.complete(id) {
                    self.lifecycle.note_use();
                }
                return self.note_progress(answered);
            }
            Completion::Other { answered } => return self.note_progress(answered),
            Completion::Room => return,
            Completion::Failed { slot, error } => {
                slot.into_iter().for_each(|slot| slots.discard(slot));
                return self.fail(error);
            }
        };
        match taken {
            Ok(None) => self.note_data(),
            Ok(Some(control)) => self.obey(&control),
            Err(violation) => self.distrust(violation),
        }
    }

    #[inline]
    pub(super) fn note_data(&mut self) {
        self.keepalive.heard();
        self.poster.is_answering = true;
        self.lifecycle.note_use();
    }

    fn note_progress(&mut self, answered: bool) {
        self.poster.stir();
        if answered {
            self.keepalive.heard();
        }
    }

    #[cold]
    pub(super) fn distrust(&mut self, violation: Violation) {
        self.is_distrusted = true;
        self.fail(Error::violation(violation));
    }

    fn obey(&mut self, control: &Control) {
        self.note_progress(true);
        self.poster.is_over |= control.end_ack || control.gone.is_some();
        if let Some((context, id)) = control.abort {
            self.inbox.abort(context, id);
        }
        for &report in control.loans.iter().flatten() {
            self.outbox.loans.report(report);
            self.lifecycle.note_use();
        }
        match (control.pool, &self.loans) {
            (Some(PoolMessage::Request(len)), Some(loans)) => loans.pool.take_request(len),
            (Some(message), _) => self.outbox.loans.hear(message),
            (None, _) => {}
        }
        if control.pool.is_some() || control.loans[0].is_some() {
            self.outbox.wake_writers();
            self.outbox.notify();
        }
        self.fetch_reports += u64::from(self.link.names_loans());
        if control.stop && self.outbox.disconnected() {
            self.close_contexts();
        }
        if control.end_ack {
            self.outbox.delivered();
        }
        if let Some(gone) = control.gone {
            // A send either sees this, and fails, or is seen below.
            self.poster.bell.close();
            let all_sent = !self.poster.contexts.any(Packetizer::has_unposted);
            self.outbox
                .peer_closed(gone.read_all && all_sent && gone.packets == self.link.packets_sent());
        }
    }

    /// The end mark is to follow what the contexts have accepted.
    pub(super) fn close_contexts(&mut self) {
        self.poster.contexts.ending = self.outbox.ending();
        self.lifecycle.wake();
    }

    /// Takes back a run that was read.
    #[inline]
    pub(super) fn release(&mut self, run: &mut Run) {
        if let Some(lease) = self.inbox.release(run) {
            self.slots.unlease(lease, &mut self.link);
        }
    }

    /// Posts whatever is due: receives, the fabric's own requests, data and control messages.
    #[inline]
    pub(super) fn advance(&mut self, fabric: &mut impl Fabric) -> Result<()> {
        let Self { link, poster, .. } = self;
        if link.take_repost() {
            self.slots.post_free(fabric)?;
        }
        self.loans.iter().for_each(|loans| loans.pass_news_to(&mut link.session));
        link.withhold_credit(self.inbox.is_full(link.peer_urgency()));
        loop {
            fabric.advance(link, &poster.contexts)?;
            if poster.is_idle() && !link.is_control_due() {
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
            poster.stir();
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

    /// What calls fail with once the connection is over.
    pub(super) fn fault(&self) -> Error {
        let fault = self.lifecycle.outcome().cloned().and_then(Result::err);
        self.abort.clone().or(fault).unwrap_or_else(Error::closed)
    }
}
