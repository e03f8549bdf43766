//! Reads the bytes of a loan from the stream straight into the pool that they are delivered in.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use verbstream_pages::Memory;
use verbstream_proto::{PREFIX_LEN, Violation};

use crate::link::PeerLoans;

pub(super) struct Landing {
    loans: PeerLoans,
    /// Made for the first loan.
    memory: Option<Arc<Memory>>,
    /// The first granule of the loan that is arriving, and its bytes that have yet to.
    first: usize,
    missing: Range<usize>,
}

impl Landing {
    pub(super) fn new(loans: PeerLoans) -> Self {
        Self { loans, memory: None, first: 0, missing: 0..0 }
    }

    pub(super) fn begin(&mut self, first: usize, len: usize) -> Result<(), Violation> {
        let PeerLoans { pool, pool_len, .. } = &self.loans;
        if self.memory.is_none() {
            let memory = Arc::new(Memory::new(*pool_len).map_err(|_| Violation::OUT_OF_MEMORY)?);
            // SAFETY: only `space` writes to it.
            unsafe { pool.open(self.memory.insert(memory).clone(), *pool_len, false) };
        }
        let offset = pool.reserve(first, len)?;
        (self.first, self.missing) = (first, offset..offset + len.next_multiple_of(PREFIX_LEN));
        Ok(())
    }

    #[inline]
    pub(super) fn is_arriving(&self) -> bool {
        !self.missing.is_empty()
    }

    /// Where the next bytes of the stream belong.
    pub(super) fn space(&mut self) -> &mut [u8] {
        let Some(memory) = &self.memory else { return &mut [] };
        // SAFETY: the range is inside the granules that `begin` reserved, which have not landed.
        unsafe {
            std::slice::from_raw_parts_mut(
                memory.as_ptr().add(self.missing.start),
                self.missing.len(),
            )
        }
    }

    /// Reports that `len` bytes have come, and says how many of them were the loan's.
    pub(super) fn advance(&mut self, len: usize) -> usize {
        let len = len.min(self.missing.len());
        self.missing.start += len;
        if len > 0 && !self.is_arriving() {
            self.loans.pool.mark_landed(self.first);
        }
        len
    }

    pub(super) fn shrink(&self) {
        // SAFETY: `begin` mapped it.
        unsafe { self.loans.pool.free_pages() };
    }
}
