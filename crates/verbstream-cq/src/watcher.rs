//! Counting without taking.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;

use crate::queue::{Caller, Demand, Queue};
use crate::{CompletionSource, Error, Stats, Wait};

/// Counts the waiting messages of a stream, those still in the source too, from any task.
///
/// Once the stream is dropped, its calls give [`ErrorKind::Closed`](crate::ErrorKind::Closed).
pub struct Watcher<S: CompletionSource> {
    pub(crate) queue: Arc<Queue<S>>,
}

impl<S: CompletionSource> Watcher<S> {
    /// Drains the source, and says how many messages are waiting.
    pub fn waiting(&self) -> Result<usize, Error> {
        self.queue.waiting()
    }

    /// Like [`CompletionStream::wait_for`](crate::CompletionStream::wait_for), but it never spins.
    ///
    /// # Cancel safety
    ///
    /// It takes nothing, so it is cancel safe.
    pub async fn wait_for(&self, n: usize) -> Result<usize, Error> {
        let mut caller = Caller::new(Wait::Sleep);
        poll_fn(|cx| {
            let served = self.queue.poll_serve(cx, &mut caller, Demand::exactly(n), None);
            served.map_ok(|locked| locked.map_or(0, |locked| locked.len()))
        })
        .await
    }

    /// The stream's running totals.
    pub fn stats(&self) -> Stats {
        self.queue.stats()
    }

    /// Drains the source once, even after it has ended or the stream was dropped. This is for a
    /// source whose drain has other work to do, such as reaping sends.
    pub fn drain(&self) {
        self.queue.lock().drain(0);
    }
}

impl<S: CompletionSource> Clone for Watcher<S> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone() }
    }
}

impl<S: CompletionSource> fmt::Debug for Watcher<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watcher").finish_non_exhaustive()
    }
}
