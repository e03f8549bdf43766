//! Decides what to post and what to signal.
//!
//! On an idle link a lone message is posted at once, by its writer. Behind a signalled packet only
//! full packets follow; the rest pile up, and leave together when it completes.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;

use verbstream_proto::{CONTROL_LEN, Link, MAX_CONTEXTS, Urgency};
use verbstream_verbs::raw::SendRequest;
use verbstream_verbs::{MemoryRegion, RemoteAddress, WorkCompletion};

use super::feed::Feed;
use super::hardware::{Hardware, Queues};
use super::hub::Seat;
use super::prober::{Probe, Prober};
use crate::Result;
use crate::nic::post_error;
use crate::send::{FlushTicket, SharedDoorbell};

/// Data leaves this many requests free, for control messages and probes.
const CONTROL_ROOM: usize = 8;
/// In a request-and-reply exchange, small packets go unsignalled, which spares a wake-up each.
/// These bounds keep the blocks and slots that they hold far below what a writer could wait for.
const MAX_UNSIGNALLED: usize = 16;
const MAX_UNSIGNALLED_LEN: usize = 1024;

enum Body {
    Data {
        context: usize,
        bytes: Range<usize>,
        end: u64,
    },
    Control {
        is_end: bool,
    },
    EmptyWrite,
    /// Of the peer's beacon, or of nothing.
    Read(Option<RemoteAddress>),
}

struct Request {
    id: u64,
    body: Body,
    signalled: bool,
}

pub(super) struct Poster {
    /// By context, and only as long as the highest open one needs.
    pub(super) feeds: Vec<Option<Feed>>,
    /// Armed while nothing in flight will cause another look at the contexts.
    pub(super) bell: SharedDoorbell,
    /// Oldest first. The last `planned` are not posted yet.
    requests: VecDeque<Request>,
    planned: usize,
    /// The slots that are ours in the send queue. Each has a place for a control message.
    depth: usize,
    /// The most `requests` for now, and the most that data may fill.
    room: usize,
    data_room: usize,
    /// Only where a completion does not mean arrival.
    prober: Option<Box<Prober>>,
    next_id: u64,
    /// The signalled request that partial packets wait behind.
    gate: Option<u64>,
    next_feed: usize,
    /// Data has come since our last went.
    pub(super) answered: bool,
    probe_due: bool,
    pub(super) closing: bool,
    pub(super) end_completed: bool,
    pub(super) doorbells: u64,
}

impl Poster {
    pub(super) fn new(depth: usize, prober: Option<Prober>) -> Self {
        Self {
            feeds: Default::default(),
            bell: SharedDoorbell::on_heap(),
            requests: VecDeque::with_capacity(depth),
            planned: 0,
            depth,
            room: depth,
            data_room: depth - CONTROL_ROOM,
            prober: prober.map(Box::new),
            next_id: 0,
            gate: None,
            next_feed: 0,
            answered: false,
            probe_due: false,
            closing: false,
            end_completed: false,
            doorbells: 0,
        }
    }

    /// Posts all that may go now. Returns whether blocks were freed, or a flush may be done.
    pub(super) fn post(&mut self, link: &mut Link, hardware: &mut Hardware) -> Result<bool> {
        let echoed = self.prober.as_mut().is_some_and(|prober| prober.take_echo(link));
        self.post_chain(link, hardware)?;
        // Without credit or slots, the completion that brings them brings us back here too.
        // But a flush or a close asks for credit only once it has a packet, so it must hear of one.
        let urgent = self.closing || self.feeds.iter().flatten().any(Feed::is_flushing);
        if self.gate.is_none() && (urgent || self.has_room_for_data(link)) {
            self.bell.arm();
            if self.feeds.iter().flatten().any(Feed::has_next_record) {
                self.post_chain(link, hardware)?;
            }
        }
        Ok(self
            .feeds
            .iter_mut()
            .flatten()
            .fold(echoed, |freed, feed| feed.release_skipped() | freed))
    }

