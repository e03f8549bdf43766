//! The verbs objects that a sender and a receiver both have on a device.

use std::net::IpAddr;
use std::task::{Context, Poll};

use verbstream_verbs::raw::DatagramPair;
use verbstream_verbs::{
    Capacity, CmEvent, Destination, DeviceEvents, Membership, Participation, ProtectionDomain,
    Status,
};

use crate::nic::Completions;
use crate::nic::{Cm, device_removed, domain};
use crate::{Config, Error, ErrorKind, Result};

pub(super) struct UdQueuePair {
    membership: Option<Membership>,
    pub(super) qp: DatagramPair,
    pub(super) completions: Completions,
    pub(super) domain: ProtectionDomain,
    events: DeviceEvents,
    pub(super) cm: Cm,
}

impl UdQueuePair {
    /// Makes the queue pair of `cm`, which has a device. This blocks.
    pub(super) fn new(cm: Cm, capacity: Capacity, config: &Config) -> Result<Self> {
        let device = cm.id.device().map_err(Error::verbs)?;
        let domain = domain(&device, config)?;
        let completions = Completions::new(&device, (capacity.sends + capacity.receives) as usize)?;
        let cq = completions.queue();
        let qp = DatagramPair::new(&cm.id, &domain, cq, cq, capacity).map_err(Error::verbs)?;
        let events = qp.control.events().map_err(Error::verbs)?;
        Ok(Self { membership: None, qp, completions, domain, events, cm })
    }

    /// Starts joining `group`. This blocks.
    pub(super) fn join(&mut self, group: IpAddr, how: Participation) -> Result<()> {
        self.membership = Some(self.qp.join(group, how).map_err(Error::verbs)?);
        Ok(())
    }

    /// Waits for the join to finish, and gives the group.
    pub(super) async fn joined(&mut self) -> Result<Destination> {
        if let Some(destination) = self.membership.as_ref().and_then(Membership::destination) {
            return Ok(destination);
        }
        loop {
            let event = self.cm.outcome().await?.map_err(Error::verbs)?;
            if let CmEvent::Joined { destination } = event {
                return Ok(destination);
            }
        }
    }

    /// The faults that no completion reports. It makes no system call while there are no events.
    pub(super) fn poll_fault(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        while let Poll::Ready(event) = self.events.poll_next(cx) {
            if event.is_fatal() {
                return Poll::Ready(Error::fatal(ErrorKind::Device, event));
            }
            tracing::info!(%event, "device event");
        }
        loop {
            return Poll::Ready(match std::task::ready!(self.cm.poll_event(cx)) {
                Ok(CmEvent::DeviceRemoved) => device_removed(),
                Ok(CmEvent::Failed(error)) => Error::fatal(ErrorKind::Device, error),
                Ok(_) => continue,
                Err(error) => error,
            });
        }
    }
}

#[inline]
pub(super) fn check_status(status: Status) -> Result<()> {
    if status.is_success() {
        return Ok(());
    }
    let text = format!(
        "the device failed a datagram: {status}; check the link and `dmesg`, and then bind or connect again"
    );
    Err(Error::fatal(ErrorKind::Device, text))
}
