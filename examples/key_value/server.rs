//! A key-value server for many clients, in one task. This file needs only verbstream and Tokio.
//!
//! A request is `set KEY VALUE` or `get KEY`, and each gets one answer, in order.

use std::collections::HashMap;
use std::time::Duration;

use verbstream::{Config, PeerEvent, Peers, RecvQueue, Result};

/// A client that does not read costs its window, and at most one batch of answers.
const BATCH: usize = 256;
const MAX_REQUEST: usize = 64 << 10;
const MAX_STORE: usize = 256 << 20;
/// Roughly what the map and the allocator add to an entry.
const ENTRY_OVERHEAD: usize = 128;

pub(crate) fn config() -> Config {
    Config::new().max_message_size(MAX_REQUEST)
}

/// Answers until `stop` is ready. Clients then have `grace` to finish, and the rest are aborted.
pub(crate) async fn serve(
    requests: RecvQueue,
    stop: impl Future<Output = ()>,
    grace: Duration,
) -> Result<()> {
    let peers = requests.peers().expect("a listener's queue has peers");
    tokio::spawn(log_faults(peers.clone()));
    let out_of_time = async {
        stop.await;
        peers.stop_accepting();
        tokio::time::sleep(grace).await;
        for peer in peers.ids() {
            peers.abort(peer);
        }
    };
    let finished = async {
        answer_all(requests).await?;
        // The last answers may still be on their way.
        peers.closed().await;
        Ok(())
    };
    tokio::select! {
        outcome = finished => outcome,
        () = out_of_time => Ok(()),
    }
}

async fn answer_all(mut requests: RecvQueue) -> Result<()> {
    let mut store = Store::default();
    while let Some(batch) = requests.next_batch(BATCH).await? {
        // This never waits: a client that is behind with its answers is paused until it has caught up.
        batch.reply_with(|request, answer| answer.extend_from_slice(store.answer(&request)))?;
    }
    Ok(())
}

async fn log_faults(peers: Peers) {
    while let Some(event) = peers.next_event().await {
        match event {
            PeerEvent::Failed { peer, error, .. } => eprintln!("lost {peer}: {error}"),
            PeerEvent::Refused { error, .. } => eprintln!("turned a client away: {error}"),
            _ => {}
        }
    }
}

#[derive(Default)]
pub(crate) struct Store {
    entries: HashMap<Vec<u8>, Vec<u8>>,
    bytes: usize,
}

impl Store {
    pub(crate) fn answer(&mut self, request: &[u8]) -> &[u8] {
        let mut words = request.splitn(3, |&byte| byte == b' ');
        match (words.next(), words.next(), words.next()) {
            (Some(b"get"), Some(key), None) => {
                self.entries.get(key).map_or(b"(none)", Vec::as_slice)
            }
            (Some(b"set"), Some(key), Some(value)) => self.set(key, value),
            _ => b"say `set KEY VALUE` or `get KEY`",
        }
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> &'static [u8] {
        let cost = |value: &[u8]| ENTRY_OVERHEAD + key.len() + value.len();
        let bytes = self.bytes + cost(value) - self.entries.get(key).map_or(0, |old| cost(old));
        if bytes > MAX_STORE {
            return b"the store is full";
        }
        self.entries.insert(key.into(), value.into());
        self.bytes = bytes;
        b"ok"
    }
}
