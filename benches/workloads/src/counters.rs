//! What a worker counts.

use serde::{Deserialize, Serialize};

/// The allocations of a process, and the totals of verbstream's `stats()`.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[expect(missing_docs, reason = "they are documented where they are counted")]
pub struct Counters {
    pub allocations: u64,
    pub batches: u64,
    pub polls: u64,
    pub arms: u64,
    pub sleeps: u64,
    pub spins: u64,
    pub doorbells: u64,
    pub waits: u64,
}

impl Counters {
    pub(crate) fn since(self, start: Self) -> Self {
        Self {
            allocations: self.allocations - start.allocations,
            batches: self.batches - start.batches,
            polls: self.polls - start.polls,
            arms: self.arms - start.arms,
            sleeps: self.sleeps - start.sleeps,
            spins: self.spins - start.spins,
            doorbells: self.doorbells - start.doorbells,
            waits: self.waits - start.waits,
        }
    }
}
