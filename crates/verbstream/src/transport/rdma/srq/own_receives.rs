//! A member's receives on a device with no shared receive queue.
//!
//! A posted receive cannot be taken back, so a slot that the link has spared returns to the pool only
//! once a packet has used it.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use verbstream_verbs::raw::ReceiveQueue;

use super::shared::SharedReceives;
use crate::nic::post_error;
use crate::transport::rdma::requests::receive_request;
use crate::{Result, lock};

#[derive(Default)]
pub(super) struct OwnReceives {
    /// Oldest first, until the member has drained their completions.
    pub(super) posted: VecDeque<usize>,
    /// How many more are posted than the link counts on.
    pub(super) surplus: usize,
}

impl OwnReceives {
    /// Posts `count` slots that the member's reserve or allotment entitles it to.
    pub(super) fn draw(
        &mut self,
        count: usize,
        srq: &SharedReceives,
        queue: &mut ReceiveQueue,
    ) -> Result<()> {
        let mut pool = lock(&srq.pool);
        let left = pool.unposted.len().checked_sub(count).expect("the allotments cover every slot");
        let slots = pool.unposted.split_off(left);
        drop(pool);
        // SAFETY: nobody else had them.
        unsafe { self.post(&slots, srq, queue) }
    }

    /// Posts `slots` again, except that they pay off the surplus first.
    ///
    /// # Safety
    ///
    /// They completed for `member`, and nothing reads them any more.
    pub(super) unsafe fn repost(
        &mut self,
        member: usize,
        slots: &[usize],
        srq: &SharedReceives,
        queue: &mut ReceiveQueue,
    ) -> Result<()> {
        let (returned, kept) = slots.split_at(self.surplus.min(slots.len()));
        if !returned.is_empty() {
            self.surplus -= returned.len();
            let mut pool = lock(&srq.pool);
            pool.unposted.extend(returned);
            pool.allotments.repay(member, returned.len());
        }
        // SAFETY: the caller's promise.
        unsafe { self.post(kept, srq, queue) }
    }

    pub(super) fn complete(&mut self, slot: usize) {
        if let Some(index) = self.posted.iter().position(|&posted| posted == slot) {
            self.posted.remove(index);
        }
    }

    /// # Safety
    ///
    /// These slots are not posted, and nothing reads them until they complete again.
    unsafe fn post(
        &mut self,
        slots: &[usize],
        srq: &SharedReceives,
        queue: &mut ReceiveQueue,
    ) -> Result<()> {
        self.posted.extend(slots);
        let requests =
            slots.iter().map(|&slot| receive_request(&srq.slots, slot, srq.sizes.packet_len));
        // SAFETY: the caller's promise, and the member, which holds the region, outlives its queue pair.
        unsafe { queue.post(requests) }.map(drop).map_err(post_error)
    }
}
