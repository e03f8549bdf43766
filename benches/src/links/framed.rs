//! Tokio's `Framed` over a socket, with a length prefix: what a service would use otherwise.

use std::io;
use std::slice::ChunksExact;

use anyhow::{Context, Result};
use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio_util::bytes::{BufMut, BytesMut};
use tokio_util::codec::{Encoder, FramedRead, FramedWrite, LengthDelimitedCodec};
use verbstream_workloads::{Job, Outcome, Role, Rx, Tx};

use super::rendezvous;

/// Raised from the default of 8 KiB, so that a read takes all that the socket holds.
const BUFFER: usize = 256 << 10;

pub(crate) async fn run(job: &Job, role: Role, address: &str) -> Result<Outcome> {
    let (mut tx, mut rx) = split(rendezvous::connect(role, address)?, BUFFER)?;
    verbstream_workloads::run(job, role, &mut tx, &mut rx).await
}

pub(crate) async fn run_tcp(job: &Job, role: Role, address: &str, tls: bool) -> Result<Outcome> {
    if tls {
        let (mut tx, mut rx) =
            frame(tokio::io::split(super::tls::connect(role, address).await?), BUFFER);
        return verbstream_workloads::run(job, role, &mut tx, &mut rx).await;
    }
    let (mut tx, mut rx) =
        frame(rendezvous::connect_tcp(role, address).await?.into_split(), BUFFER);
    verbstream_workloads::run(job, role, &mut tx, &mut rx).await
}

pub(super) fn split(
    socket: std::os::unix::net::UnixStream,
    buffer: usize,
) -> Result<(Sender, Receiver)> {
    socket.set_nonblocking(true)?;
    Ok(frame(UnixStream::from_std(socket)?.into_split(), buffer))
}

fn frame<R: AsyncRead, W: AsyncWrite>(
    (reader, writer): (R, W),
    buffer: usize,
) -> (Sender<W>, Receiver<R>) {
    let rx = Receiver(FramedRead::with_capacity(reader, LengthDelimitedCodec::new(), buffer));
    let mut tx = Sender(FramedWrite::new(writer, LengthPrefix));
    tx.0.set_backpressure_boundary(buffer);
    (tx, rx)
}

/// Writes the frames of `LengthDelimitedCodec` from a slice, which saves a `Bytes` a message.
pub(super) struct LengthPrefix;

impl Encoder<&[u8]> for LengthPrefix {
    type Error = io::Error;

    fn encode(&mut self, message: &[u8], frames: &mut BytesMut) -> io::Result<()> {
        frames.put_u32(message.len().try_into().map_err(io::Error::other)?);
        frames.put_slice(message);
        Ok(())
    }
}

pub(super) struct Sender<W = OwnedWriteHalf>(pub(super) FramedWrite<W, LengthPrefix>);

impl<W: AsyncWrite + Unpin> Tx for Sender<W> {
    type Error = io::Error;

    async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self.0.send(message).await
    }

    async fn send_batch(&mut self, messages: ChunksExact<'_, u8>) -> io::Result<()> {
        for message in messages {
            self.0.feed(message).await?;
        }
        self.0.flush().await
    }

    async fn send_all(&mut self, messages: &[Vec<u8>]) -> io::Result<()> {
        for message in messages {
            self.0.feed(message).await?;
        }
        self.0.flush().await
    }
}

pub(super) struct Receiver<R = OwnedReadHalf>(pub(super) FramedRead<R, LengthDelimitedCodec>);

impl<R: AsyncRead + Unpin> Rx for Receiver<R> {
    async fn receive(&mut self, _: usize, mut read: impl FnMut(&[u8])) -> Result<()> {
        read(&self.0.next().await.context("the peer ended early")??);
        Ok(())
    }
}
