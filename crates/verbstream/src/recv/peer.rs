//! The sender of a message, in a queue of many peers.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Names one peer of a queue. A process never uses an id twice, and later peers have higher ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(u64);

impl PeerId {
    pub(crate) fn next() -> Self {
        // Relaxed: ids only have to differ.
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {}", self.0)
    }
}
