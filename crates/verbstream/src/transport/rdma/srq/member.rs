//! One connection's part of a shared receive queue.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use verbstream_cq::Signal;
use verbstream_proto::{Link, MAX_CONTEXTS};
use verbstream_verbs::raw::{ReceiveQueue, SendRequest};
use verbstream_verbs::{CmId, Memory, MemoryRegion, ProtectionDomain, WorkCompletion, raw};

use super::own_receives::OwnReceives;
use super::shared::SharedReceives;
use crate::connection::PeerPermit;
use crate::link::{Packet, SlotKeeper};
use crate::nic::register;
use crate::transport::rdma::requests::{is_of_link, slot_of};
use crate::{Error, ErrorKind, Result, lock};

/// A member's reserve and allotment. They return once the queue pair is gone and no run reads a slot.
struct SrqShare {
    srq: Weak<SharedReceives>,
    index: usize,
    slot_memory: Arc<Memory>,
    _ticket: PeerPermit,
}

impl SlotKeeper for Arc<SrqShare> {
    unsafe fn give_back(&mut self, slots: &[usize]) {
        if let Some(srq) = self.srq.upgrade().filter(|_| !slots.is_empty()) {
            // SAFETY: the caller's promise.
            unsafe { lock(&srq.pool).post(slots.iter().copied()) };
        }
    }
}

impl Drop for SrqShare {
    fn drop(&mut self) {
        if let Some(srq) = self.srq.upgrade() {
            let mut pool = lock(&srq.pool);
            pool.allotments.repay(self.index, usize::MAX);
            pool.free_indices.push(self.index);
        }
    }
}

/// It must be dropped after its queue pair, which may still read its send buffers.
pub(crate) struct SrqMember {
    share: Arc<SrqShare>,
    srq: Arc<SharedReceives>,
    signal: Signal,
    squeeze: Option<usize>,
    /// If the contexts are not registered, each packet is copied to a send buffer.
    contexts: [Option<Arc<Memory>>; MAX_CONTEXTS],
    regions: [Option<MemoryRegion>; MAX_CONTEXTS],
    /// Only without a shared receive queue.
    own_receives: Option<OwnReceives>,
    /// The request that has each send buffer, oldest first.
    staged: VecDeque<(u64, usize)>,
    /// Swapped with the pending completions, so that those are handled outside the pool's lock.
    polled: Vec<WorkCompletion>,
}

impl SrqMember {
    /// Makes the queue pair of `id`, as a member of `srq`. This blocks.
    pub(crate) fn join(
        srq: Arc<SharedReceives>,
        ticket: PeerPermit,
        id: &CmId,
    ) -> Result<(raw::QueuePair, Self)> {
        // A device with short queues has fewer places than there are tickets.
        let full = || {
            Error::new(ErrorKind::Overflow, "the device's queues have no place for another peer")
        };
        if lock(&srq.pool).free_indices.is_empty() {
            return Err(full());
        }
        // An empty poll frees the room that earlier queue pairs had in the completion queue.
        srq.refresh();
        let (completions, capacity) = (&srq.completions, srq.sizes.terms.capacity());
        let qp = match &srq.receives {
            Some(receives) => {
                raw::QueuePair::with_shared_receives(id, receives, completions, capacity)
            }
            None => raw::QueuePair::new(id, &srq.domain, completions, completions, capacity),
        };
        let qp = qp.map_err(Error::verbs)?;
        let mut pool = lock(&srq.pool);
        let index = pool.free_indices.pop().ok_or_else(full)?;
        pool.routes.insert(qp.control.number(), index);
        let signal = pool.pending[index].signal.clone();
        let slot_memory = pool.slot_memory();
        drop(pool);
        let share =
            Arc::new(SrqShare { srq: Arc::downgrade(&srq), index, slot_memory, _ticket: ticket });
        let staged = VecDeque::with_capacity(capacity.sends as usize);
        let member = Self {
            share,
            own_receives: srq.receives.is_none().then(OwnReceives::default),
            srq,
            signal,
            squeeze: None,
            contexts: Default::default(),
            regions: Default::default(),
            staged,
            polled: Vec::new(),
        };
        // In this order, even if what follows fails.
        let mut joined = (qp, member);
        let (qp, member) = &mut joined;
        if let Some(own) = &mut member.own_receives {
            own.draw(Link::POOLED_SLOTS, &member.srq, &mut qp.receives)?;
        }
        member.open_context(0)?;
        Ok(joined)
    }

    pub(crate) fn has_srq(&self) -> bool {
        self.own_receives.is_none()
    }

    #[inline]
    pub(crate) fn is_staged(&self) -> bool {
        self.srq.sizes.is_staged()
    }

