//! A completion queue and its channel, which Tokio waits on.

use std::os::fd::AsFd;
use std::sync::Arc;

use std::task::{Context, Poll, ready};

use verbstream_cq::Notifier;
use verbstream_verbs::{CompletionChannel, CompletionQueue, Device, WorkCompletion};

use crate::error::{Error, Result};

/// Completions taken in one call to the device. A guess: 1.5 KiB, which stays in the cache.
pub(crate) const POLL_LEN: usize = 32;

pub(crate) struct Completions {
    notifier: Notifier,
    channel: CompletionChannel,
    queue: Arc<CompletionQueue>,
    polled: Box<[WorkCompletion; POLL_LEN]>,
    /// How many of `polled` were only peeked at, and so come first in the next drain.
    peeked: usize,
}

impl Completions {
    pub(crate) fn new(device: &Device, depth: usize) -> Result<Self> {
        let channel = CompletionChannel::new(device).map_err(Error::verbs)?;
        let queue = CompletionQueue::with_channel(&channel, depth as u32).map_err(Error::verbs)?;
        let polled = Box::new([WorkCompletion::default(); POLL_LEN]);
        let notifier = notifier(&channel)?;
        Ok(Self { notifier, channel, queue: Arc::new(queue), polled, peeked: 0 })
    }

    /// For making queue pairs. Leave polling and arming to this.
    pub(crate) fn queue(&self) -> &Arc<CompletionQueue> {
        &self.queue
    }

    /// One call to the device. Only fewer than [`POLL_LEN`] show that the queue was emptied.
    #[inline]
    pub(crate) fn poll(&mut self) -> Result<&[WorkCompletion]> {
        let count = self.queue.poll(&mut self.polled[..]).map_err(Error::verbs)?;
        Ok(&self.polled[..count])
    }

    /// The oldest completions, which stay for [`drain`](Self::drain). That reports a failure too.
    #[inline(always)]
    pub(crate) fn peek(&mut self) -> &[WorkCompletion] {
        if self.peeked == 0 {
            self.peeked = self.queue.poll(&mut self.polled[..]).unwrap_or(0);
        }
        &self.polled[..self.peeked]
    }

    /// Takes all that [`peek`](Self::peek) gave.
    #[inline]
    pub(crate) fn take_peeked(&mut self) {
        self.peeked = 0;
    }

    /// Empties the queue, which is bounded if `take` posts nothing.
    #[inline]
    pub(crate) fn drain(
        &mut self,
        mut take: impl FnMut(&WorkCompletion) -> Result<()>,
    ) -> Result<()> {
        loop {
            let peeked = std::mem::take(&mut self.peeked);
            let polled = if peeked > 0 { &self.polled[..peeked] } else { self.poll()? };
            polled.iter().try_for_each(&mut take)?;
            if peeked == 0 && polled.len() < POLL_LEN {
                return Ok(());
            }
        }
    }

    /// Asks for one notification. mlx5 and others ignore this while an event is unread, so after an
    /// event only [`poll_notified`](Self::poll_notified) may lead here.
    pub(crate) fn arm(&self) -> Result<()> {
        self.queue.arm().map_err(|error| Error::verbs(error).into_fatal())
    }

    /// Consumes a notification, or has `cx` woken by the next.
    pub(crate) fn poll_notified(&self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let taken = ready!(self.notifier.poll_notified(cx, || Ok(self.channel.take_events())));
        let taken = taken.map_err(|_| Error::runtime_gone())?;
        Poll::Ready(taken.map(drop).map_err(|error| Error::verbs(error).into_fatal()))
    }
}

/// Waits on a duplicate of a channel's descriptor, and must be dropped before that channel.
pub(super) fn notifier(channel: impl AsFd) -> Result<Notifier> {
    let notifier = channel.as_fd().try_clone_to_owned().and_then(Notifier::new);
    notifier.map_err(|error| Error::io("cannot wait on an RDMA channel", error))
}
