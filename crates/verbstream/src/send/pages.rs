//! Giving the pages of a send context back to the system.
#![allow(unsafe_code)]

use rustix::mm::{Advice, madvise};
use verbstream_ring::Context;

/// Frees the whole pages of `ring` that hold no record, which then read as zeros. `advice` is
/// `LinuxRemove` for shared memory, and `LinuxDontNeed` for private.
pub(crate) fn free_pages(ring: &Context, advice: Advice) {
    let page = rustix::param::page_size();
    ring.with_free_memory(|bytes| {
        let skipped = bytes.cast::<u8>().align_offset(page);
        let len = bytes.len().saturating_sub(skipped) / page * page;
        if len > 0 {
            // SAFETY: the ring keeps every writer out of these bytes meanwhile, and holds no record
            // in them. If the memory cannot be freed, it stays as it is.
            let _ =
                unsafe { madvise(bytes.cast::<u8>().add(skipped).as_ptr().cast(), len, advice) };
        }
    });
}
