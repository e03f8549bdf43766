//! How a connection's requests are numbered and counted, whoever owns its receives.

use std::sync::Arc;

use verbstream_proto::{CONTROL_LEN, LAST_WORD_LEN, SLOT_PAYLOAD};
use verbstream_verbs::raw::ReceiveRequest;
use verbstream_verbs::{
    Device, Memory, MemoryRegion, ProtectionDomain, RemoteAccess, Transport, WorkCompletion,
};

use crate::error::{Error, Result};

// A failed completion has no opcode, so an id says whose request it is. The link counts its own from 0.
const RECEIVE: u64 = 1 << 63;
/// Marks those of remote memory, which use the bits below as they like.
pub(super) const ONE_SIDED: u64 = 1 << 62;
/// Every bind and invalidation of a loan's window, and every read of a loan.
pub(super) const LOAN_STEP: u64 = 1 << 61;
pub(super) const LOAN_READ: u64 = 1 << 60;

/// Whether it is of a request that the link posted.
#[inline]
pub(super) fn is_of_link(completion: &WorkCompletion) -> bool {
    completion.id() < LOAN_READ
}

#[inline]
pub(super) fn is_one_sided(completion: &WorkCompletion) -> bool {
    completion.id() & ONE_SIDED != 0
}

/// How the slots of a send queue are divided. Each takes room in the completion queue too.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Depths {
    pub(super) messages: usize,
    pub(super) remote: usize,
}

impl Depths {
    /// Guesses: each is several round trips of a fast link.
    pub(super) const OWN: Self = Self { messages: 64, remote: 32 };
    pub(super) const SHARED: Self = Self { messages: 24, remote: 8 };

    /// The bytes of a buffer for each control message that may be in flight, and then for a last word.
    pub(super) fn control_memory(self) -> usize {
        self.messages * CONTROL_LEN + LAST_WORD_LEN
    }

    /// [`OWN`](Self::OWN), or as many more as a context of `send_window` bytes has packets, if the
    /// device allows.
    pub(super) fn covering(send_window: usize, device: &Device) -> Result<Self> {
        let limit = device.limits().map_err(Error::verbs)?.max_queue_depth as usize;
        let wanted = send_window / SLOT_PAYLOAD + Self::SHARED.messages;
        let messages = wanted.min(limit.saturating_sub(Self::OWN.remote)).max(Self::OWN.messages);
        Ok(Self { messages, ..Self::OWN })
    }

    /// The send queue that is made for [`SHARED`](Self::SHARED). Under loss, Soft-iWARP refuses
    /// posts to one of 32 that is nearly empty. The cause is not known, and it has not done so with
    /// a connection's usual depth.
    pub(super) fn queue_for_shared(device: &Device) -> usize {
        if device.transport() == Transport::Iwarp {
            Self::OWN.total()
        } else {
            Self::SHARED.total()
        }
    }

    pub(super) fn total(self) -> usize {
        self.messages + self.remote
    }
}

/// `None` unless it is a receive's.
#[inline]
pub(super) fn slot_of(completion: &WorkCompletion) -> Option<usize> {
    (completion.id() & RECEIVE != 0).then_some((completion.id() & !RECEIVE) as usize)
}

#[inline]
pub(super) fn receive_request(
    region: &MemoryRegion,
    slot: usize,
    len: usize,
) -> ReceiveRequest<'_> {
    ReceiveRequest::new(RECEIVE | slot as u64, region, slot * len, len)
}

/// On iWARP, a byte that every peer in `domain` may read and write. Nothing looks at its value.
pub(super) fn register_beacon(domain: &ProtectionDomain) -> Result<Option<MemoryRegion>> {
    let access = RemoteAccess::READ | RemoteAccess::WRITE;
    let register = || domain.register_remote(Arc::new(Memory::new(1)?), access);
    let is_iwarp = domain.device().transport() == Transport::Iwarp;
    is_iwarp.then(register).transpose().map_err(Error::verbs)
}
