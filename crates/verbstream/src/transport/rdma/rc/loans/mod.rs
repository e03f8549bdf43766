//! Loans over verbs. The receiver's device reads each into the same place in a pool of its own.
//!
//! So no peer can write to a pool, and a memory window lets it read only what was sent to it. Where a
//! device lacks sound windows or reads, large messages go in pieces.

mod fetcher;
mod windows;

use verbstream_proto::Link;
use verbstream_verbs::raw::SendQueue;
use verbstream_verbs::{CmId, ProtectionDomain, Transport, WorkCompletion};

use self::fetcher::Fetcher;
pub(super) use self::windows::{LoanWindows, MAX_UNFETCHED};
use crate::error::Result;
use crate::link::PeerLoans;
use crate::transport::rdma::requests::{LOAN_READ, LOAN_STEP};

/// Whether this end could fetch loans and have its own fetched. It blocks.
pub(super) fn can_fetch(domain: &ProtectionDomain, id: &CmId) -> verbstream_verbs::Result<bool> {
    let (limits, (initiator, responder)) = (domain.device().limits()?, id.max_read_depths()?);
    // On iWARP the answer to a read is a write, so fetching would close no pool.
    Ok(domain.device().transport() != Transport::Iwarp
        && initiator.min(responder) > 0
        && !(limits.repeats_binds || limits.cuts_reads_short)
        && domain.has_windows()?)
}

/// Both directions of a connection.
pub(super) struct Loans {
    pub(super) windows: LoanWindows,
    pub(super) fetcher: Fetcher,
}

impl Loans {
    /// The slots of the send queue that it takes from messages.
    pub(super) const SLOTS: usize = fetcher::MAX_READS + windows::MAX_STEPS;

    pub(super) fn new(peer: PeerLoans) -> Box<Self> {
        Box::new(Self { windows: LoanWindows::default(), fetcher: Fetcher::new(peer) })
    }

    /// Whether `completion` is of one of its requests.
    #[inline]
    pub(super) fn owns(completion: &WorkCompletion) -> bool {
        matches!(completion.id(), LOAN_READ | LOAN_STEP)
    }

    pub(super) fn complete(&mut self, completion: &WorkCompletion) {
        match completion.id() {
            LOAN_READ => self.fetcher.complete_read(),
            _ => self.windows.complete_step(),
        }
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.windows.is_busy() || self.fetcher.is_busy()
    }

    /// Posts all that may go now, and holds back the packets that must follow a bind.
    #[inline]
    pub(super) fn post(&mut self, sends: &mut SendQueue, link: &mut Link) -> Result<()> {
        self.windows.post(sends, link)?;
        self.fetcher.post(sends)
    }
}
