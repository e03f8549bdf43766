//! A future that either of two Tokio tasks may poll.
//!
//! A task that a worker wakes sits in that worker's LIFO slot, where no other worker can steal it,
//! until the waker's task yields. Of two tasks that are woken together, only one can sit there.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Once, Weak};
use std::task::{Context, Poll};

use tokio::runtime::{Handle, RuntimeFlavor};
use verbstream_cq::Signal;

use super::lock::lock;

pub(crate) struct SharedTask {
    work: Mutex<Work>,
    /// For each task: it is to take the future over.
    calls: [Signal; 2],
    runtime: Handle,
    second_task: Once,
}

struct Work {
    /// `None` once it is ready, or either task has been dropped.
    future: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    /// The task whose waker the future has.
    owner: usize,
}

impl SharedTask {
    /// Runs `future` on the current runtime, in one task until it is first hurried.
    pub(crate) fn spawn(future: impl Future<Output = ()> + Send + 'static) -> Weak<Self> {
        let work = Mutex::new(Work { future: Some(Box::pin(future)), owner: 0 });
        let (calls, runtime) = (Default::default(), Handle::current());
        let shared = Arc::new(Self { work, calls, runtime, second_task: Once::new() });
        let weak = Arc::downgrade(&shared);
        tokio::spawn(Runner(shared).run(0));
        weak
    }

    pub(crate) fn hurry(self: &Arc<Self>) {
        if self.runtime.runtime_flavor() != RuntimeFlavor::CurrentThread {
            // A runtime that has shut down drops it here, and so it must not be a `Runner` yet.
            let second = |shared| async move { Runner(shared).run(1).await };
            self.second_task.call_once(|| drop(self.runtime.spawn(second(self.clone()))));
            self.calls.iter().for_each(Signal::notify);
        }
    }

    fn poll(&self, cx: &mut Context<'_>, task: usize) -> Poll<()> {
        let mut work = lock(&self.work);
        while self.calls[task].poll_notified(cx).is_ready() {
            work.owner = task;
        }
        let is_owner = work.owner == task;
        match &mut work.future {
            Some(future) if is_owner => {
                let polled = future.as_mut().poll(cx);
                work.future.take_if(|_| polled.is_ready());
                polled
            }
            Some(_) => Poll::Pending,
            None => Poll::Ready(()),
        }
    }
}

/// One of the two tasks. When it goes, the future and the other task do.
struct Runner(Arc<SharedTask>);

impl Runner {
    async fn run(self, task: usize) {
        poll_fn(|cx| self.0.poll(cx, task)).await;
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        lock(&self.0.work).future = None;
        self.0.calls.iter().for_each(Signal::notify);
    }
}
