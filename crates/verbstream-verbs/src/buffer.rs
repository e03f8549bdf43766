//! An owned piece of registered memory.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, slice};

use crate::{Error, MemoryRegion, Result};

/// A range of a registered region that nothing else can reach, from
/// [`MemoryRegion::into_buffers`].
///
/// It derefs to its contents, which at first are [`capacity`](Self::capacity) bytes long. A send
/// transmits the contents; a receive may fill the whole capacity, and sets the length.
pub struct Buffer {
    region: Arc<MemoryRegion>,
    offset: usize,
    capacity: usize,
    len: usize,
}

impl Buffer {
    /// # Safety
    ///
    /// The range is within the region, and from now on is reached only through the result.
    pub(crate) unsafe fn new(region: Arc<MemoryRegion>, offset: usize, capacity: usize) -> Self {
        Self { region, offset, capacity, len: capacity }
    }

    /// The most bytes that the buffer can hold.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Sets the length of the contents, up to the capacity. Growing uncovers whatever the buffer
    /// held before.
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity {
            return Err(Error::invalid(format!(
                "{len} bytes do not fit a buffer of {}; carve the region into larger ones",
                self.capacity
            )));
        }
        self.len = len;
        Ok(())
    }

    pub(crate) fn set_received(&mut self, len: usize) {
        self.len = len.min(self.capacity);
    }

    pub(crate) fn region(&self) -> &MemoryRegion {
        &self.region
    }

    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    fn start(&self) -> *mut u8 {
        self.region.memory().as_ptr().wrapping_add(self.offset)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped, initialised and ours. While a device writes to it, the queue
        // pair holds the buffer and does not look inside.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

// Leaves out the contents, which a device may be writing.
impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("offset", &self.offset)
            .field("capacity", &self.capacity)
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
