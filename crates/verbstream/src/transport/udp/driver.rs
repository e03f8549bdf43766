//! The task that reads the sockets into the slots while the program is busy elsewhere.
//!
//! It starts with the queue, and ends with it or at its first fault. Without traffic it sets no timer.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use verbstream_cq::{Pump, Watcher};

use crate::driver::{self, Driver, Lifecycle};
use crate::link::Standby;
use crate::recv::{AnySource, SlotDevice, SlotSource};
use crate::{Config, Error, RecvQueue, Result};

/// A queue over `device`, with its driver.
pub(super) fn start(config: &Config, device: impl SlotDevice, slots: usize) -> RecvQueue {
    let lifecycle = Lifecycle::new();
    let rx = RecvQueue::new(SlotSource::new(device, slots, lifecycle.clone(), config), config);
    let (queue, pump) = (rx.stream.watcher(), rx.stream.pump());
    driver::spawn(lifecycle, RecvDriver { queue, pump, standby: Standby::new(), own_polls: 0 });
    rx
}

struct RecvDriver {
    queue: Watcher<AnySource>,
    pump: Pump<AnySource>,
    standby: Standby,
    /// How many of the queue's polls were this task's.
    own_polls: u64,
}

impl RecvDriver {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let before = self.queue.stats();
        // A receiver that sleeps has kept up, even if this task always got to the packets first.
        let is_standing_by = self.standby.holds(cx, before.polls - self.own_polls + before.sleeps);
        // Packets do not wake a task that stands by. It still reads at each tick, since a socket's
        // buffer may not last until the standby ends.
        let unheard = &mut Context::from_waker(Waker::noop());
        let failed = match is_standing_by {
            true => self.pump.poll_drain(unheard),
            false => self.pump.poll_drain(cx),
        };
        self.own_polls += self.queue.stats().polls - before.polls;
        failed.map(Error::from_queue)
    }
}

impl Driver for RecvDriver {
    async fn step(&mut self) -> Result<()> {
        Err(poll_fn(|cx| self.poll(cx)).await)
    }

    /// The source has woken the sleepers, or the runtime's end will.
    fn stop(&mut self, _: &Result<()>) {}
}
