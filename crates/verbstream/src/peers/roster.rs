//! The user's view of a queue's peers.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

use super::events::{PeerEvent, PeerStats};

use super::membership::Membership;
use crate::driver::Lifecycle;
use crate::listener::{Admission, Closer, ListenGuard};

use crate::{Error, PeerId, PeerInfo, RecvQueue, SendQueue, lock};

/// Unread events that are kept, beyond a join and a leave for each of `max_peers`.
const SPARE_EVENTS: usize = 1024;

const SHUTDOWN_REASON: &str = "the server is shutting down, and its grace period is over";

/// How far a [`Peers::shutdown`] has come, which decides what a late joiner meets.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    #[default]
    Serving,
    Disconnecting,
    Aborting,
}

impl Phase {
    fn apply(self, peer: &Membership) {
        match self {
            Self::Serving => {}
            Self::Disconnecting => _ = peer.disconnect(),
            Self::Aborting => peer.abort(Some(SHUTDOWN_REASON)),
        }
    }
}

#[derive(Default)]
struct Roster {
    /// Each until it has left and its connection is over.
    peers: HashMap<PeerId, Arc<Membership>>,
    phase: Phase,
    stopped_accepting: bool,
    /// The last handshake is over too.
    admits_no_more: bool,
    events: VecDeque<PeerEvent>,
    missed: u64,
    closed: bool,
}

/// Takes a peer off the roster when it is dropped, as it is with its runtime too.
struct Departure(Peers, PeerId);

impl Drop for Departure {
    fn drop(&mut self) {
        let _handle = lock(&self.0.0.roster).peers.remove(&self.1);
    }
}

struct PeersState {
    runtime: Handle,
    handshakes: AbortHandle,
    closer: Closer,
    admission: Arc<Admission>,
    max_peers: usize,
    roster: Mutex<Roster>,
    changed: Notify,
    max_events: usize,
    /// They are subscribers, which get nothing but the feed.
    are_subscribers: bool,
}

