//! The entry of the pre-fetch buffer: some messages that lie near each other, and what holds them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;
use verbstream_proto::Span;

use super::lender::{LentSlot, SlotLender};
use super::metadata::Metadata;
use super::metadata::Peer;
use crate::bulk::PeerLoan;

/// The most bytes that owned messages share, and so the most that one which is kept holds.
const CHUNK_LEN: usize = 4096;

/// A run's claim on its transport's window, which the transport gets back when the run is read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lease {
    /// A send context, or a receive slot.
    pub(crate) index: usize,
    /// In a ring, the position below which nothing is needed after this run.
    pub(crate) mark: u64,
}

#[derive(Debug)]
pub(super) enum Backing {
    Window(Lease),
    /// A window whose slots may be lent.
    Slot(Lease, Arc<SlotLender>),
    Heap(Bytes),
    /// Part of another run, which the transport knows nothing of.
    Detached(Bytes),
    /// A copy for owned messages to share.
    Chunk(Arc<[u8]>),
    /// One message in the pool of its sender's loans.
    Loan(PeerLoan),
}

/// Messages of one length at even distances.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) len: usize,
    pub(crate) stride: u32,
    pub(crate) count: u32,
}

#[derive(Debug)]
pub(crate) struct Run {
    start: NonNull<u8>,
    /// With `spans`, `len` is the sum of their lengths, and `stride` is 0.
    shape: Shape,
    /// Where each message lies, in rising order, if their lengths differ. These are our own copy of
    /// the peer's lengths, which were read once and checked.
    spans: Option<Box<[Span]>>,
    pub(super) backing: Backing,
    pub(crate) metadata: Option<Arc<Metadata>>,
    /// The number of its first message, or [`UNNUMBERED`].
    pub(super) sequence: u64,
}

/// Adding to it, with saturation, leaves it so.
pub(super) const UNNUMBERED: u64 = u64::MAX;

// SAFETY: a run only reads bytes that nobody writes while it lives.
unsafe impl Send for Run {}
// SAFETY: as above.
unsafe impl Sync for Run {}

impl Run {
    /// # Safety
    ///
    /// `start` must be valid for the whole `shape`, which holds at least one message. The bytes
    /// must stay so, and unchanged, until the source gets `lease` back or is dropped.
    #[inline(always)]
    pub(crate) unsafe fn in_window(start: NonNull<u8>, shape: Shape, lease: Lease) -> Self {
        Self {
            start,
            shape,
            spans: None,
            backing: Backing::Window(lease),
            metadata: None,
            sequence: UNNUMBERED,
        }
    }

    /// Whether `runs` are none, or one that owns nothing but its lease.
    #[inline(always)]
    pub(crate) fn is_replaceable(runs: &[Self]) -> bool {
        let is_bare = |run: &Self| {
            matches!(run.backing, Backing::Window(_))
                && run.spans.is_none()
                && run.metadata.is_none()
        };
        runs.len() <= 1 && runs.first().is_none_or(is_bare)
    }

    /// Takes the place of `runs`, which are [replaceable](Self::is_replaceable) and so need no drop.
    #[inline(always)]
    pub(crate) fn replace(self, runs: &mut Vec<Self>) {
        match runs.first_mut() {
            Some(read) => std::mem::forget(std::mem::replace(read, self)),
            None => runs.push(self),
        }
    }

    /// The messages of the first `count` of `spans`, whose lengths add up to `bytes`.
    ///
    /// # Safety
    ///
    /// As for [`in_window`](Self::in_window), from `start` to the end of the last of them.
    #[inline]
    pub(super) unsafe fn mixed(
        start: NonNull<u8>,
        (spans, count, bytes): (Box<[Span]>, usize, usize),
        lease: Lease,
    ) -> Self {
        assert!((1..=spans.len()).contains(&count));
        let shape = Shape { len: bytes, stride: 0, count: count as u32 };
        Self {
            start,
            shape,
            spans: Some(spans),
            backing: Backing::Window(lease),
            metadata: None,
            sequence: UNNUMBERED,
        }
    }

