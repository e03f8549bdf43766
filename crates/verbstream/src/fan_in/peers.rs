//! The user's view of a queue's peers.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::Notify;

use super::mailbox::FanInShared;
use crate::listener::{Admission, Closer, ListenGuard};
use crate::recv::{Membership, Pause};
use crate::send::Outbox;
use crate::{Addr, Connection, Error, PeerId, PeerInfo, RecvQueue, SendQueue, SendStats, lock};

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
    /// A peer has sent its end mark, or was [disconnected](Peers::disconnect) or [aborted](Peers::abort).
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

/// Running totals of one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerStats {
    /// Its messages that have reached the pre-fetch buffer, whether or not they were read.
    pub messages: u64,
    /// Their payload bytes.
    pub bytes: u64,
    /// Whether it is paused, by [`Peers::pause`] or until its [replies](crate::Message::reply) leave.
    pub paused: bool,
    /// What was sent to it.
    pub sent: SendStats,
}

/// One peer, as the user's calls reach it.
#[derive(Clone)]
struct PeerHandle {
    sender: SendQueue,
    membership: Arc<Membership>,
    info: PeerInfo,
}

#[derive(Default)]
struct Roster {
    peers: HashMap<PeerId, PeerHandle>,
    /// Peers that connected before the listener became a queue, and so have no place.
    early: Vec<Weak<Outbox>>,
    stopped_accepting: bool,
    events: VecDeque<PeerEvent>,
    missed: u64,
    closed: bool,
}

struct PeersState {
    closer: Closer,
    admission: Arc<Admission>,
    max_peers: usize,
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
pub struct Peers(Arc<PeersState>);

impl Peers {
    /// Waits for the oldest event. `None` follows the last, once the queue has stopped or is dropped.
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
        self.find(peer).map(|handle| handle.sender)
    }

    /// The peers that have joined and not left, oldest first.
    pub fn ids(&self) -> Vec<PeerId> {
        let mut ids: Vec<_> = lock(&self.0.roster).peers.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    /// How many peers have joined and not left.
    pub fn count(&self) -> usize {
        lock(&self.0.roster).peers.len()
    }

    /// Ends both directions to a peer, and says whether it was there.
    ///
    /// Its messages in the pre-fetch buffer are still delivered, and then its sends fail. What was
    /// sent to it, [replies](crate::Message::reply) included, leaves within
    /// [`Config::close_timeout`](crate::Config::close_timeout), or that peer gets an error.
    pub fn disconnect(&self, peer: PeerId) -> bool {
        self.dismiss(peer, |handle| handle.sender.close())
    }

    /// Like [`disconnect`](Self::disconnect), but as with [`SendQueue::abort`], that peer gets an
    /// error and no end mark.
    pub fn abort(&self, peer: PeerId) -> bool {
        self.dismiss(peer, |handle| handle.sender.abort())
    }

    /// Has later calls neither give nor count a peer's messages, so that its sends back up. Nothing
    /// is lost. Says whether the peer was there.
    pub fn pause(&self, peer: PeerId) -> bool {
        self.find(peer).map(|handle| handle.membership.set_pause(Pause::Asked, true)).is_some()
    }

    /// Ends a [`pause`](Self::pause), and says whether the peer was there.
    pub fn resume(&self, peer: PeerId) -> bool {
        self.find(peer).map(|handle| handle.membership.set_pause(Pause::Asked, false)).is_some()
    }

    /// Closes the listener. A peer whose `connect` has returned stays, and the queue gives `None`
    /// once the last has left and was read. Await [`closed`](Self::closed) before the process exits.
    pub fn stop_accepting(&self) {
        lock(&self.0.roster).stopped_accepting = true;
        self.0.closer.close();
    }

    /// Waits until the queue has ended or is dropped, and its connections are over.
    ///
    /// When the queue gives `None`, the last answers and end marks may still be on their way, for up
    /// to [`Config::close_timeout`](crate::Config::close_timeout). A [`sender`](Self::sender) or an
    /// owned message that is kept holds its connection open, and so holds this up.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub async fn closed(&self) {
        loop {
            let changed = self.0.changed.notified();
            if self.is_closed() {
                break;
            }
            changed.await;
        }
        self.0.admission.all_free(self.0.max_peers).await;
        let early = Vec::from_iter(lock(&self.0.roster).early.iter().filter_map(Weak::upgrade));
        for outbox in early {
            // It returns once the end mark is acknowledged, or can no longer be.
            let _ = outbox.wait_until(|| false).await;
        }
    }

    /// Who a peer is, if it has not left.
    pub fn info(&self, peer: PeerId) -> Option<PeerInfo> {
        self.find(peer).map(|handle| handle.info)
    }

    /// The running totals of a peer that has not left.
    pub fn stats(&self, peer: PeerId) -> Option<PeerStats> {
        let PeerHandle { sender, membership, .. } = self.find(peer)?;
        let (messages, bytes) = membership.received();
        Some(PeerStats { messages, bytes, paused: membership.is_paused(), sent: sender.stats() })
    }

    fn find(&self, peer: PeerId) -> Option<PeerHandle> {
        lock(&self.0.roster).peers.get(&peer).cloned()
    }

    fn dismiss(&self, peer: PeerId, end: fn(&PeerHandle)) -> bool {
        let Some(handle) = lock(&self.0.roster).peers.remove(&peer) else { return false };
        handle.membership.dismiss();
        end(&handle);
        true
    }

    pub(super) fn has_stopped_accepting(&self) -> bool {
        lock(&self.0.roster).stopped_accepting
    }

    pub(super) fn new(listener: &ListenGuard, shared: Arc<FanInShared>) -> Self {
        let max_peers = listener.max_peers;
        let max_events = 2 * max_peers + SPARE_EVENTS;
        Self(Arc::new(PeersState {
            closer: listener.closer.clone(),
            admission: listener.admission.clone(),
            max_peers,
            roster: Mutex::default(),
            changed: Notify::new(),
            max_events,
            shared,
        }))
    }

    pub(super) fn add(&self, peer: PeerId, connection: &Connection) {
        if connection.join_state.ticket.is_none() {
            lock(&self.0.roster).early.push(connection.tx.outbox());
        }
        let (sender, info) = (connection.tx.clone(), connection.peer_info());
        let (membership, addr) = (connection.join_state.membership.clone(), info.addr.clone());
        lock(&self.0.roster).peers.insert(peer, PeerHandle { sender, membership, info });
        self.report(PeerEvent::Joined { peer, addr });
    }

    pub(super) fn remove(&self, peer: PeerId, fault: Option<Error>) {
        let _sender = lock(&self.0.roster).peers.remove(&peer);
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
