//! The shared receive slots, send buffers and completions, under one lock, which is the last one taken.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;

use verbstream_cq::Signal;
use verbstream_verbs::raw::SharedReceiveQueue;
use verbstream_verbs::{Memory, MemoryRegion, WorkCompletion};

use super::allotments::Allotments;
use super::sizes::SrqSizes;
use crate::Error;
use crate::nic::{Completions, post_error};
use crate::transport::rdma::requests::{receive_request, slot_of};

/// What waits for one member. The receives and sends that are posted bound it.
#[derive(Default)]
pub(super) struct PendingCompletions {
    pub(super) completions: Vec<WorkCompletion>,
    /// Others need its allotment cut to this.
    pub(super) squeeze: Option<usize>,
    pub(super) signal: Signal,
}

pub(super) struct SrqPool {
    /// Before `slots`, so that it stops using them before they go.
    receives: Option<SharedReceiveQueue>,
    slots: Arc<MemoryRegion>,
    /// Without `receives`, the slots that no member has.
    pub(super) unposted: Vec<usize>,
    packet_len: usize,
    pub(super) completions: Completions,
    /// The next completion will notify.
    pub(super) is_armed: bool,
    pub(super) member_polls: u64,
    pub(super) pending: Vec<PendingCompletions>,
    pub(super) free_indices: Vec<usize>,
    /// From a queue pair's number to its member.
    pub(super) routes: BTreeMap<u32, usize>,
    pub(super) spare_buffers: Vec<usize>,
    pub(super) allotments: Allotments,
    /// It fails every member.
    pub(super) fault: Option<Error>,
}

impl SrqPool {
    /// Posts every slot. A free member's reserve stays posted, and nobody has credit for it.
    pub(super) fn new(
        sizes: SrqSizes,
        receives: Option<SharedReceiveQueue>,
        slots: Arc<MemoryRegion>,
        completions: Completions,
    ) -> Self {
        let mut pool = Self {
            receives,
            slots,
            unposted: Vec::new(),
            packet_len: sizes.packet_len,
            completions,
            is_armed: false,
            member_polls: 0,
            pending: (0..sizes.terms.members).map(|_| PendingCompletions::default()).collect(),
            free_indices: (0..sizes.terms.members).rev().collect(),
            routes: BTreeMap::new(),
            spare_buffers: sizes.spare_buffers().collect(),
            allotments: Allotments::new(sizes.terms.members, sizes.lendable, sizes.max_allotment()),
            fault: None,
        };
        // SAFETY: they are new.
        unsafe { pool.post(0..sizes.slots()) };
        pool
    }

    pub(super) fn slot_memory(&self) -> Arc<Memory> {
        self.slots.memory().clone()
    }

    /// # Safety
    ///
    /// These slots are not posted, and nothing reads them until they complete again.
    pub(super) unsafe fn post(&mut self, slots: impl Iterator<Item = usize>) {
        let Some(receives) = &mut self.receives else { return self.unposted.extend(slots) };
        let requests = slots.map(|slot| receive_request(&self.slots, slot, self.packet_len));
        // SAFETY: the caller's promise, and the region outlives the queue.
        if let Err(error) = unsafe { receives.post(requests) } {
            self.fail(post_error(error));
        }
    }

    /// Empties the completion queue, and wakes each member that gets something, except `caller`.
    /// That is bounded, since no member can learn of a completion meanwhile.
    #[inline]
    pub(super) fn route(&mut self, caller: Option<usize>) {
        let mut unclaimed = Vec::new();
        let drained = self.completions.drain(|completion| {
            let Some(&member) = self.routes.get(&completion.qp_num()) else {
                unclaimed.extend(slot_of(completion));
                return Ok(());
            };
            let pending = &mut self.pending[member];
            pending.completions.push(*completion);
            if pending.completions.len() == 1 && caller != Some(member) {
                pending.signal.notify();
            }
            Ok(())
        });
        // A member with receives of its own has given all of them back.
        if !unclaimed.is_empty() && self.receives.is_some() {
            // SAFETY: the slots have completed, and no member knows of them.
            unsafe { self.post(unclaimed.into_iter()) };
        }
        drained.unwrap_or_else(|error| self.fail(error));
    }

    /// Sees to it that every completion is routed, those that have come already too.
    pub(super) fn arm(&mut self) {
        if !std::mem::replace(&mut self.is_armed, true) {
            self.completions.arm().unwrap_or_else(|error| self.fail(error));
            self.route(None);
        }
    }

    /// Forgets a member's queue pair, and posts the slots that it had not taken.
    pub(super) fn unroute(&mut self, member: usize) {
        self.routes.retain(|_, routed| *routed != member);
        let pending = std::mem::take(&mut self.pending[member]);
        if self.receives.is_some() {
            // SAFETY: they have completed, and the member never saw them.
            unsafe { self.post(pending.completions.iter().filter_map(slot_of)) };
        }
    }

    pub(super) fn borrow(&mut self, member: usize, wanted: usize) -> usize {
        self.allotments.borrow(member, wanted, |other, share| {
            self.pending[other].squeeze = Some(share);
            self.pending[other].signal.notify();
        })
    }

    pub(super) fn fail(&mut self, error: Error) {
        if self.fault.is_none() {
            self.fault = Some(error.into_fatal());
            self.pending.iter().for_each(|pending| pending.signal.notify());
        }
    }
}
