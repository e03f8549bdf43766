//! The places of a listener that has become a queue.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Tie, Watch};
use crate::rdma::Hubs;
use crate::{Config, Error, ErrorKind, Result};

/// How long a peer waits for a place, so that one which is being freed is not missed. A guess.
const GRACE: Duration = Duration::from_secs(1);

/// One of `max_peers`. It is free once the connection is over and its messages are read.
pub(crate) type Ticket = Arc<OwnedSemaphorePermit>;

/// What a connection needs to join a queue.
#[derive(Debug)]
pub(crate) struct Fitting {
    pub(crate) tie: Arc<Tie>,
    pub(crate) watch: Watch,
    #[expect(dead_code, reason = "it is held, and never read")]
    pub(crate) ticket: Option<Ticket>,
}

/// Shared by a listener's handshakes.
#[derive(Default)]
pub(crate) struct Admission {
    places: OnceLock<Arc<Semaphore>>,
    pub(crate) hubs: Hubs,
}

impl Admission {
    pub(super) fn limit(&self, max_peers: usize) {
        self.places.get_or_init(|| Arc::new(Semaphore::new(max_peers)));
    }

    /// Gives `None` while the listener hands out separate connections.
    pub(crate) async fn admit(&self, config: &Config) -> Result<Option<Ticket>> {
        let Some(places) = self.places.get() else { return Ok(None) };
        let grace = GRACE.min(config.handshake_timeout / 2);
        match tokio::time::timeout(grace, places.clone().acquire_owned()).await {
            Ok(Ok(place)) => Ok(Some(Arc::new(place))),
            _ => {
                let text = "the queue has no place for another peer; raise `Config::max_peers`";
                Err(Error::new(ErrorKind::Overflow, text))
            }
        }
    }
}
