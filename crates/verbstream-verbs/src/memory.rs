//! Pages that can be registered.

#![allow(unsafe_code)]

use std::any::Any;
use std::io;
use std::ptr::{self, NonNull};

use crate::error::{Error, Result, errno};

const HUGE_PAGE_LEN: usize = 2 << 20;

/// A zeroed, page-aligned, private mapping, or [the caller's own bytes](Self::from_raw_parts).
///
/// It is no verbs object. Keep a clone of the `Arc` that was
/// [registered](crate::ProtectionDomain::register), and the bytes stay readable after the device
/// has gone.
///
/// Access is by raw pointer, since only the owner knows which ranges a device is using.
#[derive(Debug)]
pub struct Memory {
    start: *mut u8,
    len: usize,
    mapped_len: usize,
    placement_errno: Option<i32>,
    /// Keeps the bytes alive, if they are not a mapping of ours.
    owner: Option<Box<dyn Any + Send + Sync>>,
}

// SAFETY: the mapping belongs to this value, and to no thread.
unsafe impl Send for Memory {}
// SAFETY: a shared reference gives out only a raw pointer.
unsafe impl Sync for Memory {}

impl Memory {
    /// Maps `len` bytes, from 1 to `isize::MAX`. The mapping, and what a registration of it locks,
    /// is that rounded up to whole pages.
    pub fn new(len: usize) -> Result<Self> {
        if len == 0 || len > isize::MAX as usize {
            return Err(Error::invalid(format!(
                "cannot map {len} bytes; ask for 1 to {}",
                isize::MAX
            )));
        }
        let mapped_len = len.next_multiple_of(page_size());
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), mapped_len, protection, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Error::os(format_args!("map {len} bytes"), errno()));
        }
        Ok(Self { start: start.cast(), len, mapped_len, placement_errno: None, owner: None })
    }

    /// Like [`new`](Self::new), on `node` and in huge pages as far as the system allows.
    pub(crate) fn placed(len: usize, node: Option<u32>, huge_pages: bool) -> Result<Self> {
        let is_huge = huge_pages && len >= HUGE_PAGE_LEN;
        let mut memory = if is_huge { Self::aligned(len, HUGE_PAGE_LEN) } else { Self::new(len) }?;
        let (start, len) = (memory.start.cast::<libc::c_void>(), memory.mapped_len);
        if is_huge {
            // SAFETY: the mapping is ours, and the advice changes none of its bytes.
            unsafe { libc::madvise(start, len, libc::MADV_HUGEPAGE) };
        }
        if let Some(nodes) = node.and_then(|node| 1_u64.checked_shl(node)) {
            let (policy, bits) = (libc::MPOL_PREFERRED as libc::c_long, 65 as libc::c_long);
            // SAFETY: as above, and the kernel reads one bit fewer of `nodes` than it is told.
            let bound = unsafe {
                libc::syscall(libc::SYS_mbind, start, len, policy, &raw const nodes, bits, 0)
            };
            memory.placement_errno = (bound != 0).then(errno);
        }
        Ok(memory)
    }

    fn aligned(len: usize, alignment: usize) -> Result<Self> {
        let mut memory = Self::new(len.saturating_add(alignment))?;
        let (before, mapped_len) =
            (memory.start.align_offset(alignment), memory.mapped_len - alignment);
        let start = memory.start.wrapping_add(before);
        // SAFETY: these are the two ends of our new mapping, which nothing uses.
        unsafe {
            libc::munmap(memory.start.cast(), before);
            libc::munmap(start.add(mapped_len).cast(), alignment - before);
        }
        (memory.start, memory.len, memory.mapped_len) = (start, len, mapped_len);
        Ok(memory)
    }

    /// Wraps `bytes`, which `owner` keeps alive. It is dropped once no device can reach them, on any
    /// thread, and leaked if a device refuses to let go.
    ///
    /// Before Linux 5.13 or rdma-core 35, only whole pages can be registered: a child of `fork` loses
    /// every page that a registration touches.
    ///
    /// # Errors
    ///
    /// If `bytes` is empty.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, `bytes` must be initialised, valid for reads and writes, and used
    /// only through the result. Moving `owner` must not move them or invalidate the pointer.
    pub unsafe fn from_raw_parts(
        bytes: NonNull<[u8]>,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let (start, len) = (bytes.as_ptr().cast(), bytes.len());
        if len == 0 {
            return Err(Error::invalid("cannot register 0 bytes; pass at least 1"));
        }
        Ok(Self {
            start,
            len,
            mapped_len: len,
            placement_errno: None,
            owner: Some(Box::new(owner)),
        })
    }

    /// The first byte. It is valid for reads and writes of [`len`](Self::len) bytes while `self`
    /// lives; avoiding races, with a device too, is up to the caller.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The size that was asked for.
    #[inline]
    #[allow(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Why it could not be put on its device's NUMA node, if that failed.
    pub fn placement_error(&self) -> Option<io::Error> {
        self.placement_errno.map(io::Error::from_raw_os_error)
    }

    pub(crate) fn has_whole_pages(&self) -> bool {
        (self.start.addr() | self.mapped_len).is_multiple_of(page_size())
    }

    pub(crate) fn mapped_len(&self) -> usize {
        self.mapped_len
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.owner.is_none() {
            // SAFETY: this is our mapping, and any registration of it would be keeping us alive.
            unsafe { libc::munmap(self.start.cast(), self.mapped_len) };
        }
    }
}

fn page_size() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// `RLIMIT_MEMLOCK` in bytes, unless it is unlimited.
pub(crate) fn locked_memory_limit() -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` is valid for writes.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn memory_is_zeroed_whole_pages() {
        let memory = Memory::new(5000).unwrap();
        assert_eq!(memory.len(), 5000);
        assert_eq!(memory.as_ptr().addr() % 4096, 0);
        assert_eq!(memory.mapped_len() % 4096, 0);
        // SAFETY: nothing else uses the mapping.
        let bytes = unsafe { std::slice::from_raw_parts(memory.as_ptr(), memory.len()) };
        assert!(bytes.iter().all(|&byte| byte == 0));
    }

    #[test]
    fn memory_for_huge_pages_starts_on_one_and_is_whole() {
        let memory = Memory::placed(HUGE_PAGE_LEN + 5000, Some(0), true).unwrap();
        assert_eq!(
            (memory.as_ptr().addr() % HUGE_PAGE_LEN, memory.len()),
            (0, HUGE_PAGE_LEN + 5000)
        );
        // SAFETY: nothing else uses the mapping.
        unsafe { memory.as_ptr().write_bytes(1, memory.mapped_len()) };
    }

    #[test]
    fn memory_that_cannot_be_placed_says_why() {
        let is_misplaced =
            |node| Memory::placed(1, node, false).unwrap().placement_error().is_some();
        assert_eq!([None, Some(63)].map(is_misplaced), [false, true]);
    }

    #[test]
    fn impossible_sizes_are_errors() {
        let kind = |len| Memory::new(len).unwrap_err().kind();
        assert_eq!(kind(0), ErrorKind::InvalidInput);
        assert_eq!(kind(usize::MAX), ErrorKind::InvalidInput);
        assert_eq!(kind(1 << 62), ErrorKind::Exhausted);
    }
}
