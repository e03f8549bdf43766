//! The verbs objects of one connection. They go together, while its memory stays readable.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use verbstream_proto::{CONTROL_LEN, Link, MAX_CONTEXTS};
use verbstream_verbs::{
    Capacity, CmId, CompletionChannel, CompletionQueue, Memory, MemoryRegion, ProtectionDomain,
    RemoteAccess, Transport, WorkCompletion, raw,
};

use super::feed::CONTEXT_LEN;
use super::hub::{Hub, Seat};
use super::one_sided::OneSided;
use super::slots;
use crate::connection::PeerPermit;
use crate::nic::Channel;
use crate::nic::needing;
use crate::{Error, Result};

/// Covers a lone message of 240 bytes. Larger requests make every slot of the send queue larger.
const INLINE_SIZE: u32 = 256;
/// Covers a control message. A card locks each of a hub's send queues.
const SHARED_INLINE_SIZE: u32 = CONTROL_LEN as u32;

/// How the slots of a send queue are divided. Each takes room in the completion queue too.
#[derive(Clone, Copy, Debug)]
pub(super) struct Depths {
    pub(super) messages: usize,
    pub(super) remote: usize,
}

impl Depths {
    /// Guesses: each is several round trips of a fast link.
    pub(super) const OWN: Self = Self { messages: 64, remote: 32 };
    pub(super) const SHARED: Self = Self { messages: 24, remote: 8 };

    pub(super) fn total(self) -> usize {
        self.messages + self.remote
    }
}

/// The queue pair comes before the regions, so that it stops using them before they go.
pub(super) struct Hardware {
    /// Made on first use. Its windows must go before the queue pair.
    pub(super) one_sided: Option<Box<OneSided>>,
    pub(super) qp: raw::QueuePair,
    pub(super) queues: Queues,
    pub(super) domain: ProtectionDomain,
}

/// Where a connection's receives, completions and registered memory are.
pub(super) enum Queues {
    Own(Box<Own>),
    Shared(Seat),
}

pub(super) struct Own {
    cq: CompletionQueue,
    channel: Channel,
    pub(super) slots: MemoryRegion,
    control: MemoryRegion,
    beacon: Option<MemoryRegion>,
    pub(super) contexts: [Option<MemoryRegion>; MAX_CONTEXTS],
}

impl Hardware {
    /// Also gives the region of the first send context. It registers memory, so it blocks.
    pub(super) fn new(id: &CmId, depth: usize) -> Result<(MemoryRegion, Self)> {
        let device = id.device().map_err(Error::verbs)?;
        let domain = ProtectionDomain::new(&device).map_err(Error::verbs)?;
        let channel = CompletionChannel::new(&device).map_err(Error::verbs)?;
        let (sends, receives) = (Depths::OWN.total() as u32, Link::slots(depth) as u32);
        // A device may round each queue up to a power of two, and all of it must have room.
        let entries = 2 * (sends + receives);
        let lens = [slots::memory_len(depth), Depths::OWN.messages * CONTROL_LEN, CONTEXT_LEN];
        let region =
            |len| register(&domain, len).map_err(|error| needing(error, "each connection", &lens));
        let own = Box::new(Own {
            cq: CompletionQueue::with_channel(&channel, entries).map_err(Error::verbs)?,
            channel: Channel::new(channel)?,
            slots: region(lens[0])?,
            control: region(lens[1])?,
            beacon: beacon(&domain).map_err(|error| needing(error, "each connection", &lens))?,
            contexts: Default::default(),
        });
        let capacity = Capacity::new(sends, receives).inline_size(INLINE_SIZE);
        let qp =
            raw::QueuePair::new(id, &domain, &own.cq, &own.cq, capacity).map_err(Error::verbs)?;
        Ok((region(lens[2])?, Self { one_sided: None, qp, queues: Queues::Own(own), domain }))
    }

    pub(super) fn in_hub(id: &CmId, hub: Arc<Hub>, ticket: PeerPermit) -> Result<Self> {
        let capacity =
            Capacity::new(Depths::SHARED.total() as u32, 0).inline_size(SHARED_INLINE_SIZE);
        let (qp, seat) = Seat::take(hub, ticket, id, capacity)?;
        Ok(Self {
            one_sided: None,
            qp,
            domain: seat.domain().clone(),
            queues: Queues::Shared(seat),
        })
    }

    /// With a seat, other peers' queue pairs are in `domain`, so only a window may expose memory.
    #[inline]
    pub(super) fn seat(&self) -> Option<&Seat> {
        match &self.queues {
            Queues::Own(_) => None,
            Queues::Shared(seat) => Some(seat),
        }
    }

    #[inline]
    pub(super) fn seat_mut(&mut self) -> Option<&mut Seat> {
        match &mut self.queues {
            Queues::Own(_) => None,
            Queues::Shared(seat) => Some(seat),
        }
    }

    pub(super) fn depths(&self) -> Depths {
        if self.seat().is_some() { Depths::SHARED } else { Depths::OWN }
    }
}

impl Drop for Hardware {
    /// Destroying a queue pair may discard its completions, and with them the hub's slots.
    fn drop(&mut self) {
        if let Some(seat) = self.seat() {
            // If this fails, the device is gone and the hub with it.
            let _ = self.qp.control.fail();
            seat.refresh();
        }
    }
}

impl Queues {
    #[inline]
    pub(super) fn poll(&mut self, into: &mut [WorkCompletion]) -> Result<usize> {
        match self {
            Self::Own(own) => own.cq.poll(into).map_err(Error::verbs),
            Self::Shared(seat) => seat.poll(into),
        }
    }

    pub(super) fn arm(&self) -> Result<()> {
        match self {
            Self::Own(own) => own.cq.arm().map_err(|error| Error::verbs(error).into_fatal()),
            Self::Shared(_) => Ok(()),
        }
    }

    pub(super) fn poll_notified(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self {
            Self::Own(own) => own.channel.poll_notified(cx).map_err(Into::into),
            Self::Shared(seat) => seat.poll_notified(cx).map(Ok),
        }
    }

    /// The region that a context's packets leave from.
    pub(super) fn data_region(&self, context: usize) -> Option<&MemoryRegion> {
        match self {
            Self::Own(own) => own.contexts[context].as_ref(),
            Self::Shared(seat) => Some(seat.send_memory().0),
        }
    }

    /// On iWARP, the byte that the peer's probes read and ours fill.
    pub(super) fn beacon(&self) -> Option<&MemoryRegion> {
        match self {
            Self::Own(own) => own.beacon.as_ref(),
            Self::Shared(seat) => seat.beacon(),
        }
    }

    /// The region for control messages, and the offset of this connection's places in it.
    pub(super) fn control_region(&self) -> (&MemoryRegion, usize) {
        match self {
            Self::Own(own) => (&own.control, 0),
            Self::Shared(seat) => seat.send_memory(),
        }
    }
}

/// On iWARP, a byte that every peer in `domain` may read and write. Nothing looks at its value.
pub(super) fn beacon(domain: &ProtectionDomain) -> Result<Option<MemoryRegion>> {
    let access = RemoteAccess::READ | RemoteAccess::WRITE;
    let register = || domain.register_remote(Arc::new(Memory::new(1)?), access);
    let is_iwarp = domain.device().transport() == Transport::Iwarp;
    is_iwarp.then(register).transpose().map_err(Error::verbs)
}

pub(crate) fn register(domain: &ProtectionDomain, len: usize) -> Result<MemoryRegion> {
    crate::nic::register(domain, len).map_err(|error| crate::nic::or_lower(error, "queue_depth"))
}
