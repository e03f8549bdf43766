//! Turns records into runs, and keeps what waits on the heap within its bounds.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use verbstream_cq::{Prefetch, Room};
use verbstream_proto::{
    Assembler, Frame, Frames, MAX_CONTEXTS, MAX_SEND_MEMORY, Piece, Urgency, Violation,
};

use super::membership::Membership;
use super::quota::{HeapQuota, Spilled};
use super::run::Shape;
use super::{Lease, Run};
use crate::Config;

/// The overhead of a piece, where passing a skipped record is 1. A guess, as is the next.
const PIECE_OVERHEAD: usize = 4;
/// The bytes that were copied for nothing, for each further unit.
const BYTES_PER_OVERHEAD: usize = 1024;

/// Where a record lies in its transport's window.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    pub(crate) context: usize,
    /// For the record's last run.
    pub(crate) lease: Lease,
    /// The mark of its other runs, after which the record is still needed.
    pub(crate) start_mark: u64,
    /// The window cannot spare the record, so its messages must be copied.
    pub(crate) copy: bool,
}

#[derive(Debug)]
pub(crate) struct Inbox {
    assemblers: [Assembler; MAX_CONTEXTS],
    heap: HeapQuota,
    /// A window, or more while a caller waits for more than is here.
    heap_limit: usize,
    window_bytes: usize,
    max_message_size: usize,
    copy_payloads: bool,
    pub(crate) membership: Arc<Membership>,
    /// The bytes of the large messages that are whole and unread.
    assembled: usize,
    /// The queue that it joined knows of its large messages.
    charged: bool,
    /// They have changed since.
    charge_due: bool,
    /// The bytes of the pieces that have come while it waits for that queue's budget.
    overshoot: usize,
    ended: bool,
}

impl Inbox {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            assemblers: Default::default(),
            heap: HeapQuota::new(config.spill_limit),
            heap_limit: config.window_bytes(),
            window_bytes: config.window_bytes(),
            max_message_size: config.max_message_size,
            copy_payloads: config.copy_payloads,
            membership: Arc::default(),
            assembled: 0,
            ended: false,
            charged: false,
            charge_due: false,
            overshoot: 0,
        }
    }

    /// Adds the messages of one record to `buffer`. Calls `leased` for each run left in the window.
    /// Gives the overhead: a measure of the work that need not bring any message.
    ///
    /// # Safety
    ///
    /// `body` must stay valid and unchanged until every such run is released or the source dropped.
    #[inline]
    pub(crate) unsafe fn unpack(
        &mut self,
        buffer: &mut Prefetch<Run>,
        origin: Origin,
        tag: u64,
        body: &[u8],
        mut leased: impl FnMut(),
    ) -> Result<usize, Violation> {
        let (mut frames, mut overhead) = (Frames::new(tag, body), 0);
        while let Some(frame) = frames.next() {
            match frame? {
                Frame::Messages { offset, len, count } => {
                    let mark = if frames.is_done() { origin.lease.mark } else { origin.start_mark };
                    let shape = Shape { len, stride: len as u32, count: count as u32 };
                    let start = NonNull::from(&body[offset..]).cast();
                    // SAFETY: the frame lies inside `body`, for which the caller vouches.
                    let run =
                        unsafe { Run::in_window(start, shape, Lease { mark, ..origin.lease }) };
                    if self.push(buffer, run, origin.copy)? {
                        leased();
                    }
                }
                Frame::Piece(piece, data) => {
                    overhead += self.assemble(buffer, origin.context, piece, &body[data])?;
                }
            }
        }
        // Once for the record, since it takes the lock of a queue's budget.
        if overhead > 0 && std::mem::take(&mut self.charge_due) {
            self.charge();
        }
        Ok(overhead)
    }

    fn assemble(
        &mut self,
        buffer: &mut Prefetch<Run>,
        context: usize,
        piece: Piece,
        data: &[u8],
    ) -> Result<usize, Violation> {
        let assembler = &mut self.assemblers[context];
        let joined = self.membership.peer().is_some();
        if joined {
            // The rest is allocated once the queue's budget lets it come.
            assembler.allocate_at_first(self.window_bytes);
            self.membership.count_piece();
            self.overshoot =
                if self.membership.is_blocked() { self.overshoot + data.len() } else { 0 };
        }
        let wasted = if piece.first { assembler.held() } else { 0 };
        let whole = assembler.push(piece, data, self.max_message_size)?;
        self.charge_due |= std::mem::replace(&mut self.charged, joined) != joined
            || piece.first
            || whole.is_some();
        if let Some(message) = whole {
            self.assembled += message.len();
            buffer.count_copied(1);
            self.push_heap(buffer, Run::lone(message));
        }
        Ok(PIECE_OVERHEAD + wasted / BYTES_PER_OVERHEAD)
    }

    fn charge(&self) {
        self.membership
            .charge(self.assembled, self.assemblers.iter().map(Assembler::awaited).sum());
    }

    /// Adds `count` records that each hold one message of `len` bytes, `stride` apart, as one run.
    /// Returns whether it was left in the window.
    ///
    /// # Safety
    ///
    /// As for [`Run::in_window`].
    #[inline]
    pub(crate) unsafe fn push_alike(
        &mut self,
        buffer: &mut Prefetch<Run>,
        lease: Lease,
        start: NonNull<u8>,
        (len, stride, count): (usize, usize, usize),
    ) -> Result<bool, Violation> {
        let shape = Shape { len, stride: stride as u32, count: count as u32 };
        // SAFETY: the caller's promise.
        self.push(buffer, unsafe { Run::in_window(start, shape, lease) }, false)
    }

    #[inline]
    fn push(
        &mut self,
        buffer: &mut Prefetch<Run>,
        run: Run,
        copy: bool,
    ) -> Result<bool, Violation> {
        if run.len_each() > self.max_message_size {
            return Err(Violation::TOO_LARGE);
        }
        if copy || self.copy_payloads {
            self.push_heap(buffer, run.try_copy_to_heap().ok_or(Violation::OUT_OF_MEMORY)?);
            buffer.count_copied(run.count());
            return Ok(false);
        }
        buffer.push(run);
        Ok(true)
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
        self.assemblers = Default::default();
        if !std::mem::replace(&mut self.ended, true) {
            self.charge();
            self.membership.alert();
        }
    }

    /// Takes back a run that was read, and gives its lease if it had one.
    #[inline]
    pub(crate) fn release(&mut self, run: Run) -> Option<Lease> {
        self.heap_limit = self.window_bytes;
        if run.lease().is_none() {
            self.heap.refund(&run);
            if run.assembled_len() > 0 {
                self.assembled -= run.assembled_len();
                self.charge();
            }
        }
        run.lease()
    }

    /// Whether the transport must stop taking data in. Without a caller that gathers, the heap
    /// holds about a window, so a slow receiver slows its sender.
    #[inline]
    pub(crate) fn is_full(&self, urgency: Option<Urgency>) -> bool {
        // A peer that flushes or closes may empty its send memory, which has a bound of its own.
        let extra = match urgency {
            None => 0,
            Some(Urgency::Flush) => self.window_bytes,
            Some(Urgency::Close) if self.membership.peer().is_some() => MAX_SEND_MEMORY,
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
