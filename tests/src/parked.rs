//! Polling by hand, so that a lost wake-up cannot hide behind a poll made for another reason.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures::task::AtomicWaker;
use tokio::task::{coop, yield_now};

/// Polls of a future that keeps waking itself, as one does under `Wait::Busy`. It is more than
/// `Wait::Adaptive` takes to fall asleep.
const MAX_SETTLING_POLLS: usize = 72;

/// Polls `future` once, and cancels it if it is not ready.
pub async fn poll_once<F: Future>(future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    match poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

/// A future that was seen pending, and is polled again only after its own waker has fired.
#[derive(Debug)]
pub struct Parked<F> {
    future: Pin<Box<F>>,
    alarm: Arc<Alarm>,
}

#[derive(Debug, Default)]
struct Alarm {
    rang: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.rang.store(true, Ordering::SeqCst);
        self.task.wake();
    }
}

impl<F: Future> Parked<F> {
    /// Polls `future` until it sleeps. Fails if it completes.
    pub async fn new(future: F) -> Self {
        let mut parked = Self { future: Box::pin(future), alarm: Arc::default() };
        parked.assert_pending().await;
        parked
    }

    /// Polls a send of over 2 MiB once, so that Tokio's budget stops it part way. Polling until it
    /// sleeps could finish it, since a link puts a large message together while nobody receives.
    pub async fn part_way(future: F) -> Self {
        let mut parked = Self { future: Box::pin(future), alarm: Arc::default() };
        assert!(parked.poll().is_pending(), "the send completed within one budget");
        parked
    }

    /// Fails if the future can complete now.
    pub async fn assert_pending(&mut self) {
        for _ in 0..MAX_SETTLING_POLLS {
            self.alarm.rang.store(false, Ordering::SeqCst);
            // Running out of budget would look like waiting.
            let polled = coop::unconstrained(async { self.poll().is_pending() }).await;
            assert!(polled, "the call completed, and should have waited");
            yield_now().await;
            if !self.alarm.rang.load(Ordering::SeqCst) {
                break;
            }
        }
    }

    /// Completes the future. Without a wake-up this hangs, and the deadline fails the test.
    pub async fn woken(mut self) -> F::Output {
        poll_fn(|cx| {
            self.alarm.task.register(cx.waker());
            if self.alarm.rang.swap(false, Ordering::SeqCst) { self.poll() } else { Poll::Pending }
        })
        .await
    }

    fn poll(&mut self) -> Poll<F::Output> {
        self.future.as_mut().poll(&mut Context::from_waker(&Waker::from(self.alarm.clone())))
    }
}
