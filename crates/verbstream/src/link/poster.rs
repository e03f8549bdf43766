//! Decides what to post and what to signal.
//!
//! On an idle link a lone message is posted at once, by its writer. A signalled chain of data is a
//! *gate*. Behind a few gates only full packets follow; the rest pile up, and leave together when one
//! of those completes.

use std::collections::VecDeque;

use verbstream_proto::{Link, Urgency};

use super::contexts::SendContexts;
use super::fabric::{Body, Borrowed, Fabric, Proof, Request, Traits};
use super::packetizer::Packetizer;
use super::prober::{Probe, Prober};
use super::requests::Requests;
use crate::error::Result;
use crate::send::{FlushTicket, SharedDoorbell};

/// Data leaves this many requests free, for control messages and probes.
const CONTROL_ROOM: usize = 8;
/// In a request-and-reply exchange, small packets go unsignalled, which spares a wake-up each.
/// So few hold far fewer slots than a writer could wait for.
const MAX_UNSIGNALLED: usize = 16;

/// What the last post left to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Backlog {
    /// Nothing waits for a completion or for credit, and a writer with more will ring the bell.
    None,
    /// Something waits, or has changed since.
    Waiting,
    /// A packet waits.
    LeftBehind,
}

pub(super) struct Poster {
    pub(super) contexts: SendContexts,
    /// Armed unless a packet waits already.
    pub(super) bell: SharedDoorbell,
    pub(super) requests: Requests,
    pub(super) backlog: Backlog,
    traits: Traits,
    /// The most requests for now, and the most that data may fill.
    room: usize,
    data_room: usize,
    /// Only where a completion does not mean arrival.
    prober: Option<Box<Prober>>,
    /// The ids of the gates in flight, oldest first.
    gates: VecDeque<u64>,
    /// One has completed. A busy context keeps them full, so the others do not wait for more.
    has_gate_opened: bool,
    /// The context that is tried first.
    next_context: usize,
    /// Whether the peer has sent data since we last did.
    pub(super) is_answering: bool,
    is_ping_due: bool,
    /// The peer has acknowledged the end mark, or needs none.
    pub(super) is_over: bool,
    pub(super) has_end_completed: bool,
}

/// What [`Poster::plan_data`] found.
#[derive(Clone, Copy, Default)]
struct Gathered {
    has_data: bool,
    has_skipped_blocks: bool,
}

impl Poster {
    pub(super) fn new(traits: Traits) -> Self {
        let prober = || Box::new(Prober::new(traits.proof, traits.send_window));
        Self {
            contexts: SendContexts::default(),
            bell: SharedDoorbell::on_heap(),
            requests: Requests::new(traits.send_depth),
            backlog: Backlog::Waiting,
            traits,
            room: traits.send_depth,
            data_room: traits.send_depth - CONTROL_ROOM,
            prober: (traits.proof != Proof::Completion).then(prober),
            gates: VecDeque::with_capacity(traits.send_depth),
            has_gate_opened: false,
            next_context: 0,
            is_answering: false,
            is_ping_due: false,
            is_over: false,
            has_end_completed: false,
        }
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.backlog == Backlog::None
    }

    /// Has the next [`post`](Self::post) look at everything again.
    #[inline]
    pub(super) fn stir(&mut self) {
        self.backlog = Backlog::Waiting;
    }

    /// The short way of a small reply on an idle link. Returns whether that was all that there was
    /// to do; otherwise [`post`](Self::post) must follow.
    #[inline(always)]
    pub(super) fn post_reply(&mut self, link: &mut Link, fabric: &mut impl Fabric) -> Result<bool> {
        let is_reply = self.is_idle() && self.is_answering && !self.is_over;
        let may_go = is_reply && !self.traits.signals_every_chain && self.has_room_for_data(link);
        let signalled = self.is_signal_due();
        let (true, [packetizer]) = (may_go, &mut self.contexts.open[..]) else { return Ok(false) };
        if !packetizer.gather_lone(self.traits.max_reply_len)
            || !fabric.reserve(self.requests.next_id)
        {
            return Ok(false);
        }
        let Some(header) = link.send_data(packetizer.context) else { return Ok(false) };
        let packet = packetizer.take_packet(header);
        if self.requests.post_packet(fabric, packet, signalled)? {
            packetizer.complete(packet.end);
        }
        self.is_answering = false;
        self.bell.arm();
        let has_more = packetizer.has_next_record();
        self.count_bytes(packet.len);
        Ok(!has_more && self.has_room_for_data(link) && !fabric.is_busy())
    }

