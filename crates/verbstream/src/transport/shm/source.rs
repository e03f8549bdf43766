//! The receiving side: reads the peer's send contexts in place.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Instant;

use verbstream_cq::{CompletionSource, Drained, Prefetch, Room};
use verbstream_proto::{
    Ending, Gone, LOAN_TAG, MAX_CONTEXTS, Span, Violation, alike_messages_within,
    lone_message_within,
};
use verbstream_ring::{BLOCK, QUICK_BLOCKS, Reader, Record, Rung};

use super::control::ControlSocket;
use super::poll_pacer::PollPacer;
use super::pools::Pools;
use super::segment::Segment;
use super::subscription::Subscription;
use crate::bulk::PeerPool;
use crate::recv::{FEW_ALIKE, Inbox, Lease, Origin, Run, Shape, lookahead};
use crate::send::SharedDoorbell;
use crate::{Config, Error};

/// Loads of a commit word between the drains of a spin: about 0.3 µs.
const WATCH_LOADS: u32 = 12;
/// The work that one drain may spend on what gives no message, in skipped records or the like: a
/// few milliseconds. Two laps of the default ring, so that a sound peer hardly ever meets it.
const MAX_OVERHEAD: usize = 32 * 1024;

/// One of the peer's send contexts.
struct Ring {
    reader: Reader,
    /// Runs that still point into the ring.
    leases: usize,
    /// While there are any, the position below which none points.
    needed_from: u64,
    /// The credit that the peer was last told of.
    announced: u64,
}

/// Why the reading of a ring stopped.
enum Stop {
    Empty,
    Full,
    Overhead,
}

pub(super) struct ShmSource {
    /// Indexed by context.
    rings: Vec<Ring>,
    /// The ring that the next drain starts with, so that none starves the others.
    first_ring: usize,
    /// If the peer is a publisher whose feed we map.
    feed: Option<Box<Subscription>>,
    inbox: Inbox,
    segment: Arc<Segment>,
    data_bell: SharedDoorbell,
    credit_bell: SharedDoorbell,
    pools: Option<Arc<Pools>>,
    /// A drain stopped at `MAX_OVERHEAD`, so the next sleep is only a yield.
    cut_short: bool,
    control_socket: Arc<ControlSocket>,
    ending: Option<Ending>,
    fault: Option<Error>,
    depth: usize,
    pacer: PollPacer,
}

impl ShmSource {
    pub(super) fn new(
        config: &Config,
        control_socket: Arc<ControlSocket>,
        segment: Arc<Segment>,
        pools: Option<Arc<Pools>>,
    ) -> Self {
        let inbox = Inbox::new(
            config,
            control_socket.outbox.account.clone(),
            control_socket.peer_pool.clone(),
        );
        // SAFETY: each index once, and this side makes no other use of the segment.
        let reader = |index| Reader::new(unsafe { segment.context(index) });
        Self {
            rings: (0..MAX_CONTEXTS)
                .map(|index| Ring {
                    reader: reader(index),
                    leases: 0,
                    needed_from: 0,
                    announced: 0,
                })
                .collect(),
            first_ring: 0,
            feed: None,
            inbox,
            data_bell: segment.data_bell(),
            credit_bell: segment.credit_bell(),
            segment,
            pools,
            cut_short: false,
            control_socket,
            ending: None,
            fault: None,
            depth: config.queue_depth,
            pacer: PollPacer::new(config.wait),
        }
    }

    /// The contexts that the peer has opened, as bits.
    #[inline]
    fn open(&self) -> u16 {
        self.segment.open_contexts().load(Relaxed) as u16
    }

    /// Gives `None` if it stopped at [`MAX_OVERHEAD`].
    #[inline]
    fn drain_rings(&mut self, buffer: &mut Prefetch<Run>) -> Result<Option<Drained>, Violation> {
        if let Some(feed) = &mut self.feed {
            let drained = feed.drain(&mut self.inbox, buffer);
            self.release_feed();
            return drained.map(Some);
        }
        let (mut drained, mut overhead) = (Some(Drained::Empty), 0);
        let first = self.first_ring;
        for offset in bits(self.open().rotate_right(first as u32)) {
            let index = (first + offset) % MAX_CONTEXTS;
            let before = self.rings[index].reader.position();
            let stop = self.drain_ring(index, buffer, &mut overhead)?;
            if self.rings[index].reader.position() != before {
                self.first_ring = (index + 1) % MAX_CONTEXTS;
                self.return_credit(index);
            }
            match stop {
                Stop::Empty => {}
                Stop::Full => drained = Some(Drained::More),
                Stop::Overhead => return Ok(None),
            }
        }
        Ok(drained)
    }

