//! Where a connection's receives, completions and registered memory are.

use std::sync::Arc;

use verbstream_proto::{CONTROL_LEN, Link, MAX_CONTEXTS, PACKET_LEN};
use verbstream_verbs::{Memory, MemoryRegion, ProtectionDomain};

use crate::config::{Config, NetworkSettings};
use crate::error::Result;
use crate::nic::{Completions, needing, or_lower, register};
use crate::transport::rdma::requests::{Depths, register_beacon};
use crate::transport::rdma::srq::SrqMember;

pub(super) enum Queues {
    Own(Box<OwnQueues>),
    /// Other peers' queue pairs are in the same domain, so only a window may expose memory.
    Shared(Box<SrqMember>),
}

pub(super) struct OwnQueues {
    pub(super) completions: Completions,
    pub(super) slots: MemoryRegion,
    control: MemoryRegion,
    beacon: Option<MemoryRegion>,
    pub(super) contexts: [Option<MemoryRegion>; MAX_CONTEXTS],
    pub(super) depths: Depths,
    settings: NetworkSettings,
}

impl OwnQueues {
    /// It blocks. The first send context is registered too, so that a lack of memory shows here.
    pub(super) fn new(domain: &ProtectionDomain, config: &Config) -> Result<Self> {
        let (slots, settings) = (Link::slots(config.queue_depth), config.network);
        let depths = Depths::covering(settings.context_len(0), domain.device())?;
        let lens = [slots * PACKET_LEN, depths.control_memory(), settings.context_len(0)];
        let explain = |error| needing(error, "each connection", &lens);
        let region = |len| register(domain, len).map_err(explain);
        let mut own = Self {
            // A device may round each queue up to a power of two, and all of it must have room.
            completions: Completions::new(domain.device(), 2 * (depths.total() + slots))?,
            slots: region(lens[0])?,
            control: region(lens[1])?,
            beacon: register_beacon(domain).map_err(explain)?,
            contexts: Default::default(),
            depths,
            settings,
        };
        own.contexts[0] = Some(region(lens[2])?);
        Ok(own)
    }
}

impl Queues {
    pub(super) fn member(&self) -> Option<&SrqMember> {
        match self {
            Self::Own(_) => None,
            Self::Shared(member) => Some(member),
        }
    }

    pub(super) fn depths(&self) -> Depths {
        match self {
            Self::Own(own) => own.depths,
            Self::Shared(_) => Depths::SHARED,
        }
    }

    pub(super) fn send_window(&self) -> usize {
        match self {
            Self::Own(own) => own.settings.context_len(0),
            Self::Shared(member) => member.context_len(),
        }
    }

    /// Whether packets are copied to send buffers, since the contexts are not registered.
    #[inline]
    pub(super) fn is_staged(&self) -> bool {
        self.member().is_some_and(SrqMember::is_staged)
    }

    /// The memory of the receive slots, and the length of each.
    pub(super) fn slots(&self) -> (Arc<Memory>, usize) {
        match self {
            Self::Own(own) => (own.slots.memory().clone(), PACKET_LEN),
            Self::Shared(member) => (member.slot_memory(), member.packet_len()),
        }
    }

    pub(super) fn open_context(
        &mut self,
        index: usize,
        domain: &ProtectionDomain,
    ) -> Result<Arc<Memory>> {
        match self {
            Self::Own(own) => {
                let len = own.settings.context_len(index);
                let open = || register(domain, len).map_err(|e| or_lower(e, "queue_depth"));
                let region = own.contexts[index].take().map_or_else(open, Ok)?;
                Ok(own.contexts[index].insert(region).memory().clone())
            }
            Self::Shared(member) => member.open_context(index),
        }
    }

    /// On iWARP, the byte that the peer's probes read and ours fill.
    pub(super) fn beacon(&self) -> Option<&MemoryRegion> {
        match self {
            Self::Own(own) => own.beacon.as_ref(),
            Self::Shared(member) => member.beacon(),
        }
    }

    /// The region and the offset from which request `id` may send a control message. A last word
    /// has no id here.
    pub(super) fn control_buffer(&self, id: Option<u64>) -> (&MemoryRegion, usize) {
        let (region, first) = match self {
            Self::Own(own) => (&own.control, 0),
            Self::Shared(member) => member.control_buffers(),
        };
        let buffers = self.depths().messages;
        (region, first + id.map_or(buffers, |id| id as usize % buffers) * CONTROL_LEN)
    }
}
