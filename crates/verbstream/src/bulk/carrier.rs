//! What a transport does to take loans to its peer.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use verbstream_pages::Memory;
use verbstream_proto::{GRANULES, LoanFrame, LoanStatus};

use crate::error::Result;

/// No method is called with a lock held, and none blocks unless it says so.
pub(crate) trait Carrier: Send + Sync {
    /// Makes the pool's memory, and the statuses of its loans. It is called at most once, and blocks
    /// if the pool is [locked](Paging::Locked).
    fn open(&self) -> Result<(Arc<Memory>, LoanStatuses)>;

    /// Asks the peer for a loan window of `bytes`. The answer goes to the lender.
    fn ask(&self, bytes: usize);

    /// Only if it [streams](Terms::streams): sends the start of `bytes` to `offset` in the peer's pool,
    /// and says how many went. After 0, the outbox's writers are woken once more can.
    fn stream(&self, _offset: usize, _bytes: &[u8]) -> Result<usize> {
        Ok(0)
    }

    /// Readies a loan for the peer. The caller then commits its frame, and the loan must be in the
    /// peer's pool before that is read. Gives `false` if [too many](Terms::most_unfetched) are on their way.
    fn carry(&self, _loan: &mut Outgoing<'_>) -> Result<bool> {
        Ok(true)
    }
}

/// What a pool's pages are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Paging {
    /// Each end has its own, taken as they are used.
    #[default]
    Private,
    /// The receiver reads the sender's.
    Shared,
    /// Each end has its own, all taken at the first use and kept.
    Locked,
}

/// What never changes about one direction's loans. By default there are none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Terms {
    /// The bytes of the pool that the two ends have agreed on.
    pub(crate) pool_len: usize,
    pub(crate) paging: Paging,
    /// The receiver has no budget, so its loan window is the whole pool from the start.
    pub(crate) is_unlimited: bool,
    /// A message can go to the peer's pool from where it lies, without passing through ours.
    pub(crate) streams: bool,
    /// The bytes that may have to be in flight to keep the path full.
    pub(crate) path_len: usize,
    /// If a loan may arrive after its record: how many may have yet to.
    pub(crate) most_unfetched: Option<usize>,
}

/// A loan that is about to be named in a record.
pub(crate) struct Outgoing<'a> {
    pub(crate) memory: &'a Arc<Memory>,
    pub(crate) statuses: &'a LoanStatuses,
    pub(crate) offset: usize,
    /// The carrier completes it.
    pub(crate) frame: LoanFrame,
    /// Its bytes were streamed, and are not in `memory`.
    pub(crate) is_streamed: bool,
}

/// The [`LoanStatus`] of each loan that was sent, by its first granule. The peer decides them.
#[derive(Clone)]
pub(crate) struct LoanStatuses(pub(crate) Arc<dyn AsRef<[AtomicU8]> + Send + Sync>);

impl LoanStatuses {
    pub(crate) fn on_heap() -> Self {
        Self(Arc::new([const { AtomicU8::new(0) }; GRANULES]))
    }

    pub(crate) fn get(&self, first: usize) -> LoanStatus {
        // Acquires the receiver's reads of the loan, which `set` publishes.
        LoanStatus::from_bits((*self.0).as_ref()[first].load(Acquire))
    }

    pub(crate) fn set(&self, first: usize, status: LoanStatus) {
        (*self.0).as_ref()[first].store(status as u8, Release);
    }

    /// Like `set`, unless the loan has come further already.
    pub(super) fn raise(&self, first: usize, status: LoanStatus) {
        let raised = |bits| (LoanStatus::from_bits(bits) < status).then_some(status as u8);
        let _ = (*self.0).as_ref()[first].fetch_update(Release, Relaxed, raised);
    }
}
