//! A region while the peer can reach it.

use std::fmt;
use std::sync::Arc;

use super::device::{Granted, RemoteDevice};
use super::volatile::Volatile;
use super::{Access, Descriptor, Region};
use crate::{Error, ErrorKind, Result};

/// A [`Region`] that the peer of one connection may use, until this is dropped.
///
/// Dropping it does not wait, but the peer has lost access before it gets any message that is sent
/// afterwards. If it then uses the region, or was still using it, the connection ends.
///
/// The peer may change the bytes at any time, so they are reached only by copying. A copy that
/// overlaps one of the peer's operations may see any part of it; let a message say when it is done.
#[must_use = "dropping it revokes the region"]
pub struct Exposure {
    granted: Granted,
    device: Arc<dyn RemoteDevice>,
    memory: Volatile,
    access: Access,
}

impl Exposure {
    pub(super) async fn new(
        device: Arc<dyn RemoteDevice>,
        region: Region,
        access: Access,
    ) -> Result<Self> {
        let memory = region.into_memory();
        let granted = device.expose(memory.clone(), access).await?;
        Ok(Self { granted, device, memory: Volatile(memory), access })
    }

    /// What to send to the peer.
    pub fn descriptor(&self) -> Descriptor {
        Descriptor {
            start: self.granted.start,
            len: self.memory.0.len() as u64,
            access: self.access,
        }
    }

    /// Fills `into` from the region, starting at `offset`. It works after the connection has ended.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is not inside the region.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.memory.read(offset, into)
    }

    /// Copies `bytes` into the region, starting at `offset`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the range is not inside the region.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.memory.write(offset, bytes)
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
    /// If the device refuses to let go, which a failed one may. The memory is then leaked.
    pub async fn revoke(self) -> Result<Region> {
        drop(self.granted.guard);
        self.granted.closed.await.unwrap_or_else(|_| Err(self.device.fault()))?;
        Region::reclaim(self.memory.0).ok_or_else(|| {
            Error::new(ErrorKind::Device, "the device still holds the region; see `dmesg`")
        })
    }
}

impl fmt::Debug for Exposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exposure").field(&self.descriptor()).finish()
    }
}
