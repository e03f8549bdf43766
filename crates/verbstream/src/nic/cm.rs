//! Connection-manager events, through epoll.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use verbstream_cq::Notifier;
use verbstream_verbs::{CmChannel, CmEvent, CmId, CmIdKey, Path};

use super::completions::notifier;
use super::errors::device_removed;
use crate::{Config, Error, Result, blocking};

/// For a new neighbour, the kernel may report success only as this ends. A timeout is retried.
const RESOLVE_TIMEOUT: Duration = Duration::from_millis(500);

/// An id on a channel of its own.
pub(crate) struct Cm {
    notifier: Notifier,
    channel: CmChannel,
    /// An edge was taken, and the channel has not been found empty since.
    readable: bool,
    fetched: Option<(CmIdKey, CmEvent)>,
    pub(crate) id: CmId,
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
        Ok(Self { notifier: notifier(&channel)?, channel, readable: true, fetched: None, id })
    }

    /// Moves a request's id off its listener's channel.
    pub(crate) fn adopt(id: CmId) -> Result<Self> {
        let channel = CmChannel::new().map_err(Error::verbs)?;
        id.migrate(&channel).map_err(Error::verbs)?;
        Ok(Self { notifier: notifier(&channel)?, channel, readable: true, fetched: None, id })
    }

    /// Makes no system call while the channel is quiet.
    pub(crate) fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<CmEvent>> {
        self.poll_keyed(cx).map_ok(|(_, event)| event)
    }

    /// The same, and whose event it is: a listener's channel has those of its requests too.
    pub(crate) fn poll_keyed(&mut self, cx: &mut Context<'_>) -> Poll<Result<(CmIdKey, CmEvent)>> {
        if let Some(event) = self.fetched.take() {
            return Poll::Ready(Ok(event));
        }
        loop {
            if self.readable {
                match self.channel.next_event().map_err(Error::verbs)? {
                    Some(event) => return Poll::Ready(Ok(event)),
                    None => self.readable = false,
                }
            }
            ready!(self.notifier.poll_notified(cx, || Ok(())))
                .map_err(|_| Error::runtime_gone())?;
            self.readable = true;
        }
    }

    pub(crate) async fn event(&mut self) -> Result<CmEvent> {
        poll_fn(|cx| self.poll_event(cx)).await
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
        self.step(|id| id.resolve_addr(source, peer, RESOLVE_TIMEOUT)).await
    }

    pub(crate) async fn resolve_route(&mut self, config: &Config) -> Result<()> {
        self.set_traffic_class(config)?;
        self.step(|id| id.resolve_route(RESOLVE_TIMEOUT)).await
    }

    /// Takes the place of [`resolve_route`](Self::resolve_route).
    pub(crate) async fn set_path(&mut self, path: &Path) -> Result<()> {
        self.step(|id| id.set_path(path)).await
    }

    pub(crate) fn set_traffic_class(&self, config: &Config) -> Result<()> {
        let class = config.network.traffic_class;
        class.map_or(Ok(()), |class| self.id.set_traffic_class(class)).map_err(Error::verbs)
    }

    /// Waits for the answer to a connection request, and has a blocking thread read it, since that
    /// connects the queue pair. It is then the next event.
    pub(super) async fn fetch_answer(&mut self) -> Result<()> {
        while self.fetched.is_none() {
            let notified = poll_fn(|cx| self.notifier.poll_notified(cx, || Ok(())));
            notified.await.map_err(|_| Error::runtime_gone())?;
            let channel = self.channel.clone();
            self.fetched = blocking(move || channel.next_event().map_err(Error::verbs)).await?;
        }
        self.readable = true;
        Ok(())
    }

    /// Starts a step of resolving, again each time that it times out.
    async fn step(&mut self, start: impl Fn(&CmId) -> verbstream_verbs::Result<()>) -> Result<()> {
        let timed_out = Some(rustix::io::Errno::TIMEDOUT.raw_os_error());
        loop {
            start(&self.id).map_err(Error::verbs)?;
            match self.outcome().await? {
                Err(error) if error.raw_os_error() == timed_out => {}
                outcome => return outcome.map(drop).map_err(Error::verbs),
            }
        }
    }

    /// The event that ends the step under way, or that step's failure.
    pub(crate) async fn outcome(&mut self) -> Result<verbstream_verbs::Result<CmEvent>> {
        loop {
            return match self.event().await? {
                CmEvent::Other(_) => continue,
                CmEvent::DeviceRemoved => Err(device_removed()),
                CmEvent::Failed(error) | CmEvent::Rejected { error, .. } => Ok(Err(error)),
                event => Ok(Ok(event)),
            };
        }
    }
}
