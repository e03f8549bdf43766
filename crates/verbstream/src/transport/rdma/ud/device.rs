//! A receiver's queue pairs, one for each port of a device that it receives on.

use std::task::{Context, Poll};

use verbstream_cq::{Drained, Prefetch, Signal};

use super::slots::UdReceiveSlots;
use crate::Result;
use crate::nic::Cm;
use crate::recv::{Run, SlotDevice, SlotPool};

#[derive(Default)]
pub(super) struct UdDevice {
    /// Holds the address, and hears senders' lookups. A member of a group has none.
    pub(super) listener: Option<Cm>,
    pub(super) ports: Vec<UdReceiveSlots>,
    /// A port was added, whose completion queue is not armed yet.
    pub(super) grown: Signal,
}

impl SlotDevice for UdDevice {
    fn pools(&mut self) -> impl Iterator<Item = &mut SlotPool> {
        self.ports.iter_mut().map(|port| &mut port.slots.pool)
    }

    /// Drains every port, even after one has failed.
    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> Result<Drained> {
        let mut outcome = Ok(());
        for port in &mut self.ports {
            outcome = outcome.and(port.drain(buffer));
        }
        outcome.map(|()| Drained::Empty)
    }

    fn refill(&mut self, _: bool) -> Result<()> {
        self.ports.iter_mut().try_for_each(UdReceiveSlots::refill)
    }

    fn arm(&mut self) -> Result<()> {
        self.ports.iter().try_for_each(|port| port.pair.completions.arm())
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let mut notified = self.grown.poll_notified(cx).is_ready();
        for port in &self.ports {
            notified |= port.pair.completions.poll_notified(cx)?.is_ready();
        }
        if notified { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn unbind(&mut self) {
        self.listener = None;
    }
}
