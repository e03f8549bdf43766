//! One source type for every transport, and the adapter for a user's own.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll};

use bytes::Bytes;
use verbstream_cq::{CompletionSource, Discarded, Drained, Prefetch, Room};

use super::Run;
use super::quota::HeapQuota;
use crate::Result;
use crate::driver::Lifecycle;

/// Runs `drain`, and then reports the outcome if the endpoint has stopped. An outcome counts only if
/// it was known before the drain, which has then found everything that came first.
#[inline]
pub(crate) fn drain_then_report(
    lifecycle: &Lifecycle,
    drain: impl FnOnce() -> Result<Drained>,
) -> Result<Drained> {
    let known = lifecycle.outcome();
    let drained = drain().map_err(|error| lifecycle.fail(error));
    match (known, drained) {
        (Some(outcome), _) => outcome.clone().map(|()| Drained::Ended),
        (None, Ok(drained)) if !lifecycle.is_over() => Ok(drained),
        (None, _) => Ok(Drained::More),
    }
}

/// How many runs a consumer may hold ahead, in a window of this many slots: too few to keep a
/// sender waiting, and enough to spread the cost of the lock.
pub(crate) fn lookahead(slots: usize) -> usize {
    (slots / 8).min(32)
}

/// Dispatches once a drain, never once a message.
pub(crate) struct AnySource(pub(crate) Box<dyn CompletionSource<Item = Run>>);

impl CompletionSource for AnySource {
    type Item = Run;

    #[inline]
    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        self.0.drain(buffer)
    }

    fn discard(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Option<Discarded>> {
        self.0.discard(buffer)
    }

    #[inline]
    fn watch(&mut self) {
        self.0.watch();
    }

    fn arm(&mut self) -> io::Result<()> {
        self.0.arm()
    }

    fn is_quiet(&self) -> bool {
        self.0.is_quiet()
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_notified(cx)
    }

    #[inline]
    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        self.0.release(runs);
    }

    #[inline]
    fn release_all(&mut self, runs: &mut Vec<Run>) {
        self.0.release_all(runs);
    }

    #[inline(always)]
    fn exchange(&mut self, runs: &mut Vec<Run>) -> bool {
        self.0.exchange(runs)
    }

    fn select(&mut self, buffer: &mut Prefetch<Run>, n: usize) {
        self.0.select(buffer, n);
    }

    fn interrupt(&self) -> Option<Arc<AtomicBool>> {
        self.0.interrupt()
    }

    fn lookahead(&self) -> usize {
        self.0.lookahead()
    }

    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        self.0.make_room(buffer)
    }

    fn shrink(&mut self) {
        self.0.shrink();
    }

    fn capacity(&self) -> usize {
        self.0.capacity()
    }

    fn abandon(&mut self) {
        self.0.abandon();
    }

    fn close(&mut self, unread: usize) {
        self.0.close(unread);
    }

    #[inline]
    fn count(run: &Run) -> usize {
        run.count()
    }

    #[inline(always)]
    fn bytes_each(run: &Run) -> usize {
        run.bytes_each()
    }

    #[inline(always)]
    fn bytes(run: &Run, messages: Range<usize>) -> usize {
        run.bytes(messages)
    }

    fn copy_ahead(run: &Run, messages: Range<usize>) -> Option<Run> {
        run.copy_chunk(messages)
    }
}

/// What a queue is left with when its source is taken.
pub(super) struct NoSource;

impl CompletionSource for NoSource {
    type Item = Run;

    fn drain(&mut self, _: &mut Prefetch<Run>) -> io::Result<Drained> {
        Ok(Drained::Ended)
    }

    fn poll_notified(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Pending
    }
}

impl std::fmt::Debug for AnySource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Source")
    }
}

/// Sizes show only after a drain, so this is how far a user's source can overshoot the limit.
const ITEMS_PER_STEP: usize = 16;

/// Makes one message of each item. Items are consumed, so the source never gets them back.
pub(super) struct UserSource<S: CompletionSource> {
    pub(super) source: S,
    pub(super) staging: Prefetch<S::Item>,
    pub(super) quota: HeapQuota,
}

impl<S: CompletionSource<Item: Into<Bytes>>> CompletionSource for UserSource<S> {
    type Item = Run;

    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        // At the limit, reading or `make_room` comes before any sleep.
        while !self.quota.is_full() {
            let before = buffer.len();
            let drained =
                buffer.drain_from(&mut self.source, &mut self.staging, ITEMS_PER_STEP, |item| {
                    let run = Run::lone(item.into());
                    self.quota.charge(&run);
                    run
                })?;
            if drained != Drained::More || buffer.is_full() || buffer.len() == before {
                return Ok(drained);
            }
        }
        Ok(Drained::Empty)
    }

    fn arm(&mut self) -> io::Result<()> {
        self.source.arm()
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.source.poll_notified(cx)
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        runs.for_each(|run| self.quota.refund(&run));
    }

    fn make_room(&mut self, _: &mut Prefetch<Run>) -> Room {
        if self.quota.is_full() { Room::Full } else { Room::Enough }
    }

    fn capacity(&self) -> usize {
        self.source.capacity()
    }

    fn close(&mut self, unread: usize) {
        self.source.close(unread);
    }
}