    /// Reads at most one lap, since no credit returns meanwhile.
    #[inline]
    fn drain_ring(
        &mut self,
        index: usize,
        buffer: &mut Prefetch<Run>,
        overhead: &mut usize,
    ) -> Result<Stop, Violation> {
        loop {
            let reader = &mut self.rings[index].reader;
            reader.prefetch();
            let peeked = reader
                .peek()
                .map_err(|_| Violation("a commit word names blocks outside its ring"))?;
            let Some(record) = peeked else {
                // A dead writer's open claims must not hide what others committed behind them.
                if self.fault.is_some() && reader.salvage() {
                    *overhead += 1;
                    if *overhead > MAX_OVERHEAD {
                        return Ok(Stop::Overhead);
                    }
                    continue;
                }
                return Ok(Stop::Empty);
            };
            if self.inbox.is_full(None) {
                // Reading or `make_room` comes before any sleep that could miss this record.
                return Ok(Stop::Empty);
            }
            if buffer.is_full() {
                return Ok(Stop::Full);
            }
            reader.advance(&record);
            let spent = match record.tag {
                Some(tag) => self.take_record(index, &record, tag, buffer)?,
                None => Some(1),
            };
            // After a fault, records may still be salvaged.
            let Some(spent) = spent.or(self.fault.as_ref().map(|_| 0)) else {
                return Ok(Stop::Empty);
            };
            if spent > 0 {
                *overhead += spent;
                if *overhead > MAX_OVERHEAD {
                    return Ok(Stop::Overhead);
                }
            }
        }
    }

    /// Gives the record's overhead, or `None` if it was seen to be the last.
    #[inline]
    fn take_record(
        &mut self,
        index: usize,
        record: &Record,
        tag: u64,
        buffer: &mut Prefetch<Run>,
    ) -> Result<Option<usize>, Violation> {
        let ring = &mut self.rings[index];
        if ring.leases == 0 {
            ring.needed_from = record.start;
        }
        let (len, count) = match alike_messages_within(tag, record.bytes.len()) {
            Some((len, count)) if count == 1 || count <= self.inbox.max_run(len) => (len, count),
            _ => return self.take_packed(index, record, tag, buffer),
        };
        let stride = if count == 1 { record.bytes.len() } else { len };
        let shape = Shape { len, stride: stride as u32, count: count as u32 };
        let is_last = ring.reader.is_last(record);
        if count == 1 && !is_last {
            return self.take_lone_records(index, record, shape, buffer).map(|()| Some(0));
        }
        let lease = Lease { index, mark: record.end };
        // SAFETY: the messages are inside the record. No credit returns for that while it is leased,
        // and we hold the mapping.
        let leased =
            unsafe { self.inbox.push_alike(buffer, (record.bytes.cast(), shape), lease, false) };
        ring.leases += usize::from(leased?);
        Ok((!is_last).then_some(0))
    }

    /// Makes one run of `record` and of those behind it that hold one message each too.
    #[inline(never)]
    fn take_lone_records(
        &mut self,
        index: usize,
        record: &Record,
        mut shape: Shape,
        buffer: &mut Prefetch<Run>,
    ) -> Result<(), Violation> {
        let Ring { reader, leases, .. } = &mut self.rings[index];
        // Credit returns a run at a time, so a run is kept to one step of it.
        let (most_blocks, stride) = (self.segment.max_claim(), shape.stride as usize);
        let most =
            (most_blocks * BLOCK / stride).min(buffer.room()).min(self.inbox.max_run(shape.len));
        let alike = 1 + reader.advance_alike(record, most.saturating_sub(1));
        let mut count = alike;
        if alike < FEW_ALIKE.min(most) {
            let spans = self.inbox.spans();
            let room = spans.len().min(buffer.room());
            let spans = &mut spans[..room];
            reader.advance_while(record.start..record.start + most_blocks as u64, |tag, bytes| {
                let len = lone_message_within(tag, bytes.end - bytes.start);
                let Some((span, len)) = spans.get_mut(count).zip(len) else { return false };
                *span = Span { offset: bytes.start as u32, len: len as u32 };
                count += 1;
                true
            });
            for (index, span) in spans[..alike].iter_mut().enumerate() {
                *span = Span { offset: (index * stride) as u32, len: shape.len as u32 };
            }
        }
        shape.count = alike as u32;
        let (start, lease) = (record.bytes.cast(), Lease { index, mark: reader.position() });
        // SAFETY: these records are adjacent and inside the ring. No credit returns for them while
        // they are leased, and we hold the mapping.
        let leased = unsafe {
            match count > alike {
                true => self.inbox.push_mixed(buffer, (start, count), lease, false),
                false => self.inbox.push_alike(buffer, (start, shape), lease, false),
            }
        };
        *leases += usize::from(leased?);
        Ok(())
    }

