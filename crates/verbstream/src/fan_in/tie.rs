//! What a connection's own tasks know of the queue that it has joined, if any.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Wake;

use super::PeerId;
use super::budget::Need;
use super::news::Common;

#[derive(Debug)]
struct Joined {
    peer: PeerId,
    index: usize,
    common: Arc<Common>,
}

/// As a waker, it has the queue look at this peer.
#[derive(Debug, Default)]
pub(crate) struct Tie {
    joined: OnceLock<Joined>,
    /// A large message waits for the budget. Relaxed: a wake-up follows each change to `false`.
    blocked: AtomicBool,
    /// Pieces that have come. Relaxed: it only shows progress.
    pieces: AtomicU64,
}

impl Tie {
    pub(super) fn join(&self, peer: PeerId, index: usize, common: Arc<Common>) {
        self.joined.get_or_init(|| Joined { peer, index, common });
    }

    #[inline]
    pub(crate) fn peer(&self) -> Option<PeerId> {
        self.joined.get().map(|joined| joined.peer)
    }

    /// Has the queue look at this peer soon, even if nobody is receiving.
    pub(crate) fn alert(&self) {
        if let Some(Joined { index, common, .. }) = self.joined.get() {
            common.tell_task(|news| news.woken.push(*index));
        }
    }

    /// Reports the bytes of the large messages that are `unread`, and of those that are begun.
    pub(crate) fn charge(&self, unread: usize, unfinished: usize) {
        if let Some(Joined { peer, common, .. }) = self.joined.get() {
            common.budget.settle(*peer, Need { unread, unfinished });
        }
    }

    /// Whether the transport must take in no more for now.
    #[inline]
    pub(crate) fn is_blocked(&self) -> bool {
        self.blocked.load(Relaxed)
    }

    /// The queue hears of either change: it may have to resume the peer, or to stop waiting for it.
    pub(super) fn set_blocked(&self, blocked: bool) {
        if self.blocked.swap(blocked, Relaxed) != blocked {
            self.alert();
        }
    }

    pub(crate) fn count_piece(&self) {
        self.pieces.fetch_add(1, Relaxed);
    }

    pub(super) fn pieces(&self) -> u64 {
        self.pieces.load(Relaxed)
    }
}

impl Wake for Tie {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if let Some(Joined { index, common, .. }) = self.joined.get() {
            common.tell(|news| news.woken.push(*index));
        }
    }
}
