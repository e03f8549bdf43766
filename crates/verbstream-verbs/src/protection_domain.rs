//! The scope within which queue pairs may use memory regions.

#![allow(unsafe_code)]

use std::sync::Arc;

use crate::memory_window::OwnedWindow;
use crate::sys::{self, Handle};
use crate::{Device, Error, Memory, MemoryRegion, MemoryWindow, Placement, RemoteAccess, Result};

/// A protection domain: its queue pairs can use its memory regions, and no others. Clones share it.
#[derive(Clone, Debug)]
pub struct ProtectionDomain(Arc<OwnedDomain>);

#[derive(Debug)]
struct OwnedDomain {
    handle: Handle<sys::ibv_pd>,
    device: Device,
    placement: Placement,
}

impl ProtectionDomain {
    /// Allocates a domain on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_placement(device, Placement::default())
    }

    /// Like [`new`](Self::new), with the settings of [`allocate`](Self::allocate).
    pub fn with_placement(device: &Device, placement: Placement) -> Result<Self> {
        // SAFETY: the context is open.
        let handle = Handle::created(unsafe { (device.verbs().ibv_alloc_pd)(device.as_ptr()) })
            .map_err(|errno| Error::os("allocate a protection domain", errno))?;
        let device = device.clone();
        Ok(Self(Arc::new(OwnedDomain { handle, device, placement })))
    }

    /// Registers all of `memory` for sends and receives. Peers get no access to it.
    ///
    /// This faults in and locks every page, in time proportional to the size.
    ///
    /// # Errors
    ///
    /// [`LockedMemory`](crate::ErrorKind::LockedMemory) if the process's registrations would exceed
    /// `RLIMIT_MEMLOCK`.
    pub fn register(&self, memory: Arc<Memory>) -> Result<MemoryRegion> {
        MemoryRegion::new(self, memory, 0)
    }

    /// [Registers](Self::register) `len` new bytes, which are [placed](Self::place).
    pub fn allocate(&self, len: usize) -> Result<MemoryRegion> {
        let is_relaxed = self.0.placement.relaxed_ordering;
        let flags = if is_relaxed { sys::IBV_ACCESS_RELAXED_ORDERING } else { 0 };
        MemoryRegion::new(self, self.place(len)?, flags)
    }

    /// Maps `len` bytes, on the device's NUMA node if that has room, and as the [`Placement`] asks.
    pub fn place(&self, len: usize) -> Result<Arc<Memory>> {
        let node = self.device().locality().node;
        Ok(Arc::new(Memory::placed(len, node, self.0.placement.huge_pages)?))
    }

    /// Like [`register`](Self::register), but gives `access` to the peer of *every* queue pair in
    /// the domain. A [`window`](Self::window) admits only one.
    pub fn register_remote(
        &self,
        memory: Arc<Memory>,
        access: RemoteAccess,
    ) -> Result<MemoryRegion> {
        MemoryRegion::new(self, memory, access.0)
    }

    /// Registers `memory`, and makes a window that gives `access` to it once it is bound.
    ///
    /// # Errors
    ///
    /// Those of [`register`](Self::register), and [`Unsupported`](crate::ErrorKind::Unsupported) on
    /// a device with no [windows](Self::has_windows).
    pub fn window(&self, memory: Arc<Memory>, access: RemoteAccess) -> Result<MemoryWindow> {
        MemoryWindow::new(self, memory, access)
    }

    /// Like [`register_remote`](Self::register_remote) for reads alone, so the pages may be read-only.
    pub fn register_read_only(&self, memory: Arc<Memory>) -> Result<MemoryRegion> {
        MemoryRegion::with_access(self, memory, sys::IBV_ACCESS_REMOTE_READ)
    }

    /// Registers `memory` for any number of [windows](Self::window_over).
    pub fn register_for_windows(&self, memory: Arc<Memory>) -> Result<MemoryRegion> {
        MemoryRegion::new(self, memory, sys::IBV_ACCESS_MW_BIND)
    }

    /// A window on that `range` of such a region. Soft-RoCE does not keep a peer to the range.
    pub fn window_over(
        &self,
        region: Arc<MemoryRegion>,
        range: std::ops::Range<usize>,
        access: RemoteAccess,
    ) -> Result<MemoryWindow> {
        let mut window = MemoryWindow::over(OwnedWindow::new(self)?, region, access);
        window.open_only(range).map(|()| window)
    }

    /// Whether [`window`](Self::window) works, unless the domain's [`Placement`] rules windows out.
    ///
    /// The first call on a device finds out by making one. Cards refuse in many ways, so any failure
    /// means no.
    pub fn has_windows(&self) -> Result<bool> {
        let is_claimed = !self.0.placement.avoids_windows && self.device().limits()?.has_windows;
        Ok(is_claimed
            && *self.device().makes_windows().get_or_init(|| OwnedWindow::new(self).is_ok()))
    }

    /// The device that the domain is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut sys::ibv_pd {
        self.0.handle.as_ptr()
    }
}

impl Drop for OwnedDomain {
    fn drop(&mut self) {
        // SAFETY: its regions and queue pairs held a clone, so none is in use.
        unsafe { (self.device.verbs().ibv_dealloc_pd)(self.handle.as_ptr()) };
    }
}
