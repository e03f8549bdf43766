//! The wait loop against a device that, like a real one, notifies once and only after an arm.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::StreamExt;
use tokio::time::Instant;
use tokio_test::{assert_pending, assert_ready, task};
use verbstream_cq::*;

#[derive(Default)]
struct State {
    ready: VecDeque<u32>,
    armed: bool,
    /// Lands after the last empty poll and before the arm, so it raises no event.
    in_the_gap: Option<u32>,
    outcome: Option<io::Result<Drained>>,
    released: Vec<u32>,
    endless: bool,
}

#[derive(Clone, Default)]
struct Device(Arc<Mutex<State>>, Signal);

impl Device {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn complete(&self, items: impl IntoIterator<Item = u32>) {
        self.state().ready.extend(items);
        if std::mem::take(&mut self.state().armed) {
            self.1.notify();
        }
    }
}

impl CompletionSource for Device {
    type Item = u32;

    fn drain(&mut self, buffer: &mut Prefetch<u32>) -> io::Result<Drained> {
        let mut state = self.state();
        if state.endless {
            buffer.push(0);
            return Ok(Drained::More);
        }
        while !buffer.is_full() {
            let Some(item) = state.ready.pop_front() else {
                return state.outcome.take().unwrap_or(Ok(Drained::Empty));
            };
            buffer.push(item);
        }
        Ok(Drained::More)
    }

    fn arm(&mut self) -> io::Result<()> {
        let state = &mut *self.state();
        state.ready.extend(state.in_the_gap.take());
        state.armed = true;
        Ok(())
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.1.poll_notified(cx).map(Ok)
    }

    fn release(&mut self, items: &mut dyn Iterator<Item = u32>) {
        self.state().released.extend(items);
    }
}

fn stream_with(options: Options) -> (Device, CompletionStream<Device>) {
    let device = Device::default();
    (device.clone(), CompletionStream::with_options(device, options.wait(Wait::Sleep)))
}

fn stream() -> (Device, CompletionStream<Device>) {
    stream_with(Options::new())
}

#[test]
fn the_device_is_not_touched_while_the_buffer_holds_enough() {
    let (device, mut stream) = stream();
    device.complete(0..10);
    assert_eq!(stream.try_next_batch(4).unwrap().backlog(), 6);
    assert_eq!(stream.try_next_batch(4).unwrap().items(), [4, 5, 6, 7]);
    assert_eq!(stream.stats().polls, 1);
    assert_eq!(stream.try_next_batch(4).unwrap().items(), [8, 9]);
    assert_eq!((stream.stats().polls, stream.stats().arms), (2, 0));
}

#[test]
fn without_prefetch_a_call_drains_only_what_it_asks_for() {
    let (device, mut stream) = stream_with(Options::new().prefetch(0));
    device.complete(0..10);
    assert_eq!(stream.try_next_batch(4).unwrap().backlog(), 0);
    assert_eq!(device.state().ready.len(), 6);
    assert_eq!(stream.waiting().unwrap(), 6);
}

#[test]
fn items_go_back_at_the_next_call_and_peeked_ones_never() {
    let (device, mut stream) = stream();
    device.complete(0..4);
    assert_eq!(stream.try_next_batch(2).unwrap().len(), 2);
    assert_eq!(device.state().released, []);
    stream.try_peek(2).unwrap().release();
    assert_eq!(device.state().released, [0, 1]);
    assert_eq!(stream.try_recv().unwrap(), 2);
}

#[test]
fn a_completion_between_the_last_poll_and_the_arm_is_found() {
    let (device, mut stream) = stream();
    device.state().in_the_gap = Some(7);
    assert_eq!(assert_ready!(task::spawn(stream.recv()).poll()).unwrap(), Some(7));
}

#[test]
fn every_sleep_is_armed_again() {
    let (device, mut stream) = stream();
    for item in 0..3 {
        let mut recv = task::spawn(stream.recv());
        assert_pending!(recv.poll());
        assert!(!recv.is_woken());
        device.complete([item]);
        assert!(recv.is_woken());
        assert_eq!(assert_ready!(recv.poll()).unwrap(), Some(item));
    }
}

#[test]
fn whoever_drains_for_a_sleeping_receiver_wakes_it() {
    let (device, mut stream) = stream();
    let watcher = stream.watcher();
    let mut recv = task::spawn(stream.recv());
    assert_pending!(recv.poll());
    device.state().ready.push_back(1);
    assert_eq!(watcher.waiting().unwrap(), 1);
    assert!(recv.is_woken());
}

#[test]
fn one_notification_wakes_every_waiter_even_if_the_latest_has_left() {
    let (device, stream) = stream();
    let (watcher, shared) = (stream.watcher(), stream.into_shared());
    let (mut count, mut recv) = (task::spawn(watcher.wait_for(2)), task::spawn(shared.recv()));
    assert_pending!(count.poll());
    assert_pending!(recv.poll());
    assert_pending!(task::spawn(shared.recv()).poll());
    device.complete([1, 2]);
    assert!(count.is_woken() && recv.is_woken());
    assert_eq!(assert_ready!(count.poll()).unwrap(), 2);
}

#[tokio::test]
async fn a_fault_comes_after_the_items_and_a_stream_yields_it_once() {
    let (device, mut stream) = stream();
    device.complete(0..3);
    device.state().outcome = Some(Err(io::ErrorKind::TimedOut.into()));
    assert_eq!(stream.next_batch(0).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(stream.next_batch_exact(5).await.unwrap().unwrap().items(), [0, 1, 2]);
    assert!(stream.peek(1).await.unwrap_err().is_fatal());
    let rest: Vec<_> = stream.into_batches(2).collect().await;
    assert!(
        matches!(&rest[..], [Err(error)] if error.io_error().unwrap().kind() == io::ErrorKind::TimedOut)
    );
}

#[tokio::test(start_paused = true)]
async fn the_linger_runs_from_the_oldest_item_and_survives_a_cancellation() {
    let (device, mut stream) = stream();
    let (start, linger) = (Instant::now(), Duration::from_secs(10));
    device.complete([1]);
    assert!(tokio::time::timeout(linger / 2, stream.next_batch_within(3, linger)).await.is_err());
    device.complete([2]);
    assert_eq!(stream.next_batch_within(3, linger).await.unwrap().unwrap().items(), [1, 2]);
    assert_eq!(start.elapsed(), linger);
}

#[test]
fn discard_returns_although_the_device_never_runs_dry() {
    let (device, mut stream) = stream();
    device.state().endless = true;
    assert_eq!(stream.discard().unwrap().messages, stream.capacity() as u64);
}
