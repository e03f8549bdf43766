//! A pointer that may cross threads.

use std::fmt;
use std::ptr::NonNull;

/// Points to an object of libibverbs or librdmacm. Whoever holds it says how long that lives.
pub(crate) struct Handle<T>(NonNull<T>);

// SAFETY: neither library ties an object to a thread, and using the pointer takes `unsafe`.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: libibverbs is thread-safe, and the `cm` module serialises its calls to librdmacm.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    pub(crate) fn new(pointer: *mut T) -> Option<Self> {
        NonNull::new(pointer).map(Self)
    }

    /// Takes a constructor's result: an object, or null with `errno` set.
    pub(crate) fn created(pointer: *mut T) -> Result<Self, i32> {
        Self::new(pointer).ok_or_else(crate::error::errno)
    }

    pub(crate) fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
