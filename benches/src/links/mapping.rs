//! Memory shared with the other end of a bare link: two counters and some bytes.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::rendezvous;

/// The counters' page, before the bytes.
const HEADER: usize = 4096;
/// Far enough apart that the processor does not fetch one counter with the other.
const SECOND_COUNTER: usize = HEADER / 2;

pub(super) struct Mapping {
    base: NonNull<u8>,
    capacity: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Each end makes one of `capacity` bytes. Returns this end's, then the peer's.
    pub(super) fn exchange(socket: &UnixStream, capacity: usize) -> Result<[Self; 2]> {
        let own = memfd_create("verbstream-bench", MemfdFlags::CLOEXEC)?;
        ftruncate(&own, (HEADER + capacity) as u64)?;
        let peers = rendezvous::exchange(socket, &own)?;
        Ok([Self::map(&own, capacity)?, Self::map(&peers, capacity)?])
    }

    fn map(file: &OwnedFd, capacity: usize) -> Result<Self> {
        let length = HEADER + capacity;
        ensure!(fstat(file)?.st_size as usize == length, "the two ends have different settings");
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
        // SAFETY: the kernel picks the address, so nothing is mapped over.
        let base = unsafe { mmap(ptr::null_mut(), length, access, flags, file, 0)? };
        Ok(Self { base: NonNull::new(base.cast()).context("mapped at address 0")?, capacity })
    }

    #[inline]
    pub(super) fn first_counter(&self) -> &AtomicU64 {
        // SAFETY: it is aligned, lives as long as `self`, and both ends use it only atomically.
        unsafe { self.base.cast().as_ref() }
    }

    #[inline]
    pub(super) fn second_counter(&self) -> &AtomicU64 {
        // SAFETY: as for the first; it lies inside the header.
        unsafe { self.base.add(SECOND_COUNTER).cast().as_ref() }
    }

    /// # Safety
    ///
    /// The peer must not write these bytes while the slice lives.
    #[inline]
    pub(super) unsafe fn bytes(&self, offset: usize, length: usize) -> &[u8] {
        assert!(offset <= self.capacity && length <= self.capacity - offset);
        // SAFETY: they are in bounds, and the caller rules out a writer.
        unsafe { std::slice::from_raw_parts(self.base.add(HEADER + offset).as_ptr(), length) }
    }

    /// # Safety
    ///
    /// The peer must not touch these bytes while the slice lives.
    #[inline]
    pub(super) unsafe fn bytes_mut(&mut self, offset: usize, length: usize) -> &mut [u8] {
        assert!(offset <= self.capacity && length <= self.capacity - offset);
        // SAFETY: they are in bounds, and the caller rules out any other access.
        unsafe { std::slice::from_raw_parts_mut(self.base.add(HEADER + offset).as_ptr(), length) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and every reference into it borrowed `self`.
        let _ = unsafe { munmap(self.base.as_ptr().cast(), HEADER + self.capacity) };
    }
}
