//! Connection-manager events, through epoll.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use tokio::task::{JoinHandle, spawn_blocking};
use verbstream_cq::Notifier;
use verbstream_verbs::{CmChannel, CmEvent, CmId, CmIdKey, Path};

use super::completions::notifier;
use super::errors::device_removed;
use crate::{Config, Error, Result, blocking};

/// For a new neighbour, the kernel may report success only as this ends. A timeout is retried.
const RESOLVE_TIMEOUT: Duration = Duration::from_millis(500);

/// A blocking thread that is reading an event.
type Reader = JoinHandle<verbstream_verbs::Result<Option<(CmIdKey, CmEvent)>>>;

/// An id on a channel of its own.
pub(crate) struct Cm {
    notifier: Notifier,
    channel: CmChannel,
    /// An edge was taken, and the channel has not been found empty since.
    readable: bool,
    fetched: Option<CmEvent>,
    reader: Option<Reader>,
    pub(crate) id: Arc<CmId>,
}

impl Cm {
    /// A new id for a connection.
    pub(crate) fn new() -> Result<Self> {
        Self::with(CmId::new)
    }

    /// The first call loads the libraries, which blocks.
    pub(crate) fn with(create: fn(&CmChannel) -> verbstream_verbs::Result<CmId>) -> Result<Self> {
        let channel = CmChannel::new().map_err(Error::verbs)?;
        let id = create(&channel).map_err(Error::verbs)?;
        Self::assemble(channel, id)
    }

    /// Moves a request's id off its listener's channel.
    pub(crate) fn adopt(id: CmId) -> Result<Self> {
        let channel = CmChannel::new().map_err(Error::verbs)?;
        id.migrate(&channel).map_err(Error::verbs)?;
        Self::assemble(channel, id)
    }

    fn assemble(channel: CmChannel, id: CmId) -> Result<Self> {
        let (notifier, id) = (notifier(&channel)?, Arc::new(id));
        Ok(Self { notifier, channel, readable: true, fetched: None, reader: None, id })
    }

    /// Makes no system call while the channel is quiet.
    pub(crate) fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<CmEvent>> {
        if let Some(event) = self.fetched.take() {
            return Poll::Ready(Ok(event));
        }
        loop {
            if self.readable {
                match self.channel.next_event().map_err(Error::verbs)? {
                    Some((_, event)) => return Poll::Ready(Ok(event)),
                    None => self.readable = false,
                }
            }
            ready!(self.poll_readable(cx))?;
        }
    }

    /// Has a blocking thread read the next event, since that may open a device or connect a queue pair.
    /// Also gives whose it is: a listener's channel has those of its requests too.
    pub(crate) fn poll_slow_event(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(CmIdKey, CmEvent)>> {
        loop {
            if let Some(reader) = &mut self.reader {
                let read = ready!(Pin::new(reader).poll(cx));
                self.reader = None;
                match read.map_err(|_| Error::runtime_gone())?.map_err(Error::verbs)? {
                    Some(event) => return Poll::Ready(Ok(event)),
                    None => self.readable = false,
                }
            }
            if !self.readable {
                ready!(self.poll_readable(cx))?;
            }
            let channel = self.channel.clone();
            self.reader = Some(spawn_blocking(move || channel.next_event()));
        }
    }

    fn poll_readable(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.notifier.poll_notified(cx, || Ok(()))).map_err(|_| Error::runtime_gone())?;
        self.readable = true;
        Poll::Ready(Ok(()))
    }

    /// Blocks until an event waits, and leaves it there. The driver's own timeouts bound that.
    pub(crate) fn block_until_event(&self) -> Result<()> {
        let mut channel = [PollFd::new(&self.channel, PollFlags::IN)];
        let polled = rustix::io::retry_on_intr(|| rustix::event::poll(&mut channel, None));
        polled.map(drop).map_err(|error| Error::io("cannot wait on an RDMA channel", error))
    }

    /// Finds the device that reaches `peer`. The caller's deadline bounds the wait.
    pub(crate) async fn resolve_addr(
        &mut self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
    ) -> Result<()> {
        self.step(move |id| id.resolve_addr(source, peer, RESOLVE_TIMEOUT)).await
    }

    pub(crate) async fn resolve_route(&mut self, config: &Config) -> Result<()> {
        self.set_traffic_class(config)?;
        self.step(|id| id.resolve_route(RESOLVE_TIMEOUT)).await
    }

    /// Takes the place of [`resolve_route`](Self::resolve_route).
    pub(crate) async fn set_path(&mut self, path: &Path) -> Result<()> {
        let path = *path;
        self.step(move |id| id.set_path(&path)).await
    }

    pub(crate) fn set_traffic_class(&self, config: &Config) -> Result<()> {
        let class = config.network.traffic_class;
        class.map_or(Ok(()), |class| self.id.set_traffic_class(class)).map_err(Error::verbs)
    }

    /// Waits for the answer to a connection request, and has a blocking thread read it, since that
    /// connects the queue pair. It is then the next event.
    pub(super) async fn fetch_answer(&mut self) -> Result<()> {
        self.fetched = Some(poll_fn(|cx| self.poll_slow_event(cx)).await?.1);
        Ok(())
    }

    /// Starts a step of resolving, again each time that it times out. Starting may wait for ibacm.
    async fn step(
        &mut self,
        start: impl Fn(&CmId) -> verbstream_verbs::Result<()> + Copy + Send + 'static,
    ) -> Result<()> {
        let timed_out = Some(rustix::io::Errno::TIMEDOUT.raw_os_error());
        loop {
            let id = self.id.clone();
            blocking(move || start(&id).map_err(Error::verbs)).await?;
            match self.outcome().await? {
                Err(error) if error.raw_os_error() == timed_out => {}
                outcome => return outcome.map(drop).map_err(Error::verbs),
            }
        }
    }

    /// The event that ends the step under way, or that step's failure.
    pub(crate) async fn outcome(&mut self) -> Result<verbstream_verbs::Result<CmEvent>> {
        loop {
            return match poll_fn(|cx| self.poll_slow_event(cx)).await?.1 {
                CmEvent::Other(_) => continue,
                CmEvent::DeviceRemoved => Err(device_removed()),
                CmEvent::Failed(error) | CmEvent::Rejected { error, .. } => Ok(Err(error)),
                event => Ok(Ok(event)),
            };
        }
    }
}
