//! One timer for all the links of a thread whose drivers stand by.
//!
//! Such a driver is woken neither by its fabric nor by a timer of its own. The rota looks at its link
//! in each [`GRACE`], and calls it back if the receiver has neither drained nor gone to sleep.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, Weak};

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use super::standby::GRACE;
use crate::lock;

/// What the rota looks at.
pub(super) trait Post: Send + Sync {
    /// Returns whether it must be looked at again.
    fn check(&self) -> bool;
}

pub(super) struct Rota {
    runtime: Handle,
    /// `None` while no task does the rounds.
    posts: Mutex<Option<Vec<Weak<dyn Post>>>>,
}

impl Rota {
    /// That of this thread and the current runtime.
    pub(super) fn current() -> Arc<Self> {
        thread_local!(static ROTA: RefCell<Weak<Rota>> = RefCell::default());
        let runtime = Handle::current();
        ROTA.with_borrow_mut(|known| {
            let rota = known.upgrade().filter(|rota| rota.runtime.id() == runtime.id());
            let rota = rota.unwrap_or_else(|| Arc::new(Self { runtime, posts: Mutex::default() }));
            *known = Arc::downgrade(&rota);
            rota
        })
    }

    /// Adds `post`, unless the rounds have stopped. Returns whether it did.
    pub(super) fn join(&self, post: Weak<dyn Post>) -> bool {
        lock(&self.posts).as_mut().map(|posts| posts.push(post)).is_some()
    }

    /// Adds `post`, and starts the rounds if need be.
    pub(super) fn start(self: &Arc<Self>, post: Weak<dyn Post>) {
        let mut posts = lock(&self.posts);
        let is_running = posts.is_some();
        posts.get_or_insert_default().push(post);
        drop(posts);
        if !is_running {
            self.runtime.spawn(self.clone().do_rounds());
        }
    }

    /// Ends after a period with nothing to look at.
    async fn do_rounds(self: Arc<Self>) {
        let (mut timer, mut due) = (std::pin::pin!(sleep(GRACE)), Vec::with_capacity(4));
        loop {
            timer.as_mut().await;
            {
                let mut posts = lock(&self.posts);
                posts.take_if(|posts| posts.is_empty());
                let Some(posts) = &mut *posts else { return };
                std::mem::swap(posts, &mut due);
            }
            due.retain(|post| post.upgrade().is_some_and(|post| post.check()));
            lock(&self.posts).get_or_insert_default().append(&mut due);
            timer.as_mut().reset(Instant::now() + GRACE);
        }
    }
}
