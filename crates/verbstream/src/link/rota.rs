//! One timer for all the links of a thread whose drivers stand by.
//!
//! Such a driver is woken neither by its fabric nor by a timer of its own. The rota looks at its link
//! in each [`GRACE`], and calls it back if the receiver has neither drained nor gone to sleep.

use std::cell::RefCell;
use std::mem::replace;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::standby::GRACE;
use crate::lock;

/// How long the task outlasts its work, so that a pause in the traffic costs no new one. A guess.
const LINGER: Duration = Duration::from_secs(1);

/// What the rota looks at.
pub(super) trait Post: Send + Sync {
    /// Returns whether it must be looked at again.
    fn check(&self) -> bool;
}

pub(super) struct Rota {
    runtime: Handle,
    state: Mutex<State>,
    resumed: Notify,
}

#[derive(Default)]
struct State {
    posts: Vec<Weak<dyn Post>>,
    has_task: bool,
    /// Until a period has passed with nothing to look at.
    is_running: bool,
}

impl Rota {
    /// That of this thread and the current runtime.
    pub(super) fn current() -> Arc<Self> {
        thread_local!(static ROTA: RefCell<Weak<Rota>> = RefCell::default());
        let runtime = Handle::current();
        ROTA.with_borrow_mut(|known| {
            let rota = known.upgrade().filter(|rota| rota.runtime.id() == runtime.id());
            let (state, resumed) = Default::default();
            let rota = rota.unwrap_or_else(|| Arc::new(Self { runtime, state, resumed }));
            *known = Arc::downgrade(&rota);
            rota
        })
    }

    /// Adds `post`, unless the rounds have stopped. Returns whether it did.
    pub(super) fn join(&self, post: Weak<dyn Post>) -> bool {
        let mut state = lock(&self.state);
        state.is_running.then(|| state.posts.push(post)).is_some()
    }

    /// Adds `post`, and starts the rounds if need be.
    pub(super) fn start(self: &Arc<Self>, post: Weak<dyn Post>) {
        let mut state = lock(&self.state);
        state.posts.push(post);
        let (has_task, is_running) =
            (replace(&mut state.has_task, true), replace(&mut state.is_running, true));
        drop(state);
        if !has_task {
            self.runtime.spawn(self.clone().do_rounds());
        } else if !is_running {
            self.resumed.notify_one();
        }
    }

    async fn do_rounds(self: Arc<Self>) {
        let (mut timer, mut due) = (std::pin::pin!(sleep(GRACE)), Vec::with_capacity(4));
        loop {
            timer.as_mut().await;
            {
                let state = &mut *lock(&self.state);
                state.is_running = !state.posts.is_empty();
                std::mem::swap(&mut state.posts, &mut due);
            }
            if due.is_empty() && timeout(LINGER, self.resumed.notified()).await.is_err() {
                let state = &mut *lock(&self.state);
                state.has_task = state.is_running;
                if !state.has_task {
                    return;
                }
            }
            due.retain(|post| post.upgrade().is_some_and(|post| post.check()));
            lock(&self.state).posts.append(&mut due);
            timer.as_mut().reset(Instant::now() + GRACE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Counted(Mutex<u32>);

    impl Post for Counted {
        fn check(&self) -> bool {
            *lock(&self.0) += 1;
            false
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_task_outlasts_a_pause_and_ends_after_a_long_one() {
        let (rota, post) = (Rota::current(), Arc::new(Counted::default()));
        for (checks, (pause, tasks)) in
            (1..).zip([(10 * GRACE, 1), (2 * LINGER, 0), (10 * GRACE, 1)])
        {
            rota.start(Arc::downgrade(&post) as _);
            sleep(pause).await;
            assert_eq!((*lock(&post.0), rota.runtime.metrics().num_alive_tasks()), (checks, tasks));
            assert!(!rota.join(Arc::downgrade(&post) as _));
        }
    }
}
