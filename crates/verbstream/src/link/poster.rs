//! Decides what to post and what to signal.
//!
//! On an idle link a lone message is posted at once, by its writer. Behind a few signalled chains
//! only full packets follow; the rest pile up, and leave together when one of those completes.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use verbstream_proto::{Link, Piece, Urgency, piece_head};

use super::contexts::SendContexts;
use super::fabric::{Body, Borrowed, Fabric, Proof, Request, Traits};
use super::loan_writes::LoanWrites;
use super::packetizer::Packetizer;
use super::prober::{Probe, Prober};
use crate::error::Result;
use crate::send::{FlushTicket, LoanPool, SharedDoorbell};

/// Data leaves this many requests free, for control messages and probes.
const CONTROL_ROOM: usize = 8;
/// In a request-and-reply exchange, small packets go unsignalled, which spares a wake-up each.
/// These bounds keep the blocks and slots that they hold far below what a writer could wait for.
const MAX_UNSIGNALLED: usize = 16;
const MAX_UNSIGNALLED_LEN: usize = 1024;

pub(super) struct Poster {
    pub(super) contexts: SendContexts,
    /// Armed unless a packet waits already.
    pub(super) bell: SharedDoorbell,
    /// Oldest first. The last `planned` are not posted yet.
    requests: VecDeque<Request>,
    planned: usize,
    /// The posted requests since the last that was signalled.
    unsignalled: usize,
    traits: Traits,
    /// The most `requests` for now, and the most that data may fill.
    room: usize,
    data_room: usize,
    /// Only where a completion does not mean arrival.
    prober: Option<Box<Prober>>,
    pub(super) loan_writes: LoanWrites,
    next_id: u64,
    /// The signalled requests that partial packets may have to wait behind, oldest first.
    gates: VecDeque<u64>,
    /// One of them has completed. A busy context keeps them full, so the others do not wait for more.
    has_gate_opened: bool,
    next_context: usize,
    /// Data has come since our last went.
    pub(super) answered: bool,
    /// No data waits for a completion or for credit, and a writer with more will ring the bell.
    pub(super) is_idle: bool,
    /// A packet waits for a completion or for credit.
    pub(super) has_left_behind: bool,
    ping_due: bool,
    /// The peer has acknowledged the end mark, or needs none.
    pub(super) is_over: bool,
    pub(super) end_completed: bool,
    pub(super) doorbells: u64,
}

/// What [`Poster::plan_data`] found.
#[derive(Clone, Copy, Default)]
struct Gathered {
    has_data: bool,
    /// It passed skipped blocks.
    skipped: bool,
}

impl Poster {
    pub(super) fn new(traits: Traits, pool: Arc<LoanPool>) -> Self {
        Self {
            contexts: SendContexts::default(),
            bell: SharedDoorbell::on_heap(),
            requests: VecDeque::with_capacity(traits.send_depth),
            planned: 0,
            unsignalled: 0,
            traits,
            room: traits.send_depth,
            data_room: traits.send_depth - CONTROL_ROOM,
            prober: (traits.proof != Proof::Completion)
                .then(|| Box::new(Prober::new(traits.proof, traits.send_window))),
            loan_writes: LoanWrites::new(pool, traits.send_window),
            next_id: 0,
            gates: VecDeque::with_capacity(traits.send_depth),
            has_gate_opened: false,
            next_context: 0,
            answered: false,
            is_idle: false,
            has_left_behind: false,
            ping_due: false,
            is_over: false,
            end_completed: false,
            doorbells: 0,
        }
    }

    /// The short way of a small reply on an idle link. Returns whether that was all that there was
    /// to do; otherwise [`post`](Self::post) must follow.
    #[inline(always)]
    pub(super) fn post_reply(&mut self, link: &mut Link, fabric: &mut impl Fabric) -> Result<bool> {
        let is_reply = self.is_idle && self.answered && !self.is_over;
        let may_go = is_reply && !self.traits.signals_every_chain && self.has_room_for_data(link);
        let (id, signalled) = (self.next_id, self.is_signal_due());
        let (true, [packetizer]) = (may_go, &mut self.contexts.open[..]) else { return Ok(false) };
        if !packetizer.gather_lone(MAX_UNSIGNALLED_LEN) || !fabric.reserve(id) {
            return Ok(false);
        }
        let Some(header) = link.send_data(packetizer.context) else { return Ok(false) };
        let packet = packetizer.take_packet(header);
        // SAFETY: as in `post_chain`.
        unsafe { fabric.post_packet(id, packet, signalled) }?;
        self.requests.push_back(Request { id, body: Body::Packet(packet), signalled });
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
        (self.next_id, self.doorbells, self.answered) = (id + 1, self.doorbells + 1, false);
        self.bell.arm();
        let has_more = packetizer.has_next_record();
        self.count_bytes(packet.len);
        Ok(!has_more && self.has_room_for_data(link))
    }

