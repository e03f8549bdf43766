//! What a stream needs from the thing it drains.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll};

use crate::{Discarded, Prefetch};

/// How a [`CompletionSource::drain`] stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Drained {
    /// The source was seen empty, so it is safe to sleep if it was armed before.
    Empty,
    /// It stopped early, and more may be ready.
    More,
    /// Nothing more will ever come.
    Ended,
}

/// What [`CompletionSource::make_room`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Room {
    /// Nothing: more can arrive as things stand.
    Enough,
    /// It made room, so the source is drained again before anybody sleeps.
    Made,
    /// No more can arrive until some are taken.
    Full,
}

/// A device queue, a ring, or anything else that yields completions.
///
/// The stream calls one method at a time, under its lock, from whichever task is looking. No
/// method may block or call back into the stream.
pub trait CompletionSource: Send {
    /// One completion.
    type Item: Send;

    /// Moves what is ready into `buffer`, in a bounded amount of work.
    ///
    /// Stop at [`Prefetch::is_full`] where that is possible. Items pushed before an error are
    /// delivered before it.
    fn drain(&mut self, buffer: &mut Prefetch<Self::Item>) -> io::Result<Drained>;

    /// Throws away what is ready, in a bounded amount of work, and says how much that was.
    ///
    /// With `None`, the default, the stream drains the source and drops the items, up to
    /// [`capacity`](Self::capacity) times. That does not suit a source with a queue behind its own.
    fn discard(&mut self, buffer: &mut Prefetch<Self::Item>) -> io::Result<Option<Discarded>> {
        let _ = buffer;
        Ok(None)
    }

    /// Called before each drain of a spinning caller. A source that can watch for work more cheaply
    /// than it can drain may do so here, for a fraction of a microsecond.
    fn watch(&mut self) {}

    /// Asks for one notification of whatever arrives from now on. The stream drains again before
    /// it sleeps. A source that always notifies needs no `arm`.
    fn arm(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Whether the last drain saw the source empty, and whatever has arrived since will notify.
    /// That spares the drain before a sleep, where one costs a system call.
    fn is_quiet(&self) -> bool {
        false
    }

    /// Consumes a notification, or arranges for `cx` to be woken by the next.
    ///
    /// [`Notifier`](crate::Notifier) does this for a descriptor, and [`Signal`](crate::Signal)
    /// for a source with none. A notification with nothing behind it is harmless.
    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    /// Takes back items that were read in place or discarded, oldest first.
    fn release(&mut self, items: &mut dyn Iterator<Item = Self::Item>) {
        items.for_each(drop);
    }

    /// [`release`](Self::release) for all of `items`, which it must leave empty. A source may do
    /// this in fewer instructions.
    #[inline]
    fn release_all(&mut self, items: &mut Vec<Self::Item>) {
        self.release(&mut items.drain(..));
    }

    /// A short way for a lone message, tried while nothing waits. If just one is ready, releases
    /// `items`, which were read, and leaves its item there alone. Otherwise it changes nothing and
    /// returns `false`, and a [`drain`](Self::drain) follows.
    #[inline]
    fn exchange(&mut self, items: &mut Vec<Self::Item>) -> bool {
        let _ = items;
        false
    }

    /// How many items the consumer may hold beyond those of its batch, up to about 16 KiB of them.
    /// Later calls then take no lock, but what they read is released only with the last of those.
    fn lookahead(&self) -> usize {
        0
    }

    /// For a source that merges branches: moves their items to `buffer` until
    /// `n` messages are [selected](Prefetch::selected), or all are. It must not pause any.
    #[doc(hidden)]
    fn select(&mut self, buffer: &mut Prefetch<Self::Item>, n: usize) {
        let _ = (buffer, n);
    }

    /// A flag that, while it is set, has every call drain before it counts or hands over anything.
    /// It is asked for once, and the source clears it.
    #[doc(hidden)]
    fn interrupt(&self) -> Option<Arc<AtomicBool>> {
        None
    }

    /// Called when a caller is about to wait for more than `buffer` holds. A source with a window
    /// frees it here.
    fn make_room(&mut self, buffer: &mut Prefetch<Self::Item>) -> Room {
        let _ = buffer;
        Room::Enough
    }

    /// Frees what was kept for use again. Called when its branch has gone idle.
    #[doc(hidden)]
    fn shrink(&mut self) {}

    /// How many completions the source holds at once.
    fn capacity(&self) -> usize {
        1024
    }

    /// The last consumer is being dropped, so what is released from now on may not have been dealt with.
    #[doc(hidden)]
    fn abandon(&mut self) {}

    /// Called once, when the last consumer is dropped, with the number of messages left unread.
    fn close(&mut self, unread: usize) {
        let _ = unread;
    }

    /// How many messages `item` carries: at least one, and always the same.
    fn count(item: &Self::Item) -> usize
    where
        Self: Sized,
    {
        let _ = item;
        1
    }

    /// The size of each message in `item`, for [`Stats::bytes`](crate::Stats::bytes); 0 if they differ.
    fn bytes_each(item: &Self::Item) -> usize
    where
        Self: Sized,
    {
        let _ = item;
        0
    }

    /// The size of these `messages` of `item` together, for items whose messages differ in size.
    #[inline]
    fn bytes(item: &Self::Item, messages: Range<usize>) -> usize
    where
        Self: Sized,
    {
        messages.len() * Self::bytes_each(item)
    }

    /// A copy of the first few of these `messages` of `item`, which needs nothing of the source and
    /// is never released to it. [`poll_copy`](crate::CompletionStream::poll_copy) then shows those
    /// messages from the copy, without the lock.
    fn copy_ahead(item: &Self::Item, messages: Range<usize>) -> Option<Self::Item>
    where
        Self: Sized,
    {
        let _ = (item, messages);
        None
    }
}
