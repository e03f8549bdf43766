//! The state of one connection, which the receiver, the writers and the driver all advance.

use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::Notify;
use verbstream_cq::{Drained, Prefetch};
use verbstream_proto::{Control, Keepalive, Link, Tick};
use verbstream_verbs::{Opcode, Status, WorkCompletion};

use super::feed::Feed;
use super::hardware::Hardware;
use super::one_sided::{OneSided, is_one_sided};
use super::poster::Poster;
use super::slots::{Slots, slot_of};
use crate::recv::{Inbox, Run};
use crate::send::Outbox;
use crate::{Error, ErrorKind, Result, lock};

/// Completions taken in one call to the device.
pub(super) const POLL_LEN: usize = 32;

/// Locked after the receive queue's lock, and before the outbox's.
#[derive(Clone)]
pub(super) struct SharedEngine(Arc<Mutex<Engine>>);

impl SharedEngine {
    pub(super) fn new(engine: Engine) -> Self {
        Self(Arc::new(Mutex::new(engine)))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Engine> {
        lock(&self.0)
    }
}

pub(super) struct Engine {
    /// Taken by the driver when the connection is over.
    pub(super) hardware: Option<Hardware>,
    pub(super) link: Link,
    pub(super) peer_packet_len: usize,
    pub(super) keepalive: Keepalive,
    pub(super) poster: Poster,
    pub(super) slots: Slots,
    pub(super) inbox: Inbox,
    pub(super) outbox: Arc<Outbox>,
    /// Wakes the driver, to look at its deadline and the end again.
    pub(super) attention: Arc<Notify>,
    /// The first failure. Nothing is posted after it.
    pub(super) fault: Option<Error>,
    /// The peer broke the protocol, so its later packets mean nothing.
    pub(super) distrusted: bool,
    /// A send completes only once the peer's device has it, which iWARP does not promise.
    pub(super) completion_means_arrival: bool,
    pub(super) completions: [WorkCompletion; POLL_LEN],
}

impl Engine {
    /// Empties the completion queue, which is bounded since nothing is posted meanwhile.
    pub(super) fn drain(&mut self, buffer: &mut Prefetch<Run>) -> Result<Drained> {
        let (mut polled, mut any, mut sends_completed) = (POLL_LEN, false, false);
        while let (POLL_LEN, Some(hardware)) = (polled, &mut self.hardware) {
            polled = hardware.queues.poll(&mut self.completions).unwrap_or_else(|error| {
                self.fail(error);
                0
            });
            for index in 0..polled {
                let completion = self.completions[index];
                sends_completed |= slot_of(&completion).is_none();
                self.take(&completion, buffer);
            }
            any |= polled > 0;
        }
        // A fault counts only once a poll made after it has emptied the queue.
        let fault = self.fault.clone();
        if sends_completed {
            self.outbox.wake_writers();
            self.outbox.notify();
        }
        // In a queue of many peers, the others change what this one may have.
        if any || self.inbox.membership.peer().is_some() {
            self.advance();
        }
        if let Some(fault) = &fault {
            if self.poster.end_completed
                && self.completion_means_arrival
                && fault.kind() == ErrorKind::PeerLost
            {
                // The peer saw the end and exited before its acknowledgement could leave.
                self.outbox.delivered();
            }
            self.outbox.fail(fault.clone());
            if let Some(Hardware { one_sided: Some(one_sided), qp, .. }) = &mut self.hardware {
                one_sided.fail(&qp.control);
            }
        }
        let outcome = match fault {
            _ if self.link.session.peer_ended() => Ok(Drained::Ended),
            Some(fault) => Err(fault),
            None => return Ok(Drained::Empty),
        };
        self.inbox.end();
        outcome
    }

