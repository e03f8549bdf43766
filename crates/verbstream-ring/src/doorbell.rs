//! The handshake that keeps a wake-up from being lost.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use crate::sync::{AtomicU64, Site, full_barrier};

const ARMED: u64 = 1;
const CLOSED: u64 = 2;

/// What [`Doorbell::ring`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rung {
    /// The other side will look by itself.
    Quiet,
    /// The other side had stopped looking, and this caller alone must now act for it.
    Wake,
    /// The other side is gone.
    Closed,
}

/// One side arms it and then looks once more; the other publishes and then rings it. Either the
/// look sees what was published, or the ring sees the arming.
///
/// It has the layout of a `u64`, and zero is a valid one, so it can live in shared memory. Arming
/// and ringing are ordered by their two full barriers.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Doorbell(AtomicU64);

impl Doorbell {
    /// Asks for one [`Rung::Wake`]. Look again after this, before sleeping.
    #[inline]
    pub fn arm(&self) {
        self.0.fetch_or(ARMED, Relaxed);
        full_barrier(Site::Arm);
    }

    /// Whether it was armed, and has not been rung since.
    pub fn is_armed(&self) -> bool {
        // Relaxed: the caller has heard of the ring in some other way, which orders it.
        self.0.load(Relaxed) & ARMED != 0
    }

    /// Makes every later ring give [`Rung::Closed`].
    pub fn close(&self) {
        // Publishes the last credit to the writer that finds the bell closed in `ring`.
        self.0.fetch_or(CLOSED, Release);
        full_barrier(Site::Arm);
    }

    /// Call this after publishing.
    #[inline]
    pub fn ring(&self) -> Rung {
        full_barrier(Site::Ring);
        self.answer()
    }

    /// [`ring`](Self::ring), after adding `amount` to `counter`. Also gives the counter's old value.
    ///
    /// On x86-64 a locked addition is a full barrier, so counting costs no more than ringing alone.
    #[inline(always)]
    pub fn add_and_ring(&self, counter: &std::sync::atomic::AtomicU64, amount: u64) -> (Rung, u64) {
        let before = counter.fetch_add(amount, SeqCst);
        if cfg!(all(target_arch = "x86_64", not(verbstream_loom), not(miri))) {
            compiler_fence(SeqCst);
        } else {
            full_barrier(Site::Ring);
        }
        (self.answer(), before)
    }

    #[inline(always)]
    fn answer(&self) -> Rung {
        if self.0.load(Relaxed) == 0 {
            return Rung::Quiet;
        }
        match self.0.fetch_and(CLOSED, Acquire) {
            state if state & CLOSED != 0 => Rung::Closed,
            state if state & ARMED != 0 => Rung::Wake,
            _ => Rung::Quiet,
        }
    }
}
