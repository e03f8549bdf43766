//! One stream as the source of another.

use std::ops::Range;
use std::task::{Context, Poll};
use std::{fmt, io};

use crate::waiters::{Interest, SleeperSlot};
use crate::{CompletionSource, CompletionStream, Drained, Prefetch, Room};

/// A stream that passes its items on, for a source that merges several streams.
///
/// Items move whole, and go back to their own source when they are released. The stream's
/// [`Watcher`](crate::Watcher)s and [`Pump`](crate::Pump)s work as before. An error of
/// [`drain`](CompletionSource::drain) wraps the stream's [`Error`](crate::Error).
pub struct Relay<S: CompletionSource> {
    stream: CompletionStream<S>,
    slot: SleeperSlot,
}

impl<S: CompletionSource> Relay<S> {
    pub(crate) fn new(stream: CompletionStream<S>) -> Self {
        Self { stream, slot: SleeperSlot::new(Interest::Messages) }
    }
}

impl<S: CompletionSource> CompletionSource for Relay<S> {
    type Item = S::Item;

    #[inline]
    fn drain(&mut self, buffer: &mut Prefetch<S::Item>) -> io::Result<Drained> {
        self.stream.queue.lock().pass_on(buffer).map_err(io::Error::other)
    }

    /// Arms the stream's own source, so `arm` has nothing to do.
    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.queue.lock().poll_any(cx, &mut self.slot).map(Ok)
    }

    #[inline]
    fn release(&mut self, items: &mut dyn Iterator<Item = S::Item>) {
        self.stream.queue.lock().source().release(items);
    }

    fn make_room(&mut self, buffer: &mut Prefetch<S::Item>) -> Room {
        self.stream.queue.lock().source().make_room(buffer)
    }

    fn capacity(&self) -> usize {
        self.stream.capacity()
    }

    fn close(&mut self, unread: usize) {
        self.stream.queue.lock().close(unread);
    }

    fn count(item: &S::Item) -> usize {
        S::count(item)
    }

    fn bytes_each(item: &S::Item) -> usize {
        S::bytes_each(item)
    }

    fn bytes(item: &S::Item, messages: Range<usize>) -> usize {
        S::bytes(item, messages)
    }
}

impl<S: CompletionSource> fmt::Debug for Relay<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").finish_non_exhaustive()
    }
}
