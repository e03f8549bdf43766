//! Sealed memory files, and mappings of them.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use verbstream_proto::Violation;
use verbstream_verbs::Memory;

use crate::{Error, ErrorKind, Result};

/// Makes a file that no peer can shrink. `setting` is what decides its length.
pub(super) fn sealed_file(len: usize, setting: &str) -> Result<OwnedFd> {
    // The limit applies to a memfd too, and passing it raises SIGXFSZ.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len as u64) {
        let text = format!(
            "shared memory needs a file of {len} bytes, and files are limited to {limit}; \
             raise `ulimit -f`, or lower `Config::{setting}`"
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
    /// Maps a file of `len` bytes that a peer may have made, if touching it can never fault.
    pub(super) fn new(file: impl AsFd, len: usize, is_writable: bool) -> Result<Self> {
        let sealed =
            fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || !fs::fstat(&file).is_ok_and(|stat| stat.st_size as u64 == len as u64) {
            return Err(Error::violation(Violation(
                "its shared memory is unsealed, or of the wrong size",
            )));
        }
        let access = if is_writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start =
            unsafe { mm::mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) };
        let start =
            start.and_then(|start| NonNull::new(start.cast()).ok_or(rustix::io::Errno::NOMEM));
        Ok(Self {
            start: start.map_err(|error| Error::io("cannot map shared memory", error))?,
            len,
        })
    }

    /// # Safety
    ///
    /// Unless the mapping is writable, nothing writes through the result.
    pub(super) unsafe fn into_memory(self) -> Result<Memory> {
        let bytes = NonNull::slice_from_raw_parts(self.start, self.len);
        // SAFETY: the mapping keeps the bytes, and the caller's promise.
        unsafe { Memory::from_raw_parts(bytes, self) }.map_err(Error::verbs)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is our mapping, and everything that points into it held it.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
