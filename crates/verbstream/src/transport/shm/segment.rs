//! The shared memory of one direction: a header, then the send contexts.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use verbstream_proto::{GRANULES, MAX_CONTEXTS, Role, SLOT_PAYLOAD};
use verbstream_ring::{BLOCK, Memory};

use super::pools::{PoolLayout, Pools};
use crate::memory_file::{file_limit_below, sealed_file, sealed_len};
use crate::send::SharedDoorbell;
use crate::{Error, Result};

/// Offsets in the header, 128 bytes apart since some processors fetch lines in pairs.
const DATA_BELL: usize = 0;
const CREDIT_BELL: usize = 128;
const OPEN_CONTEXTS: usize = 256;
const LOAN_STATUSES: usize = HEADER_LEN - GRANULES;
/// Less than a page, so that the bells and the first context's credit take one entry of the TLB.
const HEADER_LEN: usize = 512 + GRANULES;

#[derive(Debug)]
pub(super) struct Segment {
    mapping: verbstream_pages::Memory,
    blocks: usize,
}

/// A segment, and the pools that follow it if it is the listener's.
pub(super) type Mapped = (Arc<Segment>, Option<Arc<Pools>>);

impl Segment {
    /// Makes the memory for a window of `depth`. A listener adds pools of `pool_len` bytes, unless
    /// the file may not be that long.
    pub(super) fn create(depth: usize, pool_len: usize) -> Result<(Mapped, OwnedFd)> {
        let with_pools = layout(depth, pool_len).file_len();
        let len = if file_limit_below(with_pools).is_none() {
            with_pools
        } else {
            layout(depth, 0).file_len()
        };
        let file = sealed_file(len)?;
        Ok((Self::map(&file, depth, pool_len, Role::Passive)?, file))
    }

    /// Maps the memory that a peer made. A listener's may have pools of `pool_len` bytes.
    pub(super) fn open(file: impl AsFd, depth: usize, pool_len: usize) -> Result<Mapped> {
        Self::map(file, depth, pool_len, Role::Active)
    }

    fn map(file: impl AsFd, depth: usize, pool_len: usize, role: Role) -> Result<Mapped> {
        let (bare, with_pools) = (layout(depth, 0), layout(depth, pool_len));
        let len = sealed_len(&file, |len| [bare.file_len(), with_pools.file_len()].contains(&len))?;
        let layout = if len == bare.file_len() { bare } else { with_pools };
        let mut mapping =
            verbstream_pages::Memory::shared(file, layout.mapped_len()).map_err(Error::mapping)?;
        let pools = Pools::split_from(&mut mapping, layout, role);
        Ok((Arc::new(Self { mapping, blocks: blocks(depth) }), pools))
    }

    /// The blocks in each context.
    pub(super) fn blocks(&self) -> usize {
        self.blocks
    }

    /// The most blocks in one claim. Credit returns in steps of this size too.
    pub(super) fn max_claim(&self) -> usize {
        (self.blocks / 8).min(verbstream_ring::MAX_CLAIM_BLOCKS / 2)
    }

    /// Armed by a receiver before it sleeps.
    pub(super) fn data_bell(self: &Arc<Self>) -> SharedDoorbell {
        self.bell(DATA_BELL)
    }

    /// Armed by a writer before it sleeps.
    pub(super) fn credit_bell(self: &Arc<Self>) -> SharedDoorbell {
        self.bell(CREDIT_BELL)
    }

    /// One bit for each context that the sender has opened. The doorbell's barriers order it.
    #[inline]
    pub(super) fn open_contexts(&self) -> &AtomicU64 {
        // SAFETY: the offset is aligned and inside the header.
        unsafe { self.mapping.at(OPEN_CONTEXTS).cast().as_ref() }
    }

    /// # Safety
    ///
    /// At most once for each `index`.
    pub(super) unsafe fn context(self: &Arc<Self>, index: usize) -> Memory {
        assert!(index < MAX_CONTEXTS);
        let offset = self.context_offset(index);
        // SAFETY: the range is inside the mapping, aligned, and by the caller's promise unused.
        unsafe { Memory::shared(self.mapping.at(offset), self.blocks, self.clone()) }
    }

    fn context_offset(&self, index: usize) -> usize {
        HEADER_LEN + index * Memory::shared_len(self.blocks)
    }

    /// Lets go of the file, keeping only the header and how far each open context was read.
    ///
    /// # Safety
    ///
    /// This end only sends through it, and every context is abandoned.
    pub(super) unsafe fn detach(&self) {
        let open = self.open_contexts().load(Relaxed);
        let starts = (0..MAX_CONTEXTS)
            .filter(|index| open >> index & 1 != 0)
            .map(|index| self.context_offset(index));
        let kept =
            starts.map(|start| start..start + Memory::shared_len(0)).chain(Some(0..HEADER_LEN));
        // SAFETY: the caller's promise. A failure changes nothing.
        let _ = unsafe { self.mapping.make_private(kept) };
    }

    fn bell(self: &Arc<Self>, offset: usize) -> SharedDoorbell {
        // SAFETY: both offsets are aligned and inside the header, and any bits are a valid bell.
        unsafe { SharedDoorbell::at(self.mapping.at(offset).cast(), self.clone()) }
    }
}

/// The statuses of the sender's loans.
impl AsRef<[AtomicU8]> for Segment {
    fn as_ref(&self) -> &[AtomicU8] {
        // SAFETY: the range is inside the header, and any bits are a valid status.
        unsafe { self.mapping.at(LOAN_STATUSES).cast::<[AtomicU8; GRANULES]>().as_ref() }
    }
}

fn blocks(depth: usize) -> usize {
    depth.next_power_of_two() * SLOT_PAYLOAD / BLOCK
}

fn layout(depth: usize, pool_len: usize) -> PoolLayout {
    PoolLayout {
        segment_len: HEADER_LEN + MAX_CONTEXTS * Memory::shared_len(blocks(depth)),
        pool_len,
    }
}
