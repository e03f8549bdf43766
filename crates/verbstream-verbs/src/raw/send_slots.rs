//! Counting the slots of a send queue.
//!
//! A card frees a slot only when the completion of that request or a later one is polled. Software
//! devices free them by themselves, so testing on those cannot show a mistake here.

use std::collections::VecDeque;

#[derive(Debug)]
pub(super) struct SendSlots {
    depth: usize,
    /// Oldest first.
    taken: VecDeque<Slot>,
}

#[derive(Debug)]
struct Slot {
    id: u64,
    signalled: bool,
}

impl SendSlots {
    pub(super) fn new(depth: u32) -> Self {
        Self { depth: depth as usize, taken: VecDeque::with_capacity(depth as usize) }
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
    pub(super) fn take(&mut self, id: u64, signalled: bool) {
        self.taken.push_back(Slot { id, signalled });
    }

    /// Frees the slot of the request that completed and all before it, and says how many.
    #[inline]
    pub(super) fn complete(&mut self, id: u64, succeeded: bool) -> usize {
        let completed = |slot: &Slot| slot.id == id && (slot.signalled || !succeeded);
        let freed = self.taken.iter().position(completed).map_or(0, |index| index + 1);
        self.taken.drain(..freed);
        freed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_that_frees_slots_only_on_a_poll_never_overflows_or_stalls() {
        const DEPTH: usize = 8;
        for chain_len in 1..=2 * DEPTH {
            let mut slots = SendSlots::new(DEPTH as u32);
            let mut card = VecDeque::new();
            let mut ids = 0..1000;
            while !ids.is_empty() {
                for (id, signalled) in slots.admit(ids.by_ref().take(chain_len)) {
                    card.push_back((id, signalled));
                    slots.take(id, signalled);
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
        assert_eq!(SendSlots::new(2).admit(requests.by_ref()).count(), 2);
        assert_eq!(requests, 2..5);
    }

    #[test]
    fn ids_may_repeat() {
        let mut slots = SendSlots::new(8);
        for signalled in [false, true, false, false] {
            slots.take(7, signalled);
        }
        assert_eq!(slots.complete(8, true), 0);
        assert_eq!(slots.complete(7, true), 2);
        // An unsignalled request completes only by failing.
        assert_eq!(slots.complete(7, true), 0);
        assert_eq!(slots.complete(7, false), 1);
    }
}
