//! Turns records into runs.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use verbstream_cq::Prefetch;
use verbstream_proto::{Frame, Frames, Span, Violation};

use super::inbox::Inbox;
use super::run::{Lease, Run, Shape, sum};
use super::span_tables::MAX_SPANS;

/// Fewer neighbours of one length than this join a run of mixed lengths. A guess.
pub(crate) const FEW_ALIKE: usize = 16;

/// The most messages in a run of a peer that shares a budget, and so takes turns of whole runs. Empty
/// messages are the exception: their runs can be split later, and a peer could send millions.
pub(crate) const MAX_TURN_RUN: usize = MAX_SPANS;

/// Where records lie in their transport's window.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    pub(crate) context: usize,
    /// For their last run.
    pub(crate) lease: Lease,
    /// The mark of their other runs, after which they are still needed.
    pub(crate) start_mark: u64,
    /// The window cannot spare them, so their messages must be copied.
    pub(crate) copy: bool,
}

/// Reads the records of one packet, or one record of a ring, into as few runs as it can.
pub(crate) struct Unpacker<'a> {
    inbox: &'a mut Inbox,
    buffer: &'a mut Prefetch<Run>,
    origin: Origin,
    bytes: &'a [u8],
    /// The messages in the open table of `inbox`.
    gathered: usize,
    unpacked: Unpacked,
}

/// What an [`Unpacker`] did.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Unpacked {
    /// The runs that were left in the window.
    pub(crate) leases: usize,
    /// A measure of the work that need not bring any message.
    pub(crate) overhead: usize,
}

impl Inbox {
    /// Adds the messages of `records`, which are the tag and the body of each, to `buffer`. What
    /// came before a violation is added too.
    ///
    /// # Safety
    ///
    /// The bodies lie in `bytes`, in order. Those must stay valid and unchanged until every run that
    /// is left in the window is released, or the source dropped.
    #[inline]
    pub(crate) unsafe fn unpack<'a>(
        &'a mut self,
        buffer: &'a mut Prefetch<Run>,
        origin: Origin,
        bytes: &'a [u8],
        mut records: impl Iterator<Item = Result<(u64, &'a [u8]), Violation>>,
    ) -> (Unpacked, Result<(), Violation>) {
        let unpacked = Unpacked::default();
        let mut unpacker = Unpacker { inbox: self, buffer, origin, bytes, gathered: 0, unpacked };
        let read = records.try_for_each(|record| unpacker.record(record?));
        let outcome = unpacker.flush(origin.lease.mark).and(read);

        (unpacker.unpacked, outcome)
    }

    /// The most messages of `len` bytes that one run may have.
    #[inline]
    pub(crate) fn max_run(&self, len: usize) -> usize {
        if len > 0 && self.account.is_limited() { MAX_TURN_RUN } else { usize::MAX }
    }

    /// The table for [`push_mixed`](Self::push_mixed).
    #[inline]
    pub(crate) fn spans(&mut self) -> &mut [Span] {
        self.tables.open()
    }

    /// Adds the first `count` of [`spans`](Self::spans) as one run. Returns whether it was left in
    /// the window.
    ///
    /// # Safety
    ///
    /// As for [`Run::mixed`].
    #[inline]
    pub(crate) unsafe fn push_mixed(
        &mut self,
        buffer: &mut Prefetch<Run>,
        (start, count): (NonNull<u8>, usize),
        lease: Lease,
        copy: bool,
    ) -> Result<bool, Violation> {
        let (limit, spans) = (self.max_message_size, &self.tables.open()[..count]);
        let bytes = sum(spans);
        if bytes > limit && spans.iter().any(|span| span.len as usize > limit) {
            // The messages before it are sound. They go to the heap, since the caller learns of no lease.
            let sound = spans.iter().take_while(|span| span.len as usize <= limit).count();
            if sound > 0 {
                // SAFETY: the caller's promise.
                unsafe { self.push_mixed(buffer, (start, sound), lease, true) }?;
            }
            return Err(Violation::TOO_LARGE);
        }
        // SAFETY: the caller's promise.
        let run = unsafe { Run::mixed(start, (self.tables.take(count), count, bytes), lease) };
        self.push(buffer, run, copy)
    }

    /// Adds messages of one length as one run. Returns whether it was left in the window.
    ///
    /// # Safety
    ///
    /// As for [`Run::in_window`].
    #[inline(always)]
    pub(crate) unsafe fn push_alike(
        &mut self,
        buffer: &mut Prefetch<Run>,
        (start, shape): (NonNull<u8>, Shape),
        lease: Lease,
        copy: bool,
    ) -> Result<bool, Violation> {
        if shape.len > self.max_message_size {
            return Err(Violation::TOO_LARGE);
        }
        // SAFETY: the caller's promise.
        self.push(buffer, unsafe { Run::in_window(start, shape, lease) }, copy)
    }
}

