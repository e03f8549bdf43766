//! Sealed memory files.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};
use verbstream_pages::Memory;
use verbstream_proto::Violation;

use crate::error::{Error, ErrorKind, Result};

/// The limit on the size of files, if `len` is above it. It applies to a memfd too, and passing it
/// raises SIGXFSZ.
pub(crate) fn file_limit_below(len: usize) -> Option<u64> {
    getrlimit(Resource::Fsize).current.filter(|&limit| limit < len as u64)
}

/// Makes a file that no peer can shrink.
pub(crate) fn sealed_file(len: usize) -> Result<OwnedFd> {
    seal(new_file(len)?, SealFlags::empty())
}

/// Makes such a file, and the only mapping through which it can ever be written. It needs Linux 5.1.
pub(crate) fn read_only_file(len: usize) -> Result<(OwnedFd, Memory)> {
    let file = new_file(len)?;
    let memory = Memory::shared(&file, len).map_err(Error::mapping)?;
    Ok((seal(file, SealFlags::FUTURE_WRITE)?, memory))
}

fn failed(error: rustix::io::Errno) -> Error {
    Error::io("cannot make shared memory", error)
}

fn seal(file: OwnedFd, more: SealFlags) -> Result<OwnedFd> {
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL | more)
        .map(|()| file)
        .map_err(failed)
}

fn new_file(len: usize) -> Result<OwnedFd> {
    if let Some(limit) = file_limit_below(len) {
        let text = format!(
            "shared memory needs a file of {len} bytes, and files are limited to {limit}; \
             raise `ulimit -f`, or lower `Config::queue_depth`"
        );
        return Err(Error::new(ErrorKind::Io, text));
    }

    let file = fs::memfd_create("verbstream", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .map_err(failed)?;
    fs::ftruncate(&file, len as u64).map_err(failed)?;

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
