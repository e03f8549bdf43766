//! The sizes of what a fan-in queue's peers share, chosen so that it fits in locked memory.

use std::ops::Range;

use verbstream_proto::{CONTROL_LEN, Link, MAX_DEPTH, SLOT_PAYLOAD};
use verbstream_ring::BLOCK;
use verbstream_verbs::Capacity;

use crate::transport::rdma::requests::Depths;

/// What the peers' reserves may take together. It decides the size of a packet.
const RESERVES_LEN: usize = 4 << 20;
/// The same where locked memory is unlimited: full packets for up to 340 peers.
const WIDE_RESERVES_LEN: usize = 32 << 20;
/// The least that the protocol allows.
const MIN_PAYLOAD: usize = 1024;
const MIN_CONTEXT_LEN: usize = 64 << 10;
const PACKETS_PER_CONTEXT: usize = 16;
/// A lower limit is taken for this, since a process may hold `CAP_IPC_LOCK`.
const USUAL_LIMIT: usize = 8 << 20;
/// Left for doorbell pages, remote memory and the like.
const HEADROOM: usize = 512 << 10;
/// What a peer's rings lock on NVIDIA's cards. It is allowed for even where none was measured.
const USUAL_RING_LEN: usize = 8 << 10;
/// The most that cards lock for each entry of a completion queue or a shared receive queue.
const ENTRY_LEN: usize = 64;
/// Without a shared receive queue, a peer's own has room for this allotment, or where locked memory is
/// unlimited for the next. Each entry takes one of the completion queue too.
const MAX_OWN_ALLOTMENT: usize = 24;
const MAX_WIDE_OWN_ALLOTMENT: usize = 64;

/// What the user asks for, and what the device and the process allow.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    pub(super) members: usize,
    pub(super) window_len: usize,
    pub(super) has_srq: bool,
    /// The depth of each peer's send queue.
    pub(super) sends: usize,
    /// On locked memory.
    pub(super) limit: Option<usize>,
    /// What each peer's queue pair was measured to lock.
    pub(super) ring_len: usize,
}

impl Terms {
    /// Of each peer's queue pair. Its inline size covers a control message, since a card locks it.
    pub(super) fn capacity(self) -> Capacity {
        let receives = if self.has_srq { 1 } else { Link::POOLED_SLOTS + self.max_allotment() };
        Capacity::new(self.sends as u32, receives as u32).inline_size(CONTROL_LEN as u32)
    }

