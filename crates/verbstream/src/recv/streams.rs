//! `Stream` adapters.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::{FusedStream, Stream};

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
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct MessageStream(Fused);

impl MessageStream {
    /// The queue, with every message that the stream has not yielded.
    pub fn into_inner(self) -> RecvQueue {
        self.0.queue
    }
}

impl Stream for MessageStream {
    type Item = Result<Message>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll(|queue| queue.poll_recv(cx))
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
                .poll_copy(cx, n, |run, indices| messages.extend(Message::from_run(run, indices)));
            copied.map_ok(|count| (count > 0).then_some(messages)).map_err(Error::from_queue)
        })
    }
}

impl FusedStream for BatchStream {
    fn is_terminated(&self) -> bool {
        self.0.ended
    }
}