    /// Posts all that may go now. Returns whether blocks were freed, or a flush may be done.
    pub(super) fn post(&mut self, link: &mut Link, fabric: &mut impl Fabric) -> Result<bool> {
        let mut has_progressed = self.prober.as_mut().is_some_and(|prober| prober.take_echo(link));
        let is_urgent =
            self.contexts.ending.is_some() || self.contexts.any(Packetizer::is_flushing);
        self.post_chain(link, fabric)?;
        // A packet that is left behind waits for a completion or for credit, which brings us back here.
        if !self.contexts.any(Packetizer::has_packet) {
            self.bell.arm();
            if self.contexts.any(Packetizer::has_next_record) {
                self.post_chain(link, fabric)?;
            }
        }
        let data_waits = is_urgent || !self.gates.is_empty() || !self.has_room_for_data(link);
        let probe_waits = self.prober.as_ref().is_some_and(|prober| prober.awaits_answer());
        self.backlog = if !self.is_over && self.contexts.any(Packetizer::has_packet) {
            Backlog::LeftBehind
        } else if (!self.is_over && data_waits) || probe_waits {
            Backlog::Waiting
        } else {
            Backlog::None
        };
        self.contexts.open.iter_mut().for_each(|it| has_progressed |= it.release_skipped());
        Ok(has_progressed)
    }

    /// Plans data, probes and control messages, in that order, and posts them together.
    fn post_chain(&mut self, link: &mut Link, fabric: &mut impl Fabric) -> Result<()> {
        let (is_flushing, mut gathered) =
            (self.contexts.any(Packetizer::is_flushing), Gathered::default());
        loop {
            self.plan_data(link, fabric, &mut gathered);
            if self.prober.is_none() || !self.plan_probe(link) {
                break;
            }
        }
        let has_left_behind = self.contexts.any(Packetizer::has_packet);
        match self.contexts.ending {
            Some(_) if has_left_behind => link.ask_for_credit(Urgency::Close),
            // The end mark's completion must mean that everything has arrived.
            Some(ending)
                if !link.names_loans() && self.contexts.iter().all(Packetizer::is_finished) =>
            {
                link.session.end(ending)
            }
            None if has_left_behind && self.contexts.expects_end => {
                link.ask_for_credit(Urgency::Close)
            }
            None if has_left_behind && is_flushing => link.ask_for_credit(Urgency::Flush),
            _ => {}
        }
        if link.is_control_due() {
            self.plan_control(link);
        }
        if self.prober.as_mut().is_some_and(|prober| prober.probes_close(link)) {
            self.plan_probe(link);
            self.plan_control(link);
        }
        // A flush and skipped blocks both wait for the requests before them.
        let is_awaited = is_flushing || gathered.has_skipped_blocks;
        if self.requests.planned().len() == 0 {
            let needs_completion =
                self.is_ping_due || (is_awaited && self.requests.unsignalled > 0);
            if !(needs_completion && self.has_room(link)) {
                return Ok(());
            }
            self.requests.plan(Body::Nothing);
        }
        // A packet that was left behind needs a completion to send it.
        let is_gate = !self.is_small_reply()
            || has_left_behind
            || is_awaited
            || self.traits.signals_every_chain;
        if gathered.has_data {
            self.is_answering = false;
            self.gates.extend(is_gate.then_some(self.requests.next_id - 1));
        }
        let signalled = std::mem::take(&mut self.is_ping_due) || is_gate || self.is_signal_due();
        self.requests.post_chain(fabric, signalled)
    }

    #[inline]
    fn is_small_reply(&self) -> bool {
        let is_small = |it: &Request| matches!(it.body, Body::Packet(packet) if packet.len <= Traits::SMALL_REPLY_LEN);
        self.is_answering
            && self.requests.planned().len() == 1
            && self.requests.planned().all(is_small)
    }

