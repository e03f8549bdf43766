//! The peer's loans on a link, and the news of them that waits to be sent.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use verbstream_proto::{LoanStatus, Session};

use crate::driver::{Lifecycle, lock};
use crate::recv::PeerPool;

/// A message may be dropped on any thread, and under the link's lock, so its news waits here.
pub(crate) struct LoanNews {
    news: Mutex<Vec<(usize, LoanStatus)>>,
    /// Relaxed: the lock orders the news, and the driver's wake-up orders the flag.
    is_due: AtomicBool,
    lifecycle: Arc<Lifecycle>,
}

impl LoanNews {
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.is_due.load(Relaxed)
    }

    pub(super) fn pass_to(&self, session: &mut Session) {
        let mut news = lock(&self.news);
        self.is_due.store(false, Relaxed);
        news.drain(..).for_each(|(first, status)| session.report_loan(first, status));
    }

    pub(crate) fn report(&self, first: usize, status: LoanStatus) {
        let mut news = lock(&self.news);
        news.push((first, status));
        if !self.is_due.swap(true, Relaxed) {
            self.lifecycle.wake();
        }
    }
}

/// What a fabric needs to land the peer's loans.
#[derive(Clone)]
pub(crate) struct PeerLoans {
    pub(crate) pool: Arc<PeerPool>,
    /// The bytes of each direction's pool.
    pub(crate) pool_len: usize,
    pub(crate) news: Arc<LoanNews>,
}

impl PeerLoans {
    pub(super) fn new(pool_len: usize, lifecycle: Arc<Lifecycle>) -> Self {
        let news = Arc::new(LoanNews { news: Mutex::default(), is_due: false.into(), lifecycle });
        let reporter = news.clone();
        Self {
            pool: PeerPool::new(move |first, status| reporter.report(first, status)),
            pool_len,
            news,
        }
    }
}
