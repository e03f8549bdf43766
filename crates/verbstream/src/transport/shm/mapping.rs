//! Sealed memory files, and mappings of them.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use verbstream_proto::Violation;

use crate::{Error, ErrorKind, Result};

/// The limit on the size of files, if `len` is above it. It applies to a memfd too, and passing it
/// raises SIGXFSZ.
pub(super) fn file_limit_below(len: usize) -> Option<u64> {
    getrlimit(Resource::Fsize).current.filter(|&limit| limit < len as u64)
}

/// Makes a file that no peer can shrink.
pub(super) fn sealed_file(len: usize) -> Result<OwnedFd> {
    if let Some(limit) = file_limit_below(len) {
        let text = format!(
            "shared memory needs a file of {len} bytes, and files are limited to {limit}; \
             raise `ulimit -f`, or lower `Config::queue_depth`"
        );
        return Err(Error::new(ErrorKind::Io, text));
    }
    let failed = |error| Error::io("cannot make shared memory", error);
    let file = fs::memfd_create("verbstream", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .map_err(failed)?;
    fs::ftruncate(&file, len as u64).map_err(failed)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
        .map_err(failed)?;
    Ok(file)
}

/// The length of a file that a peer may have made, if it cannot shrink and is one of `expected`.
pub(super) fn sealed_len(file: impl AsFd, expected: [usize; 2]) -> Result<usize> {
    let sealed = fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    let len = fs::fstat(&file).ok().map(|stat| stat.st_size as usize);
    len.filter(|len| sealed && expected.contains(len)).ok_or_else(|| {
        Error::violation(Violation("its shared memory is unsealed, or of the wrong size"))
    })
}

/// Its pages take memory only once they are used.
#[derive(Debug)]
pub(super) struct Mapping {
    pub(super) start: NonNull<u8>,
    len: usize,
}

// SAFETY: it only owns the mapping; the types made from it order every access.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the first `len` bytes of `file`, which must be [sealed](sealed_len), or touching them
    /// could fault.
    pub(super) fn new(file: impl AsFd, len: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start =
            unsafe { mm::mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) };
        Ok(Self { start: mapped(start)?, len })
    }

    /// Makes a mapping of its own of the pages from `offset` on.
    pub(super) fn split_off(&mut self, offset: usize) -> Self {
        assert!(offset < self.len && offset.is_multiple_of(rustix::param::page_size()));
        // SAFETY: it is inside the mapping.
        let start = unsafe { self.start.add(offset) };
        Self { start, len: std::mem::replace(&mut self.len, offset) - offset }
    }

    /// Maps more of the file, with no descriptor of it. The mapping may move.
    ///
    /// # Safety
    ///
    /// Nothing points into it, and the file has that many bytes.
    pub(super) unsafe fn grow(&mut self, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let start =
            unsafe { mm::mremap(self.start.as_ptr().cast(), self.len, len, MremapFlags::MAYMOVE) };
        (self.start, self.len) = (mapped(start)?, len);
        Ok(())
    }

    pub(super) fn make_read_only(&mut self) -> Result<()> {
        // SAFETY: it is our mapping, and nothing has borrowed it to write.
        unsafe { mm::mprotect(self.start.as_ptr().cast(), self.len, mm::MprotectFlags::READ) }
            .map_err(cannot_map)
    }
}

fn mapped(start: rustix::io::Result<*mut std::ffi::c_void>) -> Result<NonNull<u8>> {
    start
        .and_then(|start| NonNull::new(start.cast()).ok_or(rustix::io::Errno::NOMEM))
        .map_err(cannot_map)
}

fn cannot_map(error: rustix::io::Errno) -> Error {
    Error::io("cannot map shared memory", error)
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is our mapping, and everything that points into it held it.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