impl Unpacker<'_> {
    #[inline]
    fn record(&mut self, (tag, body): (u64, &[u8])) -> Result<(), Violation> {
        let base = body.as_ptr().addr() - self.bytes.as_ptr().addr();
        let mut frames = Frames::new(tag, body);
        while let Some(frame) = frames.next() {
            match frame? {
                Frame::Messages { offset, len, count } if count < FEW_ALIKE => {
                    self.gather(base + offset, len, count)?;
                    if !frames.is_done() {
                        let room = &mut self.inbox.spans()[self.gathered..];
                        self.gathered += frames.take_lone(room, base as u32);
                    }
                }
                Frame::Messages { mut offset, len, mut count } => {
                    self.flush(self.origin.start_mark)?;
                    let most = self.inbox.max_run(len);
                    while count > most {
                        self.push_alike(base + offset, len, most, self.origin.start_mark)?;
                        (offset, count) = (offset + most * len, count - most);
                    }
                    let mark = if frames.is_done() {
                        self.origin.lease.mark
                    } else {
                        self.origin.start_mark
                    };
                    self.push_alike(base + offset, len, count, mark)?;
                }
                Frame::Loan(loan) => {
                    self.flush(self.origin.start_mark)?;
                    self.inbox.take_loan(self.buffer, loan)?;
                }
                Frame::Sequence(sequence) => {
                    self.flush(self.origin.start_mark)?;
                    self.inbox.number_from(self.buffer, sequence);
                    self.unpacked.overhead += 1;
                }
                Frame::Piece(piece, data) => {
                    self.flush(self.origin.start_mark)?;
                    let (context, data) = (self.origin.context, &body[data]);
                    self.unpacked.overhead +=
                        self.inbox.assemble(self.buffer, context, piece, data)?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn gather(&mut self, offset: usize, len: usize, count: usize) -> Result<(), Violation> {
        if self.gathered + count > MAX_SPANS {
            self.flush(self.origin.start_mark)?;
        }
        let spans = &mut self.inbox.spans()[self.gathered..][..count];
        for (index, span) in spans.iter_mut().enumerate() {
            *span = Span { offset: (offset + index * len) as u32, len: len as u32 };
        }
        self.gathered += count;
        Ok(())
    }

    /// Makes a run of what was gathered.
    #[inline]
    fn flush(&mut self, mark: u64) -> Result<(), Violation> {
        match std::mem::take(&mut self.gathered) {
            0 => Ok(()),
            1 => {
                let Span { offset, len } = self.inbox.spans()[0];
                self.push_alike(offset as usize, len as usize, 1, mark)
            }
            count => self.push_gathered(count, mark),
        }
    }

    #[inline(never)]
    fn push_gathered(&mut self, count: usize, mark: u64) -> Result<(), Violation> {
        let (start, Origin { lease, copy, .. }) =
            (NonNull::from(self.bytes).cast::<u8>(), self.origin);
        let lease = Lease { mark, ..lease };
        // SAFETY: each span is a frame inside `bytes`, for which the caller of `unpack` vouches.
        let leased = unsafe {
            match even_shape(&self.inbox.spans()[..count]) {
                Some((offset, shape)) => {
                    self.inbox.push_alike(self.buffer, (start.add(offset), shape), lease, copy)
                }
                None => self.inbox.push_mixed(self.buffer, (start, count), lease, copy),
            }
        };
        self.unpacked.leases += usize::from(leased?);
        Ok(())
    }

    #[inline]
    fn push_alike(
        &mut self,
        offset: usize,
        len: usize,
        count: usize,
        mark: u64,
    ) -> Result<(), Violation> {
        let Origin { lease, copy, .. } = self.origin;
        let start = NonNull::from(&self.bytes[offset..]).cast();
        let shape = Shape { len, stride: len as u32, count: count as u32 };
        // SAFETY: the frame lies inside `bytes`, for which the caller of `unpack` vouches.
        let leased = unsafe {
            self.inbox.push_alike(self.buffer, (start, shape), Lease { mark, ..lease }, copy)
        };
        self.unpacked.leases += usize::from(leased?);
        Ok(())
    }
}

/// Where `spans` start and their shape, if they have one length and even distances, and so need no table.
#[inline]
fn even_shape(spans: &[Span]) -> Option<(usize, Shape)> {
    let [first, second, ..] = *spans else { return None };
    let stride = second.offset - first.offset;
    let is_next =
        |pair: &[Span]| pair[1].len == first.len && pair[1].offset - pair[0].offset == stride;
    let shape = Shape { len: first.len as usize, stride, count: spans.len() as u32 };
    spans.windows(2).all(is_next).then_some((first.offset as usize, shape))
}
