//! Asynchronous events: the faults that no completion reports.

mod dispatcher;
mod event;
mod reader;

use std::sync::Arc;
use std::task::{Context, Poll};

pub(crate) use dispatcher::{Dispatcher, Interest};
pub use event::DeviceEvent;

use crate::{Device, Result};
use dispatcher::Mailbox;

/// A subscription to the events about one object, and about its device as a whole.
///
/// It comes from the `events` method of a [`Device`], [`CompletionQueue`](crate::CompletionQueue) or
/// [`QueuePairControl`](crate::QueuePairControl). Earlier events may be missed, so subscribe before
/// connecting. An event equal to one that is still waiting is merged with it, which bounds the
/// backlog.
///
/// A context has one event queue, which all of a process's connections on that device share. So one
/// thread reads it and wakes the subscribers, whichever runtimes they are on. The first subscription
/// starts that thread, and dropping the last one ends it. No other code in the process may read the
/// same context's events meanwhile.
#[derive(Debug)]
pub struct DeviceEvents {
    mailbox: Arc<Mailbox>,
    device: Device,
}

impl DeviceEvents {
    pub(crate) fn subscribe(device: &Device, interest: Interest) -> Result<Self> {
        Ok(Self { mailbox: Dispatcher::subscribe(device, interest)?, device: device.clone() })
    }

    /// Takes the oldest waiting event, if there is one.
    pub fn try_next(&mut self) -> Option<DeviceEvent> {
        self.mailbox.take(None)
    }

    /// Takes the oldest waiting event, or has the task woken when one comes. Only the waker of the
    /// latest call is kept.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<DeviceEvent> {
        self.mailbox.take(Some(cx.waker())).map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for DeviceEvents {
    fn drop(&mut self) {
        self.device.dispatcher().unsubscribe(&self.mailbox);
    }
}