    /// Messages in slot `lease.index` of the memory of `lender`.
    ///
    /// # Safety
    ///
    /// As for [`in_window`](Self::in_window), and after that until `lender` has let go of the slot.
    #[inline]
    pub(super) unsafe fn in_slot(
        start: NonNull<u8>,
        shape: Shape,
        lease: Lease,
        lender: Arc<SlotLender>,
    ) -> Self {
        Self {
            start,
            shape,
            spans: None,
            backing: Backing::Slot(lease, lender),
            metadata: None,
            sequence: UNNUMBERED,
        }
    }

    pub(crate) fn lone(message: Bytes) -> Self {
        let shape = Shape { len: message.len(), stride: 0, count: 1 };
        let start = NonNull::from(&message[..]).cast();
        Self {
            start,
            shape,
            spans: None,
            backing: Backing::Heap(message),
            metadata: None,
            sequence: UNNUMBERED,
        }
    }

    pub(super) fn in_pool(loan: PeerLoan) -> Self {
        let shape = Shape { len: loan.as_ref().len(), stride: 0, count: 1 };
        let start = NonNull::from(loan.as_ref()).cast();
        Self {
            start,
            shape,
            spans: None,
            backing: Backing::Loan(loan),
            metadata: None,
            sequence: UNNUMBERED,
        }
    }

    #[inline]
    pub(crate) fn with_details(mut self, metadata: Arc<Metadata>) -> Self {
        self.metadata = Some(metadata);
        self
    }

    #[inline(always)]
    pub(crate) fn count(&self) -> usize {
        self.shape.count as usize
    }

    #[inline(always)]
    pub(super) fn sequence_of(&self, index: usize) -> u64 {
        self.sequence.saturating_add(index as u64)
    }

    /// The length of its messages, or 0 if they differ.
    #[inline(always)]
    pub(super) fn bytes_each(&self) -> usize {
        if self.spans.is_none() { self.shape.len } else { 0 }
    }

    /// The bytes of these `messages` together.
    #[inline(always)]
    pub(crate) fn bytes(&self, messages: Range<usize>) -> usize {
        let count = messages.end - messages.start;
        match &self.spans {
            None => count * self.shape.len,
            Some(spans) if count == 1 => spans[messages.start].len as usize,
            Some(_) if count == self.count() => self.shape.len,
            Some(spans) => sum(&spans[messages]),
        }
    }

