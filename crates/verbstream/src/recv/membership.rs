//! What a connection's own tasks know of the fan-in queue that it has joined, if any.

use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Wake;

use super::peer::PeerId;
use crate::Error;

/// How soon a fan-in queue must look at a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    NextDrain,
    /// Even if nobody is receiving.
    Soon,
    /// That, and before any call counts or hands over a message.
    BeforeNextCall,
}

/// The bytes of one peer's large messages.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LargeBytes {
    pub(crate) unread: usize,
    /// What has come of the messages that are begun.
    pub(crate) unfinished: usize,
    /// What has come of the one with the most, and its context and id.
    pub(crate) largest: usize,
    pub(crate) largest_id: (usize, u32),
}

/// Why a peer's messages are held back.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Pause {
    Asked = 1,
    /// Answers to it wait for room.
    Replies = 2,
}

/// It was asked for its end mark, which ends a pause that the program asked for.
const DISCONNECTED: u8 = 4;
/// No more is taken from it, which ends every pause.
const DISMISSED: u8 = 8;

/// A fan-in queue, as its members see it.
pub(crate) trait FanInQueue: Debug + Send + Sync {
    /// Has the queue look at member `index`.
    fn mark_ready(&self, index: usize, notice: Notice);

    fn charge(&self, peer: PeerId, bytes: LargeBytes);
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
    /// `Pause` bits and `DISMISSED`. Relaxed: the queue's mailbox follows each change.
    requests: AtomicU8,
    /// Why it was dismissed, unless the program did that.
    eviction: OnceLock<Error>,
    /// Running totals, with one writer at a time. Relaxed: they are only counts.
    piece_bytes: AtomicU64,
    messages: AtomicU64,
    bytes: AtomicU64,
}

impl Membership {
    pub(crate) fn join(&self, peer: PeerId, index: usize, queue: Arc<dyn FanInQueue>) {
        self.joined.get_or_init(|| Joined { peer, index, queue });
    }

    #[inline]
    pub(crate) fn peer(&self) -> Option<PeerId> {
        self.joined.get().map(|joined| joined.peer)
    }

    fn mark_ready(&self, notice: Notice) {
        self.joined.get().inspect(|joined| joined.queue.mark_ready(joined.index, notice));
    }

    /// Has the queue look at this peer soon, even if nobody is receiving.
    pub(crate) fn alert(&self) {
        self.mark_ready(Notice::Soon);
    }

    pub(super) fn charge(&self, bytes: LargeBytes) {
        self.joined.get().inspect(|joined| joined.queue.charge(joined.peer, bytes));
    }

    pub(crate) fn set_pause(&self, pause: Pause, on: bool) {
        match on {
            true => self.requests.fetch_or(pause as u8, Relaxed),
            false => self.requests.fetch_and(!(pause as u8), Relaxed),
        };
        self.mark_ready(Notice::BeforeNextCall);
    }

    #[inline]
    pub(crate) fn has_pause(&self, pause: Pause) -> bool {
        self.requests.load(Relaxed) & pause as u8 != 0
    }

    pub(crate) fn is_paused(&self) -> bool {
        match self.requests.load(Relaxed) {
            pauses @ ..DISCONNECTED => pauses != 0,
            ..DISMISSED => self.has_pause(Pause::Replies),
            _ => false,
        }
    }

    /// Returns whether that is news.
    pub(crate) fn disconnect(&self) -> bool {
        let before = self.requests.fetch_or(DISCONNECTED, Relaxed);
        self.mark_ready(Notice::BeforeNextCall);
        before < DISCONNECTED
    }

    pub(crate) fn is_disconnected(&self) -> bool {
        self.requests.load(Relaxed) & DISCONNECTED != 0
    }

    /// Dismisses it, and has its event say why.
    pub(crate) fn evict(&self, error: Error) {
        self.eviction.get_or_init(|| error.into_fatal());
        self.dismiss();
    }

    pub(crate) fn eviction(&self) -> Option<Error> {
        self.eviction.get().cloned()
    }

    pub(crate) fn dismiss(&self) {
        self.requests.fetch_or(DISMISSED, Relaxed);
        self.mark_ready(Notice::BeforeNextCall);
    }

    pub(crate) fn is_dismissed(&self) -> bool {
        self.requests.load(Relaxed) & DISMISSED != 0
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

    /// Like `set_blocked`, for a peer that the queue no longer drains.
    pub(crate) fn block_for_good(&self) {
        self.blocked.store(true, Relaxed);
    }

    pub(super) fn count_piece(&self, bytes: usize) {
        self.piece_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn piece_bytes(&self) -> u64 {
        self.piece_bytes.load(Relaxed)
    }

    #[inline]
    pub(crate) fn count_received(&self, messages: usize, bytes: usize) {
        self.messages.store(self.messages.load(Relaxed) + messages as u64, Relaxed);
        self.bytes.store(self.bytes.load(Relaxed) + bytes as u64, Relaxed);
    }

    /// The messages and the bytes that the queue has drained.
    pub(crate) fn received(&self) -> (u64, u64) {
        (self.messages.load(Relaxed), self.bytes.load(Relaxed))
    }
}

impl Wake for Membership {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.mark_ready(Notice::NextDrain);
    }
}