    /// See `Wire::send_in_place`. Pieces have `len` bytes, and [`post`](Self::post) must follow.
    pub(super) fn post_in_place(
        &mut self,
        link: &mut Link,
        fabric: &mut impl Fabric,
        (context, position): (usize, u64),
        (mut piece, data, len): (Piece, &[u8], usize),
    ) -> Result<usize> {
        let (mut gathered, mut sent) = (Gathered::default(), 0);
        self.plan_data(link, fabric, &mut gathered, true);
        let is_next =
            self.contexts.iter().any(|it| (it.context, it.posted()) == (context, position));
        for data in data.chunks_exact(len) {
            let may_go = is_next && self.has_room_for_data(link);
            let Some(header) = may_go.then(|| link.send_data(context)).flatten() else { break };
            let head = piece_head(header, piece, len);
            self.plan(Body::Piece { head, data: Borrowed(data.into()) });
            (piece.first, sent, gathered.has_data) = (false, sent + len, true);
        }
        self.post_chain(link, fabric, gathered).map(|_| sent)
    }

    /// Posts all that may go now. Returns whether blocks were freed, or a flush may be done.
    pub(super) fn post(&mut self, link: &mut Link, fabric: &mut impl Fabric) -> Result<bool> {
        let mut changed = self.prober.as_mut().is_some_and(|prober| prober.take_echo(link));
        let is_urgent =
            self.contexts.ending.is_some() || self.contexts.iter().any(Packetizer::is_flushing);
        let mut left_behind = self.post_chain(link, fabric, Gathered::default())?;
        // What was left behind waits for a completion or for credit, which brings us back here.
        if !left_behind {
            self.bell.arm();
            if self.contexts.iter().any(Packetizer::has_next_record) {
                left_behind = self.post_chain(link, fabric, Gathered::default())?;
            }
        }
        self.has_left_behind = left_behind;
        let waits =
            is_urgent || left_behind || !self.gates.is_empty() || !self.has_room_for_data(link);
        self.is_idle = (self.is_over || !waits)
            && self.prober.as_ref().is_none_or(|prober| !prober.awaits_answer());
        self.contexts.open.iter_mut().for_each(|it| changed |= it.release_skipped());
        Ok(changed)
    }

    /// Returns whether a packet was gathered and left behind.
    fn post_chain(
        &mut self,
        link: &mut Link,
        fabric: &mut impl Fabric,
        mut gathered: Gathered,
    ) -> Result<bool> {
        let flushing = self.contexts.iter().any(Packetizer::is_flushing);
        loop {
            let takes_partial = !self.is_gated() || self.take_opened_gate(link);
            self.plan_data(link, fabric, &mut gathered, takes_partial);
            if self.prober.is_none() || !self.plan_probe(link) {
                break;
            }
        }
        let (left_behind, closing) =
            (self.contexts.iter().any(Packetizer::has_packet), self.contexts.ending.is_some());
        if left_behind && (flushing || closing) {
            link.ask_for_credit(if closing { Urgency::Close } else { Urgency::Flush });
        }
        // The end mark's completion must mean that everything has arrived.
        if let Some(ending) = self.contexts.ending
            && !link.names_loans()
            && self.contexts.iter().all(Packetizer::is_finished)
        {
            link.session.end(ending);
        }
        if link.is_control_due() {
            self.plan_control(link);
        }
        if self.prober.as_mut().is_some_and(|prober| prober.probes_close(link)) {
            self.plan_probe(link);
            self.plan_control(link);
        }

        // A flush and skipped blocks both wait for the requests before them.
        let awaited = flushing || gathered.skipped;
        let needs_completion = self.ping_due || (awaited && self.unsignalled > 0);
        if needs_completion && self.planned == 0 && self.has_room(link) {
            self.plan(Body::Nothing);
        }
        let (planned, is_signal_due) = (std::mem::take(&mut self.planned), self.is_signal_due());
        let Some(last) = self.requests.back_mut().filter(|_| planned > 0) else {
            return Ok(left_behind);
        };
        let is_reply = planned == 1
            && self.answered
            && matches!(last.body, Body::Packet(packet) if packet.len <= MAX_UNSIGNALLED_LEN);
        // A packet that was left behind needs a completion to send it.
        let is_gate = !is_reply || left_behind || awaited || self.traits.signals_every_chain;
        last.signalled = is_gate || self.ping_due || is_signal_due;
        self.ping_due = false;
        self.unsignalled = if last.signalled { 0 } else { self.unsignalled + 1 };
        if gathered.has_data {
            self.answered = false;
            self.gates.extend(is_gate.then_some(last.id));
        }
        self.doorbells += 1;
        // SAFETY: a packet's blocks are released only by `complete`, and all that is planned is
        // posted in the call that borrowed its bytes.
        unsafe { fabric.post(self.requests.range(self.requests.len() - planned..)) }?;
        Ok(left_behind)
    }

