//! `Stream` adapters.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::{FusedStream, Stream};

use super::{Message, RecvQueue};
use crate::{Error, Result};

/// The `Stream` of [`RecvQueue::into_stream`]. It yields an error once, and then ends.
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct MessageStream(pub(super) Option<RecvQueue>);

/// The `Stream` of [`RecvQueue::into_batches`]. It yields an error once, and then ends.
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct BatchStream(pub(super) Option<RecvQueue>, pub(super) usize);

fn poll_fused<T>(
    queue: &mut Option<RecvQueue>,
    poll: impl FnOnce(&mut RecvQueue) -> Poll<Result<Option<T>>>,
) -> Poll<Option<Result<T>>> {
    let next = ready!(queue.as_mut().map_or(Poll::Ready(Ok(None)), poll)).transpose();
    queue.take_if(|_| !matches!(next, Some(Ok(_))));
    Poll::Ready(next)
}

impl Stream for MessageStream {
    type Item = Result<Message>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        poll_fused(&mut self.0, |queue| queue.poll_recv(cx))
    }
}

impl Stream for BatchStream {
    type Item = Result<Vec<Message>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let (n, mut messages) = (self.1, Vec::new());
        poll_fused(&mut self.0, |queue| {
            let copied = queue
                .0
                .poll_copy(cx, n, |run, indices| messages.extend(Message::from_run(run, indices)));
            copied.map_ok(|count| (count > 0).then_some(messages)).map_err(Error::from_queue)
        })
    }
}

impl FusedStream for MessageStream {
    fn is_terminated(&self) -> bool {
        self.0.is_none()
    }
}

impl FusedStream for BatchStream {
    fn is_terminated(&self) -> bool {
        self.0.is_none()
    }
}
