//! What a listener's peers share: one budget, and once it is a queue, so many places.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::Semaphore;
use verbstream_proto::Refusal;

use crate::bulk::Budget;
use crate::connection::Place;
use crate::{Config, Error, ErrorKind, PeerInfo, Result};

/// How long a peer waits for a place, so that one which is being freed is not missed. A guess.
const GRACE: Duration = Duration::from_secs(1);

/// Shared by a listener's handshakes.

pub(crate) struct Admission {
    places: OnceLock<Arc<Semaphore>>,
    pub(crate) budget: Arc<Budget>,
}

impl Admission {
    pub(crate) fn new(config: &Config) -> Arc<Self> {
        Arc::new(Self { places: OnceLock::new(), budget: Budget::new(config) })
    }

    pub(crate) fn limit(&self, max_peers: usize) {
        self.places.get_or_init(|| Arc::new(Semaphore::new(max_peers)));
    }

    /// Waits until all `max_peers` places are free. No peer is admitted meanwhile.
    pub(crate) async fn all_free(&self, max_peers: usize) {
        if let Some(places) = self.places.get() {
            drop(places.acquire_many(max_peers as u32).await);
        }
    }

    pub(super) fn is_limited(&self) -> bool {
        self.places.get().is_some()
    }

    /// Asks the listener's program.
    pub(crate) fn check(config: &Config, peer: &PeerInfo) -> Result<()> {
        let is_admitted = config.port.admit.as_ref().is_none_or(|admit| admit(peer));
        if is_admitted { Ok(()) } else { Err(Error::refused(Refusal::NotAdmitted)) }
    }

    pub(crate) async fn admit(&self, config: &Config, peer: &PeerInfo) -> Result<Place> {
        Self::check(config, peer)?;
        let place = |ticket| Ok(Place { ticket, budget: Some(self.budget.clone()) });
        let Some(places) = self.places.get() else { return place(None) };
        let grace = GRACE.min(config.handshake_timeout / 2);
        match tokio::time::timeout(grace, places.clone().acquire_owned()).await {
            Ok(Ok(ticket)) => place(Some(Arc::new(ticket))),
            _ => {
                let text = "the queue has no place for another peer; raise `Config::max_peers`";
                Err(Error::new(ErrorKind::Overflow, text))
            }
        }
    }
}
