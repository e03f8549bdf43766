//! One peer, as both the queue's source and the program's handles see it.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use super::events::PeerStats;
use crate::driver::Lifecycle;
use crate::recv::Replies;
use crate::send::Direction;
use crate::{Error, PeerInfo};

/// The program has paused it.
const PAUSED: u8 = 1;
/// It was asked for its end mark, which ends that pause.
const DISCONNECTED: u8 = 1 << 1;
/// No more is taken from it, which ends every pause.
const DISMISSED: u8 = 1 << 2;
const ABORTED: u8 = 1 << 3;
/// Its direction has ended, and all of its messages were read.
const LEFT: u8 = 1 << 4;

#[derive(Debug)]
pub(crate) struct Membership {
    pub(crate) info: PeerInfo,
    pub(crate) direction: Direction,
    pub(crate) replies: Weak<Replies>,
    pub(crate) lifecycle: Arc<Lifecycle>,
    /// A feed notes then what it still owes this peer.
    pub(crate) on_disconnect: OnceLock<Waker>,
    /// Relaxed: the queue's mailbox follows each change that the source must see.
    flags: AtomicU8,
    /// Running totals, which only the source writes. Relaxed: they are only counts.
    messages: AtomicU64,
    bytes: AtomicU64,
}

impl Membership {
    pub(crate) fn new(
        info: PeerInfo,
        replies: &Arc<Replies>,
        lifecycle: Arc<Lifecycle>,
    ) -> Arc<Self> {
        let (direction, replies) = (replies.sender.direction(), Arc::downgrade(replies));
        let (on_disconnect, flags, messages, bytes) = Default::default();
        Arc::new(Self {
            info,
            direction,
            replies,
            lifecycle,
            on_disconnect,
            flags,
            messages,
            bytes,
        })
    }

    fn has(&self, flags: u8) -> bool {
        self.flags.load(Relaxed) & flags != 0
    }

    /// Returns whether none of them was set.
    fn set(&self, flags: u8) -> bool {
        let before = self.flags.fetch_or(flags, Relaxed);
        self.lifecycle.announce();
        before & flags == 0
    }

    pub(crate) fn pause(&self) {
        self.set(PAUSED);
    }

    pub(crate) fn resume(&self) {
        self.flags.fetch_and(!PAUSED, Relaxed);
        self.lifecycle.announce();
    }

    /// Whether its messages are held back, for the program or until its answers have left.
    pub(crate) fn is_paused(&self) -> bool {
        self.is_owed_answers() || (self.has(PAUSED) && !self.has(DISCONNECTED | DISMISSED))
    }

    pub(crate) fn is_owed_answers(&self) -> bool {
        self.direction.has_backlog() && !self.is_dismissed()
    }

    /// Asks for its end mark. Returns whether that is the first time.
    pub(crate) fn disconnect(&self) -> bool {
        let is_first = !self.is_dismissed() && self.set(DISCONNECTED);
        if is_first && !self.direction.stop_peer() {
            self.set(DISMISSED);
        }
        self.on_disconnect.get().filter(|_| is_first).inspect(|waker| waker.wake_by_ref());
        is_first
    }

    pub(crate) fn abort(&self, reason: Option<&str>) {
        self.set(DISMISSED | ABORTED);
        self.direction.abort(reason);
    }

    /// Aborts it, and has its event give `error`.
    pub(crate) fn evict(&self, reason: &str, error: Error) {
        let replies = self.replies.upgrade();
        replies.iter().for_each(|replies| _ = replies.eviction.set(error.clone()));
        self.abort(Some(reason));
    }

    /// Whether the program has disconnected or aborted it.
    pub(crate) fn is_unwanted(&self) -> bool {
        self.has(DISCONNECTED | DISMISSED)
    }

    pub(crate) fn is_dismissed(&self) -> bool {
        self.has(DISMISSED)
    }

    /// Whether our end mark may say that we have finished, if its own direction `has_finished`.
    pub(crate) fn may_finish(&self, has_finished: bool) -> bool {
        (has_finished || self.has(DISCONNECTED)) && !self.has(ABORTED)
    }

    pub(crate) fn leave(&self) {
        self.flags.fetch_or(LEFT, Relaxed);
    }

    pub(crate) fn has_left(&self) -> bool {
        self.has(LEFT)
    }

    pub(crate) fn is_present(&self) -> bool {
        !(self.has(LEFT | DISMISSED) && self.direction.has_ended())
    }

    #[inline]
    pub(crate) fn count_received(&self, messages: usize, bytes: usize) {
        self.messages.store(self.messages.load(Relaxed) + messages as u64, Relaxed);
        self.bytes.store(self.bytes.load(Relaxed) + bytes as u64, Relaxed);
    }

    pub(crate) fn stats(&self) -> PeerStats {
        let (messages, bytes) = (self.messages.load(Relaxed), self.bytes.load(Relaxed));
        PeerStats { messages, bytes, paused: self.is_paused(), sent: self.direction.stats() }
    }
}
