//! The task of a queue of many peers. It admits them, and sees to it that joins, leaves and faults
//! are noticed while nobody receives. It never arms a peer, and it ends with the queue.

use std::collections::HashMap;
use std::sync::Arc;

use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use verbstream_cq::Watcher;

use super::mailbox::{FanInShared, Notice};
use super::members::Members;
use super::source::FanIn;
use crate::bulk::Stall;
use crate::driver::IdleClock;
use crate::listener::AcceptQueue;
use crate::peers::{PeerEvent, Peers};
use crate::recv::AnySource;
use crate::{Error, Listener, PeerId, RecvQueue};

/// While peers wait for the budget, it is audited this often. So a slow peer keeps others waiting for
/// one to two of these. A guess, above most round trips.
const AUDIT_PERIOD: Duration = Duration::from_millis(50);
const UNREAD_REASON: &str = "it read none of its answers, and the server needed their memory";

impl Listener {
    /// One queue for the messages of every peer, up to [`Config::max_peers`](crate::Config::max_peers) at once.
    ///
    /// Each message has its [`peer`](crate::MessageRef::peer) and a way to
    /// [`reply`](crate::MessageRef::reply) to it. Joins, leaves and faults are events of
    /// [`RecvQueue::peers`]. The queue ends only after [`Peers::stop_accepting`], and fails only
    /// after the listener has.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> verbstream::Result<()> {
    /// let mut rx = verbstream::Listener::bind("shm://echo-all").await?.into_recv_queue();
    /// # let (mut back, tx) = verbstream::Connection::connect("shm://echo-all").await?.into_split();
    /// # tx.send(b"hello").await?;
    /// while let Some(batch) = rx.next_batch(64).await? {
    ///     for message in &batch {
    ///         // This fails only if that peer has gone.
    ///         let _ = message.reply(&message);
    ///     }
    /// #   assert_eq!(back.recv().await?.unwrap(), "hello");
    /// #   break;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// Call it straight after binding. Peers that have connected already join too, but keep
    /// buffers of their own and do not count towards the limit.
    pub fn into_recv_queue(self) -> RecvQueue {
        let Self { config, listen_guard, accept_queue, addr } = self;
        let (config, max_peers) = (&config, listen_guard.max_peers);
        listen_guard.admission.limit(max_peers);
        let runtime = listen_guard.runtime.clone();
        let shared = Arc::new(FanInShared::new(listen_guard.admission.budget.clone()));
        let peers = Peers::new(&listen_guard, false);
        let members = Members::new(config, shared.clone(), peers.clone());
        let mut queue = RecvQueue::new(FanIn::new(config, listen_guard, members), config);
        queue.extension = Some(Box::new(peers.clone()));
        queue.local_addr = Some(addr);
        let task = FanInTask {
            shared,
            peers,
            queue: queue.stream.watcher(),
            link_timeout: config.link_timeout,
            stalls: HashMap::new(),
        };
        runtime.spawn(task.run(accept_queue));
        queue
    }
}

struct FanInTask {
    shared: Arc<FanInShared>,
    peers: Peers,
    queue: Watcher<AnySource>,
    link_timeout: Duration,
    /// Of the peers that have a backlog, while the budget is overdrawn.
    stalls: HashMap<PeerId, Stall>,
}

impl FanInTask {
    async fn run(mut self, accept_queue: AcceptQueue) {
        let (mut listening, mut audit_at, mut idle) = (true, None, IdleClock::default());
        loop {
            tokio::select! {
                accepted = accept_queue.accept(), if listening => match accepted {
                    Ok(connection) => self.shared.post(Notice::NextDrain, |mailbox| mailbox.joining.push(connection.take())),
                    Err(error) if error.is_fatal() => {
                        listening = false;
                        let outcome = if self.peers.has_stopped_accepting() { Ok(()) } else { Err(error) };
                        self.shared.post(Notice::NextDrain, |mailbox| mailbox.listener_outcome = Some(outcome));
                    }
                    Err(error) => self.peers.report(PeerEvent::Refused { error }),
                },
                // Our own look may ask for the next, and `Notify` never gives way.
                () = self.shared.attention.notified() => tokio::task::yield_now().await,
                () = sleep_until(audit_at.unwrap_or_else(Instant::now)), if audit_at.is_some() => {
                    audit_at = None;
                    self.evict_non_readers();
                    self.shared.post(Notice::NextDrain, |mailbox| mailbox.audit_due = true);
                }
                () = idle.tick(&self.shared.has_grown) => {
                    self.shared.post(Notice::NextDrain, |mailbox| mailbox.shrink_due = true);
                }
            }
            self.queue.drain();
            if self.peers.is_closed() {
                return;
            }
            if !listening {
                self.peers.admit_no_more();
            }
            let budget = &self.shared.budget;
            let next_audit = || audit_at.unwrap_or_else(|| Instant::now() + AUDIT_PERIOD);
            audit_at = (budget.has_line() || budget.is_overdrawn()).then(next_audit);
            if !budget.is_overdrawn() {
                self.stalls = HashMap::new();
            }
        }
    }

    /// A peer that has left may still be answered, so this goes by the roster and not by the members.
    fn evict_non_readers(&mut self) {
        let mut stalls = std::mem::take(&mut self.stalls);
        let owed = self.shared.budget.is_overdrawn().then(|| self.peers.all());
        for (id, peer) in owed.into_iter().flatten().filter(|(_, peer)| peer.is_owed_answers()) {
            let stall = self.stalls.entry(id).or_insert(stalls.remove(&id).unwrap_or_default());
            if stall.has_lasted(Some(peer.direction.progress()), 1, self.link_timeout) {
                let what = "the queue needed the memory of its answers, and it read none";
                peer.evict(
                    UNREAD_REASON,
                    Error::timed_out(what, self.link_timeout, "link_timeout"),
                );
            }
        }
    }
}

/// If the runtime goes first, the queue fails once its peers have.
impl Drop for FanInTask {
    fn drop(&mut self) {
        self.shared.post(Notice::NextDrain, |mailbox| {
            mailbox.listener_outcome.get_or_insert_with(|| Err(Error::runtime_gone()));
        });
        self.peers.admit_no_more();
        if self.peers.is_closed() {
            // A connection that came too late must not live as long as the user's handles.
            self.shared.take(&mut Default::default());
        }
    }
}
