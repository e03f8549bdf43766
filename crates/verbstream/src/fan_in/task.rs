//! The task of a queue of many peers. It admits them, and sees to it that joins, leaves and faults
//! are noticed while nobody receives. It never arms a peer, and it ends with the queue.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use verbstream_cq::Watcher;

use super::budget::{Budget, STRIKES};
use super::mailbox::FanInShared;
use super::source::FanIn;
use super::{PeerEvent, Peers};
use crate::listener::AcceptQueue;
use crate::recv::{AnySource, Notice};
use crate::{Error, Listener, RecvQueue};

/// A peer that was not read for one to two of these is idle, and its buffers shrink. A guess.
const IDLE_PERIOD: Duration = Duration::from_secs(1);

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
        let shared = Arc::new(FanInShared::new(Budget::new(config.spill_limit)));
        let peers = Peers::new(&listen_guard, shared.clone());
        let mut queue =
            RecvQueue::new(FanIn::new(config, listen_guard, shared.clone(), peers.clone()), config);
        queue.extension = Some(Box::new(peers.clone()));
        queue.local_addr = Some(addr);
        let task = FanInTask { shared, peers, queue: queue.stream.watcher() };
        runtime.spawn(task.run(accept_queue, config.link_timeout / STRIKES));
        queue
    }
}

struct FanInTask {
    shared: Arc<FanInShared>,
    peers: Peers,
    queue: Watcher<AnySource>,
}

impl FanInTask {
    async fn run(self, accept_queue: AcceptQueue, audit_period: Duration) {
        let (mut listening, mut audit_at, mut shrink_at) = (true, None, None);
        loop {
            tokio::select! {
                accepted = accept_queue.accept(), if listening => match accepted {
                    Ok(connection) => self.shared.post(Notice::NextDrain, |mailbox| mailbox.joining.push(connection)),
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
                    self.shared.post(Notice::NextDrain, |mailbox| mailbox.audit_due = true);
                }
                () = sleep_until(shrink_at.unwrap_or_else(Instant::now)), if shrink_at.is_some() => {
                    shrink_at = None;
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
            let next_audit = || audit_at.unwrap_or_else(|| Instant::now() + audit_period);
            audit_at = self.shared.budget.has_line().then(next_audit);
            let next_shrink = || shrink_at.unwrap_or_else(|| Instant::now() + IDLE_PERIOD);
            shrink_at = self.shared.has_grown.load(Relaxed).then(next_shrink);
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
