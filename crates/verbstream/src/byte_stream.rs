//! A connection as a stream of bytes.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_sink::Sink;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use crate::recv::ByteReader;
use crate::{MessageSink, PeerInfo, RecvQueue, SendQueue};

/// The byte stream of [`Connection::into_io`](crate::Connection::into_io), for codecs, TLS and HTTP.
///
/// Each write is one message, and reads run messages together, so the peer may use either a
/// `ByteStream` or the queues. [`AsyncBufRead`] reads in place. As with TCP, written bytes leave by
/// themselves and flushing does nothing. Shutting down is [`SendQueue::shutdown`], and leaves
/// reading open. Dropping it closes it as it would a socket, except in a panic. A read gives 0 bytes only at the peer's end mark; a lost peer is an error.
///
/// A write takes at most [`SendQueue::max_reserve`] bytes, and uses at least a block of 64, so put a
/// `BufWriter` before a writer of single bytes. Reads skip empty messages. A lost peer is
/// `ConnectionReset`, and each `io::Error` wraps an [`Error`](crate::Error), which `get_ref` and
/// `downcast_ref` recover.
///
/// ```
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// # #[tokio::main]
/// # async fn main() -> std::io::Result<()> {
/// let (near, far) = verbstream::Connection::pair()?;
/// let (mut near, mut far) = (near.into_io(), far.into_io());
/// near.write_all(b"hello").await?;
/// near.shutdown().await?;
///
/// let mut text = String::new();
/// far.read_to_string(&mut text).await?;
/// assert_eq!(text, "hello");
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct ByteStream {
    reader: ByteReader,
    writer: MessageSink,
    peer: PeerInfo,
}

impl ByteStream {
    pub(crate) fn new(rx: RecvQueue, tx: SendQueue, peer: PeerInfo) -> Self {
        tx.finish_on_drop(true);
        Self { reader: ByteReader::new(rx), writer: tx.into_sink(), peer }
    }

    /// Who the peer is.
    pub fn peer_info(&self) -> PeerInfo {
        self.peer.clone()
    }
}

impl AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let reader = &mut self.get_mut().reader;
        ready!(reader.poll_fill(cx))?;
        Poll::Ready(Ok(reader.bytes()))
    }

    fn consume(mut self: Pin<&mut Self>, len: usize) {
        self.reader.consume(len);
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if into.remaining() > 0 {
            ready!(self.reader.poll_fill(cx))?;
        }
        while let len @ 1.. = self.reader.bytes().len().min(into.remaining()) {
            into.put_slice(&self.reader.bytes()[..len]);
            self.reader.consume(len);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writer.poll_write(cx, slices).map_err(Into::into)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_close(cx).map_err(Into::into)
    }
}
