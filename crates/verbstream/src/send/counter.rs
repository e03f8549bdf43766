//! The messages and bytes that one context has sent, counted without slowing a send.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use verbstream_ring::{Doorbell, Rung};

use crate::lock;

/// Set once either half of the word has passed 2^30, long before it could carry into the other.
const FOLD_DUE: u64 = 0xc000_0000_c000_0000;

#[derive(Debug, Default)]
#[repr(align(128))]
pub(super) struct SendCounter {
    /// Bytes above, and messages below. Relaxed: they are statistics.
    recent: AtomicU64,
    /// The messages and bytes that were moved out of `recent`.
    older: Mutex<(u64, u64)>,
}

impl SendCounter {
    /// Counts one record, and rings `bell`, whose barrier the addition stands in for.
    #[inline(always)]
    pub(super) fn count_and_ring(&self, bell: &Doorbell, messages: usize, bytes: usize) -> Rung {
        let (rung, before) =
            bell.add_and_ring(&self.recent, (bytes as u64) << 32 | messages as u64);
        if before & FOLD_DUE != 0 {
            self.count(0, 0);
        }
        rung
    }

    /// Adds any amount, and gives the totals of messages and bytes.
    #[cold]
    pub(super) fn count(&self, messages: usize, bytes: usize) -> (u64, u64) {
        let mut older = lock(&self.older);
        let recent = self.recent.swap(0, Relaxed);
        older.0 += (recent & u64::from(u32::MAX)) + messages as u64;
        older.1 += (recent >> 32) + bytes as u64;
        *older
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn totals_pass_four_gibibytes_exactly() {
        let (counter, bell) = (SendCounter::default(), Doorbell::default());
        (0..10_000).for_each(|_| _ = counter.count_and_ring(&bell, 1 << 20, 1 << 19));
        assert_eq!(counter.count(1, 2), ((10_000 << 20) + 1, (10_000 << 19) + 2));
    }
}
