//! The shared memory of one direction: a header, then the send contexts.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use verbstream_proto::{MAX_CONTEXTS, SLOT_PAYLOAD, Violation};
use verbstream_ring::{BLOCK, Memory};

use crate::send::SharedDoorbell;
use crate::{Error, ErrorKind, Result};

/// Offsets in the header, 128 bytes apart since some processors fetch lines in pairs.
const DATA_BELL: usize = 0;
const CREDIT_BELL: usize = 128;
const OPEN_CONTEXTS: usize = 256;
const HEADER_LEN: usize = 4096;

/// A mapping. Its pages take memory only once they are used.
#[derive(Debug)]
pub(super) struct Segment {
    start: NonNull<u8>,
    blocks: usize,
}

// SAFETY: it only owns the mapping; the types made from it order every access.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// Makes the memory for a window of `depth`. It is sealed, so no peer can shrink it.
    pub(super) fn create(depth: usize) -> Result<(Arc<Self>, OwnedFd)> {
        let len = len(blocks(depth)) as u64;
        // The limit applies to a memfd too, and passing it raises SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len) {
            let text = format!(
                "shared memory needs a file of {len} bytes, and files are limited to {limit}; \
                 raise `ulimit -f`, or lower `Config::queue_depth`"
            );
            return Err(Error::new(ErrorKind::Io, text));
        }
        let failed = |error| Error::io("cannot make shared memory", error);
        let file = fs::memfd_create("verbstream", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
            .map_err(failed)?;
        fs::ftruncate(&file, len).map_err(failed)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            .map_err(failed)?;
        Ok((Self::open(&file, depth)?, file))
    }

    /// Maps the memory that a peer made, if touching it can never fault.
    pub(super) fn open(file: impl AsFd, depth: usize) -> Result<Arc<Self>> {
        let blocks = blocks(depth);
        let sealed =
            fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || !fs::fstat(&file).is_ok_and(|stat| stat.st_size as u64 == len(blocks) as u64)
        {
            return Err(Error::violation(Violation(
                "its shared memory is unsealed, or of the wrong size",
            )));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start = unsafe {
            mm::mmap(std::ptr::null_mut(), len(blocks), access, MapFlags::SHARED, file, 0)
        };
        let start =
            start.and_then(|start| NonNull::new(start.cast()).ok_or(rustix::io::Errno::NOMEM));
        let start = start.map_err(|error| Error::io("cannot map shared memory", error))?;
        Ok(Arc::new(Self { start, blocks }))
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
        unsafe { self.start.add(OPEN_CONTEXTS).cast().as_ref() }
    }

    /// # Safety
    ///
    /// At most once for each `index`.
    pub(super) unsafe fn context(self: &Arc<Self>, index: usize) -> Memory {
        assert!(index < MAX_CONTEXTS);
        let offset = HEADER_LEN + index * Memory::shared_len(self.blocks);
        // SAFETY: the range is inside the mapping, aligned, and by the caller's promise unused.
        unsafe { Memory::shared(self.start.add(offset), self.blocks, self.clone()) }
    }

    fn bell(self: &Arc<Self>, offset: usize) -> SharedDoorbell {
        // SAFETY: both offsets are aligned and inside the header, and any bits are a valid bell.
        unsafe { SharedDoorbell::at(self.start.add(offset).cast(), self.clone()) }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: it is our mapping, and everything that points into it held this segment.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), len(self.blocks)) };
    }
}

fn blocks(depth: usize) -> usize {
    depth.next_power_of_two() * SLOT_PAYLOAD / BLOCK
}

fn len(blocks: usize) -> usize {
    HEADER_LEN + MAX_CONTEXTS * Memory::shared_len(blocks)
}