    /// Maps the peer's pool, for its first loan.
    #[cold]
    fn open_pool(&self) {
        let Some((pool, pools)) = self.inbox.pool.as_ref().zip(self.pools.as_ref()) else {
            return;
        };
        match pools.take_incoming() {
            // SAFETY: the peer is trusted not to rewrite a payload unless `copy_payloads` is on,
            // which offers no pool.
            Ok(memory) => unsafe { pool.open(memory) },
            Err(error) => self.control_socket.fail(error),
        }
    }

    #[inline(never)]
    fn take_packed(
        &mut self,
        index: usize,
        record: &Record,
        tag: u64,
        buffer: &mut Prefetch<Run>,
    ) -> Result<Option<usize>, Violation> {
        if tag == LOAN_TAG && self.inbox.pool.as_ref().is_some_and(|pool| !pool.is_open()) {
            self.open_pool();
        }
        let lease = Lease { index, mark: record.end };
        let origin = Origin { context: index, lease, start_mark: record.start, copy: false };
        // SAFETY: the record is inside the ring. No credit returns for it while it is leased, and we
        // hold the mapping.
        let (unpacked, outcome) = unsafe {
            let bytes = record.bytes.as_ref();
            self.inbox.unpack(buffer, origin, bytes, [Ok((tag, bytes))].into_iter())
        };
        self.rings[index].leases += unpacked.leases;
        outcome.map(|()| Some(unpacked.overhead))
    }

    #[inline(always)]
    fn take_back(&mut self, run: &mut Run) {
        if let Some(Lease { index: place, mark }) = self.inbox.release(run) {
            if let Some(ring) = self.rings.get_mut(place) {
                (ring.leases, ring.needed_from) = (ring.leases - 1, mark);
                self.return_credit(place);
            } else if let Some(feed) = &mut self.feed {
                (feed.leases, feed.needed_from) = (feed.leases - 1, mark);
                self.release_feed();
            }
        }
    }

    #[inline(never)]
    fn release_feed(&mut self) {
        if self.feed.as_mut().is_some_and(|feed| feed.release()) {
            self.control_socket.announce_credit();
        }
    }

    #[inline]
    fn return_credit(&mut self, index: usize) {
        let ring = &mut self.rings[index];
        let free = if ring.leases == 0 { ring.reader.position() } else { ring.needed_from };
        let is_step = free >= ring.announced + self.segment.max_claim() as u64;
        // A writer may be polling for credit, so it goes in steps, except once all is read.
        if is_step || ring.leases == 0 {
            ring.reader.release(free);
        }
        if is_step {
            ring.announced = free;
            if self.credit_bell.ring() == Rung::Wake {
                self.control_socket.announce_credit();
            }
        }
    }

    /// Whether a writer may lack room for the largest claim and its padding.
    fn is_crowded(&self) -> bool {
        let roomy = (self.segment.blocks() - 2 * self.segment.max_claim()) as u64;
        self.rings.iter().any(|ring| ring.reader.position() - ring.announced > roomy)
            || self.feed.as_ref().is_some_and(|feed| feed.follower.is_crowded())
    }

    fn has_committed(&self) -> bool {
        bits(self.open()).any(|index| {
            let reader = &self.rings[index].reader;
            reader.committed_end() > reader.position()
        })
    }

    /// Ends a drain that has more to read. `More` would bring many further drains within this call.
    #[cold]
    fn give_way(&mut self) -> Drained {
        self.cut_short = true;
        if self.ending.is_some() || self.fault.is_some() {
            self.control_socket.lifecycle.announce();
        }
        Drained::Empty
    }

    /// What a drain that found nothing more means, now that the peer has ended or failed.
    #[cold]
    fn conclude(&mut self) -> io::Result<Drained> {
        match &mut self.feed {
            Some(feed) if feed.has_unread() => return Ok(Drained::Empty),
            Some(feed) => feed.end(),
            None => {}
        }
        if self.feed.as_ref().is_some_and(|feed| feed.is_overtaken) && self.ending.take().is_some()
        {
            self.fault = Some(Error::peer_lost(
                "it disconnected this subscriber, which then read too slowly for its last messages",
            ));
        }
        let ended =
            self.ending.map(|ending| Ok(Error::of_ending(ending).map(|()| Drained::Ended)?));
        let finished = bits(self.open()).all(|index| self.rings[index].reader.is_finished());
        let outcome = match (ended, &self.fault) {
            (Some(ended), _) if finished => ended,
            (_, None) => return Ok(Drained::Empty),
            // The heap is full, or a writer that still lives has just committed.
            _ if self.has_committed() => {
                return Ok(if self.inbox.is_full(None) { Drained::Empty } else { Drained::More });
            }
            (Some(ended), _) => ended,
            (None, Some(fault)) => Err(fault.clone().into()),
        };
        self.inbox.end();
        outcome
    }
}

#[inline]
fn bits(mut set: u16) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(bit)
    })
}

