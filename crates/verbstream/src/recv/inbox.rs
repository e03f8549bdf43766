//! What a connection has received and not yet had read.
//!
//! Most messages stay in their transport's window, or in the peer's pool. The rest are on the heap:
//! copies, and large messages that came in pieces. The inbox counts those, tells the connection's
//! account, and says when the transport must stop taking more.

use std::sync::Arc;

use bytes::Bytes;
use verbstream_cq::{Prefetch, Room};
use verbstream_proto::{LoanFrame, MAX_CONTEXTS, Piece, Urgency, Violation};

use super::assembly::Assembly;
use super::metadata::Metadata;
use super::quota::{HeapQuota, Spilled};
use super::run::{Lease, Run};
use super::span_tables::SpanTables;
use crate::Config;
use crate::bulk::{Account, PeerPool};
use crate::config::SEND_WINDOW;

/// The overhead of a piece, where passing a skipped record is 1. A guess, as is the next.
const PIECE_OVERHEAD: usize = 4;
/// The bytes that were copied for nothing, for each further unit.
const BYTES_PER_OVERHEAD: usize = 1024;
/// A close has a deadline, so it cannot wait for the budget. This much may pass it: what a sender with
/// the default window can have accepted, twice over.
const CLOSING_GRACE: usize = 2 * SEND_WINDOW;

#[derive(Debug)]
pub(crate) struct Inbox {
    pub(super) max_message_size: usize,
    copy_payloads: bool,
    /// The number of the next message, if the peer is a publisher.
    sequence: Option<u64>,
    /// Neither of those applies.
    is_plain: bool,
    window_bytes: usize,
    pub(super) tables: SpanTables,
    assembly: Assembly,
    /// The bytes of spare buffers that it may keep.
    spare_limit: usize,
    heap: HeapQuota,
    /// A window, or more while a caller waits for more than is here.
    heap_limit: usize,
    pub(super) account: Arc<Account>,
    /// The bytes that have come to the heap since the account last had room.
    overshoot: usize,
    /// Unless the peer sends no loans.
    pub(crate) pool: Option<Arc<PeerPool>>,
    /// The bytes of those that are unread.
    loaned: usize,
    has_ended: bool,
}

impl Inbox {
    pub(crate) fn new(config: &Config, account: Arc<Account>, pool: Option<Arc<PeerPool>>) -> Self {
        Self {
            max_message_size: config.receive_limit(),
            copy_payloads: config.copy_payloads == Some(true),
            sequence: None,
            is_plain: config.copy_payloads != Some(true),
            window_bytes: config.window_bytes(),
            tables: SpanTables::new(),
            assembly: Assembly::default(),
            spare_limit: 0,
            heap: HeapQuota::new(config.spill_limit),
            heap_limit: config.window_bytes(),
            account,
            overshoot: 0,
            pool,
            loaned: 0,
            has_ended: false,
        }
    }

    /// For a transport that calls [`shrink`](Self::shrink) whenever it goes idle.
    pub(crate) fn reusing_buffers(mut self) -> Self {
        self.spare_limit = 2 * self.window_bytes;
        self
    }

    /// Whether a message of `len` bytes is allowed, and may be read where it lies with no more ado.
    #[inline]
    pub(crate) fn reads_in_place(&self, len: usize) -> bool {
        len <= self.max_message_size && self.is_plain
    }