    fn max_allotment(self) -> usize {
        match (self.has_srq, self.limit) {
            (true, _) => MAX_DEPTH - 1,
            (false, Some(_)) => MAX_OWN_ALLOTMENT,
            (false, None) => MAX_WIDE_OWN_ALLOTMENT,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SrqSizes {
    pub(super) terms: Terms,
    /// Of each receive slot and each send buffer.
    pub(super) packet_len: usize,
    /// Receive slots beyond the members' reserves.
    pub(super) lendable: usize,
}

impl SrqSizes {
    /// The largest sizes that fit. The pool shrinks first, since the packets decide `max_reserve`.
    pub(super) fn new(terms: Terms) -> Self {
        let sized = |payload: usize, pool_len: usize| Self {
            terms,
            packet_len: payload + BLOCK,
            lendable: pool_len / payload,
        };
        let reserves_len = terms.limit.map_or(WIDE_RESERVES_LEN, |_| RESERVES_LEN);
        let fitting = reserves_len / (terms.members * Link::POOLED_SLOTS);
        let payload = 1 << fitting.clamp(MIN_PAYLOAD, SLOT_PAYLOAD).ilog2();
        let Some(limit) = terms.limit else {
            // Without a shared queue, an idle peer keeps its allotment until it sends again.
            return sized(payload, terms.window_len * if terms.has_srq { 2 } else { 16 });
        };
        let budget = limit.max(USUAL_LIMIT) - HEADROOM;
        let least = if terms.ring_len > 0 { MIN_PAYLOAD } else { payload };
        let payloads = std::iter::successors(Some(payload), |it| (*it > least).then_some(it / 2));
        let mut choices = payloads
            .flat_map(|payload| [1, 2, 4].map(|part| sized(payload, terms.window_len / part)));
        let smallest = sized(least, terms.window_len / 16);
        // Far beyond the limit, the user must have another way to lock memory.
        let last_resort = if smallest.locked() < budget + budget / 4 {
            smallest
        } else {
            sized(least, terms.window_len)
        };
        choices.find(|sizes| sizes.locked() <= budget).unwrap_or(last_resort)
    }

    /// An upper estimate, with every peer connected.
    fn locked(self) -> usize {
        let ring = |entries: usize| (entries + 1).next_power_of_two() * ENTRY_LEN;
        // The deeper send queue of iWARP costs nothing on a device that locks no rings.
        let sends = if self.terms.ring_len > 0 { self.terms.sends } else { Depths::SHARED.total() };
        let completions = Self { terms: Terms { sends, ..self.terms }, ..self }.completions();
        self.slots() * self.packet_len
            + self.send_memory()
            + self.terms.members * self.terms.ring_len.max(USUAL_RING_LEN)
            + ring(completions)
            + if self.terms.has_srq { ring(self.slots()) } else { 0 }
    }

    pub(super) fn slots(self) -> usize {
        self.terms.members * Link::POOLED_SLOTS + self.lendable
    }

    /// Half the pool, so that a peer which stops with an allotment leaves some.
    pub(super) fn max_allotment(self) -> usize {
        self.lendable.div_ceil(2).min(self.terms.max_allotment())
    }

    pub(super) fn completions(self) -> usize {
        let Terms { members, has_srq, sends, .. } = self.terms;
        members * sends
            + if has_srq { self.slots() } else { members * self.terms.capacity().receives as usize }
    }

    /// Whether packets are copied to send buffers. That spares locking each peer's send context.
    #[inline]
    pub(super) fn is_staged(self) -> bool {
        self.terms.limit.is_some()
    }

    /// Each member owns the send buffer of its own number, and these are for any.
    pub(super) fn spare_buffers(self) -> Range<usize> {
        let members = self.terms.members;
        if self.is_staged() { members..members + self.lendable / 2 } else { 0..0 }
    }

    /// Where a member's control messages lie in the send memory.
    pub(super) fn control_offset(self, member: usize) -> usize {
        self.spare_buffers().end * self.packet_len + member * Depths::SHARED.messages * CONTROL_LEN
    }

    pub(super) fn send_memory(self) -> usize {
        self.control_offset(self.terms.members)
    }

    pub(super) fn context_len(self) -> usize {
        MIN_CONTEXT_LEN.max(PACKETS_PER_CONTEXT * (self.packet_len - BLOCK))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: Terms = Terms {
        members: 256,
        window_len: 1 << 20,
        has_srq: true,
        sends: 32,
        limit: Some(USUAL_LIMIT),
        ring_len: 0,
    };

    fn payload(terms: Terms) -> usize {
        SrqSizes::new(terms).packet_len - BLOCK
    }

    #[test]
    fn up_to_680_peers_lock_less_than_seven_mebibytes_on_a_software_device() {
        for members in 1..=680 {
            let sizes = SrqSizes::new(Terms { members, ..USUAL });
            assert!(sizes.slots() * sizes.packet_len + sizes.send_memory() < 7 << 20, "{sizes:?}");
        }
        assert_eq!(
            [32, 256, 1000].map(|members| payload(Terms { members, ..USUAL })),
            [16384, 2048, 1024]
        );
    }

    #[test]
    fn up_to_256_peers_fit_with_the_rings_of_a_card() {
        for (members, has_srq) in (1..=256).flat_map(|members| [(members, true), (members, false)])
        {
            let sizes = SrqSizes::new(Terms { members, has_srq, ring_len: 12 << 10, ..USUAL });
            assert!(sizes.locked() <= USUAL_LIMIT - HEADROOM, "{sizes:?}");
        }
    }

    #[test]
    fn packets_shrink_only_for_large_rings_and_grow_without_a_limit() {
        assert_eq!(
            [8 << 10, 20 << 10].map(|ring_len| payload(Terms { ring_len, ..USUAL })),
            [2048, 1024]
        );
        assert_eq!(payload(Terms { limit: None, ..USUAL }), 16384);
    }
}
