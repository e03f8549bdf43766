//! The verbs objects that a sender and a receiver both have on a device.

use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use verbstream_verbs::raw::DatagramPair;
use verbstream_verbs::{
    Capacity, CmEvent, CompletionChannel, CompletionQueue, Destination, DeviceEvents, Membership,
    Memory, MemoryRegion, Participation, ProtectionDomain, Status, WorkCompletion,
};

use crate::rdma::{Channel, Cm, device_removed, verbs_error};
use crate::{Error, ErrorKind, Result};

/// Completions taken in one call to the device.
pub(super) const POLL_LEN: usize = 32;

pub(super) struct Adapter {
    membership: Option<Membership>,
    pub(super) qp: DatagramPair,
    cq: CompletionQueue,
    channel: Channel,
    pub(super) domain: ProtectionDomain,
    events: DeviceEvents,
    pub(super) cm: Cm,
}

impl Adapter {
    /// Makes the queue pair of `cm`, which has a device. This blocks.
    pub(super) fn new(cm: Cm, capacity: Capacity) -> Result<Self> {
        let make = || {
            let device = cm.id.device()?;
            let (domain, channel) =
                (ProtectionDomain::new(&device)?, CompletionChannel::new(&device)?);
            let cq = CompletionQueue::with_channel(&channel, capacity.sends + capacity.receives)?;
            let qp = DatagramPair::new(&cm.id, &domain, &cq, &cq, capacity)?;
            Ok((qp.control.events()?, qp, cq, channel, domain))
        };
        let (events, qp, cq, channel, domain) = make().map_err(verbs_error)?;
        let channel = Channel::new(channel)?;
        Ok(Self { membership: None, qp, cq, channel, domain, events, cm })
    }

    pub(super) fn register(&self, len: usize) -> Result<MemoryRegion> {
        let region = Memory::new(len).and_then(|memory| self.domain.register(Arc::new(memory)));
        region.map_err(verbs_error)
    }

    /// Starts joining `group`. This blocks.
    pub(super) fn join(&mut self, group: IpAddr, how: Participation) -> Result<()> {
        self.membership = Some(self.qp.join(group, how).map_err(verbs_error)?);
        Ok(())
    }

    /// Waits for the join to finish, and gives the group.
    pub(super) async fn joined(&mut self) -> Result<Destination> {
        if let Some(destination) = self.membership.as_ref().and_then(Membership::destination) {
            return Ok(destination);
        }
        loop {
            let event = self.cm.outcome().await?.map_err(verbs_error)?;
            if let CmEvent::Joined { destination } = event {
                return Ok(destination);
            }
        }
    }

    /// Only fewer than [`POLL_LEN`] show that the queue was emptied.
    pub(super) fn poll<'a>(
        &self,
        completions: &'a mut [WorkCompletion; POLL_LEN],
    ) -> Result<&'a [WorkCompletion]> {
        let count = self.cq.poll(completions).map_err(verbs_error)?;
        Ok(&completions[..count])
    }

    pub(super) fn arm(&self) -> Result<()> {
        self.cq.arm().map_err(verbs_error)
    }

    /// Consumes a notification of the completion queue.
    pub(super) fn poll_notified(&self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.channel.poll_notified(cx)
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

pub(super) fn completion_error(status: Status) -> Error {
    let text = format!(
        "the device failed a datagram: {status}; check the link and `dmesg`, and then bind or connect again"
    );
    Error::fatal(ErrorKind::Device, text)
}
