//! The receiving half.

use std::any::Any;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use verbstream_cq::{CompletionSource, CompletionStream};

use super::quota::HeapQuota;
use super::source::{NoSource, UserSource};
use super::{AnySource, Batch, Message, Run, SharedRecvQueue, Watcher};
use crate::{Addr, Config, Discarded, Error, Result, Stats, TryRecvError};

/// Receives messages, a batch at a time. Dropping it fails the peer's sends.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// # let (near, far) = verbstream::Connection::pair()?;
/// # let ((_, tx), (mut rx, _)) = (near.into_split(), far.into_split());
/// tx.send_batch(["a", "b", "c"]).await?;
/// let batch = rx.next_batch(2).await?.unwrap();
/// assert_eq!((batch.len(), batch.backlog()), (2, 1));
/// # Ok(()) }
/// ```
///
/// # Cancel safety
///
/// Every call is cancel safe: messages stay in the queue until the poll that returns them.
///
/// # Errors
///
/// An `n` of 0 is [`InvalidInput`](crate::ErrorKind::InvalidInput). A fault comes after every
/// message that arrived before it, and then repeats. Only the peer's end mark gives `None`.
#[derive(Debug)]
pub struct RecvQueue {
    pub(crate) stream: CompletionStream<AnySource>,
    pub(crate) local_addr: Option<Addr>,
    /// What a higher layer shows of this queue: its `Peers`, or its `UdpBinding`.
    pub(crate) extension: Option<Box<dyn Any + Send + Sync>>,
}

#[inline]
fn batch(
    result: Result<Option<verbstream_cq::Batch<'_, AnySource>>, verbstream_cq::Error>,
) -> Result<Option<Batch<'_>>> {
    result.map(|batch| batch.map(Batch)).map_err(Error::from_queue)
}

/// The future of `next_batch`. Written by hand so that a hit is inlined into the caller.
struct NextBatch<'a> {
    queue: Option<&'a mut RecvQueue>,
    n: usize,
}

impl<'a> Future for NextBatch<'a> {
    type Output = Result<Option<Batch<'a>>>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let queue = this.queue.take().expect("a future is not polled after it is ready");
        match queue.stream.poll_next_batch(cx, this.n) {
            Poll::Ready(Ok(Some(_))) => Poll::Ready(Ok(queue.stream.last_batch().map(Batch))),
            Poll::Ready(ended) => Poll::Ready(ended.map(|_| None).map_err(Error::from_queue)),
            Poll::Pending => {
                this.queue = Some(queue);
                Poll::Pending
            }
        }
    }
}

impl Config {
    /// [`RecvQueue::from_source`] with these settings, of which [`wait`](Self::wait),
    /// [`prefetch`](Self::prefetch) and [`spill_limit`](Self::spill_limit) apply.
    ///
    /// # Errors
    ///
    /// A setting that is out of range.
    pub fn from_source<S>(&self, source: S) -> Result<RecvQueue>
    where
        S: CompletionSource + 'static,
        S::Item: Into<Bytes>,
    {
        self.check_ranges()?;
        Ok(RecvQueue::from_user_source(source, self))
    }
}

impl RecvQueue {
    /// The address that the queue was [bound](Self::bind) to, with the port that was picked.
    pub fn local_addr(&self) -> Option<Addr> {
        self.local_addr.clone()
    }

    /// A queue over a source of your own, with one message for each of its items.
    ///
    /// [`verbstream_cq`] has an example of a source. Draining stops while 64 MiB are waiting.
    pub fn from_source<S>(source: S) -> Self
    where
        S: CompletionSource + 'static,
        S::Item: Into<Bytes>,
    {
        Self::from_user_source(source, &Config::new())
    }

    fn from_user_source<S>(source: S, config: &Config) -> Self
    where
        S: CompletionSource<Item: Into<Bytes>> + 'static,
    {
        let quota = HeapQuota::new(config.spill_limit.max(1));
        Self::new(UserSource { source, staging: Default::default(), quota }, config)
    }

    pub(crate) fn new(
        source: impl CompletionSource<Item = Run> + 'static,
        config: &Config,
    ) -> Self {
        let source = AnySource(Box::new(source));
        let stream = CompletionStream::with_options(source, config.queue_options());
        Self { stream, local_addr: None, extension: None }
    }

    /// The source of a queue that was never read.
    pub(crate) fn into_source(self) -> AnySource {
        self.stream
            .into_source(AnySource(Box::new(NoSource)))
            .unwrap_or_else(|relay| AnySource(relay))
    }

