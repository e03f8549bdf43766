//! Owned pieces of registered memory, and the pool that lends them.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex};
use std::{fmt, slice};

use tokio::sync::Semaphore;
use verbstream_pages::Memory;

use crate::{Error, ErrorKind, Result, lock};

/// Something that is kept only for what dropping it does.
type Guard = Box<dyn Send + Sync + UnwindSafe + RefUnwindSafe>;

/// Keeps memory registered while its connection lasts, and mapped after that.
pub(crate) struct Registration {
    pub(crate) memory: Arc<Memory>,
    pub(crate) id: u64,
    pub(crate) _guard: Guard,
}

impl Registration {
    pub(crate) fn foreign() -> Error {
        let text = "the buffer is registered with another connection; use one of this connection's";
        Error::new(ErrorKind::InvalidInput, text)
    }
}

/// Registered memory, cut into buffers of `size` bytes, of which the last may be shorter.
struct BufferSlab {
    registration: Registration,
    size: usize,
    /// The offsets of the buffers that nobody has, with a permit for each.
    free: Mutex<Vec<usize>>,
    available: Semaphore,
}

/// Registered bytes that one connection reads into and writes from. The peer has no access to them.
///
/// It derefs to its contents. An operation takes it by value and gives it back, so it cannot be
/// touched while the device has it. Dropping it returns it to its pool, if it has one.
pub struct Buffer {
    slab: Arc<BufferSlab>,
    offset: usize,
    len: usize,
}

impl Buffer {
    /// The most bytes that it can hold, and its length at first.
    pub fn capacity(&self) -> usize {
        self.slab.capacity_at(self.offset)
    }

    /// Sets the length, and so how much an operation transfers. Growing uncovers whatever the buffer
    /// held before.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) above the capacity.
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        let capacity = self.capacity();
        if len > capacity {
            let text =
                format!("{len} bytes do not fit a buffer of {capacity}; ask for larger buffers");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        self.len = len;
        Ok(())
    }

    pub(crate) fn registration(&self) -> &Registration {
        &self.slab.registration
    }

    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    /// The length, without a reference to bytes that the device may be writing.
    pub(crate) fn selected_len(&self) -> usize {
        self.len
    }

    fn start(&self) -> *mut u8 {
        self.slab.registration.memory.as_ptr().wrapping_add(self.offset)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is initialised, and no other buffer overlaps it. While the device has
        // it, so does an operation, which does not look inside.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        lock(&self.slab.free).push(self.offset);
        self.slab.available.add_permits(1);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len)
            .field("capacity", &self.capacity())
            .finish_non_exhaustive()
    }
}

impl BufferSlab {
    fn capacity_at(&self, offset: usize) -> usize {
        self.size.min(self.registration.memory.len() - offset)
    }
}

/// Lends [`Buffer`]s of one size. Clones share them, and the memory stays registered until the last
/// clone and the last buffer are dropped, or the connection ends.
#[derive(Clone)]
pub struct BufferPool(Arc<BufferSlab>);

impl BufferPool {
    /// The buffers first come in the order of their addresses.
    pub(super) fn new(registration: Registration, size: usize) -> Self {
        let free: Vec<_> = (0..registration.memory.len()).step_by(size).rev().collect();
        let available = Semaphore::new(free.len());
        Self(Arc::new(BufferSlab { registration, size, free: Mutex::new(free), available }))
    }

    /// Waits, in turn, until a buffer is free. It has its full length, and holds what its last user
    /// left, or zeros.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, no buffer was taken.
    pub async fn acquire(&self) -> Buffer {
        self.0.available.acquire().await.expect("it is never closed").forget();
        self.take()
    }

    /// [`acquire`](Self::acquire) without waiting: `None` if no buffer is free.
    pub fn try_acquire(&self) -> Option<Buffer> {
        self.0.available.try_acquire().ok()?.forget();
        Some(self.take())
    }

    fn take(&self) -> Buffer {
        let offset = lock(&self.0.free).pop().expect("a buffer for each permit");
        Buffer { slab: self.0.clone(), offset, len: self.0.capacity_at(offset) }
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPool")
            .field("size", &self.0.size)
            .field("free", &self.0.available.available_permits())
            .finish_non_exhaustive()
    }
}