    /// Takes a packet from each context in turn.
    #[inline]
    fn plan_data(
        &mut self,
        link: &mut Link,
        fabric: &mut impl Fabric,
        gathered: &mut Gathered,
        takes_partial: bool,
    ) {
        // One partial packet each, or a writer on another thread would have its trickle posted.
        let mut may_be_partial = if takes_partial { u32::MAX } else { 0 };
        let (open, mut index) = (self.contexts.open.len(), self.next_context);
        let mut left_to_try = open;
        while left_to_try > 0 {
            index = if index < open { index } else { 0 };
            let has_room = self.has_room_for_data(link);
            let (packetizer, bit) = (&mut self.contexts.open[index], 1 << index);
            (index, left_to_try) = (index + 1, left_to_try - 1);
            gathered.skipped |= packetizer.gather();
            let is_full = packetizer.has_full_packet();
            let is_due = is_full || (packetizer.has_packet() && may_be_partial & bit != 0);
            if packetizer.unwritten.len > 0 {
                if let Some((write, len)) =
                    has_room.then(|| self.loan_writes.next(&mut packetizer.unwritten)).flatten()
                {
                    self.plan_write(write, len);
                    (self.next_context, gathered.has_data, left_to_try) = (index, true, open);
                }
            } else if is_due
                && has_room
                && fabric.reserve(self.next_id)
                && let Some(header) = link.send_data(packetizer.context)
            {
                may_be_partial &= if is_full { u32::MAX } else { !bit };
                let packet = packetizer.take_packet(header);
                self.count_bytes(packet.len);
                self.plan(Body::Packet(packet));
                (self.next_context, gathered.has_data) = (index, true);
                // A partial packet took all that its context had.
                left_to_try = open - usize::from(!is_full);
            }
        }
    }

    /// Each is signalled, so that the next follows soon and a slow link keeps answering.
    #[cold]
    fn plan_write(&mut self, write: Body, len: usize) {
        self.count_bytes(len);
        self.plan(write);
        self.requests.back_mut().into_iter().for_each(|write| write.signalled = true);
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
        let Some(probe) = prober.and_then(|it| it.next_probe(self.next_id, &self.contexts, link))
        else {
            return false;
        };
        if probe == Probe::Read {
            self.plan(Body::Read);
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
            self.plan(match control.reason_len {
                None => Body::Control { bytes: head, is_end: control.end.is_some() },
                Some(_) => Body::LastWord { head, data: Borrowed(link.session.reason().into()) },
            });
        }
    }

    #[inline]
    fn plan(&mut self, body: Body) {
        self.requests.push_back(Request { id: self.next_id, body, signalled: false });
        self.next_id += 1;
        self.planned += 1;
    }

    /// Takes the completion of request `id`, which stands for every request before it too.
    pub(super) fn complete(&mut self, id: u64) {
        let done = self.requests.front().map_or(0, |oldest| (id + 1).saturating_sub(oldest.id));
        for request in self.requests.drain(..self.requests.len().min(done as usize)) {
            match request.body {
                Body::Packet(packet) => {
                    let mut open = self.contexts.open.iter_mut();
                    if let Some(packetizer) = open.find(|it| it.context == packet.context) {
                        packetizer.complete(packet.end);
                    }
                }
                Body::Control { is_end, .. } => self.end_completed |= is_end,
                Body::Write { .. } => self.loan_writes.complete(),
                Body::Piece { .. } | Body::LastWord { .. } | Body::Nothing | Body::Read => {}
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
    }

    /// Whether something is under way that the peer must answer.
    pub(super) fn awaits_answer(&self) -> bool {
        match &self.prober {
            Some(prober) => prober.awaits_answer(),
            None => self.requests.len() > self.unsignalled,
        }
    }

    /// Has the next post make the peer answer.
    pub(super) fn request_probe(&mut self) {
        match &mut self.prober {
            Some(prober) => prober.request(),
            None => self.ping_due = true,
        }
    }

    /// Rises as what was posted is found to have arrived, where completions do not show that.
    pub(super) fn progress(&self) -> u64 {
        self.loan_writes.completed + self.prober.as_ref().map_or(0, |prober| prober.arrived())
    }

    pub(super) fn is_flushed(&self, ticket: &FlushTicket) -> bool {
        self.contexts.have_completed(ticket)
            && self.prober.as_ref().is_none_or(|prober| prober.has_arrived(ticket))
    }

    fn take_opened_gate(&mut self, link: &Link) -> bool {
        self.has_gate_opened
            && self.has_room_for_data(link)
            && std::mem::take(&mut self.has_gate_opened)
    }

    fn is_gated(&self) -> bool {
        self.gates.len() >= self.traits.chains_in_flight
    }

    #[inline]
    fn is_signal_due(&self) -> bool {
        self.unsignalled >= MAX_UNSIGNALLED.min(self.data_room / 2)
    }

    fn has_room(&self, link: &Link) -> bool {
        link.may_send() && self.requests.len() < self.room
    }

    #[inline]
    fn has_room_for_data(&self, link: &Link) -> bool {
        link.can_send_data() && self.requests.len() < self.data_room
    }
}
