//! Draining in the background.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::queue::Queue;
use crate::waiters::{Interest, SleeperSlot};
use crate::{CompletionSource, Error};

/// Drains a source whenever it notifies, whether or not anybody receives. The source must bound
/// what it yields, as a queue of posted receives does.
pub struct Pump<S: CompletionSource> {
    queue: Arc<Queue<S>>,
    slot: SleeperSlot,
}

impl<S: CompletionSource> Pump<S> {
    pub(crate) fn new(queue: Arc<Queue<S>>) -> Self {
        Self { queue, slot: SleeperSlot::new(Interest::Notifications) }
    }

    /// Drains the source if it has notified, and has `cx` woken by its next notification. It goes on
    /// after the end of the messages, and is ready only if the source can no longer be waited on.
    pub fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        self.queue.poll_pump(cx, &mut self.slot)
    }
}

impl<S: CompletionSource> fmt::Debug for Pump<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pump").finish_non_exhaustive()
    }
}
