//! The one consumer of a source.

use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::coop;
use tokio::time::{Instant, Sleep, sleep};

use crate::cursor::Cursor;
use crate::queue::{Caller, Demand, Locked, Queue};
use crate::relay::Relay;
use crate::{
    Batch, Batches, CompletionSource, Discarded, Error, ErrorKind, Items, Options, Pump,
    SharedStream, Stats, TryRecvError, Watcher,
};

/// A call that the cursor serves spends a unit of Tokio's budget once in this many, since that costs
/// half as much as the rest of the call. So a consumer yields at least every 1,024 calls.
const HITS_PER_BUDGET: u64 = 8;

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
    pub(crate) cursor: Cursor<S::Item>,
    caller: Caller,
    /// Keeps the time for a caller on another executor.
    runtime: Option<Handle>,
}

impl<S: CompletionSource> CompletionStream<S> {
    /// A stream with the default [`Options`].
    pub fn new(source: S) -> Self {
        Self::with_options(source, Options::new())
    }

    /// A stream with the given options.
    pub fn with_options(source: S, options: Options) -> Self {
        let queue = Arc::new(Queue::new(source, options));
        let mut cursor = Cursor::new();
        cursor.items.reserve(queue.capacity.min(Options::MAX_PREFETCH));
        Self {
            queue,
            cursor,
            caller: Caller::new(options.wait),
            runtime: Handle::try_current().ok(),
        }
    }

