//! What other tasks leave for the queue's next drain.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::sync::Notify;
use verbstream_cq::Signal;

use super::budget::{Budget, Need};
use crate::recv::FanInQueue;
use crate::{Connection, Error, PeerId, lock};

#[derive(Debug, Default)]
pub(super) struct Mailbox {
    /// Members to look at. A stale index costs only a look.
    pub(super) woken: Vec<usize>,
    pub(super) joining: Vec<Connection>,
    pub(super) dismissed: Vec<PeerId>,
    /// `link_timeout` has passed with peers waiting for the budget.
    pub(super) audit_due: bool,
    /// No more peers will come.
    pub(super) failure: Option<Error>,
}

#[derive(Debug)]
pub(super) struct FanInShared {
    pub(super) budget: Budget,
    /// Wakes whoever sleeps on the queue.
    pub(super) signal: Signal,
    /// Wakes the queue's task.
    pub(super) attention: Notify,
    news: Mutex<Mailbox>,
    /// Spares a drain the lock. Relaxed: the lock orders the news, and the signal the flag.
    has_news: AtomicBool,
}

impl FanInShared {
    pub(super) fn new(budget: Budget) -> Self {
        Self {
            budget,
            signal: Signal::new(),
            attention: Notify::new(),
            news: Mutex::default(),
            has_news: AtomicBool::new(false),
        }
    }

    pub(super) fn tell(&self, add: impl FnOnce(&mut Mailbox)) {
        let mut news = lock(&self.news);
        add(&mut news);
        self.has_news.store(true, Relaxed);
        drop(news);
        self.signal.notify();
    }

    /// For news that must not wait for a receive call.
    pub(super) fn tell_task(&self, add: impl FnOnce(&mut Mailbox)) {
        self.tell(add);
        self.attention.notify_one();
    }

    /// Exchanges the news, if there is any, for `empty`, whose allocations are used again.
    #[inline]
    pub(super) fn take(&self, empty: &mut Mailbox) -> bool {
        let any = self.has_news.load(Relaxed);
        if any {
            let mut news = lock(&self.news);
            self.has_news.store(false, Relaxed);
            std::mem::swap(&mut *news, empty);
        }
        any
    }
}

impl FanInQueue for FanInShared {
    fn mark_ready(&self, index: usize, urgent: bool) {
        self.tell(|news| news.woken.push(index));
        if urgent {
            self.attention.notify_one();
        }
    }

    fn charge(&self, peer: PeerId, unread: usize, unfinished: usize) {
        self.budget.settle(peer, Need { unread, unfinished });
    }
}
