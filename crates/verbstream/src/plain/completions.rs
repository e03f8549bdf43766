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
    /// Taken from the device by `peek`, for the next drain.
    peeked: Vec<WorkCompletion>,
}

impl Completions {
    pub(super) fn new(device: &Device, depth: usize) -> Result<Self> {
        let channel = CompletionChannel::new(device).map_err(verbs_error)?;
        Ok(Self {
            queue: CompletionQueue::with_channel(&channel, depth as u32).map_err(verbs_error)?,
            channel: Channel::new(channel)?,
            polled: [WorkCompletion::default(); POLL_LEN],
            peeked: Vec::new(),
        })
    }

    /// Empties the queue, which is bounded if `take` posts nothing.
    #[inline]
    pub(super) fn drain(&mut self, mut take: impl FnMut(&WorkCompletion)) -> Result<()> {
        loop {
            let (taken, is_last) = if self.peeked.is_empty() {
                let count = self.queue.poll(&mut self.polled).map_err(verbs_error)?;
                (&self.polled[..count], count < POLL_LEN)
            } else {
                (&self.peeked[..], false)
            };
            taken.iter().for_each(&mut take);
            if is_last {
                return Ok(());
            }
            self.peeked.clear();
        }
    }

    /// The completions that the next drain will start with: all that have come by now.
    pub(super) fn peek(&mut self) -> Result<&[WorkCompletion]> {
        loop {
            let count = self.queue.poll(&mut self.polled).map_err(verbs_error)?;
            self.peeked.extend_from_slice(&self.polled[..count]);
            if count < POLL_LEN {
                return Ok(&self.peeked);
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
