//! Sealed memory files.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};
use verbstream_proto::Violation;

use crate::error::{Error, ErrorKind, Result};

/// The limit on the size of files, if `len` is above it. It applies to a memfd too, and passing it
/// raises SIGXFSZ.
pub(crate) fn file_limit_below(len: usize) -> Option<u64> {
    getrlimit(Resource::Fsize).current.filter(|&limit| limit < len as u64)
}

/// Makes a file that no peer can shrink.
pub(crate) fn sealed_file(len: usize) -> Result<OwnedFd> {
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

/// The length of a file that a peer may have made, if it cannot shrink and `is_expected`.
pub(crate) fn sealed_len(file: impl AsFd, is_expected: impl Fn(usize) -> bool) -> Result<usize> {
    let sealed = fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    let len = fs::fstat(&file).ok().map(|stat| stat.st_size as usize);
    len.filter(|len| sealed && is_expected(*len)).ok_or_else(|| {
        Error::violation(Violation("its shared memory is unsealed, or of the wrong size"))
    })
}
