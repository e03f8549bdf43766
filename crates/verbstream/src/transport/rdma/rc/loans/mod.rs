//! Loans over verbs: the receiver's device reads each into the same place of a pool of its own.

mod fetcher;
mod lender;

use verbstream_proto::Link;
use verbstream_verbs::raw::SendQueue;
use verbstream_verbs::{MemoryRegion, ProtectionDomain, WorkCompletion};

use self::fetcher::Fetcher;
pub(super) use self::fetcher::register_landing;
use self::lender::Lender;
use crate::error::Result;
use crate::link::PeerLoans;

/// The slots of the send queue that loans take from messages.
pub(super) const SLOTS: usize = fetcher::MAX_READS + lender::MAX_STEPS;

pub(super) struct Loans {
    pub(super) lender: Lender,
    pub(super) fetcher: Fetcher,
}

impl Loans {
    pub(super) fn new(
        domain: &ProtectionDomain,
        peer: PeerLoans,
        landing: Option<MemoryRegion>,
    ) -> Self {
        Self { lender: Lender::default(), fetcher: Fetcher::new(domain.clone(), peer, landing) }
    }

    /// Whether `completion` is of one of their requests.
    #[inline]
    pub(super) fn owns(completion: &WorkCompletion) -> bool {
        matches!(completion.id(), fetcher::READ_ID | lender::STEP_ID)
    }

    pub(super) fn complete(&mut self, completion: &WorkCompletion) {
        match completion.id() {
            fetcher::READ_ID => self.fetcher.complete_read(),
            _ => self.lender.complete_step(),
        }
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.lender.is_busy() || self.fetcher.is_busy()
    }

    /// Posts all that may go now, and holds back the packets that must follow a bind.
    #[inline]
    pub(super) fn post(&mut self, sends: &mut SendQueue, link: &mut Link) -> Result<()> {
        self.lender.post(sends, link)?;
        self.fetcher.post(sends)
    }
}