/// The peers of a queue that [`Listener::into_recv_queue`](crate::Listener::into_recv_queue) made, or the
/// subscribers of one from [`Listener::into_send_queue`](crate::Listener::into_send_queue).
///
/// A peer is here, and counts, until both of its directions have ended.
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

    /// The way to a peer, unless our direction has ended. While it is kept, the peer sees no end mark.
    /// A subscriber has none, since it gets only the feed.
    pub fn sender(&self, peer: PeerId) -> Option<SendQueue> {
        self.find(peer).filter(|_| !self.0.are_subscribers)?.direction.sender()
    }

    /// The peers, oldest first.
    pub fn ids(&self) -> Vec<PeerId> {
        let peers = self.all().into_iter().filter(|(_, handle)| handle.is_present());
        let mut ids = Vec::from_iter(peers.map(|(peer, _)| peer));
        ids.sort_unstable();
        ids
    }

    /// How many peers there are.
    pub fn count(&self) -> usize {
        lock(&self.0.roster).peers.values().filter(|handle| handle.is_present()).count()
    }

    /// Has a peer's later sends fail. Returns `false` if it is not here, or was disconnected already.
    ///
    /// What it had sent is delivered, even if it was paused, and can be answered. It gets EOF once the
    /// last of those messages is dropped, which ends every [`sender`](Self::sender) too. If that cuts a
    /// waiting send short, or if nothing moves for [`Config::close_timeout`](crate::Config::close_timeout),
    /// it gets an error.
    pub fn disconnect(&self, peer: PeerId) -> bool {
        let Some(handle) = self.find(peer) else { return false };
        let replies = handle.replies.upgrade();
        replies.iter().for_each(|replies| replies.end_direction_on_drop());
        let is_first = handle.disconnect();
        if handle.has_left() {
            handle.direction.finish_on_drop();
        }
        if replies.is_none() {
            handle.direction.close();
        }
        is_first
    }

    /// Ends both directions at once, as [`SendQueue::abort`] does, and says whether the peer was here.
    /// Its messages in the pre-fetch buffer are still delivered.
    pub fn abort(&self, peer: PeerId) -> bool {
        self.find(peer).map(|handle| handle.abort(None)).is_some()
    }

    /// [`abort`](Self::abort), with a reason as in [`SendQueue::abort_with`].
    pub fn abort_with(&self, peer: PeerId, reason: &str) -> bool {
        self.find(peer).map(|handle| handle.abort(Some(reason))).is_some()
    }

    /// Stops accepting, disconnects every peer, aborts those that remain after `grace`, and returns
    /// once every connection is over. That is at most 1 s after `grace`.
    ///
    /// Go on receiving meanwhile, since a peer remains until its messages are read and dropped. It also
    /// remains while a [`sender`](Self::sender) is kept, so a long answer may finish.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the shutdown goes on in the background.
    pub async fn shutdown(&self, grace: Duration) {
        self.stop_accepting();
        self.enter(Phase::Disconnecting);
        let peers = self.clone();
        self.0.runtime.spawn(async move {
            if tokio::time::timeout(grace, peers.all_gone()).await.is_err() {
                peers.0.handshakes.abort();
                peers.enter(Phase::Aborting);
            }
        });
        self.all_gone().await;
    }

    fn enter(&self, phase: Phase) {
        let mut roster = lock(&self.0.roster);
        roster.phase = roster.phase.max(phase);
        drop(roster);
        self.all().iter().for_each(|(_, handle)| phase.apply(handle));
    }

    /// Waits until nobody can join, and every connection is over.
    async fn all_gone(&self) {
        self.wait_until(|roster| roster.admits_no_more || roster.closed).await;
        for (_, handle) in self.all() {
            handle.lifecycle.retired().await;
        }
    }

    async fn wait_until(&self, is_so: impl Fn(&Roster) -> bool) {
        loop {
            let changed = self.0.changed.notified();
            if is_so(&lock(&self.0.roster)) {
                return;
            }
            changed.await;
        }
    }

    /// Has later calls neither give nor count a peer's messages, so that its sends back up. Nothing
    /// is lost. Says whether the peer was there.
    pub fn pause(&self, peer: PeerId) -> bool {
        self.find(peer).map(|handle| handle.pause()).is_some()
    }

    /// Ends a [`pause`](Self::pause), and says whether the peer was there.
    pub fn resume(&self, peer: PeerId) -> bool {
        self.find(peer).map(|handle| handle.resume()).is_some()
    }

    /// Closes the listener. A peer whose `connect` has returned stays, and the queue gives `None`
    /// once the last has left and was read. Await [`closed`](Self::closed) before the process exits.
    pub fn stop_accepting(&self) {
        lock(&self.0.roster).stopped_accepting = true;
        self.0.closer.close();
    }

    /// Waits until the queue has ended or is dropped, and its connections are over.
    ///
    /// When the queue gives `None`, the last answers and end marks may still be on their way.
    /// A [`sender`](Self::sender) or an owned message that is kept holds its connection open, and so holds this up.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub async fn closed(&self) {
        self.wait_until(|roster| roster.closed).await;
        self.all_gone().await;
        self.0.admission.all_free(self.0.max_peers).await;
    }

    /// Who a peer is.
    pub fn info(&self, peer: PeerId) -> Option<PeerInfo> {
        self.find(peer).map(|handle| handle.info.clone())
    }

    /// The running totals of a peer.
    pub fn stats(&self, peer: PeerId) -> Option<PeerStats> {
        self.find(peer).map(|handle| handle.stats())
    }

    fn find(&self, peer: PeerId) -> Option<Arc<Membership>> {
        let handle = lock(&self.0.roster).peers.get(&peer).cloned();
        handle.filter(|handle| handle.is_present())
    }

    pub(crate) fn all(&self) -> Vec<(PeerId, Arc<Membership>)> {
        lock(&self.0.roster).peers.iter().map(|(&peer, handle)| (peer, handle.clone())).collect()
    }

    pub(crate) fn admit_no_more(&self) {
        if !std::mem::replace(&mut lock(&self.0.roster).admits_no_more, true) {
            self.0.changed.notify_waiters();
        }
    }

    pub(crate) fn has_stopped_accepting(&self) -> bool {
        lock(&self.0.roster).stopped_accepting
    }

    pub(crate) fn new(listener: &ListenGuard, are_subscribers: bool) -> Self {
        let max_peers = listener.max_peers;
        let max_events = 2 * max_peers + SPARE_EVENTS;
        Self(Arc::new(PeersState {
            runtime: listener.runtime.clone(),
            handshakes: listener.task.clone(),
            closer: listener.closer.clone(),
            admission: listener.admission.clone(),
            max_peers,
            roster: Mutex::default(),
            changed: Notify::new(),
            max_events,
            are_subscribers,
        }))
    }

    pub(crate) fn add(&self, peer: PeerId, membership: &Arc<Membership>) {
        let mut roster = lock(&self.0.roster);
        let phase = roster.phase;
        roster.peers.insert(peer, membership.clone());
        drop(roster);
        self.report(PeerEvent::Joined { peer, addr: membership.info.addr.clone() });
        phase.apply(membership);
    }

    /// The peer's direction has ended, and its messages are read.
    pub(crate) fn remove(&self, peer: PeerId, lifecycle: Arc<Lifecycle>, fault: Option<Error>) {
        let departure = Departure(self.clone(), peer);
        self.0.runtime.spawn(async move {
            lifecycle.retired().await;
            drop(departure);
        });
        self.report(
            fault.map_or(PeerEvent::Left { peer }, |error| PeerEvent::Failed { peer, error }),
        );
    }

    pub(crate) fn report(&self, event: PeerEvent) {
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

    pub(crate) fn close(&self) {
        lock(&self.0.roster).closed = true;
        self.0.changed.notify_waiters();
    }

    pub(crate) fn is_closed(&self) -> bool {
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

impl SendQueue {
    /// Its subscribers, if it was made by [`Listener::into_send_queue`](crate::Listener::into_send_queue).
    pub fn peers(&self) -> Option<Peers> {
        self.wire().extension()?.downcast_ref().cloned()
    }
}
