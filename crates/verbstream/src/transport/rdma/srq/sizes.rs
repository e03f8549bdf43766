//! The sizes of a shared receive queue and its send buffers.

use std::ops::Range;

use verbstream_proto::{CONTROL_LEN, Link, MAX_DEPTH, SLOT_PAYLOAD};
use verbstream_ring::BLOCK;
use verbstream_verbs::Device;

use crate::transport::rdma::requests::Depths;

/// What the peers' reserves may take together. It decides the size of a packet.
const RESERVES_LEN: usize = 4 << 20;
/// The same where locked memory is ample: full packets for up to 340 peers.
const AMPLE_RESERVES_LEN: usize = 32 << 20;
/// The least that the protocol allows.
const MIN_PAYLOAD: usize = 1024;
/// A peer's send context is not registered, but every page of it comes to be used.
const MIN_CONTEXT_LEN: usize = 64 << 10;
const PACKETS_PER_CONTEXT: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct SrqSizes {
    pub(super) members: usize,
    /// Of each receive slot and each send buffer.
    pub(super) packet_len: usize,
    /// Receive slots beyond the members' reserves.
    pub(super) lendable: usize,
}

impl SrqSizes {
    /// With `is_ample` locked memory, one peer may borrow a whole `window_len`; otherwise half.
    pub(super) fn new(members: usize, window_len: usize, is_ample: bool) -> Self {
        let (reserves_len, pool_len) = if is_ample {
            (AMPLE_RESERVES_LEN, 2 * window_len)
        } else {
            (RESERVES_LEN, window_len)
        };
        let fitting = reserves_len / (members * Link::POOLED_SLOTS);
        let payload = 1 << fitting.clamp(MIN_PAYLOAD, SLOT_PAYLOAD).ilog2();
        Self { members, packet_len: payload + BLOCK, lendable: pool_len / payload }
    }

    pub(super) fn slots(self) -> usize {
        self.members * Link::POOLED_SLOTS + self.lendable
    }

    /// Half the pool, so that a peer which stops with a loan leaves some.
    pub(super) fn max_loan(self) -> usize {
        self.lendable.div_ceil(2).min(MAX_DEPTH - 1)
    }

    pub(super) fn completions(self, device: &Device) -> usize {
        self.slots() + self.members * Depths::queue_for_shared(device)
    }

    /// Each member owns the send buffer of its own number, and these are for any.
    pub(super) fn spare_buffers(self) -> Range<usize> {
        self.members..self.members + self.lendable / 2
    }

    /// Where a member's control messages lie in the send memory.
    pub(super) fn control_offset(self, member: usize) -> usize {
        self.spare_buffers().end * self.packet_len + member * Depths::SHARED.messages * CONTROL_LEN
    }

    pub(super) fn send_memory(self) -> usize {
        self.control_offset(self.members)
    }

    pub(super) fn context_len(self) -> usize {
        MIN_CONTEXT_LEN.max(PACKETS_PER_CONTEXT * (self.packet_len - BLOCK))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn up_to_680_peers_lock_less_than_seven_mebibytes() {
        for members in 1..=680 {
            let sizes = SrqSizes::new(members, 1 << 20, false);
            assert!(sizes.slots() * sizes.packet_len + sizes.send_memory() < 7 << 20, "{sizes:?}");
        }
        let payloads = [32, 256, 1000]
            .map(|members| SrqSizes::new(members, 1 << 20, false).packet_len - BLOCK);
        assert_eq!(payloads, [16384, 2048, 1024]);
        assert_eq!(SrqSizes::new(256, 1 << 20, true).packet_len - BLOCK, 16384);
    }
}
