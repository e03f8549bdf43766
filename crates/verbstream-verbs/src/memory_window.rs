//! Memory that one queue pair's peer may use.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::sys::{self, Handle};
use crate::{Error, Memory, MemoryRegion, ProtectionDomain, RemoteAccess, RemoteAddress, Result};

/// A type-2 memory window over the whole of a [`Memory`], made by [`ProtectionDomain::window`].
///
/// It admits nobody until it is [bound](crate::raw::SendRequest::bind), and then only the peer of
/// the queue pair that bound it. [Invalidating](crate::raw::SendRequest::invalidate) or dropping it
/// ends that. Do either before that queue pair is dropped, which a device may otherwise refuse.
///
/// Unless it is [moved](Self::move_to), a window has a registration of exactly its bytes. Its bounds therefore hold even
/// on Soft-RoCE, which checks only those of the region beneath.
#[derive(Debug)]
pub struct MemoryWindow {
    // Declared first, since a region cannot go while a window is bound to it.
    window: OwnedWindow,
    region: Arc<MemoryRegion>,
    /// The bytes of the region that the next bind opens.
    range: Range<usize>,
    key: u32,
    access: RemoteAccess,
    /// The device knows it by `key`. Relaxed: it is read only with exclusive access.
    was_bound: AtomicBool,
}

#[derive(Debug)]
pub(crate) struct OwnedWindow {
    handle: Handle<sys::ibv_mw>,
    domain: ProtectionDomain,
}

impl OwnedWindow {
    pub(crate) fn new(domain: &ProtectionDomain) -> Result<Self> {
        // SAFETY: the domain is alive.
        let handle = unsafe { sys::ibv_alloc_mw(domain.as_ptr(), sys::IBV_MW_TYPE_2) }
            .map_err(|errno| Error::os("allocate a memory window", errno))?;
        Ok(Self { handle, domain: domain.clone() })
    }
}

impl MemoryWindow {
    /// The longest that every device can bind. No device tells its limit, and a bind that NVIDIA's
    /// refuse ends the connection.
    pub const MAX_PORTABLE_LEN: usize = 1 << 31;

    pub(crate) fn new(
        domain: &ProtectionDomain,
        memory: Arc<Memory>,
        access: RemoteAccess,
    ) -> Result<Self> {
        let window = OwnedWindow::new(domain)?;
        let region = domain.register_for_windows(memory)?;
        Ok(Self::over(window, Arc::new(region), access))
    }

    pub(crate) fn over(
        window: OwnedWindow,
        region: Arc<MemoryRegion>,
        access: RemoteAccess,
    ) -> Self {
        // SAFETY: the window was just created.
        let unbound = unsafe { (*window.handle.as_ptr()).rkey };
        let range = 0..region.memory().len();
        Self {
            window,
            region,
            range,
            key: Self::next_key(unbound),
            access,
            was_bound: false.into(),
        }
    }

    /// Another window over the same registration, which lasts until both are gone.
    pub fn sibling(&self) -> Result<Self> {
        Ok(Self::over(OwnedWindow::new(&self.window.domain)?, self.region.clone(), self.access))
    }

    /// The key that follows `key`, when a window is moved.
    pub fn next_key(key: u32) -> u32 {
        // The low byte is the binder's to choose, and must change.
        key & !0xff | key.wrapping_add(1) & 0xff
    }

    /// Has the next bind open only `range` of the memory, under the [next key](Self::next_key). Any
    /// earlier bind must have been invalidated.
    ///
    /// # Errors
    ///
    /// If `range` is empty, or not inside the memory.
    pub fn move_to(&mut self, range: Range<usize>) -> Result<()> {
        self.open_only(range)?;
        if std::mem::take(self.was_bound.get_mut()) {
            // SAFETY: the window is ours. A bind names it by this field, which the library leaves to us.
            unsafe { (*self.window.handle.as_ptr()).rkey = self.key };
        }
        self.key = Self::next_key(self.key);
        Ok(())
    }

    pub(crate) fn open_only(&mut self, range: Range<usize>) -> Result<()> {
        if range.is_empty() || range.end > self.region.memory().len() {
            return Err(Error::invalid(format!(
                "cannot open bytes {range:?}; stay inside the memory"
            )));
        }
        self.range = range;
        Ok(())
    }

    /// How the peer names the first byte, once the window is bound.
    pub fn remote_address(&self) -> RemoteAddress {
        let address = self.region.remote_address().address + self.range.start as u64;
        RemoteAddress { address, key: self.key }
    }

    /// Does what dropping does, but tells whether it worked. On success the device has finished with
    /// the memory, unless a [sibling](Self::sibling) is left.
    pub fn destroy(self) -> Result<()> {
        let Self { window, region, .. } = self;
        // If the window stays bound, the next step fails.
        drop(window);
        Arc::into_inner(region).map_or(Ok(()), MemoryRegion::deregister)
    }

    pub(crate) fn binding(
        &self,
        domain: &ProtectionDomain,
    ) -> Result<sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1> {
        self.region.check_domain(domain)?;
        self.was_bound.store(true, Relaxed);
        Ok(sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
            mw: self.window.handle.as_ptr(),
            rkey: self.key,
            bind_info: sys::ibv_mw_bind_info {
                mr: self.region.as_ptr(),
                addr: self.remote_address().address,
                length: self.range.len() as u64,
                mw_access_flags: self.access.0,
            },
        })
    }
}

impl Drop for OwnedWindow {
    fn drop(&mut self) {
        // SAFETY: the window is ours and is freed once, and its domain is alive.
        unsafe { sys::ibv_dealloc_mw(self.handle.as_ptr()) };
    }
}
