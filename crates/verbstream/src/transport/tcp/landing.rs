//! Reads the chunks of a loan from the stream straight into the pool that it is delivered in.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use verbstream_pages::Memory;
use verbstream_proto::{PREFIX_LEN, Violation};

use crate::bulk::PeerPool;

pub(super) struct Landing {
    pool: Arc<PeerPool>,
    /// Made for the first loan.
    memory: Option<Arc<Memory>>,
    /// The granules of the chunk that is arriving, and its bytes that have yet to.
    span: Range<usize>,
    missing: Range<usize>,
}

impl Landing {
    pub(super) fn new(pool: Arc<PeerPool>) -> Self {
        Self { pool, memory: None, span: 0..0, missing: 0..0 }
    }

    pub(super) fn begin(&mut self, offset: usize, len: usize) -> Result<(), Violation> {
        if self.memory.is_none() {
            let memory =
                Arc::new(Memory::new(self.pool.len).map_err(|_| Violation::OUT_OF_MEMORY)?);
            // SAFETY: only `space` writes to it.
            unsafe { self.pool.open(self.memory.insert(memory).clone()) };
        }
        let padded = len.next_multiple_of(PREFIX_LEN);
        (self.span, self.missing) = (self.pool.reserve(offset, padded)?, offset..offset + padded);
        self.advance(0);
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
                memory.at(self.missing.start).as_ptr(),
                self.missing.len(),
            )
        }
    }

    /// Reports that `len` bytes have come, and says how many of them were the chunk's.
    pub(super) fn advance(&mut self, len: usize) -> usize {
        let len = len.min(self.missing.len());
        self.missing.start += len;
        if !self.is_arriving() {
            self.pool.mark_landed(std::mem::take(&mut self.span));
        }
        len
    }
}