impl CompletionSource for ShmSource {
    type Item = Run;

    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        // The news first: all that was committed before it is then in the rings.
        if let Some(news) = self.control_socket.take_news() {
            (self.ending, self.fault) = (news.ending, news.fault);
            self.feed = self.feed.take().or_else(|| self.control_socket.take_subscription());
            for (context, id) in news.aborts.into_iter().enumerate() {
                id.inspect(|&id| self.inbox.abort(context, id));
            }
        }
        self.pacer.before_look();
        let before = buffer.len();
        let drained = self.drain_rings(buffer);
        let reached_head = matches!(drained, Ok(Some(Drained::Empty)));
        self.pacer.after_look(buffer.len() - before, reached_head, Instant::now);
        match drained {
            Ok(Some(Drained::Empty)) if self.ending.is_some() || self.fault.is_some() => {
                self.conclude()
            }
            Ok(Some(drained)) => Ok(drained),
            Ok(None) => Ok(self.give_way()),
            Err(violation) => {
                let error = match self.control_socket.lifecycle.outcome() {
                    // The pool was passed, and could not be taken.
                    Some(Err(cause)) if violation == PeerPool::MISSING => cause.clone(),
                    _ => Error::violation(violation),
                };
                self.inbox.end();
                self.control_socket.fail(error.clone());
                Err(error.into())
            }
        }
    }

    fn watch(&mut self) {
        if self.open() == 1 {
            self.rings[0].reader.watch(WATCH_LOADS);
        }
    }

    fn arm(&mut self) -> io::Result<()> {
        self.data_bell.arm();
        Ok(())
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.cut_short) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.control_socket.news_signal.poll_notified(cx).map(Ok)
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        runs.for_each(|mut run| self.take_back(&mut run));
    }

    fn release_all(&mut self, runs: &mut Vec<Run>) {
        runs.iter_mut().for_each(|run| self.take_back(run));
        runs.clear();
    }

    fn exchange(&mut self, runs: &mut Vec<Run>) -> bool {
        let has_news =
            self.ending.is_some() || self.fault.is_some() || self.control_socket.has_news();
        if has_news || !Run::is_replaceable(runs) || self.open() != 1 || self.pacer.is_on_trial() {
            return false;
        }
        let ring = &mut self.rings[0];
        let Ok(Some(record)) = ring.reader.peek() else { return false };
        let Some(tag) = record.tag else { return false };
        let Some(len) = lone_message_within(tag, record.bytes.len()) else { return false };
        if !self.inbox.reads_in_place(len) || !ring.reader.is_last(&record) {
            return false;
        }
        ring.reader.advance(&record);
        // Nothing waits, so the run that was read had the only lease, if any.
        (ring.leases, ring.needed_from) = (1, record.start);
        let (shape, lease) = (
            Shape { len, stride: record.bytes.len() as u32, count: 1 },
            Lease { index: 0, mark: record.end },
        );
        // SAFETY: the message is inside the record. No credit returns for that while it is leased,
        // and we hold the mapping.
        unsafe { Run::in_window(record.bytes.cast(), shape, lease) }.replace(runs);
        if record.start >= ring.reader.released() + QUICK_BLOCKS as u64 {
            ring.reader.release(record.start);
            self.return_credit(0);
        }
        self.pacer.after_lone_look(Instant::now);
        true
    }

    fn lookahead(&self) -> usize {
        lookahead(self.depth)
    }

    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        let crowded = self.is_crowded();
        // A batch may still read older runs, so these do not move `needed_from`.
        let room = self.inbox.make_room(buffer, crowded, |lease| {
            match (self.rings.get_mut(lease.index), &mut self.feed) {
                (Some(Ring { leases, .. }), _) => *leases -= 1,
                (None, feed) => feed.iter_mut().for_each(|feed| feed.leases -= 1),
            }
        });
        self.release_feed();
        bits(self.open()).for_each(|index| self.return_credit(index));
        room
    }

    fn shrink(&mut self) {
        self.inbox.shrink();
    }

    fn capacity(&self) -> usize {
        self.depth
    }

    fn close(&mut self, unread: usize) {
        self.feed.iter_mut().for_each(|feed| feed.end());
        // After an abort the peer must hear of that, and not of a receiver that was dropped.
        if let Some(Err(_)) = self.control_socket.lifecycle.outcome() {
            return self.inbox.end();
        }
        if unread == 0 {
            // Tells a writer that finds the bell closed that its message was read.
            for index in bits(self.open()) {
                let reader = &mut self.rings[index].reader;
                reader.release(reader.position());
            }
        }
        // A send either sees this, and fails, or is seen below.
        self.data_bell.close();
        let read_all = unread == 0 && !self.has_committed();
        self.inbox.end();
        self.control_socket.say(|session| session.drop_receiver(Gone { read_all, packets: 0 }));
    }
}
