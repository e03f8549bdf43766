//! The completion queue of one direction.

use std::task::{Context, Poll};

use verbstream_verbs::{CompletionChannel, CompletionQueue, Device, WorkCompletion};

use crate::Result;
use crate::rdma::{Channel, verbs_error};

/// Completions taken in one call to the device.
const POLL_LEN: usize = 32;

pub(super) struct Completions {
    pub(super) queue: CompletionQueue,
    channel: Channel,
    polled: [WorkCompletion; POLL_LEN],
}

impl Completions {
    pub(super) fn new(device: &Device, depth: usize) -> Result<Self> {
        let channel = CompletionChannel::new(device).map_err(verbs_error)?;
        Ok(Self {
            queue: CompletionQueue::with_channel(&channel, depth as u32).map_err(verbs_error)?,
            channel: Channel::new(channel)?,
            polled: [WorkCompletion::default(); POLL_LEN],
        })
    }

    /// Empties the queue, which is bounded if `take` posts nothing.
    #[inline]
    pub(super) fn drain(&mut self, mut take: impl FnMut(&WorkCompletion)) -> Result<()> {
        loop {
            let count = self.queue.poll(&mut self.polled).map_err(verbs_error)?;
            self.polled[..count].iter().for_each(&mut take);
            if count < POLL_LEN {
                return Ok(());
            }
        }
    }

    pub(super) fn arm(&self) -> Result<()> {
        self.queue.arm().map_err(|error| verbs_error(error).into_fatal())
    }

    pub(super) fn poll_notified(&self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.channel.poll_notified(cx)
    }
}
