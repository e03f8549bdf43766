//! The one consumer of a source.

use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::queue::{Caller, Demand, Lent, Queue};
use crate::{
    Batch, Batches, CompletionSource, Discarded, Error, ErrorKind, Items, Options, Pump, Relay,
    SharedStream, Stats, TryRecvError, Watcher,
};

/// Takes completions from a source, a batch at a time.
///
/// # Cancel safety
///
/// Every call is cancel safe: completions stay in the stream until the poll that returns them.
///
/// # Errors
///
/// An `n` of 0 is [`ErrorKind::InvalidInput`]. The source's error comes after everything that
/// arrived before it, and then repeats.
pub struct CompletionStream<S: CompletionSource> {
    pub(crate) queue: Arc<Queue<S>>,
    pub(crate) lent: Lent<S::Item>,
    caller: Caller,
}

impl<S: CompletionSource> CompletionStream<S> {
    /// A stream with the default [`Options`].
    pub fn new(source: S) -> Self {
        Self::with_options(source, Options::new())
    }

    /// A stream with the given options.
    pub fn with_options(source: S, options: Options) -> Self {
        let queue = Arc::new(Queue::new(source, options));
        let lent = Lent::new(queue.capacity.min(Options::MAX_PREFETCH));
        Self { queue, lent, caller: Caller::new(options.wait) }
    }

