//! The task of a queue of many peers. It admits them, and sees to it that joins, leaves and faults
//! are noticed while nobody receives. It never arms a peer, and it ends with the queue.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use verbstream_cq::Watcher;

use super::budget::Budget;
use super::news::Common;
use super::source::FanIn;
use super::{PeerEvent, Peers};
use crate::listener::{Door, Lobby};
use crate::recv::AnySource;
use crate::{Config, Error, RecvQueue};

pub(crate) fn start(config: &Config, max_peers: usize, door: Door, lobby: Lobby) -> RecvQueue {
    door.admission.limit(max_peers);
    let runtime = door.runtime.clone();
    let common =
        Arc::new(Common::new(Budget::new(config.spill_limit.max(config.max_message_size))));
    let peers = Peers::new(max_peers, common.clone());
    let mut queue = RecvQueue::new(FanIn::new(config, door, common.clone(), peers.clone()), config);
    queue.1.peers = Some(peers.clone());
    let task = Task { common, peers, queue: queue.0.watcher() };
    runtime.spawn(task.run(lobby, config.link_timeout));
    queue
}

struct Task {
    common: Arc<Common>,
    peers: Peers,
    queue: Watcher<AnySource>,
}

impl Task {
    async fn run(self, lobby: Lobby, audit_period: Duration) {
        let (mut listening, mut audit_at) = (true, None);
        loop {
            tokio::select! {
                accepted = lobby.accept(), if listening => match accepted {
                    Ok(connection) => self.common.tell(|news| news.joining.push(connection)),
                    Err(error) if error.is_fatal() => {
                        listening = false;
                        self.common.tell(|news| news.failure = Some(error));
                    }
                    Err(error) => self.peers.report(PeerEvent::Refused { error }),
                },
                // Our own look may ask for the next, and `Notify` never gives way.
                () = self.common.attention.notified() => tokio::task::yield_now().await,
                () = sleep_until(audit_at.unwrap_or_else(Instant::now)), if audit_at.is_some() => {
                    audit_at = None;
                    self.common.tell(|news| news.audit_due = true);
                }
            }
            let _ = self.queue.waiting();
            if self.peers.is_closed() {
                return;
            }
            let next_audit = || audit_at.unwrap_or_else(|| Instant::now() + audit_period);
            audit_at = self.common.budget.has_line().then(next_audit);
        }
    }
}

/// If the runtime goes first, the queue fails once its peers have.
impl Drop for Task {
    fn drop(&mut self) {
        self.common.tell(|news| _ = news.failure.get_or_insert_with(Error::runtime_gone));
        if self.peers.is_closed() {
            // A connection that came too late must not live as long as the user's handles.
            self.common.take(&mut Default::default());
        }
    }
}
