//! Puts large messages together, and keeps what waits on the heap within its bounds.

use std::sync::Arc;

use verbstream_cq::{Prefetch, Room};
use verbstream_proto::{
    Assembler, LoanFrame, MAX_CONTEXTS, MAX_SEND_MEMORY, Piece, SLOT_PAYLOAD, Urgency, Violation,
};

use super::membership::{LargeBytes, Membership};
use super::peer_pool::PeerPool;
use super::quota::{HeapQuota, Spilled};
use super::run::{Lease, Run};
use super::span_tables::SpanTables;
use super::spare_buffers::SpareBuffers;
use crate::Config;

/// The overhead of a piece, where passing a skipped record is 1. A guess, as is the next.
const PIECE_OVERHEAD: usize = 4;
/// The bytes that were copied for nothing, for each further unit.
const BYTES_PER_OVERHEAD: usize = 1024;

/// What a connection has received and not yet had read.
#[derive(Debug)]
pub(crate) struct Inbox {
    assemblers: [Assembler; MAX_CONTEXTS],
    spare: SpareBuffers,
    heap: HeapQuota,
    /// A window, or more while a caller waits for more than is here.
    heap_limit: usize,
    window_bytes: usize,
    pub(super) max_message_size: usize,
    pub(super) tables: SpanTables,
    copy_payloads: bool,
    pub(crate) membership: Arc<Membership>,
    /// The bytes of the large messages that are whole and unread.
    assembled: usize,
    /// The bytes of the pieces that have come while it waits for that queue's budget.
    overshoot: usize,
    ended: bool,
    /// Unless the peer sends no loans.
    pub(crate) pool: Option<Arc<PeerPool>>,
    /// The bytes of those that are unread.
    loaned: usize,
}

