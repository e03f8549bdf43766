//! Memory that no device can reach yet.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, slice};

use rustix::process::{Resource, getrlimit};
use verbstream_pages::Memory;

use crate::Result;
use crate::error::Error;
use crate::memory_file::sealed_file;

/// Bytes to [expose](super::RemoteMemory::expose) or to [register](super::RemoteMemory::register).
///
/// It derefs to them. Both calls take it by value, so no reference is left when a device gets them.
pub struct Region(pub(super) Arc<Memory>, pub(super) Option<Arc<RegionFile>>);

/// The memory file that a region maps, which a peer over shared memory can map too.
#[derive(Debug)]
pub(crate) struct RegionFile(pub(crate) OwnedFd);

/// Relaxed: it is only a count.
static OPEN_FILES: AtomicU64 = AtomicU64::new(0);

impl RegionFile {
    /// Regions leave the program three quarters of its descriptors.
    fn new(len: usize) -> Option<Self> {
        let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
        let file = Self(sealed_file(len).ok()?);
        (OPEN_FILES.fetch_add(1, Relaxed) < most).then_some(file)
    }
}

impl Drop for RegionFile {
    fn drop(&mut self) {
        OPEN_FILES.fetch_sub(1, Relaxed);
    }
}

impl Region {
    /// `len` zeroed bytes, aligned to a page. They are not locked until they are registered.
    ///
    /// They lie in a memory file, so that a peer over `shm://` can reach them directly, and a child of `fork`
    /// shares them. That takes a descriptor. Beyond a quarter of `ulimit -n`, or above `ulimit -f`, they are
    /// private, and the connection's driver serves that peer.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `len` is from 1 to `isize::MAX`, or
    /// [`Io`](crate::ErrorKind::Io) if that much cannot be mapped.
    pub fn new(len: usize) -> Result<Self> {
        let file = RegionFile::new(len);
        let memory =
            file.as_ref().map_or_else(|| Memory::new(len), |file| Memory::shared(&file.0, len));
        Ok(Self(Arc::new(memory.map_err(Error::mapping)?), file.map(Arc::new)))
    }

    /// Memory that you already have, such as a vector or a mapping, which `owner` keeps alive.
    ///
    /// `owner` is dropped, on any thread, once no handle and no device can reach the bytes. It is
    /// leaked if a device refuses to let go of them.
    ///
    /// Before Linux 5.13 or rdma-core 35, a child of `fork` loses every page that a registration
    /// touches. There, exposing or registering anything but whole pages fails with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput).
    ///
    /// ```
    /// # use std::ptr::NonNull;
    /// # use verbstream::remote::Region;
    /// let mut bytes = vec![7; 4096];
    /// // SAFETY: a vector's bytes do not move with it, and nothing else has them.
    /// let region = unsafe { Region::from_raw_parts(NonNull::from(&mut bytes[..]), bytes) }?;
    /// assert_eq!(region[4095], 7);
    /// # Ok::<(), verbstream::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `bytes` is empty.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, `bytes` must be initialised, valid for reads and writes, and used
    /// only through the result and what is made of it. Moving `owner` must not move them or
    /// invalidate the pointer, as moving a `Box` does.
    pub unsafe fn from_raw_parts(
        bytes: NonNull<[u8]>,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let memory = unsafe { Memory::from_raw_parts(bytes, owner) };
        Ok(Self(Arc::new(memory.map_err(Error::mapping)?), None))
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and this is the only handle to them.
        unsafe { slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.0.as_ptr(), self.0.len()) }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).finish_non_exhaustive()
    }
}
