//! What a connection's own tasks know of the fan-in queue that it has joined, if any.

use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Wake;

use super::peer::PeerId;

/// A fan-in queue, as its members see it.
pub(crate) trait FanInQueue: Debug + Send + Sync {
    /// Has the next drain look at member `index`. If it is `urgent`, that drain comes soon even if
    /// nobody is receiving.
    fn mark_ready(&self, index: usize, urgent: bool);

    /// Reports the bytes of the large messages of `peer` that are whole, and of those that are begun.
    fn charge(&self, peer: PeerId, unread: usize, unfinished: usize);
}

#[derive(Debug)]
struct Joined {
    peer: PeerId,
    index: usize,
    queue: Arc<dyn FanInQueue>,
}

/// Links a connection to its fan-in queue. As a waker, it marks that peer as ready.
#[derive(Debug, Default)]
pub(crate) struct Membership {
    joined: OnceLock<Joined>,
    /// A large message waits for the budget. Relaxed: a wake-up follows each change to `false`.
    blocked: AtomicBool,
    /// Pieces that have come. Relaxed: it only shows progress.
    pieces: AtomicU64,
}

impl Membership {
    pub(crate) fn join(&self, peer: PeerId, index: usize, queue: Arc<dyn FanInQueue>) {
        self.joined.get_or_init(|| Joined { peer, index, queue });
    }

    #[inline]
    pub(crate) fn peer(&self) -> Option<PeerId> {
        self.joined.get().map(|joined| joined.peer)
    }

    /// Has the queue look at this peer soon, even if nobody is receiving.
    pub(crate) fn alert(&self) {
        self.joined.get().inspect(|joined| joined.queue.mark_ready(joined.index, true));
    }

    /// See [`FanInQueue::charge`].
    pub(super) fn charge(&self, unread: usize, unfinished: usize) {
        self.joined.get().inspect(|joined| joined.queue.charge(joined.peer, unread, unfinished));
    }

    /// Whether the transport must take in no more for now.
    #[inline]
    pub(crate) fn is_blocked(&self) -> bool {
        self.blocked.load(Relaxed)
    }

    /// The queue hears of either change: it may have to resume the peer, or to stop waiting for it.
    pub(crate) fn set_blocked(&self, blocked: bool) {
        if self.blocked.swap(blocked, Relaxed) != blocked {
            self.alert();
        }
    }

    pub(super) fn count_piece(&self) {
        self.pieces.fetch_add(1, Relaxed);
    }

    pub(crate) fn pieces(&self) -> u64 {
        self.pieces.load(Relaxed)
    }
}

impl Wake for Membership {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.joined.get().inspect(|joined| joined.queue.mark_ready(joined.index, false));
    }
}
