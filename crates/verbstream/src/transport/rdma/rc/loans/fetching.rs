//! Both directions of a connection whose loans are fetched.

use verbstream_proto::Link;
use verbstream_verbs::WorkCompletion;
use verbstream_verbs::raw::SendQueue;

use super::fetcher::{self, Fetcher};
use super::lender::{self, Lender};
use crate::error::Result;
use crate::link::PeerLoans;
use crate::transport::rdma::requests::{LOAN_READ, LOAN_STEP};

pub(crate) struct Fetching {
    pub(crate) lender: Lender,
    pub(crate) fetcher: Fetcher,
}

impl Fetching {
    /// The slots of the send queue that it takes from messages.
    pub(crate) const SLOTS: usize = fetcher::MAX_READS + lender::MAX_STEPS;

    pub(crate) fn new(peer: PeerLoans) -> Self {
        Self { lender: Lender::default(), fetcher: Fetcher::new(peer) }
    }

    /// Whether `completion` is of one of its requests.
    #[inline]
    pub(crate) fn owns(completion: &WorkCompletion) -> bool {
        matches!(completion.id(), LOAN_READ | LOAN_STEP)
    }

    pub(crate) fn complete(&mut self, completion: &WorkCompletion) {
        match completion.id() {
            LOAN_READ => self.fetcher.complete_read(),
            _ => self.lender.complete_step(),
        }
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.lender.is_busy() || self.fetcher.is_busy()
    }

    /// Posts all that may go now, and holds back the packets that must follow a bind.
    #[inline]
    pub(crate) fn post(&mut self, sends: &mut SendQueue, link: &mut Link) -> Result<()> {
        self.lender.post(sends, link)?;
        self.fetcher.post(sends)
    }
}
