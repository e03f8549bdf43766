//! Finds out what has arrived where a send completes as soon as TCP has it, as on iWARP.
//!
//! A probe follows the packets in their stream, so its answer shows that they are in the peer's
//! memory, and that the link works.

use std::collections::VecDeque;

use verbstream_proto::Link;

use super::contexts::SendContexts;
use super::fabric::Proof;
use crate::send::FlushTicket;

/// A probe follows each this many bytes, so that a slow link keeps answering however much is queued.
/// A guess: two full packets. A wider window spaces them further.
const PROBE_EVERY: usize = 32 << 10;
/// Reads in flight. They let a whole send context be on its way.
const MAX_READS: usize = 8;

/// A probe that the poster must send.
#[derive(PartialEq)]
pub(super) enum Probe {
    Read,
    /// The link has queued it.
    Echo,
}

pub(super) struct Prober {
    proof: Proof,
    /// The request id of each read in flight, and how far each context was posted before it.
    reads: VecDeque<(u64, FlushTicket)>,
    /// The same for the echo that is awaited, by its mark.
    echo: Option<(u64, FlushTicket)>,
    /// How far each context was posted at the latest probe, and at the latest that was answered.
    probed: FlushTicket,
    arrived: FlushTicket,
    unprobed_bytes: usize,
    probe_every: usize,
    requested: bool,

    covers_last_word: bool,
}

impl Prober {
    pub(super) fn new(proof: Proof, send_window: usize) -> Self {
        Self {
            proof,
            reads: VecDeque::with_capacity(MAX_READS),
            echo: None,
            probed: FlushTicket::default(),
            arrived: FlushTicket::default(),
            unprobed_bytes: 0,
            probe_every: PROBE_EVERY.max(send_window / MAX_READS),
            requested: false,

            covers_last_word: false,
        }
    }

    /// Asks for a probe, whatever was sent.
    pub(super) fn request(&mut self) {
        self.requested = true;
    }

    pub(super) fn count_bytes(&mut self, len: usize) {
        if self.proof == Proof::Beacon {
            self.unprobed_bytes += len;
        }
    }

    /// Whether no packet may go before the next probe has.
    pub(super) fn holds_data(&self) -> bool {
        self.unprobed_bytes >= self.probe_every
    }

    /// The slots of the send queue that probes hold.
    pub(super) fn slots(&self) -> usize {
        self.reads.len()
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.requested || self.echo.is_some() || !self.reads.is_empty()
    }

    /// The blocks that are known to have arrived.
    pub(super) fn arrived(&self) -> u64 {
        self.arrived.iter().sum()
    }

    pub(super) fn has_arrived(&self, ticket: &FlushTicket) -> bool {
        self.arrived.iter().zip(ticket).all(|(arrived, end)| arrived >= end)
    }

    /// Closing a socket can discard what TCP still holds, so the last message needs an answer too.
    /// Returns whether that has just made a probe due.
    pub(super) fn probes_close(&mut self, link: &Link) -> bool {
        let is_due =
            link.session.is_finished() && !std::mem::replace(&mut self.covers_last_word, true);
        self.requested |= is_due;
        is_due
    }

    /// The probe that is due, if one may go. A read must be posted as request `id`.
    pub(super) fn next_probe(
        &mut self,
        id: u64,
        contexts: &SendContexts,
        link: &mut Link,
    ) -> Option<Probe> {
        let flush_waits =
            contexts.iter().any(|it| it.flush_end().min(it.posted()) > self.probed[it.context]);
        let is_due = self.requested || self.holds_data() || flush_waits;
        let probe = match self.proof {
            Proof::Beacon if is_due && self.reads.len() < MAX_READS => Probe::Read,
            Proof::Echo if is_due && self.echo.is_none() => Probe::Echo,
            _ => return None,
        };
        contexts.iter().for_each(|it| self.probed[it.context] = it.posted());
        (self.unprobed_bytes, self.requested) = (0, false);
        match probe {
            Probe::Read => self.reads.push_back((id, self.probed)),
            Probe::Echo => self.echo = Some((link.ask_for_echo(), self.probed)),
        }
        Some(probe)
    }

    /// Takes the completion of any request. Reads complete in their order.
    pub(super) fn complete(&mut self, id: u64) {
        if let Some(&(_, posted)) = self.reads.front().filter(|(read, _)| *read == id) {
            self.reads.pop_front();
            self.note_arrival(&posted);
        }
    }

    /// Returns whether the echo has just come.
    pub(super) fn take_echo(&mut self, link: &Link) -> bool {
        let answered = self.echo.take_if(|(mark, _)| link.has_echoed(*mark));
        answered.inspect(|(_, posted)| self.note_arrival(posted)).is_some()
    }

    fn note_arrival(&mut self, posted: &FlushTicket) {
        for (arrived, &posted) in self.arrived.iter_mut().zip(posted) {
            *arrived = posted.max(*arrived);
        }
    }
}
