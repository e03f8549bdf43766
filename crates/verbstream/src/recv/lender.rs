//! Lending receive slots to owned messages, in place of a copy.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::VecDeque;
use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::lock;

/// Keeps the books of one pool of slots. It lends at most half, so the rest keep the queue going,
/// and a slot that comes back need wake nobody.
pub(crate) struct SlotLender {
    _memory: Arc<dyn Any + Send + Sync>,
    slots_out: Mutex<SlotHolders>,
    /// The slots that are lent, or returned and not collected. It is written under the lock, and
    /// lets a queue that lends nothing go without it.
    out: AtomicUsize,
}

struct SlotHolders {
    /// For each lent slot, its owned messages, plus one while its run lives. 0 for the others.
    holders: Box<[usize]>,
    returned: Vec<usize>,
}

impl SlotLender {
    pub(crate) fn new(memory: Arc<dyn Any + Send + Sync>, slots: usize) -> Self {
        let slots_out =
            SlotHolders { holders: vec![0; slots].into(), returned: Vec::with_capacity(slots) };
        Self { _memory: memory, slots_out: Mutex::new(slots_out), out: AtomicUsize::new(0) }
    }

    /// `payload` where it lies, unless half the slots are out.
    ///
    /// # Safety
    ///
    /// `payload` lies in `slot` of this lender's memory, and the slot's run is not released yet.
    pub(super) unsafe fn lend(self: &Arc<Self>, slot: usize, payload: &[u8]) -> Option<LentSlot> {
        let holders = &mut lock(&self.slots_out).holders;
        if holders[slot] == 0 {
            if self.out.load(Relaxed) >= holders.len() / 2 {
                return None;
            }
            // Relaxed: the run's release comes after this borrow of the run has ended.
            self.out.fetch_add(1, Relaxed);
            holders[slot] = 1;
        }
        holders[slot] += 1;
        let (start, len) = (NonNull::from(payload).cast(), payload.len() as u32);
        Some(LentSlot { lender: self.clone(), start, len, slot: slot as u32 })
    }

    /// The run of `slot` is gone. Returns whether the slot is free; if not, it is
    /// [collected](Self::collect) after its last holder.
    #[inline]
    pub(crate) fn release(&self, slot: usize) -> bool {
        if self.out.load(Relaxed) == 0 {
            return true;
        }
        let mut slots_out = lock(&self.slots_out);
        let is_lent = slots_out.holders[slot] > 0;
        if is_lent {
            slots_out.let_go(slot);
        }
        !is_lent
    }

    /// Moves the slots whose last holder has gone to `free`. The lock orders their reads before it.
    #[inline]
    pub(crate) fn collect(&self, free: &mut VecDeque<usize>) {
        if self.out.load(Relaxed) > 0 {
            let returned = &mut lock(&self.slots_out).returned;
            self.out.fetch_sub(returned.len(), Relaxed);
            free.extend(returned.drain(..));
        }
    }
}

impl SlotHolders {
    fn let_go(&mut self, slot: usize) {
        self.holders[slot] -= 1;
        if self.holders[slot] == 0 {
            self.returned.push(slot);
        }
    }
}

impl fmt::Debug for SlotLender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlotLender").field("out", &self.out).finish_non_exhaustive()
    }
}

/// A payload in its slot. It keeps the pool's memory alive, and nothing else of the transport.
pub(super) struct LentSlot {
    lender: Arc<SlotLender>,
    start: NonNull<u8>,
    len: u32,
    slot: u32,
}

// SAFETY: it only reads bytes that nobody writes while it lives.
unsafe impl Send for LentSlot {}
// SAFETY: as above.
unsafe impl Sync for LentSlot {}

impl AsRef<[u8]> for LentSlot {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the lender keeps the memory, and withholds the slot while it has holders.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len as usize) }
    }
}

impl Clone for LentSlot {
    fn clone(&self) -> Self {
        lock(&self.lender.slots_out).holders[self.slot as usize] += 1;
        Self { lender: self.lender.clone(), ..*self }
    }
}

impl Drop for LentSlot {
    fn drop(&mut self) {
        lock(&self.lender.slots_out).let_go(self.slot as usize);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lend(lender: &Arc<SlotLender>, slot: usize) -> Option<LentSlot> {
        // SAFETY: static bytes outlive any memory.
        unsafe { lender.lend(slot, b"payload") }
    }

    fn collected(lender: &SlotLender) -> VecDeque<usize> {
        let mut free = VecDeque::new();
        lender.collect(&mut free);
        free
    }

    #[test]
    fn a_slot_returns_once_after_its_run_and_every_holder_in_any_order() {
        let lender = Arc::new(SlotLender::new(Arc::new(()), 4));
        let (first, second) = (lend(&lender, 0).unwrap(), lend(&lender, 1).unwrap());
        let clone = first.clone();
        drop((first, second));
        assert_eq!([0, 2].map(|slot| lender.release(slot)), [false, true]);
        assert_eq!(collected(&lender), []);
        assert!(!lender.release(1));
        drop(clone);
        assert_eq!((collected(&lender), collected(&lender)), ([1, 0].into(), [].into()));
        assert!(lender.release(0));
    }

    #[test]
    fn at_most_half_the_slots_are_lent() {
        let lender = Arc::new(SlotLender::new(Arc::new(()), 5));
        let lent = [0, 1, 2, 1].map(|slot| lend(&lender, slot));
        assert_eq!(lent.each_ref().map(Option::is_some), [true, true, false, true]);
        lender.release(0);
        drop(lent);
        assert_eq!(collected(&lender), [0]);
        assert!(lend(&lender, 2).is_some());
    }
}
