//! The task of a feed. It admits subscribers, moves records once there is room for them, and evicts. It ends with
//! the feed.

use std::sync::Arc;

use tokio::time::{Instant, sleep_until};

use super::feed::{Feed, Taken, cursor_on_heap};
use super::{subscriber, wire};
use crate::bulk::Account;
use crate::driver::Lifecycle;
use crate::listener::{AcceptQueue, ListenGuard};
use crate::send::Outbox;
use crate::{ErrorKind, Listener, PeerEvent, Peers, SendQueue};

impl Listener {
    /// One queue that publishes each message to every peer, up to [`Config::max_peers`](crate::Config::max_peers)
    /// at once. A subscriber is an ordinary client, whose own sends fail with [`PeerClosed`](ErrorKind::PeerClosed).
    ///
    /// It gets all that is sent after its `connect` has returned, in the one order that
    /// [`sequence`](crate::Message::sequence) numbers. With no subscribers, sends succeed.
    /// [`Config::on_lag`](crate::Config::on_lag) says what happens to a slow one. `flush` and `shutdown` cover them
    /// all. One that fails is an event of [`SendQueue::peers`], and never an error of the queue.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> verbstream::Result<()> {
    /// let tx = verbstream::Listener::bind("shm://ticks").await?.into_send_queue();
    /// let (mut rx, _) = verbstream::Connection::connect("shm://ticks").await?.into_split();
    /// tx.send_batch(["bid", "ask"]).await?;
    /// assert_eq!(rx.recv().await?.unwrap().sequence(), Some(0));
    /// # tx.shutdown().await }
    /// ```
    ///
    /// Call it straight after binding. Peers that have connected already subscribe too, but do not count towards
    /// the limit.
    pub fn into_send_queue(self) -> SendQueue {
        let Self { config, listen_guard, accept_queue, .. } = self;
        let runtime = listen_guard.runtime.clone();
        let _inside = runtime.enter();
        let outbox = Outbox::new(&config, Account::new(None, Lifecycle::new()));
        let (peers, feed) = (
            Peers::new(&listen_guard, true),
            Feed::new(&config, listen_guard.max_peers, outbox.clone()),
        );
        let queue = wire::send_queue(&config, outbox.clone(), feed.clone().ok(), peers.clone());
        match feed {
            Ok(feed) => {
                let marked = Arc::downgrade(&feed);
                listen_guard.admission.publish(move || {
                    Box::new(marked.upgrade().map(|feed| Taken::new(&feed, cursor_on_heap(), None)))
                });
                listen_guard.admission.limit(listen_guard.max_peers);
                runtime.spawn(FeedTask { feed, peers, listen_guard }.run(accept_queue));
            }
            Err(error) => {
                outbox.fail(error.into_fatal());
                peers.close();
            }
        }
        queue
    }
}

struct FeedTask {
    feed: Arc<Feed>,
    peers: Peers,
    listen_guard: ListenGuard,
}

impl FeedTask {
    async fn run(self, accept_queue: AcceptQueue) {
        let (feed, mut is_listening, mut audit_at) = (&self.feed, true, None);
        loop {
            tokio::select! {
                accepted = accept_queue.accept(), if is_listening => match accepted {
                    Ok(connection) => subscriber::join(feed, &self.peers, connection.take()),
                    Err(error) => {
                        is_listening = !error.is_fatal();
                        if error.kind() != ErrorKind::Closed {
                            self.peers.report(PeerEvent::Refused { error });
                        }
                    }
                },
                () = feed.attention.notified() => tokio::task::coop::consume_budget().await,
                () = sleep_until(audit_at.unwrap_or_else(Instant::now)), if audit_at.is_some() => {}
            }
            if !is_listening {
                self.peers.admit_no_more();
            }
            feed.pump();
            let evicted;
            (evicted, audit_at) = feed.audit();
            evicted.iter().for_each(|membership| subscriber::evict(membership));
            let state = feed.lock();
            let (has_ended, has_seats) = (
                feed.ending.initialized() || state.abort.is_some(),
                state
                    .store
                    .seats
                    .iter()
                    .any(|(_, seat)| !seat.has_left || seat.membership.is_some()),
            );
            drop(state);
            if has_ended {
                self.listen_guard.closer.close();
            }
            if has_ended && !has_seats {
                return feed.outbox.delivered();
            }
        }
    }
}

impl Drop for FeedTask {
    fn drop(&mut self) {
        self.feed.abandon();
        self.peers.close();
    }
}
