//! The peer's loans on a link, and the news of them that waits to be sent.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use verbstream_proto::Session;

use crate::bulk::{Account, News, Paging, PeerPool};
use crate::driver::{Lifecycle, lock};

/// A message may be dropped on any thread, and under the link's lock, so its news waits here.
struct Newsletter {
    news: Mutex<Vec<News>>,
    /// Relaxed: the lock orders the news, and the driver's wake-up orders the flag.
    is_due: AtomicBool,
    lifecycle: Arc<Lifecycle>,
}

impl Newsletter {
    fn add(&self, item: News) {
        let mut news = lock(&self.news);
        news.push(item);
        if !self.is_due.swap(true, Relaxed) {
            self.lifecycle.wake();
        }
    }
}

/// What a link and its fabric need to land the peer's loans.
#[derive(Clone)]
pub(crate) struct PeerLoans {
    pub(crate) pool: Arc<PeerPool>,
    newsletter: Arc<Newsletter>,
}

impl PeerLoans {
    /// `None` if the two ends have agreed on no pool.
    pub(crate) fn new(pool_len: usize, paging: Paging, account: &Arc<Account>) -> Option<Self> {
        let lifecycle = account.lifecycle.clone();
        let newsletter =
            Arc::new(Newsletter { news: Mutex::default(), is_due: false.into(), lifecycle });
        let letter = newsletter.clone();
        let pool = || PeerPool::new(pool_len, paging, account, move |news| letter.add(news));
        (pool_len > 0).then(|| Self { pool: pool(), newsletter })
    }

    pub(crate) fn tell(&self, news: News) {
        self.newsletter.add(news);
    }

    #[inline]
    pub(super) fn pass_news_to(&self, session: &mut Session) {
        if self.newsletter.is_due.load(Relaxed) {
            let mut news = lock(&self.newsletter.news);
            self.newsletter.is_due.store(false, Relaxed);
            news.drain(..).for_each(|news| match news {
                News::Loan(report) => session.report_loan(report),
                News::Window(message) => session.say_of_pool(message),
            });
        }
    }
}
