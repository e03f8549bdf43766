//! What a listener's peers share: one budget, and once it is a queue, so many places.

use std::any::Any;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::sync::Semaphore;
use verbstream_proto::Refusal;

use crate::bulk::Budget;
use crate::connection::{Bookmark, Place};
use crate::{Config, Error, ErrorKind, PeerInfo, Result, lock};

/// How long a peer waits for a place, so that one which is being freed is not missed. A guess.
const GRACE: Duration = Duration::from_secs(1);

/// Shared by a listener's handshakes.
pub(crate) struct Admission {
    places: OnceLock<Arc<Semaphore>>,
    pub(crate) budget: Arc<Budget>,
    bookmarks: Mutex<Bookmarks>,
}

enum Bookmarks {
    /// All peers share one, which is filled if the listener becomes a feed.
    Early(Bookmark),
    OfFeed(Box<dyn Fn() -> Box<dyn Any + Send + Sync> + Send>),
}

impl Admission {
    pub(crate) fn new(config: &Config) -> Arc<Self> {
        Arc::new(Self {
            places: OnceLock::new(),
            budget: Budget::new(config),
            bookmarks: Bookmarks::Early(Bookmark::default()).into(),
        })
    }

    pub(crate) fn limit(&self, max_peers: usize) {
        self.places.get_or_init(|| Arc::new(Semaphore::new(max_peers)));
    }

    /// The listener is a feed, whose present place `bookmark` marks.
    pub(crate) fn publish(
        &self,
        bookmark: impl Fn() -> Box<dyn Any + Send + Sync> + Send + 'static,
    ) {
        let mut bookmarks = lock(&self.bookmarks);
        if let Bookmarks::Early(early) = &*bookmarks {
            early.get_or_init(&bookmark);
        }
        *bookmarks = Bookmarks::OfFeed(Box::new(bookmark));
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

    pub(crate) fn bookmark(&self) -> Bookmark {
        match &*lock(&self.bookmarks) {
            Bookmarks::Early(early) => early.clone(),
            Bookmarks::OfFeed(bookmark) => Arc::new(bookmark().into()),
        }
    }

    /// Asks the listener's program.
    pub(crate) fn check(config: &Config, peer: &PeerInfo) -> Result<()> {
        let is_admitted = config.port.admit.as_ref().is_none_or(|admit| admit(peer));
        if is_admitted { Ok(()) } else { Err(Error::refused(Refusal::NotAdmitted)) }
    }

    pub(crate) async fn admit(&self, config: &Config, peer: &PeerInfo) -> Result<Place> {
        Self::check(config, peer)?;
        let place = |ticket| {
            let publishes = matches!(*lock(&self.bookmarks), Bookmarks::OfFeed(_));
            // A stranger must not hold a feed up.
            let bookmark = (!config.port.takes_moves).then(|| self.bookmark());
            Ok(Place { ticket, budget: Some(self.budget.clone()), bookmark, publishes })
        };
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
