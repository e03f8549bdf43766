//! Counting the slots of a send queue.
//!
//! A card frees a slot only when the completion of that request or a later one is polled. Software
//! devices free them by themselves, so testing on those cannot show a mistake here.

use std::collections::VecDeque;

use crate::sys;

#[derive(Debug)]
pub(super) struct SendSlots {
    depth: usize,
    /// Later requests may complete before a read does.
    reads_lag: bool,
    /// Oldest first.
    taken: VecDeque<Slot>,
}

#[derive(Debug)]
pub(super) struct Slot {
    pub(super) id: u64,
    pub(super) signalled: bool,
    pub(super) is_read: bool,
}

impl Slot {
    #[inline(always)]
    pub(super) fn of(request: &sys::ibv_send_wr) -> Self {
        Self {
            id: request.wr_id,
            signalled: request.send_flags & sys::IBV_SEND_SIGNALED != 0,
            is_read: request.opcode == sys::IBV_WR_RDMA_READ,
        }
    }
}

impl SendSlots {
    pub(super) fn new(depth: u32, reads_lag: bool) -> Self {
        Self { depth: depth as usize, reads_lag, taken: VecDeque::with_capacity(depth as usize) }
    }

    #[inline]
    pub(super) fn taken(&self) -> usize {
        self.taken.len()
    }

    #[inline]
    pub(super) fn free(&self) -> usize {
        self.depth - self.taken()
    }

    /// Cuts `requests` to those that fit, and says of each whether it must be signalled. The one in
    /// the last slot must, or a queue full of unsignalled requests would stay full.
    #[inline]
    pub(super) fn admit<I: Iterator>(
        &self,
        requests: I,
    ) -> impl Iterator<Item = (I::Item, bool)> + use<I> {
        (0..self.free()).rev().zip(requests).map(|(left, request)| (request, left == 0))
    }

    #[inline]
    pub(super) fn take(&mut self, slot: Slot) {
        self.taken.push_back(slot);
    }

    /// Frees the slot of the request that completed and all before it, and says how many.
    #[inline]
    pub(super) fn complete(&mut self, id: u64, succeeded: bool) -> usize {
        let completed = |slot: &Slot| slot.id == id && (slot.signalled || !succeeded);
        let freed = self.taken.iter().position(completed).map_or(0, |index| index + 1);
        if self.reads_lag && freed > 1 {
            return self.free_all_but_reads(freed - 1);
        }
        self.taken.drain(..freed);
        freed
    }

    /// Frees the slot at `last`, and those before it that are not reads.
    fn free_all_but_reads(&mut self, last: usize) -> usize {
        let mut reads = 0;
        for index in 0..last {
            if self.taken[index].is_read {
                self.taken.swap(reads, index);
                reads += 1;
            }
        }
        self.taken.drain(reads..=last).len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_that_frees_slots_only_on_a_poll_never_overflows_or_stalls() {
        const DEPTH: usize = 8;
        for chain_len in 1..=2 * DEPTH {
            let mut slots = SendSlots::new(DEPTH as u32, false);
            let mut card = VecDeque::new();
            let mut ids = 0..1000;
            while !ids.is_empty() {
                for (id, signalled) in slots.admit(ids.by_ref().take(chain_len)) {
                    card.push_back((id, signalled));
                    slots.take(Slot { id, signalled, is_read: false });
                }
                assert!(card.len() <= DEPTH, "the send queue overflowed");
                if slots.free() == 0 {
                    let index = card.iter().position(|&(_, signalled)| signalled);
                    let index = index.expect("a full queue should yield a completion");
                    assert_eq!(slots.complete(card[index].0, true), index + 1);
                    card.drain(..=index);
                }
            }
        }
    }

    #[test]
    fn requests_that_do_not_fit_stay_in_the_iterator() {
        let mut requests = 0..5;
        assert_eq!(SendSlots::new(2, false).admit(requests.by_ref()).count(), 2);
        assert_eq!(requests, 2..5);
    }

    #[test]
    fn an_overtaken_read_keeps_its_slot() {
        let mut slots = SendSlots::new(8, true);
        for id in 0..6 {
            slots.take(Slot { id, signalled: true, is_read: id == 1 || id == 3 });
        }
        assert_eq!([4, 1, 5, 3].map(|id| slots.complete(id, true)), [3, 1, 1, 1]);
    }

    #[test]
    fn ids_may_repeat() {
        let mut slots = SendSlots::new(8, false);
        for signalled in [false, true, false, false] {
            slots.take(Slot { id: 7, signalled, is_read: false });
        }
        assert_eq!(slots.complete(8, true), 0);
        assert_eq!(slots.complete(7, true), 2);
        // An unsignalled request completes only by failing.
        assert_eq!(slots.complete(7, true), 0);
        assert_eq!(slots.complete(7, false), 1);
    }
}
