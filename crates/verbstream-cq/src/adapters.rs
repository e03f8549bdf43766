//! `Stream` adapters. Each yields an error once, and then ends.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use crate::{CompletionSource, CompletionStream, Error};

/// The `Stream` of [`CompletionStream::into_stream`].
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct Items<S: CompletionSource>(pub(crate) Option<CompletionStream<S>>);

/// The `Stream` of [`CompletionStream::into_batches`].
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct Batches<S: CompletionSource>(pub(crate) Option<CompletionStream<S>>, pub(crate) usize);

impl<S: CompletionSource> Unpin for Items<S> {}
impl<S: CompletionSource> Unpin for Batches<S> {}

fn poll_fused<S: CompletionSource, T>(
    slot: &mut Option<CompletionStream<S>>,
    poll: impl FnOnce(&mut CompletionStream<S>) -> Poll<Result<Option<T>, Error>>,
) -> Poll<Option<Result<T, Error>>> {
    let Some(stream) = slot else { return Poll::Ready(None) };
    let next = ready!(poll(stream)).transpose();
    if !matches!(next, Some(Ok(_))) {
        *slot = None;
    }
    Poll::Ready(next)
}

impl<S: CompletionSource> Stream for Items<S> {
    type Item = Result<S::Item, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        poll_fused(&mut self.0, |stream| stream.poll_recv(cx))
    }
}

impl<S: CompletionSource> Stream for Batches<S> {
    type Item = Result<Vec<S::Item>, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let n = self.1;
        poll_fused(&mut self.0, |stream| stream.poll_move(cx, n, |items| items.collect()))
    }
}