    /// Waits for one message, and gives up to `n`. `None` is the end.
    pub async fn next_batch(&mut self, n: usize) -> Result<Option<Batch<'_, S>>, Error> {
        let lent = poll_fn(|cx| self.poll_take(cx, n, false)).await?;
        Ok(lent.then_some(Batch { stream: self }))
    }

    /// Waits for `n` messages. Gives fewer only at the end or before a fault.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Overflow`] if `n` cannot wait at once. Nothing is lost.
    pub async fn next_batch_exact(&mut self, n: usize) -> Result<Option<Batch<'_, S>>, Error> {
        let lent = poll_fn(|cx| self.poll_take(cx, n, true)).await?;
        Ok(lent.then_some(Batch { stream: self }))
    }

    /// Waits for `n` messages, or until the oldest has waited `linger` in the pre-fetch buffer,
    /// or until no more can wait. It does not linger if neither the caller nor the stream's maker ran
    /// in a Tokio runtime.
    pub async fn next_batch_within(
        &mut self,
        n: usize,
        linger: Duration,
    ) -> Result<Option<Batch<'_, S>>, Error> {
        let mut timer = pin!(None);
        let lent = poll_fn(|cx| self.poll_take_within(cx, n, linger, timer.as_mut())).await?;
        Ok(lent.then_some(Batch { stream: self }))
    }

    /// [`next_batch_within`](Self::next_batch_within) for hand-written futures. `timer` is `None`
    /// at first, and again whenever this is ready.
    pub fn poll_next_batch_within(
        &mut self,
        cx: &mut Context<'_>,
        n: usize,
        linger: Duration,
        timer: Pin<&mut Option<Sleep>>,
    ) -> Poll<Result<Option<Batch<'_, S>>, Error>> {
        let lent = ready!(self.poll_take_within(cx, n, linger, timer))?;
        Poll::Ready(Ok(lent.then_some(Batch { stream: self })))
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
    #[inline]
    pub fn try_next_batch(&mut self, n: usize) -> Result<Batch<'_, S>, TryRecvError> {
        if self.holds(n) {
            self.hit(n);
            return Ok(Batch { stream: self });
        }
        self.try_lend(n, false)
    }

    /// [`peek`](Self::peek) without waiting.
    pub fn try_peek(&mut self, n: usize) -> Result<Batch<'_, S>, TryRecvError> {
        self.try_lend(n, true)
    }

    /// [`recv`](Self::recv) without waiting.
    pub fn try_recv(&mut self) -> Result<S::Item, TryRecvError> {
        let mut locked = self.queue.try_serve(1, |q| q.take_back(&mut self.cursor))?;
        locked.move_out(1).next().ok_or(TryRecvError::Empty)
    }

    /// [`poll_copy`](Self::poll_copy) without waiting.
    pub fn try_copy(
        &mut self,
        n: usize,
        copy: impl FnMut(&S::Item, Range<usize>),
    ) -> Result<usize, TryRecvError> {
        if !(self.cursor.is_copy && self.holds(n)) {
            let mut locked = self.queue.try_serve(n, |q| q.take_back(&mut self.cursor))?;
            if !locked.copy_ahead(n, &mut self.cursor) {
                return Ok(locked.copy_out(n, copy));
            }
        }
        Ok(self.hit_copy(n, copy))
    }

    /// [`next_batch`](Self::next_batch) for hand-written futures.
    #[inline(always)]
    pub fn poll_next_batch(
        &mut self,
        cx: &mut Context<'_>,
        n: usize,
    ) -> Poll<Result<Option<Batch<'_, S>>, Error>> {
        let lent = ready!(self.poll_take(cx, n, false))?;
        Poll::Ready(Ok(lent.then_some(Batch { stream: self })))
    }

    /// [`recv`](Self::recv) for hand-written futures.
    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<S::Item>, Error>> {
        self.poll_move(cx, 1, |items| items.next()).map_ok(Option::flatten)
    }

    /// Waits for one message, shows up to `n` to `copy`, and releases them at once. `copy` gets
    /// each item with the range of its messages that is meant. Gives their number: 0 at the end.
    #[inline]
    pub fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        n: usize,
        copy: impl FnMut(&S::Item, Range<usize>),
    ) -> Poll<Result<usize, Error>> {
        if self.cursor.is_copy && self.holds(n) {
            ready!(self.poll_budget(cx));
        } else {
            let served = ready!(self.poll_serve(cx, Demand::up_to(n)))?;
            let Some((mut locked, cursor)) = served else { return Poll::Ready(Ok(0)) };
            if !locked.copy_ahead(n, cursor) {
                return Poll::Ready(Ok(locked.copy_out(n, copy)));
            }
        }
        Poll::Ready(Ok(self.hit_copy(n, copy)))
    }

    /// [`poll_copy`](Self::poll_copy) of one message, if that takes no more than a step of the cursor.
    /// `copy` gets an item that [`copy_ahead`](CompletionSource::copy_ahead) made, and an index.
    #[inline(always)]
    pub fn copy_quickly<R>(
        &mut self,
        cx: &mut Context<'_>,
        copy: impl FnOnce(&S::Item, usize) -> R,
    ) -> Option<R> {
        let is_held = self.cursor.is_copy && self.cursor.in_item > 1;
        if !is_held || self.queue.is_interrupted() || self.poll_budget(cx).is_pending() {
            return None;
        }
        let (item, index) = (self.cursor.items.first()?, self.cursor.gone);
        self.queue.hits.count(1, S::bytes(item, index..index + 1));
        self.queue.hits.count_copied(1);
        (self.cursor.gone, self.cursor.in_item) = (index + 1, self.cursor.in_item - 1);
        Some(copy(item, index))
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
            let served = self.poll_serve(cx, Demand::exactly(n));
            served.map_ok(|served| served.map_or(0, |(locked, _)| locked.len()))
        })
        .await
    }

    /// Drops everything in the buffer and in the source. Returns under continuing traffic.
    pub fn discard(&mut self) -> Result<Discarded, Error> {
        let mut locked = self.queue.lock();
        locked.take_back(&mut self.cursor);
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

    /// Takes the source of a stream that was never drained, and leaves `stand_in`. If a watcher or a
    /// pump may drain it, this gives the whole stream as a source.
    #[doc(hidden)]
    pub fn into_source(self, stand_in: S) -> Result<S, Box<Relay<S>>> {
        match Arc::strong_count(&self.queue) {
            1 => Ok(std::mem::replace(self.queue.lock().source(), stand_in)),
            _ => Err(Box::new(Relay::new(self))),
        }
    }

    /// The items of the last batch, until they go back. This is for an adapter that reads a batch
    /// over several polls, and so cannot keep the [`Batch`].
    #[inline]
    pub fn lent(&self) -> &[S::Item] {
        &self.cursor.items[self.cursor.batch.clone()]
    }

    /// The last batch again, unless it has gone back. A future can so give it after its last poll.
    #[inline(always)]
    pub fn last_batch(&mut self) -> Option<Batch<'_, S>> {
        (self.cursor.len > 0).then_some(Batch { stream: self })
    }

    /// [`Batch::release`] for such an adapter.
    #[inline(never)]
    pub fn release(&mut self) {
        self.queue.lock().take_back(&mut self.cursor);
    }

    pub(crate) fn poll_move<R>(
        &mut self,
        cx: &mut Context<'_>,
        n: usize,
        collect: impl FnOnce(&mut dyn Iterator<Item = S::Item>) -> R,
    ) -> Poll<Result<Option<R>, Error>> {
        let served = self.poll_serve(cx, Demand::up_to(n));
        served.map_ok(|served| served.map(|(mut locked, _)| collect(&mut locked.move_out(n))))
    }

    /// Empties the cursor, and waits until `demand` is met. `None` is the end.
    #[inline]
    fn poll_serve(
        &mut self,
        cx: &mut Context<'_>,
        demand: Demand,
    ) -> Poll<Result<Option<Served<'_, S>>, Error>> {
        let cursor = &mut self.cursor;
        let served = self.queue.poll_serve(cx, &mut self.caller, demand, Some(cursor));
        served.map_ok(|locked| locked.map(|locked| (locked, cursor)))
    }

    /// Makes a batch. Gives `false` at the end.
    #[inline(always)]
    fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        n: usize,
        exact: bool,
    ) -> Poll<Result<bool, Error>> {
        if n.wrapping_sub(1) < self.cursor.in_item && !self.queue.is_interrupted() {
            ready!(self.poll_budget(cx));
            self.hit(n);
            return Poll::Ready(Ok(true));
        }
        // After a lone message, the next is likely to be one too.
        if self.cursor.gone == 1 && !exact && n > 0 && self.exchange(cx) {
            return Poll::Ready(Ok(true));
        }
        self.poll_take_slowly(cx, n, exact)
    }

    #[inline(never)]
    fn exchange(&mut self, cx: &mut Context<'_>) -> bool {
        let is_made = self.cursor.len == 1
            && self.cursor.beyond == 0
            && !self.cursor.is_copy
            && self.poll_budget(cx).is_ready()
            && self.queue.exchange(&mut self.cursor);
        if is_made {
            self.caller.spinner.found_at_once();
        }
        is_made
    }

    #[inline(never)]
    fn poll_take_slowly(
        &mut self,
        cx: &mut Context<'_>,
        n: usize,
        exact: bool,
    ) -> Poll<Result<bool, Error>> {
        if self.holds(n) {
            ready!(self.poll_budget(cx));
            self.hit(n);
            return Poll::Ready(Ok(true));
        }
        let demand = if exact { Demand::exactly(n) } else { Demand::batch(n) };
        self.poll_lend(cx, demand, n, false)
    }

    fn poll_take_within(
        &mut self,
        cx: &mut Context<'_>,
        n: usize,
        linger: Duration,
        mut timer: Pin<&mut Option<Sleep>>,
    ) -> Poll<Result<bool, Error>> {
        if timer.is_none() && !self.holds(n) {
            let home = self.runtime.clone();
            let served = ready!(self.poll_serve(cx, Demand::up_to(n)))?;
            let Some((mut locked, cursor)) = served else { return Poll::Ready(Ok(false)) };
            let oldest = (locked.len() < n).then(|| locked.oldest_arrival()).flatten();
            let left = oldest
                .map_or(Duration::ZERO, |oldest| linger.saturating_sub(Instant::now() - oldest));
            let runtime = (!left.is_zero()).then(|| Handle::try_current().ok().or(home)).flatten();
            let Some(runtime) = runtime else {
                locked.lend(locked.ration(n), false, cursor);
                return Poll::Ready(Ok(true));
            };
            let _entered = runtime.enter();
            timer.set(Some(sleep(left)));
        }
        // The messages come first, since a timer panics once its runtime has gone.
        if let Some(sleep) = timer.as_mut().as_pin_mut() {
            match self.poll_lend(cx, Demand::exactly(n), n, false) {
                Poll::Pending => ready!(sleep.poll(cx)),
                Poll::Ready(Err(error)) if error.kind() == ErrorKind::Overflow => {}
                taken => {
                    timer.set(None);
                    return taken;
                }
            }
        }
        timer.set(None);
        self.poll_take(cx, n, false)
    }

    #[inline(always)]
    fn holds(&self, n: usize) -> bool {
        self.cursor.holds(n) && !self.queue.is_interrupted()
    }

    #[inline(always)]
    fn poll_budget(&self, cx: &mut Context<'_>) -> Poll<()> {
        if self.queue.hits.batches().is_multiple_of(HITS_PER_BUDGET) {
            return spend_budget(cx);
        }
        Poll::Ready(())
    }

    /// Makes a batch of `n` messages that the cursor holds.
    #[inline(always)]
    fn hit(&mut self, n: usize) {
        let bytes = self.cursor.advance::<S>(n);
        self.queue.hits.count(n, bytes);
    }

    /// Shows `n` messages of the cursor's copy to `copy`.
    #[inline(always)]
    fn hit_copy(&mut self, n: usize, mut copy: impl FnMut(&S::Item, Range<usize>)) -> usize {
        let cursor = &mut self.cursor;
        let (item, messages) = (&cursor.items[0], cursor.gone..cursor.gone + n);
        copy(item, messages.clone());
        self.queue.hits.count(n, S::bytes(item, messages));
        self.queue.hits.count_copied(n);
        (cursor.gone, cursor.in_item) = (cursor.gone + n, cursor.in_item - n);
        // That may have been the last of its item, whose room the source is owed now.
        if cursor.in_item == 0 {
            self.release();
        }
        n
    }

    /// Makes a batch under the lock. Gives `false` at the end.
    #[inline(never)]
    fn poll_lend(
        &mut self,
        cx: &mut Context<'_>,
        demand: Demand,
        n: usize,
        peek: bool,
    ) -> Poll<Result<bool, Error>> {
        let served = self.poll_serve(cx, demand);
        served.map_ok(|served| {
            let Some((mut locked, cursor)) = served else { return false };
            // Otherwise an exchange has made the batch.
            if cursor.len == 0 {
                locked.lend(locked.ration(n).max(demand.least), peek, cursor);
            }
            true
        })
    }

    fn try_lend(&mut self, n: usize, peek: bool) -> Result<Batch<'_, S>, TryRecvError> {
        let cursor = &mut self.cursor;
        let mut locked = self.queue.try_serve(n, |q| q.take_back(cursor))?;
        locked.lend(locked.ration(n), peek, cursor);
        drop(locked);
        Ok(Batch { stream: self })
    }
}

/// The locked queue, which has messages, and the empty cursor.
type Served<'a, S> = (Locked<'a, S>, &'a mut Cursor<<S as CompletionSource>::Item>);

#[inline(never)]
fn spend_budget(cx: &mut Context<'_>) -> Poll<()> {
    coop::poll_proceed(cx).map(|budget| budget.made_progress())
}

impl<S: CompletionSource> Drop for CompletionStream<S> {
    fn drop(&mut self) {
        let mut locked = self.queue.lock();
        locked.source().abandon();
        locked.take_back(&mut self.cursor);
        locked.close(0);
    }
}

impl<S: CompletionSource> fmt::Debug for CompletionStream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionStream").field("stats", &self.stats()).finish_non_exhaustive()
    }
}
