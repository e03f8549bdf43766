//! The verbs objects of one connection. They go together, while its memory stays readable.

use std::sync::Arc;

use verbstream_cq::Notifier;
use verbstream_proto::{Link, MAX_CONTEXTS};
use verbstream_verbs::{
    Capacity, CmId, CompletionChannel, CompletionQueue, Memory, MemoryRegion, ProtectionDomain, raw,
};

use super::cm::notifier;
use super::one_sided::{self, OneSided};
use super::{poster, slots, verbs_error};
use crate::{Error, Result};

/// Covers a lone message of 240 bytes. Larger requests make every slot of the send queue larger.
const INLINE_SIZE: u32 = 256;

/// The queue pair comes before the regions, so that it stops using them before they go.
pub(super) struct Hardware {
    pub(super) notifier: Notifier,
    /// Made on first use. Its windows must go before the queue pair.
    pub(super) one_sided: Option<Box<OneSided>>,
    pub(super) qp: raw::QueuePair,
    pub(super) cq: CompletionQueue,
    pub(super) channel: CompletionChannel,
    pub(super) slots: MemoryRegion,
    pub(super) control: MemoryRegion,
    pub(super) contexts: [Option<MemoryRegion>; MAX_CONTEXTS],
    pub(super) domain: ProtectionDomain,
    /// Other peers' queue pairs are in `domain`, so only a window may expose memory.
    pub(super) domain_is_shared: bool,
}

impl Hardware {
    /// Registers memory, so it blocks.
    pub(super) fn new(id: &CmId, depth: usize) -> Result<Self> {
        let device = id.device().map_err(verbs_error)?;
        let domain = ProtectionDomain::new(&device).map_err(verbs_error)?;
        let channel = CompletionChannel::new(&device).map_err(verbs_error)?;
        let (sends, receives) =
            ((poster::DEPTH + one_sided::DEPTH) as u32, Link::slots(depth) as u32);
        // A device may round each queue up to a power of two, and all of it must have room.
        let entries = 2 * (sends + receives);
        let cq = CompletionQueue::with_channel(&channel, entries).map_err(verbs_error)?;
        let capacity = Capacity::new(sends, receives).inline_size(INLINE_SIZE);
        Ok(Self {
            notifier: notifier(&channel)?,
            slots: register(&domain, slots::memory_len(depth))?,
            control: register(&domain, poster::CONTROL_MEMORY)?,
            qp: raw::QueuePair::new(id, &domain, &cq, &cq, capacity).map_err(verbs_error)?,
            contexts: Default::default(),
            one_sided: None,
            domain_is_shared: false,
            cq,
            channel,
            domain,
        })
    }
}

pub(super) fn register(domain: &ProtectionDomain, len: usize) -> Result<MemoryRegion> {
    Memory::new(len).and_then(|memory| domain.register(Arc::new(memory))).map_err(|error| {
        let error = verbs_error(error);
        match error.kind() {
            kind @ crate::ErrorKind::LockedMemory => {
                Error::new(kind, format_args!("{error}; or lower `Config::queue_depth`"))
            }
            _ => error,
        }
    })
}
