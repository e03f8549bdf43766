//! Moves waiting datagrams to the heap, for a caller who waits for more than the slots hold.

use verbstream_cq::{Prefetch, Room};

use super::Pool;
use crate::Config;
use crate::recv::{Details, Lease, Run};

/// Nothing holds a sender back, so slots are freed while this fraction of them can still be filled.
/// A guess.
const CROWDED_DIVISOR: usize = 4;

/// The heap that one queue's waiting datagrams take, and its bound.
pub(crate) struct Spill {
    used: usize,
    limit: usize,
}

impl Spill {
    pub(crate) fn new(config: &Config) -> Self {
        Self { used: 0, limit: config.spill_limit }
    }

    /// Takes back a run that was read, and gives its lease if it was still in a slot.
    #[inline]
    pub(crate) fn release(&mut self, run: Run) -> Option<Lease> {
        if run.lease().is_none() {
            self.used -= cost(&run);
        }
        run.lease()
    }

    /// Returns whether the limit allowed it. The run's lease is then the caller's to end.
    pub(crate) fn move_to_heap(&mut self, run: &mut Run) -> bool {
        let fits = self.used + cost(run) <= self.limit;
        if fits {
            self.used += cost(run);
            *run = run.copied_to_heap();
        }
        fits
    }

    /// Frees the slots of waiting datagrams if `pool` is running out. Fill them again afterwards.
    pub(crate) fn make_room(&mut self, pool: &mut Pool, buffer: &mut Prefetch<Run>) -> Room {
        if pool.room() > pool.slots() / CROWDED_DIVISOR {
            return Room::Enough;
        }
        let (mut copied, mut at_limit) = (0, false);
        // Newest first, since those that were moved before are the oldest.
        for run in buffer.iter_mut().rev() {
            let Some(lease) = run.lease().filter(|&lease| pool.gave(lease)) else { continue };
            at_limit = !self.move_to_heap(run);
            if at_limit {
                break;
            }
            pool.release(lease);
            copied += run.count();
        }
        buffer.count_copied(copied);
        match copied {
            0 if at_limit && pool.room() == 0 => Room::Full,
            0 => Room::Enough,
            _ => Room::Made,
        }
    }
}

fn cost(run: &Run) -> usize {
    run.heap_cost() + size_of::<Details>()
}
