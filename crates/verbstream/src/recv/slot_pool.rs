//! Fixed slots, each of one datagram or of several alike, which return in any order.
//!
//! A slot is free, with the transport to be filled, read by a run, or kept by owned messages.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use verbstream_cq::Prefetch;
use verbstream_pages::Memory;

use super::{Lease, Metadata, Run, Shape, SlotLender};

pub(crate) struct SlotPool {
    /// Owns the memory, and knows which slots owned messages keep.
    lender: Arc<SlotLender>,
    start: NonNull<u8>,
    slot_len: usize,
    /// Tells this pool's leases from those of others in the same queue.
    mark: u64,
    /// One for each slot, so that a datagram allocates none.
    metadata: Box<[Arc<Metadata>]>,
    free: VecDeque<usize>,
    /// Slots that the transport has taken, and not yet delivered or put back.
    filling: usize,
}

// SAFETY: the pointer is into memory that `lender` owns, and that is tied to no thread.
unsafe impl Send for SlotPool {}

impl SlotPool {
    /// A pool of `slots` free slots, `slot_len` bytes apart.
    ///
    /// # Safety
    ///
    /// A slot may be written only after it is [taken](Self::take), and until it is handed back.
    pub(crate) unsafe fn new(memory: Arc<Memory>, slots: usize, slot_len: usize) -> Self {
        // Above any position in a ring. Relaxed: marks only have to differ.
        static NEXT_MARK: AtomicU64 = AtomicU64::new(1 << 63);

        assert!(slots * slot_len <= memory.len());
        let start = memory.at(0);
        let mark = NEXT_MARK.fetch_add(1, Relaxed);
        Self {
            lender: Arc::new(SlotLender::new(memory, slots)),
            start,
            slot_len,
            mark,
            metadata: (0..slots).map(|_| Arc::default()).collect(),
            free: (0..slots).rev().collect(),
            filling: 0,
        }
    }

    pub(crate) fn slots(&self) -> usize {
        self.metadata.len()
    }

    /// How many more datagrams can arrive before a slot has to come back.
    pub(crate) fn room(&self) -> usize {
        self.filling + self.free.len()
    }

    /// Takes free slots to fill, one for each step of the iterator. The last to come back goes
    /// first, since it is the likeliest to be in the cache.
    pub(crate) fn take(&mut self) -> impl Iterator<Item = usize> {
        self.lender.collect(&mut self.free);
        std::iter::from_fn(|| self.free.pop_back().inspect(|_| self.filling += 1))
    }

    /// Hands back a taken slot that holds nothing to deliver.
    pub(crate) fn put_back(&mut self, slot: usize) {
        self.filling -= 1;
        self.free.push_back(slot);
    }

    /// The bytes of `slot`, which are safe to read once the transport has finished filling it.
    pub(crate) fn bytes(&self, slot: usize) -> NonNull<[u8]> {
        assert!(slot < self.slots());
        // SAFETY: the slot is inside the memory.
        NonNull::slice_from_raw_parts(
            unsafe { self.start.add(slot * self.slot_len) },
            self.slot_len,
        )
    }

    /// Hands back `slot`, and adds the `payload` in it to `buffer` as one message.
    ///
    /// # Safety
    ///
    /// The slot was taken and not handed back since, and nothing writes it any more.
    #[inline]
    pub(crate) unsafe fn deliver(
        &mut self,
        buffer: &mut Prefetch<Run>,
        slot: usize,
        payload: Range<usize>,
        metadata: Metadata,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.deliver_alike(buffer, slot, payload, 1, metadata) }
    }

    /// Like [`deliver`](Self::deliver), for `count` messages end to end, of which `first` is one.
    ///
    /// # Safety
    ///
    /// As for `deliver`.
    #[inline]
    pub(crate) unsafe fn deliver_alike(
        &mut self,
        buffer: &mut Prefetch<Run>,
        slot: usize,
        first: Range<usize>,
        count: usize,
        metadata: Metadata,
    ) {
        assert!(count > 0 && first.start + first.len() * count <= self.slot_len);
        let shape = Shape { len: first.len(), stride: first.len() as u32, count: count as u32 };
        self.filling -= 1;
        // This allocates only if an owned copy of the slot's last message still has the old ones.
        *Arc::make_mut(&mut self.metadata[slot]) = metadata;
        let lease = Lease { index: slot, mark: self.mark };
        // SAFETY: the shape is inside the slot, which is not free again until the lease is back
        // and the lender has let go of it.
        let run = unsafe {
            let start = self.bytes(slot).cast().add(first.start);
            Run::in_slot(start, shape, lease, self.lender.clone())
        };
        buffer.push(run.with_details(self.metadata[slot].clone()));
    }

    pub(super) fn mark(&self) -> u64 {
        self.mark
    }

    /// Whether `lease` is for a slot of this pool.
    #[inline]
    pub(super) fn gave(&self, lease: Lease) -> bool {
        lease.mark == self.mark
    }

    /// Takes back the slot of a run that is gone.
    #[inline]
    pub(super) fn release(&mut self, lease: Lease) {
        if self.lender.release(lease.index) {
            self.free.push_back(lease.index);
        }
    }
}
