//! The one place where loom's primitives replace the real ones.

use std::sync::atomic::Ordering;

#[cfg(verbstream_loom)]
pub(crate) use loom::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicU64, fence},
};
#[cfg(not(verbstream_loom))]
pub(crate) use std::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicU64, fence},
};

/// The orderings that correctness rests on, named so that a model can weaken each and see it fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    Commit,
    ReadCommit,
    ReturnCredit,
    ReadCredit,
    Trim,
    Arm,
    Ring,
    Hold,
    Close,
    Append,
    ReadHead,
    RaiseFloor,
    Claim,
    LetGo,
    ReadHeld,
}

#[cfg(all(test, verbstream_loom))]
std::thread_local! {
    pub(crate) static WEAKENED: std::cell::Cell<Option<Site>> = const { std::cell::Cell::new(None) };
}

#[inline(always)]
fn is_weakened(_site: Site) -> bool {
    #[cfg(all(test, verbstream_loom))]
    return WEAKENED.get() == Some(_site);
    #[cfg(not(all(test, verbstream_loom)))]
    false
}

#[inline(always)]
pub(crate) fn at(site: Site, ordering: Ordering) -> Ordering {
    if is_weakened(site) { Ordering::Relaxed } else { ordering }
}

#[inline(always)]
pub(crate) fn full_barrier(site: Site) {
    fence(if is_weakened(site) { Ordering::AcqRel } else { Ordering::SeqCst });
}