    /// Adds `run` to `buffer`, or a copy if the window must have its place back. Returns whether it was
    /// left in the window.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        buffer: &mut Prefetch<Run>,
        run: Run,
        copy: bool,
    ) -> Result<bool, Violation> {
        if copy || !self.is_plain {
            return self.push_slowly(buffer, run, copy);
        }
        buffer.push(run);
        Ok(true)
    }

    #[inline(never)]
    fn push_slowly(
        &mut self,
        buffer: &mut Prefetch<Run>,
        run: Run,
        copy: bool,
    ) -> Result<bool, Violation> {
        let mut run = self.numbered(run);
        if !(copy || self.copy_payloads) {
            buffer.push(run);
            return Ok(true);
        }
        let copy = run.try_copy_to_heap().ok_or(Violation::OUT_OF_MEMORY)?;
        let cost = copy.heap_cost();
        self.push_heap(buffer, copy);
        self.report(cost);
        run.take_spans().into_iter().for_each(|table| self.tables.give_back(table));
        Ok(false)
    }

    fn numbered(&mut self, mut run: Run) -> Run {
        if let Some(next) = &mut self.sequence {
            run.sequence = std::mem::replace(next, next.saturating_add(run.count() as u64));
        }
        run
    }

    /// The next message has that number. Any since the last were skipped.
    #[inline]
    pub(crate) fn number_from(&mut self, buffer: &mut Prefetch<Run>, sequence: u64) {
        let (lagged, expected) =
            (&mut buffer.drops().lagged, self.sequence.replace(sequence).unwrap_or(sequence));
        (*lagged, self.is_plain) =
            (lagged.saturating_add(sequence.saturating_sub(expected)), false);
    }

    fn push_heap(&mut self, buffer: &mut Prefetch<Run>, run: Run) {
        self.heap.charge(&run);
        buffer.count_copied(run.count());
        buffer.push(run);
    }

    /// Takes a piece of a large message, and gives its overhead. An empty message is immediate data.
    pub(super) fn assemble(
        &mut self,
        buffer: &mut Prefetch<Run>,
        context: usize,
        piece: Piece,
        data: &[u8],
    ) -> Result<usize, Violation> {
        if piece.first && piece.total == 0 {
            let metadata = Metadata { immediate: Some(piece.id), ..Metadata::default() };
            self.push_heap(buffer, Run::lone(Bytes::new()).with_details(Arc::new(metadata)));
            self.report(0);
            return Ok(0);
        }
        let wasted = if piece.first { self.assembly.of(context).held() } else { 0 };
        let (limit, is_counted) = (self.max_message_size, self.account.is_limited());
        if let Some(message) = self.assembly.push(context, piece, data, limit, is_counted)? {
            let run = self.numbered(Run::lone(message));
            self.push_heap(buffer, run);
        }
        self.report(data.len());
        Ok(PIECE_OVERHEAD + wasted / BYTES_PER_OVERHEAD)
    }

    /// Takes a message that lies in the pool.
    pub(super) fn take_loan(
        &mut self,
        buffer: &mut Prefetch<Run>,
        loan: LoanFrame,
    ) -> Result<(), Violation> {
        if loan.len > self.max_message_size {
            return Err(Violation::TOO_LARGE);
        }
        let pool = self.pool.as_ref().ok_or(PeerPool::MISSING)?;
        let run = Run::in_pool(pool.take(loan.first, loan.len)?);
        buffer.push(self.numbered(run));
        self.loaned += loan.len;
        Ok(())
    }

    /// Takes the abort mark of a large message.
    pub(crate) fn abort(&mut self, context: usize, id: u32) {
        self.assembly.of(context).abort(id);
        self.report(0);
    }

    /// Tells the account what is on the heap, to which `more` bytes have just come.
    fn report(&mut self, more: usize) {
        if self.account.is_limited() {
            self.account.report(self.assembly.usage(self.heap.used()));
            self.overshoot = if self.account.must_wait(true) { self.overshoot + more } else { 0 };
        }
    }

    /// Takes back a run that was read, and gives its lease if it had one.
    #[inline(always)]
    pub(crate) fn release(&mut self, run: &mut Run) -> Option<Lease> {
        self.heap_limit = self.window_bytes;
        let lease = run.lease();
        if lease.is_none() {
            self.release_unleased(run);
        } else if let Some(table) = run.take_spans() {
            self.tables.give_back(table);
        }
        lease
    }

    #[inline(never)]
    fn release_unleased(&mut self, run: &mut Run) {
        if let Some(len) = run.take_loan().map(|loan| loan.as_ref().len()) {
            self.loaned -= len;
            return self.close_pool_if_done();
        }
        self.heap.refund(run);
        // A budget does not count spare buffers.
        if run.is_assembled() && !self.account.is_limited() && !self.has_ended {
            run.take_heap().into_iter().for_each(|it| self.assembly.recycle(it, self.spare_limit));
        }
        self.report(0);
    }

    /// Whether the transport must stop taking data in. Without a caller that gathers, the heap
    /// holds about a window, so a slow receiver slows its sender.
    #[inline]
    pub(crate) fn is_full(&self, urgency: Option<Urgency>) -> bool {
        // A peer that flushes or closes may empty its send memory, which has a bound of its own.
        let (extra, grace) = match urgency {
            None => (0, 0),
            Some(Urgency::Flush) => (self.window_bytes, 0),
            Some(Urgency::Close) => (
                self.heap.limit() + 2 * self.max_message_size + MAX_CONTEXTS * SEND_WINDOW,
                CLOSING_GRACE,
            ),
        };
        self.heap.used() >= self.heap_limit.saturating_add(extra)
            || (self.account.must_wait(self.heap.used() > 0) && self.overshoot >= grace)
    }

    /// A caller wants more than is waiting. If the window is `crowded`, waiting runs move to the
    /// heap, and `unlease` gets their leases, which may be out of order.
    pub(crate) fn make_room(
        &mut self,
        buffer: &mut Prefetch<Run>,
        crowded: bool,
        unlease: impl FnMut(Lease),
    ) -> Room {
        let was_full = self.heap.used() >= self.heap_limit;
        self.heap_limit = self.heap.limit().max(self.window_bytes);
        let needs_heap = crowded || self.heap.used() > 0;
        if self.heap.used() + self.loaned >= self.heap_limit
            || (needs_heap && self.account.is_spent())
        {
            return Room::Full;
        }
        self.pool.iter().filter(|_| self.loaned > 0).for_each(|pool| pool.keep_all());
        let spilled =
            if crowded { self.heap.spill(buffer, |_| true, unlease) } else { Spilled::default() };
        if spilled.messages > 0 {
            self.report(0);
        }
        match spilled {
            Spilled { at_limit: true, .. } => Room::Full,
            Spilled { messages: 0, .. } if !was_full => Room::Enough,
            _ => Room::Made,
        }
    }

    /// Frees the tables and buffers that a burst left behind.
    pub(crate) fn shrink(&mut self) {
        self.tables.shrink();
        self.assembly.shrink();
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// No more will come. Frees the unfinished messages, which can now never be finished.
    pub(crate) fn end(&mut self) {
        if !std::mem::replace(&mut self.has_ended, true) {
            self.assembly = Assembly::default();
            self.report(0);
            self.close_pool_if_done();
            self.account.lifecycle.announce();
        }
    }

    fn close_pool_if_done(&self) {
        self.pool
            .iter()
            .filter(|_| self.has_ended && self.loaned == 0)
            .for_each(|pool| pool.close());
    }
}