    /// Takes a packet from each context in turn, until none has one that may go.
    #[inline]
    fn plan_data(&mut self, link: &mut Link, fabric: &mut impl Fabric, gathered: &mut Gathered) {
        let takes_partial = self.gates.len() < self.traits.chains_in_flight
            || (self.has_gate_opened
                && self.has_room_for_data(link)
                && std::mem::take(&mut self.has_gate_opened));
        // One partial packet each, or a writer on another thread would have its trickle posted.
        let mut may_be_partial = if takes_partial { u32::MAX } else { 0 };
        let (open, mut index) = (self.contexts.open.len(), self.next_context);
        let mut left_to_try = open;
        while left_to_try > 0 {
            index = if index < open { index } else { 0 };
            let has_room = self.has_room_for_data(link);
            let (packetizer, bit) = (&mut self.contexts.open[index], 1 << index);
            (index, left_to_try) = (index + 1, left_to_try - 1);
            gathered.has_skipped_blocks |= packetizer.gather();
            let is_full = packetizer.has_full_packet();
            if (is_full || (packetizer.has_packet() && may_be_partial & bit != 0))
                && has_room
                && fabric.reserve(self.requests.next_id)
                && let Some(header) = link.send_data(packetizer.context)
            {
                may_be_partial &= if is_full { u32::MAX } else { !bit };
                let packet = packetizer.take_packet(header);
                self.count_bytes(packet.len);
                self.requests.plan(Body::Packet(packet));
                (self.next_context, gathered.has_data) = (index, true);
                // A partial packet took all that its context had.
                left_to_try = open - usize::from(!is_full);
            }
        }
    }

    #[inline(always)]
    fn count_bytes(&mut self, len: usize) {
        if let Some(prober) = &mut self.prober {
            prober.count_bytes(len);
            self.leave_room_for_probes();
        }
    }

    /// Returns whether one was due and could go.
    fn plan_probe(&mut self, link: &mut Link) -> bool {
        let may_go = self.has_room(link);
        let prober = self.prober.as_mut().filter(|_| may_go);
        let Some(probe) =
            prober.and_then(|it| it.next_probe(self.requests.next_id, &self.contexts, link))
        else {
            return false;
        };
        if probe == Probe::Read {
            self.requests.plan(Body::Read);
        }
        self.leave_room_for_probes();
        true
    }

    /// A read leaves `requests` with the first later completion, but keeps its slot until its own.
    fn leave_room_for_probes(&mut self) {
        let Some(prober) = &self.prober else { return };
        self.room = self.traits.send_depth - prober.slots();
        self.data_room = if prober.holds_data() { 0 } else { self.room - CONTROL_ROOM };
    }

    fn plan_control(&mut self, link: &mut Link) {
        while let Some(control) = self.has_room(link).then(|| link.send_control()).flatten() {
            let head = control.encode();
            self.requests.plan(match control.reason_len {
                None => Body::Control { bytes: head, is_end: control.end.is_some() },
                Some(_) => Body::LastWord { head, data: Borrowed(link.session.reason().into()) },
            });
        }
    }

    /// Takes the completion of request `id`, which stands for every request before it too.
    /// Returns whether any was a data packet.
    pub(super) fn complete(&mut self, id: u64) -> bool {
        let mut has_data = false;
        for body in self.requests.complete(id) {
            match body {
                Body::Packet(packet) => {
                    let of_packet =
                        self.contexts.open.iter_mut().find(|it| it.context == packet.context);
                    of_packet.into_iter().for_each(|packetizer| packetizer.complete(packet.end));
                    has_data = true;
                }
                Body::Control { is_end, .. } => self.has_end_completed |= is_end,
                Body::LastWord { .. } | Body::Nothing | Body::Read => {}
            }
        }
        while self.gates.front().is_some_and(|&gate| gate <= id) {
            self.gates.pop_front();
            self.has_gate_opened = self.contexts.open.len() > 1;
        }
        if let Some(prober) = &mut self.prober {
            prober.complete(id);
            self.leave_room_for_probes();
        }
        has_data
    }

    /// Whether something is under way that the peer must answer.
    pub(super) fn awaits_answer(&self) -> bool {
        self.prober
            .as_ref()
            .map_or(self.requests.awaits_completion(), |prober| prober.awaits_answer())
    }

    /// Has the next post make the peer answer.
    pub(super) fn request_probe(&mut self) {
        match &mut self.prober {
            Some(prober) => prober.request(),
            None => self.is_ping_due = true,
        }
    }

    /// Rises as what was posted is found to have arrived, where completions do not show that.
    pub(super) fn progress(&self) -> u64 {
        self.prober.as_ref().map_or(0, |prober| prober.arrived())
    }

    pub(super) fn is_flushed(&self, ticket: &FlushTicket) -> bool {
        self.contexts.have_completed(ticket)
            && self.prober.as_ref().is_none_or(|prober| prober.has_arrived(ticket))
    }

    #[inline]
    fn is_signal_due(&self) -> bool {
        self.requests.unsignalled >= MAX_UNSIGNALLED.min(self.data_room / 2)
    }

    fn has_room(&self, link: &Link) -> bool {
        link.may_send() && self.requests.len() < self.room
    }

    #[inline]
    fn has_room_for_data(&self, link: &Link) -> bool {
        link.can_send_data() && self.requests.len() < self.data_room
    }
}