    fn post_chain(&mut self, link: &mut Link, hardware: &mut Hardware) -> Result<()> {
        let mut skipped = self.plan_data(link, hardware.seat_mut());
        let mut has_data = self.planned > 0;
        while self.prober.is_some() && self.plan_probe(link) {
            let planned = self.planned;
            skipped |= self.plan_data(link, hardware.seat_mut());
            has_data |= self.planned > planned;
        }
        let feeds = || self.feeds.iter().flatten();
        let flushing = feeds().any(Feed::is_flushing);
        if (flushing || self.closing) && feeds().any(Feed::has_packet) {
            link.ask_for_credit(if self.closing { Urgency::Close } else { Urgency::Flush });
        }
        if self.closing && feeds().all(Feed::is_finished) {
            link.session.end();
        }
        self.plan_control(link, hardware);
        if self.prober.as_mut().is_some_and(|prober| prober.probes_close(link)) {
            self.plan_probe(link);
            self.plan_control(link, hardware);
        }

        // A flush and skipped blocks both wait for the requests before them.
        let awaited = flushing || skipped;
        let unsignalled =
            self.requests.iter().rev().take_while(|request| !request.signalled).count();
        let probe = self.probe_due || (awaited && unsignalled > 0);
        if probe && self.planned == 0 && link.may_send() && self.requests.len() < self.room {
            self.plan(Body::EmptyWrite);
        }
        // A packet that was gathered and left behind needs a completion to send it.
        let left_behind = self.feeds.iter().flatten().any(Feed::has_packet);
        let (planned, answered) = (self.planned, self.answered);
        let Some(last) = self.requests.back_mut().filter(|_| planned > 0) else { return Ok(()) };
        // Only a completion returns a send buffer to its hub.
        let is_reply = planned == 1
            && hardware.seat().is_none()
            && answered
            && matches!(&last.body, Body::Data { bytes, .. } if bytes.len() <= MAX_UNSIGNALLED_LEN);
        last.signalled =
            !is_reply || left_behind || awaited || self.probe_due || unsignalled >= MAX_UNSIGNALLED;
        self.probe_due = false;
        if has_data {
            self.answered = false;
            self.gate = last.signalled.then_some(last.id).or(self.gate);
        }
        self.ring_device(hardware)
    }

    /// Takes a packet from each context in turn. Returns whether skipped blocks were passed.
    fn plan_data(&mut self, link: &mut Link, mut seat: Option<&mut Seat>) -> bool {
        let (mut skipped, mut idle_feeds) = (false, 0);
        // One partial packet each, or a writer on another thread would have its trickle posted.
        let mut may_be_partial = [self.gate.is_none(); MAX_CONTEXTS];
        let open = self.feeds.len();
        while idle_feeds < open {
            let context = (self.next_feed + idle_feeds) % open;
            let has_room = self.has_room_for_data(link);
            idle_feeds += 1;
            let Some(feed) = &mut self.feeds[context] else { continue };
            skipped |= feed.gather();
            let is_due = feed.has_full_packet() || (feed.has_packet() && may_be_partial[context]);
            let may_go = is_due && has_room && seat.as_deref_mut().is_none_or(Seat::claim_buffer);
            if let Some(header) = may_go.then(|| link.send_data(context)).flatten() {
                may_be_partial[context] &= feed.has_full_packet();
                let (mut bytes, end) = feed.take_packet(header);
                if let Some(seat) = &mut seat {
                    bytes = seat.stage(feed.packet_bytes(bytes));
                }
                if let Some(prober) = &mut self.prober {
                    prober.count_packet(bytes.len());
                    self.leave_room_for_probes();
                }
                self.plan(Body::Data { context, bytes, end });
                (self.next_feed, idle_feeds) = (context + 1, 0);
            }
        }
        skipped
    }

    /// Returns whether one was due and could go.
    fn plan_probe(&mut self, link: &mut Link) -> bool {
        let may_go = link.may_send() && self.requests.len() < self.room;
        let prober = self.prober.as_mut().filter(|_| may_go);
        let Some(probe) = prober.and_then(|it| it.next_probe(self.next_id, &self.feeds, link))
        else {
            return false;
        };
        if let Probe::Read(from) = probe {
            self.plan(Body::Read(from));
        }
        self.leave_room_for_probes();
        true
    }

    /// A read leaves `requests` with the first later completion, but keeps its slot until its own.
    fn leave_room_for_probes(&mut self) {
        let Some(prober) = &self.prober else { return };
        self.room = self.depth - prober.slots();
        self.data_room = if prober.holds_data() { 0 } else { self.room - CONTROL_ROOM };
    }

    fn plan_control(&mut self, link: &mut Link, hardware: &Hardware) {
        while let Some(control) =
            (self.requests.len() < self.room).then(|| link.send_control()).flatten()
        {
            let (region, bytes) = self.control_place(&hardware.queues, self.next_id);
            // SAFETY: the place is inside the region, and the request that used it `depth` ids ago
            // has completed.
            unsafe {
                region
                    .memory()
                    .as_ptr()
                    .add(bytes.start)
                    .cast::<[u8; CONTROL_LEN]>()
                    .write(control.encode())
            };
            self.plan(Body::Control { is_end: control.end });
        }
    }