impl Inbox {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            assemblers: Default::default(),
            spare: SpareBuffers::default(),
            heap: HeapQuota::new(config.spill_limit),
            heap_limit: config.window_bytes(),
            window_bytes: config.window_bytes(),
            max_message_size: config.max_message_size,
            tables: SpanTables::new(),
            copy_payloads: config.copy_payloads == Some(true),
            membership: Arc::default(),
            assembled: 0,
            ended: false,
            pool: None,
            loaned: 0,
            overshoot: 0,
        }
    }

    /// For a transport that calls [`free_spare_buffers`](Self::free_spare_buffers) when it is idle.
    pub(crate) fn reusing_buffers(config: &Config) -> Self {
        Self { spare: SpareBuffers::new(2 * config.window_bytes()), ..Self::new(config) }
    }

    pub(crate) fn free_spare_buffers(&mut self) {
        self.spare.clear();
    }

    /// Takes a piece of a large message, and gives its overhead.
    pub(super) fn assemble(
        &mut self,
        buffer: &mut Prefetch<Run>,
        context: usize,
        piece: Piece,
        data: &[u8],
    ) -> Result<usize, Violation> {
        let assembler = &mut self.assemblers[context];
        let joined = self.membership.peer().is_some();
        if joined {
            // The queue's budget counts what has come, so little more may be allocated.
            assembler.allocate_at_first(SLOT_PAYLOAD);
            self.membership.count_piece(data.len());
            self.overshoot =
                if self.membership.is_blocked() { self.overshoot + data.len() } else { 0 };
        }
        let wasted = if piece.first { assembler.held() } else { 0 };
        let whole = assembler
            .push_into(piece, data, self.max_message_size, || self.spare.take(piece.total))?;
        if let Some(message) = whole {
            self.assembled += message.len();
            buffer.count_copied(1);
            self.push_heap(buffer, Run::lone(message));
        }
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
        buffer.push(Run::in_pool(pool.take(loan.first, loan.len)?));
        self.loaned += loan.len;
        Ok(())
    }

    /// Tells the fan-in queue, if there is one, what the large messages take.
    pub(super) fn charge(&self) {
        if self.membership.peer().is_none() {
            return;
        }
        let held = self.assemblers.iter().map(Assembler::held);
        let (context, largest) =
            held.clone().enumerate().max_by_key(|&(_, held)| held).unwrap_or_default();
        let largest_id = (context, self.assemblers[context].id());
        self.membership.charge(LargeBytes {
            unread: self.assembled,
            unfinished: held.sum(),
            largest,
            largest_id,
        });
    }

    /// Whether a message of `len` bytes is allowed, and may be read where it lies.
    #[inline]
    pub(crate) fn reads_in_place(&self, len: usize) -> bool {
        len <= self.max_message_size && !self.copy_payloads
    }

    /// Returns whether `run` was left in the window.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        buffer: &mut Prefetch<Run>,
        run: Run,
        copy: bool,
    ) -> Result<bool, Violation> {
        if copy || self.copy_payloads {
            return self.push_copy(buffer, run).map(|()| false);
        }
        buffer.push(run);
        Ok(true)
    }

    #[inline(never)]
    fn push_copy(&mut self, buffer: &mut Prefetch<Run>, mut run: Run) -> Result<(), Violation> {
        self.push_heap(buffer, run.try_copy_to_heap().ok_or(Violation::OUT_OF_MEMORY)?);
        buffer.count_copied(run.count());
        run.take_spans().into_iter().for_each(|table| self.tables.give_back(table));
        Ok(())
    }

    fn push_heap(&mut self, buffer: &mut Prefetch<Run>, run: Run) {
        self.heap.charge(&run);
        buffer.push(run);
    }

    pub(crate) fn abort(&mut self, context: usize, id: u32) {
        self.assemblers[context].abort(id);
        self.charge();
    }

    /// Frees the unfinished messages, which can now never be finished.
    pub(crate) fn end(&mut self) {
        (self.assemblers, self.spare) = Default::default();
        if !std::mem::replace(&mut self.ended, true) {
            self.charge();
            self.membership.alert();
        }
    }

    /// Frees the tables that a burst left behind.
    pub(crate) fn shrink(&mut self) {
        self.tables.shrink();
    }

    /// Takes back a run that was read, and gives its lease if it had one.
    #[inline(always)]
    pub(crate) fn release(&mut self, run: &mut Run) -> Option<Lease> {
        self.heap_limit = self.window_bytes;
        let lease = run.lease();
        if lease.is_none() {
            self.release_heap(run);
        } else if let Some(table) = run.take_spans() {
            self.tables.give_back(table);
        }
        lease
    }

    #[inline(never)]
    fn release_heap(&mut self, run: &mut Run) {
        if let Some(loan) = run.take_loan() {
            self.loaned -= loan.as_ref().len();
            return;
        }
        self.heap.refund(run);
        if run.assembled_len() > 0 {
            self.assembled -= run.assembled_len();
            self.charge();
            // The budget of a queue of many peers does not count spare buffers.
            let message = run.take_heap().filter(|_| self.membership.peer().is_none());
            message.into_iter().for_each(|message| self.spare.keep(message));
        }
    }

    /// Whether the transport must stop taking data in. Without a caller that gathers, the heap
    /// holds about a window, so a slow receiver slows its sender.
    #[inline]
    pub(crate) fn is_full(&self, urgency: Option<Urgency>) -> bool {
        // A peer that flushes or closes may empty its send memory, which has a bound of its own.
        let extra = match urgency {
            None => 0,
            Some(Urgency::Flush) => self.window_bytes,

            Some(Urgency::Close) => self.heap.limit() + 2 * self.max_message_size + MAX_SEND_MEMORY,
        };
        // A close has a deadline, so it cannot wait for what other peers do with the budget.
        let may_overshoot = || urgency == Some(Urgency::Close) && self.overshoot < MAX_SEND_MEMORY;
        self.heap.used() >= self.heap_limit.saturating_add(extra)
            || (self.membership.is_blocked() && !may_overshoot())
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
        // A queue of many peers has one limit for all, and checks it before each step.
        let step = if self.membership.peer().is_some() {
            self.heap.used() + self.window_bytes
        } else {
            usize::MAX
        };
        self.heap_limit = self.heap.limit().min(step).max(self.window_bytes);
        if self.heap.used() >= self.heap_limit {
            return Room::Full;
        }
        if let Some(pool) = self.pool.as_ref().filter(|_| self.loaned > 0) {
            // A queue of many peers has counted them already.
            if self.membership.peer().is_none() && self.heap.used() + self.loaned >= self.heap_limit
            {
                return Room::Full;
            }
            pool.keep_all();
        }
        // In a queue of many peers, the buffer has the runs of others too.
        let peer = self.membership.peer();
        let is_ours = |run: &Run, _| run.peer().map(|peer| peer.id) == peer;
        let spilled =
            if crowded { self.heap.spill(buffer, is_ours, unlease) } else { Spilled::default() };
        match spilled {
            Spilled { at_limit: true, .. } => Room::Full,
            Spilled { messages: 0, .. } if !was_full => Room::Enough,
            _ => Room::Made,
        }
    }
}
