//! `Stream` adapters.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_core::{FusedStream, Stream};
use pin_project::pin_project;
use tokio::time::Sleep;

use super::{Message, RecvQueue};
use crate::{Error, Result};

impl RecvQueue {
    /// A `Stream` of owned messages.
    pub fn into_stream(self) -> MessageStream {
        MessageStream(Fused { queue: self, ended: false })
    }

    /// A `Stream` of from 1 to `n` owned messages at a time.
    pub fn into_batches(self, n: usize) -> BatchStream {
        BatchStream(Fused { queue: self, ended: false }, n)
    }

    /// The `Stream` of [`next_batch_within`](Self::next_batch_within), with owned messages.
    ///
    /// ```
    /// use std::{pin::pin, time::Duration};
    /// use futures::TryStreamExt;
    ///
    /// # #[tokio::main]
    /// # async fn main() -> verbstream::Result<()> {
    /// # let (near, far) = verbstream::Connection::pair()?;
    /// # let ((_, tx), (rx, _)) = (near.into_split(), far.into_split());
    /// let mut batches = pin!(rx.into_batches_within(64, Duration::from_millis(5)));
    /// tx.send_batch(["a", "b"]).await?;
    /// assert_eq!(batches.try_next().await?.unwrap().len(), 2);
    /// # Ok(()) }
    /// ```
    pub fn into_batches_within(self, n: usize, linger: Duration) -> BatchesWithin {
        BatchesWithin { queue: Fused { queue: self, ended: false }, n, linger, timer: None }
    }
}

/// A queue that yields an error once, and then ends.
#[derive(Debug)]
struct Fused {
    queue: RecvQueue,
    ended: bool,
}

impl Fused {
    #[inline]
    fn poll<T>(
        &mut self,
        poll: impl FnOnce(&mut RecvQueue) -> Poll<Result<Option<T>>>,
    ) -> Poll<Option<Result<T>>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let next = ready!(poll(&mut self.queue)).transpose();
        self.ended = !matches!(next, Some(Ok(_)));
        Poll::Ready(next)
    }
}

/// The `Stream` of [`RecvQueue::into_stream`]. It yields an error once, and then ends.
///
/// ```
/// use futures::TryStreamExt;
///
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// # let (near, far) = verbstream::Connection::pair()?;
/// # let ((_, tx), (rx, _)) = (near.into_split(), far.into_split());
/// tx.send_batch(["a", "b"]).await?;
/// tx.shutdown().await?;
/// let messages: Vec<_> = rx.into_stream().try_collect().await?;
/// assert_eq!(messages, ["a", "b"]);
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct MessageStream(Fused);

impl MessageStream {
    #[inline(never)]
    fn poll_next_slowly(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Message>>> {
        self.0.poll(|queue| queue.poll_recv(cx))
    }

    /// The queue, with every message that the stream has not yielded.
    pub fn into_inner(self) -> RecvQueue {
        self.0.queue
    }
}

impl Stream for MessageStream {
    type Item = Result<Message>;

    #[inline(always)]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        match self.0.queue.stream.copy_quickly(cx, Message::in_chunk) {
            Some(message) => Poll::Ready(Some(Ok(message))),
            None => self.poll_next_slowly(cx),
        }
    }
}

impl FusedStream for MessageStream {
    fn is_terminated(&self) -> bool {
        self.0.ended
    }
}

/// The `Stream` of [`RecvQueue::into_batches`]. It yields an error once, and then ends.
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct BatchStream(Fused, usize);

impl BatchStream {
    /// The queue, with every message that the stream has not yielded.
    pub fn into_inner(self) -> RecvQueue {
        self.0.queue
    }
}

impl Stream for BatchStream {
    type Item = Result<Vec<Message>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let (n, mut messages) = (self.1, Vec::new());
        self.0.poll(|queue| {
            let copied = queue
                .stream
                .poll_copy(cx, n, |run, indices| Message::extend(&mut messages, run, indices));
            copied.map_ok(|count| (count > 0).then_some(messages)).map_err(Error::from_queue)
        })
    }
}

impl FusedStream for BatchStream {
    fn is_terminated(&self) -> bool {
        self.0.ended
    }
}

/// The `Stream` of [`RecvQueue::into_batches_within`]. It yields an error once, and then ends.
#[pin_project]
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct BatchesWithin {
    queue: Fused,
    n: usize,
    linger: Duration,
    #[pin]
    timer: Option<Sleep>,
}

impl BatchesWithin {
    /// The queue, with every message that the stream has not yielded.
    pub fn into_inner(self) -> RecvQueue {
        self.queue.queue
    }
}

impl Stream for BatchesWithin {
    type Item = Result<Vec<Message>>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.project();
        this.queue.poll(|queue| {
            let polled = queue.stream.poll_next_batch_within(cx, *this.n, *this.linger, this.timer);
            let Some(batch) = ready!(polled).map_err(Error::from_queue)? else {
                return Poll::Ready(Ok(None));
            };
            let (mut messages, mut skip) = (Vec::with_capacity(batch.len()), batch.skip());
            for run in &batch {
                let end = run.count().min(skip + batch.len() - messages.len());
                Message::extend(&mut messages, run, std::mem::take(&mut skip)..end);
            }
            batch.release();
            Poll::Ready(Ok(Some(messages)))
        })
    }
}

impl FusedStream for BatchesWithin {
    fn is_terminated(&self) -> bool {
        self.queue.ended
    }
}