    /// Waits for one message, and gives up to `n`. `None` is the end.
    pub async fn next_batch(&mut self, n: usize) -> Result<Option<Batch<'_, S>>, Error> {
        let lent = poll_fn(|cx| self.poll_lend(cx, Demand::up_to(n), n, false)).await?;
        Ok(lent.then_some(Batch { stream: self }))
    }

    /// Waits for `n` messages. Gives fewer only at the end or before a fault.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Overflow`] if `n` cannot wait at once. Nothing is lost.
    pub async fn next_batch_exact(&mut self, n: usize) -> Result<Option<Batch<'_, S>>, Error> {
        let lent = poll_fn(|cx| self.poll_lend(cx, Demand::exactly(n), n, false)).await?;
        Ok(lent.then_some(Batch { stream: self }))
    }

    /// Waits for `n` messages, or until the oldest has waited `linger` in the pre-fetch buffer,
    /// or until no more can wait.
    pub async fn next_batch_within(
        &mut self,
        n: usize,
        linger: Duration,
    ) -> Result<Option<Batch<'_, S>>, Error> {
        let first = poll_fn(|cx| {
            let lent = &mut self.lent;
            let served = self
                .queue
                .poll_serve(cx, &mut self.caller, Demand::up_to(n), |q| q.take_back(lent));
            served.map_ok(|locked| {
                let mut locked = locked?;
                // A linger too long to represent never ends.
                let deadline =
                    locked.oldest_arrival().and_then(|oldest| oldest.checked_add(linger));
                if locked.len() >= n || deadline.is_some_and(|deadline| deadline <= Instant::now())
                {
                    locked.lend(n, false, lent);
                }
                Some(deadline)
            })
        });
        let Some(deadline) = first.await? else { return Ok(None) };
        if !self.lent.items.is_empty() {
            return Ok(Some(Batch { stream: self }));
        }
        let mut timer = pin!(deadline.map(sleep_until));
        let mut lingering = true;
        let lent = poll_fn(|cx| {
            if lingering {
                let expired = |timer: std::pin::Pin<&mut Sleep>| timer.poll(cx).is_ready();
                if !timer.as_mut().as_pin_mut().is_some_and(expired) {
                    match ready!(self.poll_lend(cx, Demand::exactly(n), n, false)) {
                        Err(error) if error.kind() == ErrorKind::Overflow => {}
                        done => return Poll::Ready(done),
                    }
                }
                lingering = false;
            }
            self.poll_lend(cx, Demand::up_to(n), n, false)
        });
        Ok(lent.await?.then_some(Batch { stream: self }))
    }

    /// Like [`next_batch`](Self::next_batch), but the messages stay queued.
    pub async fn peek(&mut self, n: usize) -> Result<Option<Batch<'_, S>>, Error> {
        let lent = poll_fn(|cx| self.poll_lend(cx, Demand::up_to(n), n, true)).await?;
        Ok(lent.then_some(Batch { stream: self }))
    }

    /// Waits for one completion and moves it out, so the source does not get it back.
    pub async fn recv(&mut self) -> Result<Option<S::Item>, Error> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// [`next_batch`](Self::next_batch) without waiting.
    pub fn try_next_batch(&mut self, n: usize) -> Result<Batch<'_, S>, TryRecvError> {
        self.try_lend(n, false)
    }

    /// [`peek`](Self::peek) without waiting.
    pub fn try_peek(&mut self, n: usize) -> Result<Batch<'_, S>, TryRecvError> {
        self.try_lend(n, true)
    }

    /// [`recv`](Self::recv) without waiting.
    pub fn try_recv(&mut self) -> Result<S::Item, TryRecvError> {
        let mut locked = self.queue.try_serve(1, |q| q.take_back(&mut self.lent))?;
        locked.move_out(1).next().ok_or(TryRecvError::Empty)
    }

    /// [`poll_copy`](Self::poll_copy) without waiting.
    pub fn try_copy(
        &mut self,
        n: usize,
        copy: impl FnMut(&S::Item, Range<usize>),
    ) -> Result<usize, TryRecvError> {
        let mut locked = self.queue.try_serve(n, |q| q.take_back(&mut self.lent))?;
        Ok(locked.copy_out(n, copy))
    }

    /// [`next_batch`](Self::next_batch) for hand-written futures.
    pub fn poll_next_batch(
        &mut self,
        cx: &mut Context<'_>,
        n: usize,
    ) -> Poll<Result<Option<Batch<'_, S>>, Error>> {
        let lent = ready!(self.poll_lend(cx, Demand::up_to(n), n, false))?;
        Poll::Ready(Ok(lent.then_some(Batch { stream: self })))
    }

    /// [`recv`](Self::recv) for hand-written futures.
    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<S::Item>, Error>> {
        self.poll_move(cx, 1, |items| items.next()).map_ok(Option::flatten)
    }

    /// Waits for one message, shows up to `n` to `copy`, and releases them at once. `copy` gets
    /// each item with the range of its messages that is meant. Gives their number: 0 at the end.
    pub fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        n: usize,
        copy: impl FnMut(&S::Item, Range<usize>),
    ) -> Poll<Result<usize, Error>> {
        let served = self
            .queue
            .poll_serve(cx, &mut self.caller, Demand::up_to(n), |q| q.take_back(&mut self.lent));
        served.map_ok(|locked| locked.map_or(0, |mut locked| locked.copy_out(n, copy)))
    }

    /// Drains the source, and says how many messages are waiting.
    pub fn waiting(&mut self) -> Result<usize, Error> {
        self.release();
        self.queue.waiting()
    }

    /// Waits until `n` messages are waiting, and says how many are: fewer only at the end or
    /// before a fault.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Overflow`] if `n` cannot wait at once. Nothing is lost.
    pub async fn wait_for(&mut self, n: usize) -> Result<usize, Error> {
        poll_fn(|cx| {
            let served = self.queue.poll_serve(cx, &mut self.caller, Demand::exactly(n), |q| {
                q.take_back(&mut self.lent)
            });
            served.map_ok(|locked| locked.map_or(0, |locked| locked.len()))
        })
        .await
    }

    /// Drops everything in the buffer and in the source. Returns under continuing traffic.
    pub fn discard(&mut self) -> Result<Discarded, Error> {
        let mut locked = self.queue.lock();
        locked.take_back(&mut self.lent);
        locked.discard()
    }

    /// The running totals.
    pub fn stats(&self) -> Stats {
        self.queue.stats()
    }

    /// How many completions the source holds at once.
    pub fn capacity(&self) -> usize {
        self.queue.capacity
    }

    /// A handle that counts waiting messages from any task.
    pub fn watcher(&self) -> Watcher<S> {
        Watcher { queue: self.queue.clone() }
    }

    /// A handle for a background task that must keep the source drained.
    pub fn pump(&self) -> Pump<S> {
        Pump::new(self.queue.clone())
    }

    /// A `Stream` of completions.
    pub fn into_stream(self) -> Items<S> {
        Items(Some(self))
    }

    /// A `Stream` of up to `n` completions at a time.
    pub fn into_batches(self, n: usize) -> Batches<S> {
        Batches(Some(self), n)
    }

    /// A handle for several consumers.
    pub fn into_shared(mut self) -> SharedStream<S> {
        self.release();
        SharedStream::new(self)
    }

    /// A source for another stream. An item that was partly read goes on whole.
    pub fn into_relay(mut self) -> Relay<S> {
        self.release();
        Relay::new(self)
    }

    /// The items of the last batch, until they go back. This is for an adapter that reads a batch
    /// over several polls, and so cannot keep the [`Batch`].
    pub fn lent(&self) -> &[S::Item] {
        &self.lent.items
    }

    /// [`Batch::release`] for such an adapter.
    pub fn release(&mut self) {
        self.queue.lock().take_back(&mut self.lent);
    }

    pub(crate) fn poll_move<R>(
        &mut self,
        cx: &mut Context<'_>,
        n: usize,
        collect: impl FnOnce(&mut dyn Iterator<Item = S::Item>) -> R,
    ) -> Poll<Result<Option<R>, Error>> {
        let served = self
            .queue
            .poll_serve(cx, &mut self.caller, Demand::up_to(n), |q| q.take_back(&mut self.lent));
        served.map_ok(|locked| locked.map(|mut locked| collect(&mut locked.move_out(n))))
    }

    /// Gives whether anything was lent; `false` is the end.
    #[inline]
    fn poll_lend(
        &mut self,
        cx: &mut Context<'_>,
        demand: Demand,
        n: usize,
        peek: bool,
    ) -> Poll<Result<bool, Error>> {
        let lent = &mut self.lent;
        let served = self.queue.poll_serve(cx, &mut self.caller, demand, |q| q.take_back(lent));
        served.map_ok(|locked| locked.map(|mut locked| locked.lend(n, peek, lent)).is_some())
    }

    fn try_lend(&mut self, n: usize, peek: bool) -> Result<Batch<'_, S>, TryRecvError> {
        let lent = &mut self.lent;
        self.queue.try_serve(n, |q| q.take_back(lent))?.lend(n, peek, lent);
        Ok(Batch { stream: self })
    }
}

impl<S: CompletionSource> Drop for CompletionStream<S> {
    fn drop(&mut self) {
        let mut locked = self.queue.lock();
        locked.take_back(&mut self.lent);
        locked.close(0);
    }
}

impl<S: CompletionSource> fmt::Debug for CompletionStream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionStream").field("stats", &self.stats()).finish_non_exhaustive()
    }
}
