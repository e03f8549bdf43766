//! Giving the unused pages of a send context or a pool back to the system.
#![allow(unsafe_code)]

use rustix::mm::{Advice, madvise};
use verbstream_pages::Memory;
use verbstream_proto::Granules;
use verbstream_ring::Context;

/// Frees the whole pages of `ring` that hold no record, which then read as zeros. `advice` is
/// `LinuxRemove` for shared memory, and `LinuxDontNeed` for private.
pub(crate) fn free_pages(ring: &Context, advice: Advice) {
    // SAFETY: the ring keeps every writer out of these bytes meanwhile, and holds no record in them.
    ring.with_free_memory(|bytes| unsafe { free(bytes.cast().as_ptr(), bytes.len(), advice) });
}

/// Frees the pages of the free granules of a pool.
///
/// # Safety
///
/// Nothing uses those granules of `memory`.
pub(crate) unsafe fn free_gaps(memory: &Memory, granules: &Granules, is_shared: bool) {
    let advice = if is_shared { Advice::LinuxRemove } else { Advice::LinuxDontNeed };
    for gap in granules.gaps() {
        let start = memory.as_ptr().wrapping_add(granules.offset(gap.start));
        // SAFETY: the caller's promise.
        unsafe { free(start, granules.offset(gap.len()), advice) };
    }
}

/// # Safety
///
/// The bytes are mapped, and nothing uses them.
unsafe fn free(start: *mut u8, len: usize, advice: Advice) {
    let page = rustix::param::page_size();
    let skipped = start.align_offset(page);
    let len = len.saturating_sub(skipped) / page * page;
    if len > 0 {
        // SAFETY: the caller's promise. If the memory cannot be freed, it stays as it is.
        let _ = unsafe { madvise(start.add(skipped).cast(), len, advice) };
    }
}
