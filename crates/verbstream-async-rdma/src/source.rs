//! The source, and the task that feeds it.

use std::alloc::Layout;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_rdma::{LocalMr, LocalMrReadAccess, Rdma};
use bytes::Bytes;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{self, error::TryRecvError};
use tokio::task::AbortHandle;
use verbstream::source::{CompletionSource, Drained, Prefetch, Signal};

use crate::posted::{Posted, explain};

/// Messages that wait for a drain. async-rdma's default mode holds as many.
const BACKLOG: usize = 1024;
/// What async-rdma's queue pairs hold unless `set_qp_max_recv_wr` says otherwise.
const DEFAULT_DEPTH: usize = 10;
/// Half of async-rdma's default completion queue, which its sends share.
const MAX_DEPTH: usize = 512;
/// The largest message of InfiniBand.
const MAX_LEN: usize = 1 << 31;

/// The messages of an async-rdma connection, for [`RecvQueue::from_source`].
///
/// A task on the current runtime receives up to 1,024 messages ahead of the queue, so nothing else
/// should receive messages on that connection. Sends, reads and writes go on as before, through
/// another clone of the `Arc`. Dropping the source ends the task, and drops what it had received.
///
/// The [crate's page](crate) lists the faults of async-rdma that show through.
///
/// [`RecvQueue::from_source`]: verbstream::RecvQueue::from_source
#[derive(Debug)]
pub struct RdmaSource {
    messages: mpsc::Receiver<io::Result<Bytes>>,
    signal: Signal,
    task: AbortHandle,
}

impl RdmaSource {
    /// For a connection in async-rdma's default mode: it takes the place of `receive`.
    ///
    /// # Errors
    ///
    /// There is no current Tokio runtime. A connection in raw mode fails the queue's first call.
    pub fn new(rdma: impl Into<Arc<Rdma>>) -> io::Result<Self> {
        Ok(Self::start(&runtime()?, Mode::Default(rdma.into())))
    }

    /// For a connection in raw mode: it takes the place of `receive_raw`, and keeps 10 receives of
    /// `len` bytes posted from now on. Every message has that length, padded with zeros.
    ///
    /// # Errors
    ///
    /// `len` is not from 1 byte to 2 GiB, or there is no current Tokio runtime.
    pub fn raw(rdma: impl Into<Arc<Rdma>>, len: usize) -> io::Result<Self> {
        Self::raw_with_depth(rdma, len, DEFAULT_DEPTH)
    }

    /// Like [`raw`](Self::raw), with `depth` receives posted, for a connection that was built with
    /// `set_qp_max_recv_wr`. Each takes `len` bytes of locked memory.
    ///
    /// # Errors
    ///
    /// As for `raw`, or `depth` is not from 1 to 512. If the connection takes fewer receives, the
    /// queue fails after the messages that those have taken.
    pub fn raw_with_depth(
        rdma: impl Into<Arc<Rdma>>,
        len: usize,
        depth: usize,
    ) -> io::Result<Self> {
        check("length", len, MAX_LEN)?;
        check("depth", depth, MAX_DEPTH)?;
        let layout = Layout::array::<u8>(len).map_err(io::Error::other)?;
        // First, since receives cannot be withdrawn.
        let runtime = runtime()?;
        Ok(Self::start(&runtime, Mode::Raw(Posted::new(rdma.into(), layout, depth))))
    }

    fn start(runtime: &Handle, mode: Mode) -> Self {
        let ((sender, messages), signal) = (mpsc::channel(BACKLOG), Signal::new());
        let feed = Feed { mode, sender, signal: LastWord(signal.clone()) };
        Self { messages, signal, task: runtime.spawn(feed.run()).abort_handle() }
    }
}

fn check(name: &str, value: usize, most: usize) -> io::Result<()> {
    if (1..=most).contains(&value) {
        return Ok(());
    }
    let text = format!("a {name} of {value} is out of range: give one from 1 to {most}");
    Err(io::Error::new(io::ErrorKind::InvalidInput, text))
}

fn runtime() -> io::Result<Handle> {
    Handle::try_current().map_err(io::Error::other)
}

impl CompletionSource for RdmaSource {
    type Item = Bytes;

    fn drain(&mut self, buffer: &mut Prefetch<Bytes>) -> io::Result<Drained> {
        while !buffer.is_full() {
            match self.messages.try_recv() {
                Ok(message) => buffer.push(message?),
                Err(TryRecvError::Empty) => return Ok(Drained::Empty),
                Err(TryRecvError::Disconnected) => {
                    return Err(io::Error::other(
                        "the task that receives from async-rdma is gone: keep its runtime running",
                    ));
                }
            }
        }
        Ok(Drained::More)
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.signal.poll_notified(cx).map(Ok)
    }

    fn capacity(&self) -> usize {
        BACKLOG
    }
}

impl Drop for RdmaSource {
    fn drop(&mut self) {
        self.task.abort();
    }
}

enum Mode {
    Default(Arc<Rdma>),
    Raw(Posted),
}

impl Mode {
    async fn receive(&mut self) -> io::Result<LocalMr> {
        match self {
            Self::Default(rdma) => rdma.receive().await.map_err(|error| {
                let remedy = "connect first, and use `RdmaSource::raw` in raw mode";
                explain(&error, "async-rdma cannot receive", remedy)
            }),
            Self::Raw(posted) => posted.next().await,
        }
    }
}

/// A task, so that receives are posted again while the queue's owner is busy. It ends at the first
/// error, or with the source.
struct Feed {
    mode: Mode,
    sender: mpsc::Sender<io::Result<Bytes>>,
    /// Dropped after `sender`, so that the drain which it causes finds the channel closed.
    signal: LastWord,
}

impl Feed {
    async fn run(mut self) {
        while let Ok(room) = self.sender.reserve().await {
            // A copy, so that a message which is kept holds no locked memory.
            let message =
                self.mode.receive().await.map(|mr| Bytes::copy_from_slice(&mr.as_slice()));
            let failed = message.is_err();
            room.send(message);
            self.signal.0.notify();
            if failed {
                break;
            }
        }
    }
}

/// Wakes the queue when the task is dropped, as it is with its runtime.
struct LastWord(Signal);

impl Drop for LastWord {
    fn drop(&mut self) {
        self.0.notify();
    }
}
