//! A region that many peers can reach at once.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;
use verbstream_pages::Memory;

use super::access::Access;
use super::device::{Exposed, Registrations};
use super::racy;
use super::region::{Region, RegionFile};
use crate::{Error, ErrorKind, Result};

/// Memory to [expose](super::RemoteMemory::expose_shared) to any number of peers. Clones share it.
///
/// It is registered once for all the peers that a fan-in queue has on a device. Its bytes are reached only by
/// copying, and a copy that overlaps a write may see any part of that.
#[derive(Clone)]
pub struct SharedRegion {
    memory: Arc<Memory>,
    file: Option<Arc<RegionFile>>,
    is_writable: bool,
    registrations: Arc<Registrations>,
}

impl Region {
    /// The same bytes, for many peers.
    pub fn into_shared(self) -> SharedRegion {
        SharedRegion {
            memory: self.0,
            file: self.1,
            is_writable: true,
            registrations: Arc::default(),
        }
    }
}

impl SharedRegion {
    /// A read-only region of `bytes`, which are not copied. With [`Bytes::from_owner`] they may be a mapped file.
    ///
    /// Linux binds memory windows only to pages that the process could write. So a fan-in queue over `rdma://`
    /// cannot expose a read-only mapping or a `static`, and says [`Unsupported`](ErrorKind::Unsupported).
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `bytes` is empty.
    pub fn from_bytes(bytes: Bytes) -> Result<Self> {
        // SAFETY: the bytes do not move with their handle. Nothing writes them, since the region is not writable.
        let memory = unsafe { Memory::from_raw_parts(NonNull::from(&bytes[..]), bytes) };
        Ok(Self {
            is_writable: false,
            ..Region(Arc::new(memory.map_err(Error::mapping)?), None).into_shared()
        })
    }

    /// Its bytes.
    #[allow(clippy::len_without_is_empty, reason = "it is never empty")]
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Fills `into` from the region, starting at `offset`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is not inside the region.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        racy::read(&self.memory, offset, into)
    }

    /// Copies `bytes` into the region, starting at `offset`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is not inside the region, or that is read-only.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check(Access::WRITE)?;
        racy::write(&self.memory, offset, bytes)
    }

    pub(super) fn part(&self, range: Range<usize>, access: Access) -> Result<Exposed> {
        self.check(access)?;
        if range.is_empty() || range.end > self.len() {
            let text = format!(
                "cannot expose bytes {range:?}; give at least one, within the region's {}",
                self.len()
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let Self { memory, file, is_writable, registrations } = self.clone();
        Ok(Exposed { memory, range, access, file, is_writable, registrations: Some(registrations) })
    }

    fn check(&self, access: Access) -> Result<()> {
        let text = "a region made by `from_bytes` is read-only; use `Region::into_shared`";
        if self.is_writable || access == Access::READ {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::InvalidInput, text))
        }
    }
}

impl fmt::Debug for SharedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedRegion").field("len", &self.len()).finish_non_exhaustive()
    }
}
