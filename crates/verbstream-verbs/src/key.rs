//! Names for objects that events refer to.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Lives in an object's `context` pointer. Unlike an address it is never reused, so a late event
/// cannot be taken for one about a newer object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Key(usize);

impl Key {
    pub(crate) fn unique() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    pub(crate) fn from_context(context: *mut c_void) -> Self {
        Self(context.addr())
    }

    pub(crate) fn to_context(self) -> *mut c_void {
        ptr::without_provenance_mut(self.0)
    }
}