    fn plan(&mut self, body: Body) {
        self.requests.push_back(Request { id: self.next_id, body, signalled: false });
        self.next_id += 1;
        self.planned += 1;
    }

    fn ring_device(&mut self, hardware: &mut Hardware) -> Result<()> {
        let inline_size = hardware.qp.control.capacity().inline_size as usize;
        let planned = std::mem::take(&mut self.planned);
        self.doorbells += 1;
        let chain = self.requests.range(self.requests.len() - planned..).map(|request| {
            let source = match &request.body {
                Body::Data { context, bytes, .. } => {
                    hardware.queues.data_region(*context).zip(Some(bytes.clone()))
                }
                Body::Control { .. } => Some(self.control_place(&hardware.queues, request.id)),
                Body::EmptyWrite => None,
                Body::Read(from) => {
                    return match from.zip(hardware.queues.beacon()) {
                        Some((from, into)) => SendRequest::read(request.id, into, 0, 1, from),
                        None => SendRequest::empty_read(request.id),
                    }
                    .signalled(true);
                }
            };
            let send = match source {
                Some((region, bytes)) if bytes.len() <= inline_size => {
                    let start = region.memory().as_ptr().wrapping_add(bytes.start);
                    // SAFETY: they are inside the region, and not written until they complete.
                    let inline = unsafe { std::slice::from_raw_parts(start, bytes.len()) };
                    SendRequest::inline(request.id, inline)
                }
                Some((region, bytes)) => {
                    SendRequest::new(request.id, region, bytes.start, bytes.len())
                }
                None => SendRequest::empty_write(request.id),
            };
            send.signalled(request.signalled)
        });
        // SAFETY: blocks, send buffers and control places are reused only after `complete`, and the regions
        // outlive the queue pair.
        let posted = unsafe { hardware.qp.sends.post(chain) };
        posted.map(drop).map_err(post_error)
    }

    /// Takes a successful send completion, which stands for every request before it too.
    pub(super) fn complete(&mut self, completion: &WorkCompletion, hardware: &mut Hardware) {
        hardware.qp.sends.complete(completion);
        // Counted by id, since the queue holds requests for remote memory too.
        let done = self.requests.partition_point(|request| request.id <= completion.id());
        for request in self.requests.drain(..done) {
            self.gate.take_if(|gate| *gate == request.id);
            match request.body {
                Body::Data { context, end, .. } => {
                    self.feeds[context].iter_mut().for_each(|feed| feed.complete(end));
                    hardware.seat_mut().into_iter().for_each(Seat::unstage);
                }
                Body::Control { is_end } => self.end_completed |= is_end,
                Body::EmptyWrite | Body::Read(_) => {}
            }
        }
        if let Some(prober) = &mut self.prober {
            prober.complete(completion.id());
            self.leave_room_for_probes();
        }
    }

    /// Whether something is under way that the peer must answer.
    pub(super) fn awaits_answer(&self) -> bool {
        match &self.prober {
            Some(prober) => prober.awaits_answer(),
            None => self.requests.iter().any(|request| request.signalled),
        }
    }

    /// The peer's beacon, if it has one.
    pub(super) fn beacon(&self) -> Option<RemoteAddress> {
        self.prober.as_ref()?.beacon()
    }

    /// Has the next post make the peer answer.
    pub(super) fn request_probe(&mut self) {
        match &mut self.prober {
            Some(prober) => prober.request(),
            None => self.probe_due = true,
        }
    }

    /// Reports whether an answer is overdue, so that the next post may ask in another way.
    pub(super) fn set_silent(&mut self, is_silent: bool) {
        self.prober.iter_mut().for_each(|prober| prober.set_silent(is_silent));
    }

    pub(super) fn start_flush(&mut self) -> FlushTicket {
        std::array::from_fn(|index| {
            self.feeds.get_mut(index).and_then(Option::as_mut).map_or(0, Feed::start_flush)
        })
    }

    pub(super) fn is_flushed(&self, ticket: &FlushTicket) -> bool {
        self.feeds
            .iter()
            .zip(ticket)
            .all(|(feed, &end)| feed.as_ref().is_none_or(|feed| feed.has_reached(end)))
            && self.prober.as_ref().is_none_or(|prober| prober.has_arrived(ticket))
    }

    fn has_room_for_data(&self, link: &Link) -> bool {
        link.can_send_data() && self.requests.len() < self.data_room
    }

    fn control_place<'a>(&self, queues: &'a Queues, id: u64) -> (&'a MemoryRegion, Range<usize>) {
        let (region, first) = queues.control_region();
        let start = first + (id % self.depth as u64) as usize * CONTROL_LEN;
        (region, start..start + CONTROL_LEN)
    }
}