    /// Waits for one message, and gives from 1 to `n`. `None` is the end.
    ///
    /// If the pre-fetch buffer holds `n`, the device is not touched.
    #[inline(always)]
    pub fn next_batch(
        &mut self,
        n: usize,
    ) -> impl Future<Output = Result<Option<Batch<'_>>>> + Send {
        NextBatch { queue: Some(self), n }
    }

    /// Waits for `n` messages. Gives fewer only at the end or before a fault.
    ///
    /// If the window fills first, waiting messages move to the heap so that the sender can go on.
    ///
    /// # Errors
    ///
    /// [`Overflow`](crate::ErrorKind::Overflow) past [`Config::spill_limit`]. Nothing is lost.
    pub async fn next_batch_exact(&mut self, n: usize) -> Result<Option<Batch<'_>>> {
        batch(self.stream.next_batch_exact(n).await)
    }

    /// Waits for `n` messages, or until the oldest has waited `linger` in the pre-fetch buffer, or
    /// until [`Config::spill_limit`] is reached. With no message it waits for the first.
    pub async fn next_batch_within(
        &mut self,
        n: usize,
        linger: Duration,
    ) -> Result<Option<Batch<'_>>> {
        batch(self.stream.next_batch_within(n, linger).await)
    }

    /// Like [`next_batch`](Self::next_batch), but the messages stay queued.
    pub async fn peek(&mut self, n: usize) -> Result<Option<Batch<'_>>> {
        batch(self.stream.peek(n).await)
    }

    /// Waits for one message, and gives it owned. `None` is the end.
    #[inline]
    pub fn recv(&mut self) -> impl Future<Output = Result<Option<Message>>> + Send {
        poll_fn(|cx| self.poll_recv(cx))
    }

    /// [`next_batch`](Self::next_batch) without waiting.
    #[inline]
    pub fn try_next_batch(&mut self, n: usize) -> Result<Batch<'_>, TryRecvError> {
        self.stream.try_next_batch(n).map(Batch).map_err(TryRecvError::from_queue)
    }

    /// [`peek`](Self::peek) without waiting.
    pub fn try_peek(&mut self, n: usize) -> Result<Batch<'_>, TryRecvError> {
        self.stream.try_peek(n).map(Batch).map_err(TryRecvError::from_queue)
    }

    /// [`recv`](Self::recv) without waiting.
    pub fn try_recv(&mut self) -> Result<Message, TryRecvError> {
        let mut message = None;
        self.stream
            .try_copy(1, |run, indices| message = Message::from_run(run, indices.start))
            .map_err(TryRecvError::from_queue)?;
        message.ok_or(TryRecvError::Empty)
    }

    /// [`next_batch`](Self::next_batch) for hand-written futures. Only the waker of the latest
    /// call is kept.
    #[inline]
    pub fn poll_next_batch(
        &mut self,
        cx: &mut Context<'_>,
        n: usize,
    ) -> Poll<Result<Option<Batch<'_>>>> {
        self.stream.poll_next_batch(cx, n).map(batch)
    }

    /// [`recv`](Self::recv) for hand-written futures. Only the waker of the latest call is kept.
    #[inline(always)]
    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Message>>> {
        match self.stream.copy_quickly(cx, Message::in_chunk) {
            Some(message) => Poll::Ready(Ok(Some(message))),
            None => self.poll_recv_slowly(cx),
        }
    }

    #[inline(never)]
    fn poll_recv_slowly(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Message>>> {
        let mut message = None;
        let copied = self
            .stream
            .poll_copy(cx, 1, |run, indices| message = Message::from_run(run, indices.start));
        copied.map_ok(|_| message).map_err(Error::from_queue)
    }

    /// How many messages are waiting, those still in the device too. It takes none.
    pub fn waiting(&mut self) -> Result<usize> {
        self.stream.waiting().map_err(Error::from_queue)
    }

    /// Waits until `n` messages are waiting, and says how many are: fewer only at the end or
    /// before a fault. It takes none.
    ///
    /// # Errors
    ///
    /// As for [`next_batch_exact`](Self::next_batch_exact).
    pub async fn wait_for(&mut self, n: usize) -> Result<usize> {
        self.stream.wait_for(n).await.map_err(Error::from_queue)
    }

    /// Drops every waiting message, those still in the device too. It returns under continuing
    /// traffic. A large message that is only partly here is kept.
    pub fn discard(&mut self) -> Result<Discarded> {
        self.stream.discard().map_err(Error::from_queue)
    }

    /// The running totals.
    pub fn stats(&self) -> Stats {
        self.stream.stats()
    }

    /// The receive window in slots; see [`Config::queue_depth`] and [`Config::slots`].
    pub fn capacity(&self) -> usize {
        self.stream.capacity()
    }

    /// A handle that counts waiting messages from any task.
    pub fn watcher(&self) -> Watcher {
        Watcher(self.stream.watcher())
    }

    /// A handle for several consumers.
    pub fn into_shared(self) -> SharedRecvQueue {
        SharedRecvQueue(self.stream.into_shared())
    }
}