    #[inline(always)]
    pub(crate) fn lease(&self) -> Option<Lease> {
        match self.backing {
            Backing::Window(lease) | Backing::Slot(lease, _) => Some(lease),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn peer(&self) -> Option<&Peer> {
        self.metadata.as_ref()?.peer.as_ref()
    }

    /// Whether it is a message that was put together from pieces.
    pub(super) fn is_assembled(&self) -> bool {
        self.shape.stride == 0 && self.spans.is_none() && self.shape.len > 0
    }

    /// What the run costs on the heap, itself included, so that empty messages have a bound too.
    #[inline]
    pub(crate) fn heap_cost(&self) -> usize {
        let spans = if self.spans.is_some() { self.count() * size_of::<Span>() } else { 0 };
        self.bytes(0..self.count()) + spans + size_of::<Self>()
    }

    /// Takes the table of a run that was read, to use again.
    #[inline(always)]
    pub(super) fn take_spans(&mut self) -> Option<Box<[Span]>> {
        self.shape.count = 0;
        self.spans.take()
    }

    /// Takes the bytes of a run on the heap that was read.
    pub(super) fn take_heap(&mut self) -> Option<Bytes> {
        let Backing::Heap(bytes) = &mut self.backing else { return None };
        self.shape.count = 0;
        Some(std::mem::take(bytes))
    }

    /// Takes the loan of a run that was read.
    pub(super) fn take_loan(&mut self) -> Option<PeerLoan> {
        let Backing::Loan(_) = self.backing else { return None };
        self.shape.count = 0;
        match std::mem::replace(&mut self.backing, Backing::Detached(Bytes::new())) {
            Backing::Loan(loan) => Some(loan),
            _ => None,
        }
    }

    /// Where message `index` lies, from `start`. It is below the count.
    #[inline(always)]
    fn locate(&self, index: usize) -> (usize, usize) {
        match &self.spans {
            None => (index * self.shape.stride as usize, self.shape.len),
            Some(spans) => {
                // SAFETY: the callers check `index` against the count, and `mixed` that against
                // the table.
                let span = unsafe { spans.get_unchecked(index) };
                (span.offset as usize, span.len as usize)
            }
        }
    }

    /// # Safety
    ///
    /// The range must be inside the run.
    #[inline(always)]
    unsafe fn slice(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: the constructors vouch for the run's bytes. One in a window is reachable only
        // through its queue, which keeps the source alive.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().add(offset), len) }
    }

    #[inline(always)]
    pub(crate) fn message(&self, index: usize) -> Option<&[u8]> {
        let (offset, len) = (index < self.count()).then(|| self.locate(index))?;
        // SAFETY: that is one of its messages.
        Some(unsafe { self.slice(offset, len) })
    }

    /// At most `most` of its messages, after the first `skip`.
    #[inline(always)]
    pub(super) fn payloads(&self, skip: usize, most: usize) -> Payloads<'_> {
        assert!(skip <= self.count());
        let (count, stride) = (most.min(self.count() - skip), self.shape.stride as usize);
        let (alike, spans) = match &self.spans {
            None => (count, &[][..]),
            // SAFETY: `mixed` checked the run's count against the table.
            Some(spans) => (0, unsafe { spans.get_unchecked(skip..skip + count) }),
        };
        let start = self.start.as_ptr().wrapping_add(skip * stride);
        Payloads {
            run: self,
            end: skip + count,
            start,
            alike,
            stride,
            len: self.shape.len,
            spans: spans.iter(),
        }
    }

    /// One of the run's messages where it lies, if its slot can be spared.
    #[inline]
    pub(super) fn lend(&self, message: &[u8]) -> Option<LentSlot> {
        let Backing::Slot(lease, lender) = &self.backing else { return None };
        let offset = message.as_ptr().addr().checked_sub(self.start.addr().get())?;
        let (last, len) = self.locate(self.count().checked_sub(1)?);
        assert!(offset + message.len() <= last + len);
        // SAFETY: the message is in that slot, and a run that can be borrowed is not released.
        unsafe { lender.lend(lease.index, message) }
    }

    /// The bytes from the first of these `messages` to the end of the last that fits a chunk with
    /// it, and how many those are. `None` if a shared copy would gain nothing.
    pub(super) fn chunk(&self, messages: Range<usize>) -> Option<(&[u8], usize)> {
        let is_lent = matches!(self.backing, Backing::Slot(..) | Backing::Chunk(_));
        if is_lent || messages.len() < 2 || messages.end > self.count() {
            return None;
        }
        let (first, len) = self.locate(messages.start);
        let count = match &self.spans {
            None => CHUNK_LEN.checked_sub(len)? / self.shape.stride.max(1) as usize + 1,
            Some(spans) => spans[messages.clone()]
                .partition_point(|span| (span.offset + span.len) as usize <= first + CHUNK_LEN),
        };
        let count = Some(count.min(messages.len())).filter(|&count| count > 1)?;
        let (last, len) = self.locate(messages.start + count - 1);
        // SAFETY: it runs from the start of one message to the end of a later one.
        Some((unsafe { self.slice(first, last + len - first) }, count))
    }

    /// A copy of the first [`chunk`](Self::chunk) of these `messages`.
    pub(super) fn copy_chunk(&self, messages: Range<usize>) -> Option<Self> {
        let (bytes, count) = self.chunk(messages.clone())?;
        let (chunk, messages) = (Arc::<[u8]>::from(bytes), messages.start..messages.start + count);
        let sequence = self.sequence_of(messages.start);
        let mut shape = Shape { count: count as u32, ..self.shape };
        let spans = self.spans.as_ref().map(|spans| {
            shape.len = self.bytes(messages.clone());
            let first = spans[messages.start].offset;
            spans[messages]
                .iter()
                .map(|span| Span { offset: span.offset - first, ..*span })
                .collect()
        });
        let (start, metadata) = (NonNull::from(&chunk[..]).cast(), self.metadata.clone());
        Some(Self { start, shape, spans, backing: Backing::Chunk(chunk), metadata, sequence })
    }

    #[inline]
    pub(crate) fn is_detached(&self) -> bool {
        matches!(self.backing, Backing::Detached(_))
    }

    /// Of a run of more than `most` empty messages, keeps that many and gives the rest.
    #[inline]
    pub(crate) fn split_empty(&mut self, most: usize) -> Option<Self> {
        if self.count() <= most || self.shape.len > 0 || self.spans.is_some() {
            return None;
        }
        let rest = self.copy_rest(most);
        self.shape.count = most as u32;
        Some(rest)
    }

    /// A copy without the first `skip` messages, which are fewer than all.
    pub(crate) fn copy_rest(&self, skip: usize) -> Self {
        let packed = Vec::with_capacity(self.bytes(skip..self.count()));
        self.copy_into(packed, skip, Backing::Detached)
    }

    /// `None` if there is no memory for the copy.
    pub(super) fn try_copy_to_heap(&self) -> Option<Self> {
        let mut packed = Vec::new();
        packed.try_reserve_exact(self.bytes(0..self.count())).ok()?;
        Some(self.copy_into(packed, 0, Backing::Heap))
    }

    fn copy_into(&self, mut packed: Vec<u8>, skip: usize, backing: fn(Bytes) -> Backing) -> Self {
        let messages = skip..self.count();
        assert!(!messages.is_empty());
        // Eight bytes of a peer's can hold thousands of empty messages, so those take no step each.
        if self.shape.len > 0 {
            self.payloads(skip, messages.len())
                .for_each(|message| packed.extend_from_slice(message));
        }
        let mut offset = 0;
        let spans: Option<Box<[_]>> = self.spans.as_ref().map(|spans| {
            let pack = |&Span { len, .. }| {
                offset += len;
                Span { offset: offset - len, len }
            };
            spans[messages.clone()].iter().map(pack).collect()
        });
        let (len, stride) =
            if spans.is_some() { (packed.len(), 0) } else { (self.shape.len, self.shape.len) };
        let shape = Shape { len, stride: stride as u32, count: messages.len() as u32 };
        let (bytes, metadata) = (Bytes::from(packed), self.metadata.clone());
        let start = NonNull::from(&bytes[..]).cast();
        Self {
            start,
            shape,
            spans,
            backing: backing(bytes),
            metadata,
            sequence: self.sequence_of(skip),
        }
    }
}

#[inline(never)]
pub(super) fn sum(spans: &[Span]) -> usize {
    // A record, and so a run of mixed lengths, is far below 4 GiB.
    spans.iter().map(|span| span.len).fold(0, u32::wrapping_add) as usize
}

/// Some of the messages of one run.
#[derive(Clone, Debug)]
pub(super) struct Payloads<'a> {
    pub(super) run: &'a Run,
    /// The index after that of its last message.
    pub(super) end: usize,
    /// The next message; or with a table, what its offsets count from.
    start: *const u8,
    /// The messages that are left of a run of one length.
    alike: usize,
    stride: usize,
    len: usize,
    /// Those that are left of a run with a table.
    spans: std::slice::Iter<'a, Span>,
}

// SAFETY: it only reads what `run` holds.
unsafe impl Send for Payloads<'_> {}
// SAFETY: as above.
unsafe impl Sync for Payloads<'_> {}

impl<'a> Iterator for Payloads<'a> {
    type Item = &'a [u8];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [u8]> {
        let (start, len) = if self.alike > 0 {
            self.alike -= 1;
            let next = self.start.wrapping_add(self.stride);
            (std::mem::replace(&mut self.start, next), self.len)
        } else {
            let span = self.spans.next()?;
            (self.start.wrapping_add(span.offset as usize), span.len as usize)
        };
        // SAFETY: `payloads` kept to the run's messages, for whose bytes its constructors vouch.
        Some(unsafe { std::slice::from_raw_parts(start, len) })
    }

    #[inline(always)]
    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.alike + self.spans.len();
        (left, Some(left))
    }
}

impl ExactSizeIterator for Payloads<'_> {}
