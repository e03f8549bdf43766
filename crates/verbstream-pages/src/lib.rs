//! Mapped memory: what rings, pools and receive slots lie in, on every transport.
//!
//! This crate is internal to `verbstream`, and its API may change in any release.
#![allow(unsafe_code)]

use std::any::Any;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

const HUGE_PAGE_LEN: usize = 2 << 20;
const READ_WRITE: libc::c_int = libc::PROT_READ | libc::PROT_WRITE;

/// A page-aligned mapping, or [the caller's own bytes](Self::from_raw_parts).
///
/// Access is by raw pointer, since only the owner knows which ranges a device or a peer is using.
/// The bytes stay readable after those have gone.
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
    /// Maps `len` private zeros, from 1 to `isize::MAX`. The mapping, and what a registration of it
    /// locks, is that rounded up to whole pages.
    pub fn new(len: usize) -> io::Result<Self> {
        Self::map(len, READ_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)
    }

    /// Maps the first `len` bytes of `file`. Touching a page beyond the file's end is a fault.
    pub fn shared(file: impl AsFd, len: usize) -> io::Result<Self> {
        Self::map(len, READ_WRITE, libc::MAP_SHARED, file.as_fd().as_raw_fd())
    }

    /// The same, for a file that may be sealed against writing. A write through it is a fault.
    pub fn shared_read_only(file: impl AsFd, len: usize) -> io::Result<Self> {
        Self::map(len, libc::PROT_READ, libc::MAP_SHARED, file.as_fd().as_raw_fd())
    }

    fn map(
        len: usize,
        access: libc::c_int,
        flags: libc::c_int,
        file: libc::c_int,
    ) -> io::Result<Self> {
        if len == 0 || len > isize::MAX as usize {
            return Err(invalid(format!(
                "{len} bytes are out of range; ask for 1 to {}",
                isize::MAX
            )));
        }
        let mapped_len = len.next_multiple_of(page_size());
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let start =
            mapped(unsafe { libc::mmap(ptr::null_mut(), mapped_len, access, flags, file, 0) })?;
        Ok(Self { start, len, mapped_len, placement_errno: None, owner: None })
    }

    /// Like [`new`](Self::new), on `node` and in huge pages as far as the system allows.
    pub fn placed(len: usize, node: Option<u32>, huge_pages: bool) -> io::Result<Self> {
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
            memory.placement_errno =
                io::Error::last_os_error().raw_os_error().filter(|_| bound != 0);
        }
        Ok(memory)
    }

    fn aligned(len: usize, alignment: usize) -> io::Result<Self> {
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
    ) -> io::Result<Self> {
        let (start, len) = (bytes.as_ptr().cast(), bytes.len());
        if len == 0 {
            return Err(invalid("it has 0 bytes; pass at least 1"));
        }
        Ok(Self {
            start,
            len,
            mapped_len: len,
            placement_errno: None,
            owner: Some(Box::new(owner)),
        })
    }

    /// The bytes of `range`, which is not empty. They keep the whole alive.
    pub fn slice(self: &Arc<Self>, range: Range<usize>) -> Arc<Self> {
        assert!(range.start < range.end && range.end <= self.len);
        if range.len() == self.len {
            return self.clone();
        }
        let (start, len) = (self.at(range.start).as_ptr(), range.len());
        Arc::new(Self {
            start,
            len,
            mapped_len: len,
            placement_errno: None,
            owner: Some(Box::new(self.clone())),
        })
    }

    /// The first byte. It is valid for reads and writes of [`len`](Self::len) bytes while `self`
    /// lives; avoiding races, with a device too, is up to the caller.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The byte at `offset`, which is at most the length.
    #[inline]
    pub fn at(&self, offset: usize) -> NonNull<u8> {
        assert!(offset <= self.len);
        NonNull::new(self.start.wrapping_add(offset)).expect("a mapping is not null")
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

    /// Whether it starts and ends with a page.
    pub fn has_whole_pages(&self) -> bool {
        (self.start.addr() | self.mapped_len).is_multiple_of(page_size())
    }

    /// The length with the rest of the last page, if that is its own.
    pub fn mapped_len(&self) -> usize {
        self.mapped_len
    }

    /// Makes a mapping of its own of the pages from `offset` on.
    pub fn split_off(&mut self, offset: usize) -> Self {
        assert!(self.owner.is_none() && offset < self.len && offset.is_multiple_of(page_size()));
        let (len, mapped_len) = (self.len - offset, self.mapped_len - offset);
        let start = self.at(offset).as_ptr();
        (self.len, self.mapped_len) = (offset, offset);
        Self { start, len, mapped_len, placement_errno: None, owner: None }
    }

    /// Maps `len` bytes in all, whole pages, with no descriptor of the file. The mapping may move.
    pub fn grow(&mut self, len: usize) -> io::Result<()> {
        assert!(self.owner.is_none() && len.is_multiple_of(page_size()));
        // SAFETY: the mapping is ours, and borrowed exclusively.
        let start =
            unsafe { libc::mremap(self.start.cast(), self.mapped_len, len, libc::MREMAP_MAYMOVE) };
        (self.start, self.len, self.mapped_len) = (mapped(start)?, len, len);
        Ok(())
    }

    /// Has every write through this mapping fault.
    pub fn make_read_only(&mut self) -> io::Result<()> {
        assert!(self.owner.is_none());
        // SAFETY: the mapping is ours, and borrowed exclusively.
        match unsafe { libc::mprotect(self.start.cast(), self.mapped_len, libc::PROT_READ) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Lets go of the file, in one step: private pages take its place, with a copy of the `kept` bytes
    /// and zeros elsewhere. A file lasts whole for as long as one of its pages is mapped.
    ///
    /// # Safety
    ///
    /// No reference points at other bytes, and no write that matters happens meanwhile.
    pub unsafe fn make_private(&self, kept: impl Iterator<Item = Range<usize>>) -> io::Result<()> {
        assert!(self.owner.is_none());
        let (copy, len) = (Self::new(self.mapped_len)?, self.mapped_len);
        for range in kept {
            assert!(range.start <= range.end && range.end <= self.len);
            // SAFETY: the range is inside both mappings.
            unsafe {
                copy.at(range.start).copy_from_nonoverlapping(self.at(range.start), range.len())
            };
        }
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: both mappings are ours, and the caller's promise.
        mapped(unsafe { libc::mremap(copy.start.cast(), len, len, flags, self.start) })?;
        std::mem::forget(copy);
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.owner.is_none() {
            // SAFETY: this is our mapping, and whatever points into it would be keeping us alive.
            unsafe { libc::munmap(self.start.cast(), self.mapped_len) };
        }
    }
}

/// Gives the whole pages within `bytes` back to the system, if they can be. They then read as zeros.
///
/// # Safety
///
/// The bytes are mapped, and nothing uses them.
pub unsafe fn free(bytes: NonNull<[u8]>) {
    let (start, page) = (bytes.cast::<u8>().as_ptr(), page_size());
    let skipped = start.align_offset(page);
    let len = bytes.len().saturating_sub(skipped) / page * page;
    // SAFETY: the caller's promise.
    let advise = |advice| unsafe { libc::madvise(start.add(skipped).cast(), len, advice) == 0 };
    // The first is for a file's pages, and private ones refuse it.
    if len > 0 && !advise(libc::MADV_REMOVE) {
        advise(libc::MADV_DONTNEED);
    }
}

fn mapped(start: *mut libc::c_void) -> io::Result<*mut u8> {
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(start.cast()) }
}

fn invalid(text: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, text.into())
}

fn page_size() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        assert_eq!(kind(0), io::ErrorKind::InvalidInput);
        assert_eq!(kind(usize::MAX), io::ErrorKind::InvalidInput);
        assert_eq!(kind(1 << 62), io::ErrorKind::OutOfMemory);
    }
}
