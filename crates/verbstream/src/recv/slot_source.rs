//! The source of every transport that receives into fixed slots, over a small device trait.

use std::io;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use verbstream_cq::{CompletionSource, Discarded, Drained, Prefetch, Room, Signal};

use super::quota::HeapQuota;
use super::run::Run;
use super::slot_pool::SlotPool;
use super::source::{drain_then_report, lookahead};
use crate::config::Config;
use crate::driver::{Lifecycle, destroy, lock};
use crate::error::{Error, ErrorKind, Result};

/// Nothing holds a sender back, so slots are freed while this fraction of them can still be filled.
/// A guess.
const CROWDED_DIVISOR: usize = 4;

/// A queue pair or a socket that fills slots. No method blocks, and every error is fatal.
pub(crate) trait SlotDevice: Send + Sized + 'static {
    fn pools(&mut self) -> impl Iterator<Item = &mut SlotPool>;

    /// Delivers the slots that were filled. See [`CompletionSource::drain`].
    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> Result<Drained>;

    /// Asked after an orderly end. An error says that messages were lost, and is reported instead.
    fn check_end(&self) -> Result<()> {
        Ok(())
    }

    /// Offers free slots to be filled. Unless it is `urgent`, it may wait until more are free.
    fn refill(&mut self, _urgent: bool) -> Result<()> {
        Ok(())
    }

    /// Throws away what is ready and adds it to `total`, or returns `false` to be drained instead.
    fn discard(&mut self, _buffer: &mut Prefetch<Run>, _total: &mut Discarded) -> Result<bool> {
        Ok(false)
    }

    /// Asks for one notification.
    fn arm(&mut self) -> Result<()> {
        Ok(())
    }

    /// See [`CompletionSource::is_quiet`].
    fn is_quiet(&self) -> bool {
        false
    }

    /// Consumes a notification or gives a fault, or has `cx` woken by the next of either.
    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>>;

    /// The receive queue was dropped. The error, if any, stops the endpoint.
    fn close(&mut self) -> Result<()> {
        let text = "the receive queue was dropped; bind again, and make new watchers";
        Err(Error::new(ErrorKind::Closed, text))
    }

    /// Frees the address at once, so that it can be bound again. The rest is dropped soon after.
    fn unbind(&mut self) {}
}

/// A device that a driver shares with the queue, until the queue has reported the outcome. Locked
/// after the queue.
pub(crate) type SharedDevice<D> = Arc<Mutex<Option<D>>>;

pub(crate) struct SlotSource<D> {
    device: SharedDevice<D>,
    lifecycle: Arc<Lifecycle>,
    /// Wakes the sleepers after a failure, so that one makes the drain that reports it.
    failed: Signal,
    quota: HeapQuota,
    slots: usize,
}

impl<D: SlotDevice> SlotSource<D> {
    pub(crate) fn new(device: D, slots: usize, lifecycle: Arc<Lifecycle>, config: &Config) -> Self {
        let (device, quota) =
            (Arc::new(Mutex::new(Some(device))), HeapQuota::for_datagrams(config.spill_limit));
        Self { device, lifecycle, failed: Signal::new(), quota, slots }
    }

    pub(crate) fn device(&self) -> SharedDevice<D> {
        self.device.clone()
    }

    /// Does `work`, unless the endpoint has stopped.
    #[inline]
    fn attempt<T>(&self, work: impl FnOnce() -> Result<T>) -> Option<T> {
        let failed = |error| {
            self.lifecycle.fail(error);
            self.failed.notify();
        };
        if self.lifecycle.is_over() { None } else { work().map_err(failed).ok() }
    }

    /// Gives the device up, although watchers keep the source. Runs keep their own memory alive.
    #[cold]
    fn shut(&self) {
        let device = lock(&self.device).take();
        if let Some(mut device) = device {
            device.unbind();
            destroy(device);
        }
    }
}

impl<D: SlotDevice> CompletionSource for SlotSource<D> {
    type Item = Run;

    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        let mut drained = drain_then_report(&self.lifecycle, || {
            let Some(device) = &mut *lock(&self.device) else { return Ok(Drained::Empty) };
            let drained = device.drain(buffer)?;
            self.attempt(|| device.refill(true));
            Ok(drained)
        });
        if let Ok(Drained::Ended) = drained {
            drained = lock(&self.device).as_ref().map_or(Ok(()), D::check_end).and(drained);
        }
        if matches!(drained, Ok(Drained::Ended) | Err(_)) {
            self.shut();
        }
        Ok(drained?)
    }

    fn discard(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Option<Discarded>> {
        let Some(device) = &mut *lock(&self.device) else { return Ok(None) };
        let mut total = Discarded::default();
        let done = self.attempt(|| device.discard(buffer, &mut total));
        self.attempt(|| device.refill(true));
        // With `None` the stream drains, and so comes to any fault.
        Ok((done == Some(true) || total.messages > 0).then_some(total))
    }

    fn arm(&mut self) -> io::Result<()> {
        // The drain that follows reports a failure.
        lock(&self.device).as_mut().map(|device| self.attempt(|| device.arm()));
        Ok(())
    }

    fn is_quiet(&self) -> bool {
        !self.lifecycle.is_over() && lock(&self.device).as_ref().is_some_and(D::is_quiet)
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // The device goes only with the outcome, which wakes every reader.
        let Some(device) = &mut *lock(&self.device) else { return Poll::Pending };
        match self.attempt(|| Ok(device.poll_notified(cx)?)) {
            Some(Poll::Pending) => self.failed.poll_notified(cx).map(Ok),
            _ => Poll::Ready(Ok(())),
        }
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        let mut device = lock(&self.device);
        for lease in runs.filter_map(|run| self.quota.release(run)) {
            let pool =
                device.as_mut().and_then(|device| device.pools().find(|pool| pool.gave(lease)));
            pool.into_iter().for_each(|pool| pool.release(lease));
        }
        device.as_mut().map(|device| self.attempt(|| device.refill(false)));
    }

    /// Frees the slots of waiting messages, in each pool that is running out.
    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        let Some(device) = &mut *lock(&self.device) else { return Room::Enough };
        let mut room = Room::Enough;
        for pool in device.pools().filter(|pool| pool.room() <= pool.slots() / CROWDED_DIVISOR) {
            let mark = pool.mark();
            let spilled =
                self.quota.spill(buffer, |lease| lease.mark == mark, |lease| pool.release(lease));
            match spilled.messages {
                0 if spilled.at_limit && pool.room() == 0 => room = Room::Full,
                1.. if room != Room::Full => room = Room::Made,
                _ => {}
            }
        }
        self.attempt(|| device.refill(true));
        room
    }

    fn lookahead(&self) -> usize {
        lookahead(self.slots)
    }

    fn capacity(&self) -> usize {
        self.slots
    }

    fn close(&mut self, _: usize) {
        lock(&self.device).as_mut().map(|device| self.attempt(|| device.close()));
        if self.lifecycle.is_over() {
            self.shut();
        }
    }
}
