//! The sizes of what a fan-in queue's peers share, chosen so that it fits in locked memory.

use std::ops::Range;

use verbstream_proto::{CONTROL_LEN, Link, MAX_DEPTH, SLOT_PAYLOAD};
use verbstream_ring::BLOCK;
use verbstream_verbs::{Capacity, DeviceLimits, LockBudget};

use crate::transport::rdma::requests::Depths;

/// What the peers' reserves may take together: half of the room, within these bounds. It decides the
/// size of a packet, and the upper bound gives full packets to 340 peers.
const MIN_RESERVES_LEN: usize = 4 << 20;
const MAX_RESERVES_LEN: usize = 32 << 20;
/// The least that the protocol allows.
const MIN_PAYLOAD: usize = 1024;
const MIN_CONTEXT_LEN: usize = 64 << 10;
const PACKETS_PER_CONTEXT: usize = 16;
const USUAL_LIMIT: usize = 8 << 20;
/// Left for doorbell pages, remote memory and the like.
const HEADROOM: usize = 512 << 10;
/// What a peer's rings lock on NVIDIA's cards. It is allowed for even where none was measured.
const USUAL_RING_LEN: usize = 8 << 10;
/// The most that cards lock for each entry of a completion queue or a shared receive queue.
const ENTRY_LEN: usize = 64;
/// Without a shared receive queue, a peer's own has room for this allotment, or where locked memory is
/// plentiful for the next. Each entry takes one of the completion queue too.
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
    /// The memory that can be locked, unless there is plenty.
    pub(super) room: Option<usize>,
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
        match (self.has_srq, self.room) {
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
    /// The sizes to try in turn, since the kernel may grant less than `budget` promises.
    pub(super) fn choices(terms: Terms, budget: LockBudget) -> [Self; 3] {
        let wide = Self::new(Terms { room: None, ..terms });
        let is_spare = wide.locked() + terms.members * wide.context_len() <= budget.spare();
        let within = |room| Self::new(Terms { room, ..terms });
        let first = if is_spare { wide } else { within(budget.room()) };
        let usual = within(Some(budget.room().unwrap_or(usize::MAX).min(USUAL_LIMIT)));
        [first, usual, Self::smallest(usual.terms)]
    }

    fn sized(terms: Terms, payload: usize, pool_len: usize) -> Self {
        Self { terms, packet_len: payload + BLOCK, lendable: pool_len / payload }
    }

    fn smallest(terms: Terms) -> Self {
        Self::sized(terms, MIN_PAYLOAD, terms.window_len / 16)
    }

    /// The largest sizes that fit. The pool shrinks first, since the packets decide `max_reserve`.
    fn new(terms: Terms) -> Self {
        let reserves_len =
            (terms.room.unwrap_or(usize::MAX) / 2).clamp(MIN_RESERVES_LEN, MAX_RESERVES_LEN);
        let fitting = reserves_len / (terms.members * Link::POOLED_SLOTS);
        let payload = 1 << fitting.clamp(MIN_PAYLOAD, SLOT_PAYLOAD).ilog2();
        let Some(room) = terms.room else {
            // Without a shared queue, an idle peer keeps its allotment until it sends again.
            return Self::sized(
                terms,
                payload,
                terms.window_len * if terms.has_srq { 2 } else { 16 },
            );
        };
        // Rings are locked as peers come. Without them, registering shows at once what does not fit.
        let (room, least) =
            if terms.ring_len > 0 { (room, MIN_PAYLOAD) } else { (room.max(USUAL_LIMIT), payload) };
        let payloads = std::iter::successors(Some(payload), |it| (*it > least).then_some(it / 2));
        let mut choices = payloads.flat_map(|payload| {
            [1, 2, 4].map(|part| Self::sized(terms, payload, terms.window_len / part))
        });
        choices.find(|sizes| sizes.locked() + HEADROOM <= room).unwrap_or(Self::sized(
            terms,
            least,
            terms.window_len / 16,
        ))
    }

    /// The same for as many of the members as the device's queues have entries for.
    pub(super) fn within(mut self, limits: &DeviceLimits) -> Self {
        let is_too_deep = |sizes: Self| {
            sizes.completions() > limits.max_completion_queue_depth as usize
                || sizes.terms.has_srq && sizes.slots() > limits.max_shared_queue_depth as usize
        };
        while self.terms.members > 1 && is_too_deep(self) {
            self.terms.members -= 1;
        }
        self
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
        self.terms.room.is_some()
    }

    /// Each member owns the send buffer of its own number, and these are for any.
    pub(super) fn spare_buffers(self) -> Range<usize> {
        let members = self.terms.members;
        if self.is_staged() { members..members + self.lendable / 2 } else { 0..0 }
    }

    /// Where a member's control messages lie in the send memory.
    pub(super) fn control_offset(self, member: usize) -> usize {
        self.spare_buffers().end * self.packet_len + member * Depths::SHARED.control_memory()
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
        room: Some(USUAL_LIMIT),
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
    fn packets_shrink_only_for_large_rings_and_grow_with_the_room() {
        assert_eq!(
            [8 << 10, 20 << 10].map(|ring_len| payload(Terms { ring_len, ..USUAL })),
            [2048, 1024]
        );
        assert_eq!(
            [16 << 20, 64 << 20].map(|room| payload(Terms { room: Some(room), ..USUAL })),
            [4096, 16384]
        );
        assert_eq!(payload(Terms { room: None, ..USUAL }), 16384);
    }
}
