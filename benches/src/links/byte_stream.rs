//! Byte streams: `into_io()` and Tokio's sockets, through the same reads and writes.

use std::io;

use anyhow::{Result, ensure};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::UnixStream;
use verbstream_workloads::{Job, Outcome, Role, Rx, Tx};

use super::options::LinkOptions;
use super::rendezvous;

/// So that a read takes all that a socket holds.
const BUFFER: usize = 256 << 10;

pub(crate) async fn run_verbstream(
    job: &Job,
    role: Role,
    address: &str,
    options: LinkOptions,
) -> Result<Outcome> {
    run(job, role, super::verbstream::connect(role, address, options).await?.into_io()).await
}

pub(crate) async fn run_unix(job: &Job, role: Role, address: &str) -> Result<Outcome> {
    let socket = rendezvous::connect(role, address)?;
    socket.set_nonblocking(true)?;
    run(job, role, UnixStream::from_std(socket)?).await
}

pub(crate) async fn run_tcp(job: &Job, role: Role, address: &str, tls: bool) -> Result<Outcome> {
    if tls {
        return run(job, role, super::tls::connect(role, address).await?).await;
    }
    run(job, role, rendezvous::connect_tcp(role, address).await?).await
}

async fn run(job: &Job, role: Role, stream: impl AsyncRead + AsyncWrite) -> Result<Outcome> {
    let (reader, writer) = tokio::io::split(stream);
    let mut rx =
        Receiver { reader, buffer: vec![0; BUFFER.max(job.size)], filled: 0, size: job.size };
    let mut tx = Sender(writer);
    let outcome = verbstream_workloads::run(job, role, &mut tx, &mut rx).await?;
    tx.0.shutdown().await?;
    ensure!(rx.filled + rx.reader.read(&mut [0]).await? == 0, "bytes came after the last message");
    Ok(outcome)
}

struct Sender<S>(WriteHalf<S>);

impl<S: AsyncWrite> Tx for Sender<S> {
    type Error = io::Error;

    async fn send(&mut self, message: &[u8]) -> io::Result<()> {
        self.0.write_all(message).await?;
        self.0.flush().await
    }
}

/// Every message has the job's size, so the stream needs no framing.
struct Receiver<S> {
    reader: ReadHalf<S>,
    buffer: Vec<u8>,
    filled: usize,
    size: usize,
}

impl<S: AsyncRead> Rx for Receiver<S> {
    async fn receive(&mut self, most: usize, read: impl FnMut(&[u8])) -> Result<()> {
        let end = self.buffer.len().min(most.saturating_mul(self.size));
        while self.filled < self.size {
            let len = self.reader.read(&mut self.buffer[self.filled..end]).await?;
            ensure!(len > 0, "the peer ended early");
            self.filled += len;
        }
        let whole = self.filled / self.size * self.size;
        self.buffer[..whole].chunks_exact(self.size).for_each(read);
        self.buffer.copy_within(whole..self.filled, 0);
        self.filled -= whole;
        Ok(())
    }
}
