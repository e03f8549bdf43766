//! Memory that is lent out in ranges. It knows of no connection.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use verbstream_pages::Memory;
use verbstream_proto::Granules;

use crate::driver::lock;

#[derive(Debug)]
pub(crate) struct Pool {
    pub(super) memory: Arc<Memory>,
    /// Its lock is the last one taken.
    granules: Mutex<Granules>,
}

impl Pool {
    /// Lends the first `len` bytes of `memory`, which nothing else in this process writes.
    pub(super) fn new(memory: Arc<Memory>, len: usize) -> Arc<Self> {
        assert!(len <= memory.len());
        Arc::new(Self { granules: Mutex::new(Granules::new(len)), memory })
    }

    /// The lowest free range of `len` bytes, so that few pages are in use.
    pub(super) fn take(self: &Arc<Self>, len: usize) -> Option<PoolRange> {
        let mut granules = lock(&self.granules);
        let span = granules.take_lowest(len)?;
        let place = granules.offset(span.start)..granules.offset(span.end);
        Some(PoolRange { pool: self.clone(), span, place })
    }

    /// Where that range would end, if the `freed` ones were gone.
    pub(super) fn end_without<'a>(
        &self,
        len: usize,
        freed: impl Iterator<Item = &'a PoolRange>,
    ) -> Option<usize> {
        let mut granules = lock(&self.granules).clone();
        freed.for_each(|range| granules.free(range.span.clone()));
        granules.take_lowest(len).map(|span| granules.offset(span.end))
    }

    /// Gives the pages that are in no range back to the system. No device may know them.
    pub(super) fn free_pages(&self) {
        // SAFETY: nothing uses a free granule, and the lock keeps it free.
        unsafe { free_gaps(&self.memory, &lock(&self.granules)) };
    }
}

/// # Safety
///
/// Nothing uses the free `granules` of `memory`.
pub(super) unsafe fn free_gaps(memory: &Memory, granules: &Granules) {
    for gap in granules.gaps() {
        let (start, len) = (memory.at(granules.offset(gap.start)), granules.offset(gap.len()));
        // SAFETY: the caller's promise.
        unsafe { verbstream_pages::free(NonNull::slice_from_raw_parts(start, len)) };
    }
}

/// Whole granules of a pool, which are free again once it is dropped. Several holders share it in an `Arc`.
#[derive(Debug)]
pub(crate) struct PoolRange {
    pub(super) pool: Arc<Pool>,
    span: Range<usize>,
    /// The same in bytes.
    pub(super) place: Range<usize>,
}

impl PoolRange {
    /// Its first granule, by which the peer knows it.
    pub(super) fn first(&self) -> usize {
        self.span.start
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        let start = self.pool.memory.at(self.place.start);
        // SAFETY: its granules are inside the pool's memory, and nobody else writes them.
        unsafe { NonNull::slice_from_raw_parts(start, self.place.len()).as_ref() }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        let start = self.pool.memory.at(self.place.start);
        // SAFETY: as above, and only the range's holders read them.
        unsafe { NonNull::slice_from_raw_parts(start, self.place.len()).as_mut() }
    }

    /// Frees the granules beyond its first `len` bytes.
    pub(super) fn truncate(&mut self, len: usize) {
        let mut granules = lock(&self.pool.granules);
        let end = granules.span(self.span.start, len).end.min(self.span.end);
        granules.free(end..self.span.end);
        (self.span.end, self.place.end) = (end, granules.offset(end));
    }
}

impl Drop for PoolRange {
    fn drop(&mut self) {
        self.truncate(0);
    }
}