    fn take(&mut self, completion: &WorkCompletion, buffer: &mut Prefetch<Run>) {
        let (slot, succeeded) = (slot_of(completion), completion.status().is_success());
        if let Some(slot) = slot.filter(|_| !succeeded || self.distrusted) {
            self.slots.discard(slot);
        }
        if !succeeded {
            let refusal = self.one_sided().and_then(|one_sided| one_sided.explain(completion));
            return self.fail(refusal.unwrap_or_else(|| self.failure(completion.status())));
        }
        if self.completion_means_arrival
            || slot.is_some()
            || completion.opcode() == Some(Opcode::Read)
        {
            self.keepalive.heard();
        }
        if slot.is_none() {
            match &mut self.hardware {
                Some(Hardware { one_sided: Some(one_sided), qp, .. })
                    if is_one_sided(completion) =>
                {
                    one_sided.complete(completion, &mut qp.sends)
                }
                Some(hardware) => self.poster.complete(completion, hardware),
                None => {}
            }
        } else if let (Some(slot), false) = (slot, self.distrusted) {
            match self.slots.take(slot, completion, &mut self.link, &mut self.inbox, buffer) {
                Ok(None) => self.poster.answered = true,
                Ok(Some(control)) => self.obey(&control),
                Err(violation) => {
                    self.distrusted = true;
                    self.fail(Error::violation(violation));
                }
            }
        }
    }

    fn obey(&mut self, control: &Control) {
        if let Some((context, id)) = control.abort {
            self.inbox.abort(context, id);
        }
        if control.end_ack {
            self.outbox.delivered();
        }
        if let Some(gone) = control.gone {
            // A send either sees this, and fails, or is seen below.
            self.poster.bell.close();
            let all_sent = !self.poster.feeds.iter().flatten().any(Feed::has_unposted);
            self.outbox
                .peer_closed(gone.read_all && all_sent && gone.packets == self.link.packets_sent());
        }
    }

    /// Posts whatever is due: receives, remote operations, data and control messages.
    pub(super) fn advance(&mut self) {
        let (None, Some(hardware)) = (&self.fault, &mut self.hardware) else {
            return self.slots.wind_up(self.hardware.is_some());
        };
        let reposted =
            if self.link.take_repost() { self.slots.post_free(hardware) } else { Ok(()) };
        self.link.withhold_credit(self.inbox.is_full(self.link.peer_urgency()));
        if let Some(seat) = hardware.seat_mut() {
            seat.balance(&mut self.link);
        }
        let posted = reposted.and_then(|()| match &mut hardware.one_sided {
            Some(one_sided) => one_sided.post(&mut hardware.qp.sends, &mut self.link, &self.poster),
            None => Ok(()),
        });
        match posted.and_then(|()| self.poster.post(&mut self.link, hardware)) {
            Ok(true) => {
                self.outbox.wake_writers();
                self.outbox.notify();
                // Immediate data may have been waiting for those blocks.
                if self.one_sided().is_some_and(OneSided::has_unposted) {
                    return self.advance();
                }
            }
            Ok(false) => {}
            Err(error) => self.fail(error),
        }
        if self.is_finished() {
            self.attention.notify_one();
        }
    }

    /// Called a few times in each `link_timeout`. Returns whether the link still counts as alive.
    pub(super) fn tick(&mut self) -> bool {
        if let Some(seat) = self.hardware.as_mut().and_then(Hardware::seat_mut) {
            seat.recall_if_idle(&mut self.link);
        }
        // An end that may not send yet is waiting for the peer's first packet.
        let tick = self.keepalive.tick(self.poster.awaits_answer() || !self.link.may_send());
        self.poster.set_silent(self.keepalive.is_overdue());
        match tick {
            Tick::Dead => return false,
            Tick::Probe => self.poster.request_probe(),
            Tick::Alive => {}
        }
        self.advance();
        true
    }

    fn one_sided(&self) -> Option<&OneSided> {
        self.hardware.as_ref()?.one_sided.as_deref()
    }

    /// Whether both directions are over, and our last word has arrived.
    pub(super) fn is_finished(&self) -> bool {
        self.link.session.is_finished() && !self.poster.awaits_answer()
    }

    /// Waiters learn of it at the next drain, which the driver sees to.
    pub(super) fn fail(&mut self, error: Error) {
        self.fault.get_or_insert_with(|| error.into_fatal());
        self.attention.notify_one();
    }

    fn failure(&self, status: Status) -> Error {
        // siw gives this to a request that TCP refuses.
        let is_reset = status == Status::LOCAL_OPERATION && !self.completion_means_arrival;
        if is_reset || status.is_flushed() || status == Status::RETRIES_EXCEEDED {
            return Error::peer_lost(status);
        }
        Error::fatal(
            ErrorKind::Device,
            format_args!(
                "the device failed a request: {status}; check both ends' logs, and connect again"
            ),
        )
    }
}
