//! The user's view of a queue's peers.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use super::mailbox::FanInShared;
use crate::{Addr, Error, PeerId, RecvQueue, SendQueue, lock};

/// Unread events that are kept, beyond a join and a leave for each of `max_peers`.
const SPARE_EVENTS: usize = 1024;

/// A change in a queue's peers.
///
/// Each peer has one `Joined`, queued before its first message, and then one `Left` or `Failed`,
/// queued once the batch with its last message has gone back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PeerEvent {
    /// A peer has connected.
    #[non_exhaustive]
    Joined {
        /// Who.
        peer: PeerId,
        /// Its address, over `rdma://`.
        addr: Option<Addr>,
    },
    /// A peer has sent its end mark, or was [disconnected](Peers::disconnect).
    #[non_exhaustive]
    Left {
        /// Who.
        peer: PeerId,
    },
    /// A peer has died or broken the protocol, or its link has failed.
    #[non_exhaustive]
    Failed {
        /// Who.
        peer: PeerId,
        /// Why.
        error: Error,
    },
    /// This end could not take a peer, such as for want of a place or of locked memory.
    #[non_exhaustive]
    Refused {
        /// Why.
        error: Error,
    },
    /// Events were read too slowly, and the oldest were dropped.
    #[non_exhaustive]
    Missed {
        /// How many.
        events: u64,
    },
}

#[derive(Debug, Default)]
struct Roster {
    senders: HashMap<PeerId, SendQueue>,
    events: VecDeque<PeerEvent>,
    missed: u64,
    closed: bool,
}

#[derive(Debug)]
struct Inner {
    roster: Mutex<Roster>,
    changed: Notify,
    max_events: usize,
    shared: Arc<FanInShared>,
}

/// The peers of a queue that [`Listener::into_recv_queue`](crate::Listener::into_recv_queue) made.
///
/// ```
/// use verbstream::{Connection, Listener, PeerEvent};
///
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// let rx = Listener::bind("shm://lobby").await?.into_recv_queue();
/// let peers = rx.peers().unwrap();
/// # let (mut client, _tx) = Connection::connect("shm://lobby").await?.into_split();
/// if let Some(PeerEvent::Joined { peer, .. }) = peers.next_event().await {
///     if let Some(tx) = peers.sender(peer) {
///         tx.send(b"welcome").await?;
///     }
/// }
/// # assert_eq!(client.recv().await?.unwrap(), "welcome");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Peers(Arc<Inner>);

impl Peers {
    /// Waits for the oldest event. `None` follows the last, once the queue has failed or is dropped.
    ///
    /// Clones share the events, and each event goes to one of them. Nobody has to read them: the
    /// queue keeps the newest 1,024, and two more for each of `max_peers`.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub async fn next_event(&self) -> Option<PeerEvent> {
        tokio::task::coop::consume_budget().await;
        loop {
            let changed = self.0.changed.notified();
            let closed = self.is_closed();
            match self.try_next_event() {
                None if !closed => changed.await,
                event => return event,
            }
        }
    }

    /// [`next_event`](Self::next_event) without waiting.
    pub fn try_next_event(&self) -> Option<PeerEvent> {
        let mut roster = lock(&self.0.roster);
        match std::mem::take(&mut roster.missed) {
            0 => roster.events.pop_front(),
            events => Some(PeerEvent::Missed { events }),
        }
    }

    /// The way to a peer that has not left. While it is kept, the peer sees no end mark.
    pub fn sender(&self, peer: PeerId) -> Option<SendQueue> {
        lock(&self.0.roster).senders.get(&peer).cloned()
    }

    /// The peers that have joined and not left, oldest first.
    pub fn ids(&self) -> Vec<PeerId> {
        let mut ids: Vec<_> = lock(&self.0.roster).senders.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    /// How many peers have joined and not left.
    pub fn count(&self) -> usize {
        lock(&self.0.roster).senders.len()
    }

    /// Ends both directions to a peer, and says whether it was there.
    ///
    /// Its messages in the pre-fetch buffer are still delivered, and then its sends fail. What was
    /// sent to it leaves within [`Config::close_timeout`](crate::Config::close_timeout), or is lost.
    pub fn disconnect(&self, peer: PeerId) -> bool {
        let Some(sender) = lock(&self.0.roster).senders.remove(&peer) else { return false };
        self.0.shared.tell_task(|news| news.dismissed.push(peer));
        sender.close();
        true
    }

    pub(super) fn new(max_peers: usize, shared: Arc<FanInShared>) -> Self {
        let max_events = 2 * max_peers + SPARE_EVENTS;
        Self(Arc::new(Inner {
            roster: Mutex::default(),
            changed: Notify::new(),
            max_events,
            shared,
        }))
    }

    pub(super) fn add(&self, peer: PeerId, addr: Option<Addr>, sender: SendQueue) {
        lock(&self.0.roster).senders.insert(peer, sender);
        self.report(PeerEvent::Joined { peer, addr });
    }

    pub(super) fn remove(&self, peer: PeerId, fault: Option<Error>) {
        let _sender = lock(&self.0.roster).senders.remove(&peer);
        self.report(
            fault.map_or(PeerEvent::Left { peer }, |error| PeerEvent::Failed { peer, error }),
        );
    }

    pub(super) fn report(&self, event: PeerEvent) {
        tracing::debug!(?event, "peers changed");
        let mut roster = lock(&self.0.roster);
        if roster.events.len() == self.0.max_events {
            roster.events.pop_front();
            roster.missed += 1;
        }
        roster.events.push_back(event);
        drop(roster);
        self.0.changed.notify_waiters();
    }

    pub(super) fn close(&self) {
        lock(&self.0.roster).closed = true;
        self.0.changed.notify_waiters();
        self.0.shared.attention.notify_one();
    }

    pub(super) fn is_closed(&self) -> bool {
        lock(&self.0.roster).closed
    }
}

impl fmt::Debug for Peers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peers").field("count", &self.count()).finish_non_exhaustive()
    }
}

impl RecvQueue {
    /// The peers and their events, if [`into_recv_queue`](crate::Listener::into_recv_queue) made
    /// this queue.
    pub fn peers(&self) -> Option<Peers> {
        self.extension.as_ref()?.downcast_ref().cloned()
    }
}
