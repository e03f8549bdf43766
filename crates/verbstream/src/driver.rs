//! The background task that each connection or datagram endpoint has, and work that may block.

mod idle;
mod lock;
mod peer_clock;
mod shared_task;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;

use tokio::runtime::Handle;
use tokio::sync::{Notify, SetOnce};
use tracing::{Instrument, Span};

pub(crate) use self::idle::{Activity, IdleClock, Use};
pub(crate) use self::lock::lock;
pub(crate) use self::peer_clock::PeerClock;
pub(crate) use self::shared_task::SharedTask;
use crate::error::{Error, ErrorKind, Result};

/// What a driver shares with the user's handles: how the endpoint stopped, and a way to wake it.
#[derive(Debug)]
pub(crate) struct Lifecycle {
    outcome: OnceLock<Result<()>>,
    attention: Notify,
    task: OnceLock<Weak<SharedTask>>,
    retired: SetOnce<()>,
    observer: OnceLock<Waker>,
    /// Runs the driver's [`IdleClock`].
    pub(crate) is_in_use: AtomicBool,
    span: Span,
}

impl Lifecycle {
    /// Its outcome is logged in the current span.
    pub(crate) fn new() -> Arc<Self> {
        let (outcome, attention, task, retired, observer, is_in_use) = Default::default();
        Arc::new(Self {
            outcome,
            attention,
            task,
            retired,
            observer,
            is_in_use,
            span: Span::current(),
        })
    }

    /// `Ok` after an orderly end, and `None` while it runs.
    #[inline]
    pub(crate) fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.get()
    }

    /// What calls fail with, once it is over.
    pub(crate) fn fault(&self) -> Option<Error> {
        self.outcome().map(|outcome| outcome.clone().err().unwrap_or_else(Error::closed))
    }

    #[inline]
    pub(crate) fn is_over(&self) -> bool {
        self.outcome().is_some()
    }

    /// Stops the endpoint. The first outcome stands, and the driver gives it to every waiter.
    #[cold]
    pub(crate) fn finish(&self, outcome: Result<()>) -> &Result<()> {
        let outcome = self.outcome.get_or_init(|| {
            match &outcome {
                Err(error)
                    if !matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerClosed) =>
                {
                    tracing::warn!(parent: &self.span, %error, "failed");
                }
                _ => tracing::debug!(parent: &self.span, "closed"),
            }
            outcome.map_err(Error::into_fatal)
        });
        self.wake();
        outcome
    }

    pub(crate) fn fail(&self, error: Error) {
        self.finish(Err(error));
    }

    /// Has the driver start a new step, and so look at its deadlines and at the end again.
    pub(crate) fn wake(&self) {
        self.attention.notify_one();
    }

    /// The endpoint has taken memory that an idle spell would free.
    #[inline]
    pub(crate) fn note_use(&self) {
        // Relaxed: the wake-up orders it.
        if !self.is_in_use.load(Relaxed) {
            self.is_in_use.store(true, Relaxed);
            self.wake();
        }
    }

    /// Has `observer` woken by every later [`announce`](Self::announce).
    pub(crate) fn observe(&self, observer: Waker) {
        self.observer.get_or_init(|| observer);
    }

    /// Something has changed that matters even while nobody receives: the messages have ended, a
    /// backlog has begun or ended, or a large message has to wait or may go on.
    pub(crate) fn announce(&self) {
        self.observer.get().inspect(|observer| observer.wake_by_ref());
    }

    /// Has the driver run on any free worker, even if the caller's task never yields.
    pub(crate) fn hurry(&self) {
        self.task.get().and_then(Weak::upgrade).inspect(SharedTask::hurry);
    }

    /// Waits until the driver has ended.
    pub(crate) async fn retired(&self) {
        self.retired.wait().await;
    }
}

/// How long a connection may outlive an abort, so that the peer hears the reason.
pub(crate) const LAST_WORD_LIMIT: std::time::Duration = std::time::Duration::from_secs(1);

/// What is particular to one kind of background task. Messages never pass through it.
pub(crate) trait Driver: Send + 'static {
    /// Waits for one event and handles it. An error stops the endpoint.
    ///
    /// It is cancelled and started again whenever the [`Lifecycle`] is woken.
    fn step(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Gives every waiter what has arrived and then `outcome`. It is called once, even if the task
    /// is dropped with its runtime.
    fn stop(&mut self, outcome: &Result<()>);

    /// Waits for the device to let go, after `stop` and before the driver is dropped.
    fn linger(&mut self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// Runs `driver` on the current runtime until `lifecycle` has an outcome.
pub(crate) fn spawn(lifecycle: Arc<Lifecycle>, driver: impl Driver) {
    let mut task = Task { driver, lifecycle: lifecycle.clone(), stopped: false };
    let run = async move {
        while !task.lifecycle.is_over() {
            tokio::select! {
                biased;
                step = task.driver.step() => step.unwrap_or_else(|error| task.lifecycle.fail(error)),
                () = task.lifecycle.attention.notified() => {}
            }
            tokio::task::coop::consume_budget().await;
        }
        task.stop();
        task.driver.linger().await;
    };
    lifecycle.task.get_or_init(|| SharedTask::spawn(run.in_current_span()));
}

struct Task<D: Driver> {
    driver: D,
    lifecycle: Arc<Lifecycle>,
    stopped: bool,
}

impl<D: Driver> Task<D> {
    fn stop(&mut self) {
        if !std::mem::replace(&mut self.stopped, true) {
            self.driver.stop(self.lifecycle.finish(Err(Error::runtime_gone())));
        }
    }
}

impl<D: Driver> Drop for Task<D> {
    fn drop(&mut self) {
        self.stop();
        let _ = self.lifecycle.retired.set(());
    }
}

/// Runs `work` away from the runtime's own threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let span = Span::current();
    let done = tokio::task::spawn_blocking(move || span.in_scope(work)).await;
    done.unwrap_or_else(|_| Err(Error::runtime_gone()))
}

/// Drops verbs objects away from the runtime's own threads, since that can take milliseconds.
pub(crate) fn destroy(objects: impl Send + 'static) {
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn_blocking(move || drop(objects));
    }
}
