//! Memory that a device may use.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_uint;
use std::mem;
use std::sync::Arc;

use crate::sys::{self, Handle};
use crate::{Buffer, Error, Memory, ProtectionDomain, RemoteAddress, Result};

/// The registration of a [`Memory`], made by [`ProtectionDomain::register`].
///
/// Dropping it takes the memory away from the device. If that fails, the memory is never unmapped.
#[derive(Debug)]
pub struct MemoryRegion {
    /// Dangles once `deregistered` is set, which takes exclusive access.
    handle: Handle<sys::ibv_mr>,
    deregistered: bool,
    local_key: u32,
    remote_key: u32,
    open_to_peers: bool,
    memory: Arc<Memory>,
    domain: ProtectionDomain,
}

impl MemoryRegion {
    /// `flags` are those beyond the right to receive.
    pub(crate) fn new(
        domain: &ProtectionDomain,
        memory: Arc<Memory>,
        flags: c_uint,
    ) -> Result<Self> {
        Self::with_access(domain, memory, sys::IBV_ACCESS_LOCAL_WRITE | flags)
    }

    pub(crate) fn with_access(
        domain: &ProtectionDomain,
        memory: Arc<Memory>,
        access: c_uint,
    ) -> Result<Self> {
        if domain.device().verbs().hides_pages() && !memory.has_whole_pages() {
            return Err(Error::invalid(
                "cannot register part of a page, since this system's protection against `fork` would \
                 hide the rest of it from a child; pass whole pages, or use Linux 5.13 and rdma-core 35",
            ));
        }
        let register = domain.device().verbs().ibv_reg_mr;
        let open_to_peers =
            access & !(sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_RELAXED_ORDERING) != 0;
        // A peer must not reach the rest of the last page.
        let len = if open_to_peers { memory.len() } else { memory.mapped_len() };
        let start = memory.as_ptr().cast();
        // SAFETY: the domain is alive, and the mapping outlives the registration.
        let region = unsafe { register(domain.as_ptr(), start, len, access) };
        let handle = Handle::created(region)
            .map_err(|errno| Error::pinning(format_args!("register {len} bytes"), errno))?;
        // SAFETY: the region was just created.
        let (local_key, remote_key) = unsafe { ((*region).lkey, (*region).rkey) };
        Ok(Self {
            handle,
            deregistered: false,
            local_key,
            remote_key,
            open_to_peers,
            memory,
            domain: domain.clone(),
        })
    }

    /// The memory that is registered.
    #[inline]
    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// How a peer names the first byte. The key opens nothing unless the region came from
    /// [`ProtectionDomain::register_remote`].
    pub fn remote_address(&self) -> RemoteAddress {
        let address = self.memory.as_ptr().expose_provenance() as u64;
        RemoteAddress { address, key: self.remote_key }
    }

    /// Does what dropping does, but tells whether it worked. On success the device has finished with
    /// the memory.
    pub fn deregister(mut self) -> Result<()> {
        self.release()
    }

    /// Carves the region into `count` equal buffers, leaving any remainder unused. It stays
    /// registered until the last of them is dropped.
    ///
    /// # Errors
    ///
    /// If `count` is 0 or more than there are bytes, or if anything else holds the [`Memory`] or peers
    /// have rights to it, since the buffers would then not be exclusive.
    pub fn into_buffers(mut self, count: usize) -> Result<VecDeque<Buffer>> {
        let len = self.memory.len();
        if !(1..=len).contains(&count) {
            return Err(Error::invalid(format!(
                "cannot carve {len} bytes into {count} buffers; ask for 1 to {len}"
            )));
        }
        if self.open_to_peers {
            return Err(Error::invalid(
                "cannot carve memory that peers can reach into buffers; use `register` for those",
            ));
        }
        if Arc::get_mut(&mut self.memory).is_none() {
            return Err(Error::invalid(
                "cannot carve shared memory into buffers; drop its other handles first",
            ));
        }
        let (region, size) = (Arc::new(self), len / count);
        // SAFETY: the ranges are disjoint and in bounds, and nothing else can reach the memory.
        let carve = |index| unsafe { Buffer::new(Arc::clone(&region), index * size, size) };
        Ok((0..count).map(carve).collect())
    }

    /// Whether it was registered in `domain`.
    pub fn is_in(&self, domain: &ProtectionDomain) -> bool {
        self.domain.as_ptr() == domain.as_ptr()
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::ibv_mr {
        self.handle.as_ptr()
    }

    #[inline]
    pub(crate) fn check_domain(&self, domain: &ProtectionDomain) -> Result<()> {
        if !self.is_in(domain) {
            return Err(Error::invalid(
                "the memory belongs to another protection domain; register it in the queue pair's",
            ));
        }
        Ok(())
    }

    fn release(&mut self) -> Result<()> {
        if mem::replace(&mut self.deregistered, true) {
            return Ok(());
        }
        // SAFETY: the region is ours, and is deregistered once.
        match unsafe { (self.domain.device().verbs().ibv_dereg_mr)(self.handle.as_ptr()) } {
            0 => Ok(()),
            errno => {
                mem::forget(Arc::clone(&self.memory));
                Err(Error::os("deregister memory", errno))
            }
        }
    }

    /// Describes a range to a queue pair of `domain`.
    #[inline]
    pub(crate) fn element(
        &self,
        domain: &ProtectionDomain,
        offset: usize,
        len: usize,
    ) -> Result<sys::ibv_sge> {
        self.check_domain(domain)?;
        let size = self.memory.len();
        match u32::try_from(len) {
            Ok(length) if offset <= size && len <= size - offset => Ok(sys::ibv_sge {
                addr: (self.memory.as_ptr().expose_provenance() + offset) as u64,
                length,
                lkey: self.local_key,
            }),
            _ => Err(Error::invalid(format!(
                "cannot post {len} bytes at offset {offset}; stay under 4 GiB and within the \
                 region's {size} bytes"
            ))),
        }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
