//! The `Sink` adapter.

use std::fmt;
use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_sink::Sink;

use super::SendQueue;
use super::large::Progress;
use super::wait_list::RoomTicket;
use crate::{Error, ErrorKind, Result};

/// The `Sink` of [`SendQueue::into_sink`]. It holds at most one message.
///
/// Flushing it queues that message, as [`SendQueue::send`] does; it does not wait for the peer.
/// Closing it is [`SendQueue::shutdown`]. To relay a queue, forward `rx.into_stream().map_ok(Bytes::from)`.
///
/// ```
/// use futures::SinkExt;
///
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// # let (near, far) = verbstream::Connection::pair()?;
/// # let ((_, tx), (mut rx, _)) = (near.into_split(), far.into_split());
/// let mut sink = tx.into_sink();
/// sink.send("hello".into()).await?;
/// sink.close().await?;
/// assert_eq!(rx.recv().await?.unwrap(), "hello");
/// # Ok(()) }
/// ```
#[must_use = "sinks do nothing unless polled"]
pub struct MessageSink {
    /// Before `queue`, so that an abort mark precedes the end mark.
    pending: Option<(Bytes, Option<Progress>)>,
    closing: Option<Pin<Box<dyn Future<Output = Result<()>> + Send + Sync>>>,
    /// The place in line of a byte stream's write.
    ticket: Option<RoomTicket>,
    queue: SendQueue,
}

impl SendQueue {
    /// A `Sink` of messages. Closing it is [`shutdown`](Self::shutdown).
    pub fn into_sink(self) -> MessageSink {
        MessageSink { pending: None, closing: None, ticket: None, queue: self }
    }
}

impl MessageSink {
    /// The queue. Flush the sink first: a message that it still holds is not sent.
    pub fn into_inner(self) -> SendQueue {
        self.queue
    }

    /// For a byte stream: sends the start of `slices` as one message, and says how much that was.
    pub(crate) fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<Result<usize>> {
        self.queue.0.poll_write(cx, &mut self.ticket, slices)
    }

    fn poll_pending(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Some((message, progress)) = &mut self.pending else { return Poll::Ready(Ok(())) };
        let sent = ready!(self.queue.0.poll_send(cx, progress, message));
        self.pending = None;
        Poll::Ready(sent)
    }
}

impl Sink<Bytes> for MessageSink {
    type Error = Error;

    #[inline]
    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.pending.is_none() { Poll::Ready(Ok(())) } else { self.poll_pending(cx) }
    }

    #[inline]
    fn start_send(mut self: Pin<&mut Self>, message: Bytes) -> Result<()> {
        if self.pending.is_some() {
            let text = "the sink still holds a message; wait for `poll_ready` before `start_send`";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        if let Some(sent) = self.queue.0.send_quickly(&message) {
            return sent;
        }
        self.queue.0.check_size(message.len())?;
        self.pending = Some((message, None));
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_pending(cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let this = self.get_mut();
        ready!(this.poll_pending(cx))?;
        let closing = this.closing.get_or_insert_with(|| {
            let queue = this.queue.clone();
            Box::pin(async move { queue.shutdown().await })
        });
        let closed = ready!(closing.as_mut().poll(cx));
        this.closing = None;
        Poll::Ready(closed)
    }
}

impl fmt::Debug for MessageSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MessageSink").field("queue", &self.queue).finish_non_exhaustive()
    }
}
