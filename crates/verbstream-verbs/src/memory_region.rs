//! Memory that a device may use.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use crate::sys::{self, Handle};
use crate::{Buffer, Error, Memory, ProtectionDomain, Result};

/// The registration of a [`Memory`], made by [`ProtectionDomain::register`].
///
/// Dropping it takes the memory away from the device. If that fails, the memory is never unmapped.
#[derive(Debug)]
pub struct MemoryRegion {
    handle: Handle<sys::ibv_mr>,
    local_key: u32,
    memory: Arc<Memory>,
    domain: ProtectionDomain,
}

impl MemoryRegion {
    pub(crate) fn new(domain: &ProtectionDomain, memory: Arc<Memory>) -> Result<Self> {
        let register = domain.device().verbs().ibv_reg_mr;
        let (start, len) = (memory.as_ptr().cast(), memory.mapped_len());
        // SAFETY: the domain is alive, and the mapping outlives the registration.
        let region = unsafe { register(domain.as_ptr(), start, len, sys::IBV_ACCESS_LOCAL_WRITE) };
        let handle = Handle::created(region)
            .map_err(|errno| Error::pinning(format_args!("register {len} bytes"), errno))?;
        Ok(Self {
            // SAFETY: the region was just created.
            local_key: unsafe { (*region).lkey },
            handle,
            memory,
            domain: domain.clone(),
        })
    }

    /// The memory that is registered.
    #[inline]
    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// Carves the region into `count` equal buffers, leaving any remainder unused. It stays
    /// registered until the last of them is dropped.
    ///
    /// # Errors
    ///
    /// If `count` is 0 or more than there are bytes, or if anything else holds the [`Memory`], since
    /// the buffers would then not be exclusive.
    pub fn into_buffers(mut self, count: usize) -> Result<VecDeque<Buffer>> {
        let len = self.memory.len();
        if !(1..=len).contains(&count) {
            return Err(Error::invalid(format!(
                "cannot carve {len} bytes into {count} buffers; ask for 1 to {len}"
            )));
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

    /// Describes a range to a queue pair of `domain`.
    #[inline]
    pub(crate) fn element(
        &self,
        domain: &ProtectionDomain,
        offset: usize,
        len: usize,
    ) -> Result<sys::ibv_sge> {
        if self.domain.as_ptr() != domain.as_ptr() {
            return Err(Error::invalid(
                "the memory belongs to another protection domain; register it in the queue pair's",
            ));
        }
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
        // SAFETY: the region is ours, and is deregistered once.
        if unsafe { (self.domain.device().verbs().ibv_dereg_mr)(self.handle.as_ptr()) } != 0 {
            mem::forget(Arc::clone(&self.memory));
        }
    }
}
