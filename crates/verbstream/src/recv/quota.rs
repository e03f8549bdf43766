//! The bound on what waiting messages take of the heap.

use verbstream_cq::Prefetch;

use super::metadata::Metadata;
use super::run::{Lease, Run};

/// Counts the runs of one source that are on the heap and not yet read.
#[derive(Debug)]
pub(crate) struct HeapQuota {
    used: usize,
    limit: usize,
    /// What each run takes besides its own cost.
    overhead: usize,
}

/// What [`HeapQuota::spill`] did.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spilled {
    pub(crate) messages: usize,
    /// A run was left in its window, because the quota or the system has no room for it.
    pub(crate) at_limit: bool,
}

impl HeapQuota {
    pub(crate) fn new(limit: usize) -> Self {
        Self { used: 0, limit, overhead: 0 }
    }

    /// For runs that each have metadata of their own.
    pub(crate) fn for_datagrams(limit: usize) -> Self {
        Self { used: 0, limit, overhead: size_of::<Metadata>() }
    }

    #[inline]
    pub(crate) fn used(&self) -> usize {
        self.used
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    pub(crate) fn is_full(&self) -> bool {
        self.used >= self.limit
    }

    /// Counts `run`, even past the limit: what has arrived cannot be put back.
    #[inline]
    pub(crate) fn charge(&mut self, run: &Run) {
        self.used += run.heap_cost() + self.overhead;
    }

    #[inline]
    pub(crate) fn refund(&mut self, run: &Run) {
        self.used -= run.heap_cost() + self.overhead;
    }

    /// Takes back a run that was read, and gives its lease if it was still in a window.
    #[inline]
    pub(crate) fn release(&mut self, run: Run) -> Option<Lease> {
        if run.lease().is_none() {
            self.refund(&run);
        }
        run.lease()
    }

    /// Copies the waiting runs that `is_ours` picks to the heap, while the quota has room, and gives
    /// their leases to `unlease`. The newest go first, since those moved before are the oldest.
    pub(crate) fn spill(
        &mut self,
        buffer: &mut Prefetch<Run>,
        is_ours: impl Fn(Lease) -> bool,
        mut unlease: impl FnMut(Lease),
    ) -> Spilled {
        let mut spilled = Spilled::default();
        for run in buffer.iter_mut().rev() {
            let Some(lease) = run.lease().filter(|&lease| is_ours(lease)) else { continue };
            let fits = self.used + run.heap_cost() + self.overhead <= self.limit;
            let Some(copy) = fits.then(|| run.try_copy_to_heap()).flatten() else {
                spilled.at_limit = true;
                break;
            };
            *run = copy;
            self.charge(run);
            spilled.messages += run.count();
            unlease(lease);
        }
        buffer.count_copied(spilled.messages);
        spilled
    }
}
