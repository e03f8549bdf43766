//! Connection-manager and completion events, through epoll.

use std::future::poll_fn;
use std::io;
use std::os::fd::AsFd;
use std::task::{Context, Poll, ready};

use verbstream_cq::Notifier;
use verbstream_verbs::{CmChannel, CmEvent, CmId, CompletionChannel};

use super::verbs_error;
use crate::{Error, Result};

/// An id on a channel of its own.
pub(crate) struct Cm {
    notifier: Notifier,
    channel: CmChannel,
    /// An edge was taken, and the channel has not been found empty since.
    readable: bool,
    pub(crate) id: CmId,
}

impl Cm {
    /// A new id for a connection.
    pub(super) fn new() -> Result<Self> {
        Self::with(CmId::new)
    }

    /// The first call loads the libraries, which blocks.
    pub(crate) fn with(create: fn(&CmChannel) -> verbstream_verbs::Result<CmId>) -> Result<Self> {
        let channel = CmChannel::new().map_err(verbs_error)?;
        let id = create(&channel).map_err(verbs_error)?;
        Ok(Self { notifier: notifier(&channel)?, channel, readable: true, id })
    }

    /// Moves a request's id off its listener's channel.
    pub(super) fn adopt(id: CmId) -> Result<Self> {
        let channel = CmChannel::new().map_err(verbs_error)?;
        id.migrate(&channel).map_err(verbs_error)?;
        Ok(Self { notifier: notifier(&channel)?, channel, readable: true, id })
    }

    /// Makes no system call while the channel is quiet.
    pub(crate) fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<CmEvent>> {
        loop {
            if self.readable {
                match self.channel.next_event().map_err(verbs_error)? {
                    Some((_, event)) => return Poll::Ready(Ok(event)),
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
}

/// A completion channel that can be awaited.
pub(super) struct Channel {
    notifier: Notifier,
    channel: CompletionChannel,
}

impl Channel {
    pub(super) fn new(channel: CompletionChannel) -> Result<Self> {
        Ok(Self { notifier: notifier(&channel)?, channel })
    }

    pub(super) fn poll_notified(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let taken = ready!(self.notifier.poll_notified(cx, || Ok(self.channel.take_events())));
        let taken = taken.map_err(|_| Error::runtime_gone())?;
        Poll::Ready(Ok(taken.map(drop).map_err(|error| verbs_error(error).into_fatal())?))
    }
}

pub(crate) fn notifier(channel: impl AsFd) -> Result<Notifier> {
    let notifier = channel.as_fd().try_clone_to_owned().and_then(Notifier::new);
    notifier.map_err(|error| Error::io("cannot wait on an RDMA channel", error))
}
