//! A region while a peer can reach it.

use std::fmt;
use std::sync::Arc;

use verbstream_pages::Memory;

use super::device::{Exposed, Grant, RemoteDevice};
use super::region::RegionFile;
use super::{Access, Descriptor, Region, racy};
use crate::{Error, ErrorKind, Result};

/// Part of a [`SharedRegion`](super::SharedRegion) that the peer of one connection may use, until this is dropped.
///
/// Dropping it has the terms of dropping an [`Exposure`], and touches no other peer's access.
#[must_use = "dropping it revokes the region"]
pub struct SharedExposure {
    descriptor: Descriptor,
    /// One, or one for each part and one for their list.
    grants: Vec<Box<dyn Grant>>,
}

impl SharedExposure {
    pub(super) async fn new(device: &dyn RemoteDevice, mut exposed: Exposed) -> Result<Self> {
        let (range, access, mut grants) = (exposed.range.clone(), exposed.access, Vec::new());
        let part_len = device.terms().part_len.filter(|&len| len < range.len());
        if let Some(part_len) = part_len {
            let mut list = Vec::new();
            for start in range.clone().step_by(part_len) {
                let range = start..range.end.min(start + part_len);
                let (len, grant) = (
                    range.len() as u64,
                    device.expose(Exposed { range, ..exposed.clone() }).await?,
                );
                list.extend(
                    Descriptor { start: grant.start(), len, access, part_shift: 0 }.to_bytes(),
                );
                grants.push(grant);
            }
            let mut region = Region::new(list.len())?;
            region.copy_from_slice(&list);
            exposed = whole(region, Access::READ);
        }
        let (grant, part_shift) =
            (device.expose(exposed).await?, part_len.map_or(0, |len| len.ilog2() as u8));
        let descriptor =
            Descriptor { start: grant.start(), len: range.len() as u64, access, part_shift };
        grants.push(grant);
        Ok(Self { descriptor, grants })
    }

    /// What to send to the peer. Its offsets count from the start of the range.
    pub fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    /// Ends the peer's access, and returns once nothing of it is under way. It works after the connection has ended.
    ///
    /// # Cancel safety
    ///
    /// Cancelling it is the same as dropping the exposure.
    ///
    /// # Errors
    ///
    /// If the device refuses to let go, which a failed one may. Over `shm://`, [`TimedOut`](ErrorKind::TimedOut) if
    /// the peer's process stays stopped in the middle of a write for 10 s.
    pub async fn revoke(self) -> Result<()> {
        for closed in Vec::from_iter(self.grants.into_iter().map(Grant::revoke)) {
            closed.await?;
        }
        Ok(())
    }
}

fn whole(Region(memory, file): Region, access: Access) -> Exposed {
    Exposed { range: 0..memory.len(), memory, access, file, is_writable: true, registrations: None }
}

/// A [`Region`] that the peer of one connection may use, until this is dropped.
///
/// Dropping it does not wait, but the peer has lost access before it gets any message that is sent
/// afterwards. If it then uses the region, or was still using it, the connection ends.
///
/// The peer may change the bytes at any time, so they are reached only by copying. A copy that
/// overlaps one of the peer's operations may see any part of it; let a message say when it is done.
#[must_use = "dropping it revokes the region"]
pub struct Exposure {
    exposure: SharedExposure,
    memory: Arc<Memory>,
    file: Option<Arc<RegionFile>>,
}

impl Exposure {
    pub(super) async fn new(
        device: &dyn RemoteDevice,
        region: Region,
        access: Access,
    ) -> Result<Self> {
        let (memory, file) = (region.0.clone(), region.1.clone());
        Ok(Self {
            exposure: SharedExposure::new(device, whole(region, access)).await?,
            memory,
            file,
        })
    }

    /// What to send to the peer.
    pub fn descriptor(&self) -> Descriptor {
        self.exposure.descriptor
    }

    /// Fills `into` from the region, starting at `offset`. It works after the connection has ended.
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
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is not inside the region.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        racy::write(&self.memory, offset, bytes)
    }

    /// Ends the peer's access, and gives the region back once the device has let go of it. It works
    /// after the connection has ended. On iWARP, a readable region also waits for an answer from the
    /// peer, since TCP may still be sending from it.
    ///
    /// # Cancel safety
    ///
    /// Cancelling it is the same as dropping the exposure.
    ///
    /// # Errors
    ///
    /// Those of [`SharedExposure::revoke`]. Memory that a device keeps is leaked.
    pub async fn revoke(self) -> Result<Region> {
        self.exposure.revoke().await?;
        let held =
            || Error::new(ErrorKind::Device, "the device still holds the region; see `dmesg`");
        Ok(Region(Arc::new(Arc::into_inner(self.memory).ok_or_else(held)?), self.file))
    }
}

impl fmt::Debug for Exposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exposure").field(&self.descriptor()).finish()
    }
}

impl fmt::Debug for SharedExposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedExposure").field(&self.descriptor()).finish()
    }
}