    pub(crate) fn context_len(&self) -> usize {
        self.srq.sizes.context_len()
    }

    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.srq.domain
    }

    pub(crate) fn packet_len(&self) -> usize {
        self.srq.sizes.packet_len
    }

    pub(crate) fn open_context(&mut self, index: usize) -> Result<Arc<Memory>> {
        let memory = match self.contexts[index].take() {
            Some(memory) => memory,
            None if self.is_staged() => {
                Arc::new(Memory::new(self.context_len()).map_err(Error::mapping)?)
            }
            None => {
                let region = register(self.domain(), self.context_len())?;
                self.regions[index].insert(region).memory().clone()
            }
        };
        Ok(self.contexts[index].insert(memory).clone())
    }

    pub(crate) fn slot_keeper(&self) -> Box<dyn SlotKeeper> {
        Box::new(self.share.clone())
    }

    /// # Safety
    ///
    /// These slots completed for this member, and nothing reads them any more.
    pub(crate) unsafe fn post_receives(
        &mut self,
        slots: &[usize],
        queue: &mut ReceiveQueue,
    ) -> Result<()> {
        if let Some(own) = &mut self.own_receives {
            // SAFETY: the caller's promise.
            return unsafe { own.repost(self.share.index, slots, &self.srq, queue) };
        }
        // SAFETY: the caller's promise. A failure comes with the next drain.
        unsafe { lock(&self.srq.pool).post(slots.iter().copied()) };
        Ok(())
    }

    pub(crate) fn slot_memory(&self) -> Arc<Memory> {
        self.share.slot_memory.clone()
    }

    /// The region and the offset of its buffers for control messages.
    pub(crate) fn control_buffers(&self) -> (&MemoryRegion, usize) {
        (&self.srq.sends, self.srq.sizes.control_offset(self.share.index))
    }

    pub(crate) fn beacon(&self) -> Option<&MemoryRegion> {
        self.srq.beacon.as_ref()
    }

    /// Hands every member the completions that have come for it.
    pub(crate) fn refresh(&self) {
        self.srq.refresh();
    }

    /// Gives `take` this member's completions.
    #[inline]
    pub(crate) fn drain(&mut self, take: impl FnMut(&WorkCompletion) -> Result<()>) -> Result<()> {
        let mut pool = lock(&self.srq.pool);
        pool.member_polls += 1;
        pool.route(Some(self.share.index));
        let pending = &mut pool.pending[self.share.index];
        self.squeeze = pending.squeeze.take().or(self.squeeze);
        self.polled.clear();
        std::mem::swap(&mut self.polled, &mut pending.completions);
        let outcome = pool.fault.clone().map_or(Ok(()), Err);
        let is_sent = |it: &&WorkCompletion| it.status().is_success() && is_of_link(it);
        if let Some(sent) = self.polled.iter().filter(is_sent).map(WorkCompletion::id).max() {
            let done = self.staged.partition_point(|&(id, _)| id <= sent);
            let buffers = self.staged.drain(..done).map(|(_, buffer)| buffer);
            pool.spare_buffers.extend(buffers.filter(|&buffer| buffer != self.share.index));
        }
        drop(pool);
        if let Some(own) = &mut self.own_receives {
            self.polled.iter().filter_map(slot_of).for_each(|slot| own.complete(slot));
        }
        self.polled.iter().try_for_each(take).and(outcome)
    }

    /// Whether others wait for the next [`balance`](Self::balance) to cut its allotment.
    #[inline]
    pub(crate) fn is_squeezed(&self) -> bool {
        self.squeeze.is_some()
    }

    /// Arms the shared queue too, which nobody else does while members are polling it.
    pub(crate) fn poll_notified(&self, cx: &mut Context<'_>) -> Poll<()> {
        lock(&self.srq.pool).arm();
        self.signal.poll_notified(cx)
    }

    /// Borrows slots for a peer that has run out of credit, and returns those that it can spare.
    #[inline]
    pub(crate) fn balance(&mut self, link: &mut Link, queue: &mut ReceiveQueue) -> Result<()> {
        if let Some(share) = self.squeeze.take() {
            link.shrink_allotment(share);
        }
        let (spare, mut wanted) = (link.take_spare(), link.take_demand());
        if let Some(own) = &mut self.own_receives {
            let reused = wanted.min(own.surplus + spare);
            (own.surplus, wanted) = (own.surplus + spare - reused, wanted - reused);
            link.lend(reused);
        } else if spare > 0 {
            lock(&self.srq.pool).allotments.repay(self.share.index, spare);
        }
        if wanted > 0 {
            let lent = lock(&self.srq.pool).borrow(self.share.index, wanted);
            if let Some(own) = &mut self.own_receives {
                own.draw(lent, &self.srq, queue)?;
            }
            link.lend(lent);
        }
        Ok(())
    }

    /// Finds a send buffer for request `id`. If there is none, this member's own is in flight, and
    /// its completion will bring the poster back; so nobody waits for another peer.
    pub(crate) fn reserve_buffer(&mut self, id: u64) -> bool {
        if !self.is_staged() {
            return true;
        }
        let own = Some(self.share.index).filter(|&own| self.staged.iter().all(|it| it.1 != own));
        let buffer = own.or_else(|| lock(&self.srq.pool).spare_buffers.pop());
        self.staged.extend(buffer.map(|buffer| (id, buffer)));
        buffer.is_some()
    }

    /// Request `id`, which sends `packet` from its context or from a copy.
    ///
    /// # Safety
    ///
    /// That request is not posted yet.
    pub(crate) unsafe fn request(&self, id: u64, packet: &Packet) -> SendRequest<'_> {
        if let Some(region) = &self.regions[packet.context] {
            return SendRequest::new(id, region, packet.offset, packet.len);
        }
        let &(_, buffer) = self.staged.iter().rfind(|it| it.0 == id).expect("it was reserved");
        let context = self.contexts[packet.context].as_ref().expect("it was opened");
        assert!(packet.len <= self.packet_len());
        let (region, offset) = (&self.srq.sends, buffer * self.packet_len());
        // SAFETY: the buffer is inside the region, and ours until its send completes.
        unsafe {
            let buffer = region.memory().as_ptr().add(offset);
            buffer.copy_from_nonoverlapping(packet.bytes(context).as_ptr(), packet.len);
        }
        SendRequest::new(id, region, offset, packet.len)
    }
}

impl Drop for SrqMember {
    fn drop(&mut self) {
        let mut pool = lock(&self.srq.pool);
        pool.unroute(self.share.index);
        pool.unposted.extend(self.own_receives.iter().flat_map(|own| &own.posted));
        let buffers = self.staged.iter().map(|&(_, buffer)| buffer);
        pool.spare_buffers.extend(buffers.filter(|&buffer| buffer != self.share.index));
    }
}
