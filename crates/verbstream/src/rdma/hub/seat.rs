//! One connection's part of a hub.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use verbstream_cq::Signal;
use verbstream_proto::Link;
use verbstream_verbs::{
    Capacity, CmId, Memory, MemoryRegion, ProtectionDomain, WorkCompletion, raw,
};

use super::Hub;
use crate::connection::PeerPermit;
use crate::{Error, ErrorKind, Result, lock};

/// A seat's reserve and loan. They return once the queue pair is gone and no run reads a slot.
pub(crate) struct Place {
    hub: Weak<Hub>,
    index: usize,
    _ticket: PeerPermit,
}

impl Place {
    /// # Safety
    ///
    /// These slots completed for this seat, and nothing reads them any more.
    pub(crate) unsafe fn post(&self, slots: impl Iterator<Item = usize>) {
        if let Some(hub) = self.hub.upgrade() {
            // SAFETY: the caller's promise.
            unsafe { lock(&hub.pool).post(slots) };
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some(hub) = self.hub.upgrade() {
            let mut pool = lock(&hub.pool);
            pool.loans.repay(self.index, usize::MAX);
            pool.free_seats.push(self.index);
        }
    }
}

/// It must be dropped after its queue pair, which may still read its send buffers.
pub(crate) struct Seat {
    pub(crate) place: Arc<Place>,
    hub: Arc<Hub>,
    signal: Signal,
    squeeze: Option<usize>,
    /// The send buffers in flight, oldest first, and the one for the next packet.
    staged: VecDeque<usize>,
    next_buffer: Option<usize>,
    /// The link's count of packets at the last tick.
    packets_seen: u32,
}

impl Seat {
    /// Takes a seat, and makes the queue pair of `id` in it.
    pub(crate) fn take(
        hub: Arc<Hub>,
        ticket: PeerPermit,
        id: &CmId,
        capacity: Capacity,
    ) -> Result<(raw::QueuePair, Self)> {
        // An empty poll frees the room that earlier queue pairs had in the completion queue.
        hub.refresh();
        let qp =
            raw::QueuePair::with_shared_receives(id, &hub.receives, &hub.completions, capacity);
        let qp = qp.map_err(Error::verbs)?;
        let mut pool = lock(&hub.pool);
        // There are as many seats as tickets.
        let full =
            || Error::new(ErrorKind::Overflow, "every place is taken; raise `Config::max_peers`");
        let index = pool.free_seats.pop().ok_or_else(full)?;
        pool.routes.insert(qp.control.number(), index);
        let signal = pool.mail[index].signal.clone();
        drop(pool);
        let place = Arc::new(Place { hub: Arc::downgrade(&hub), index, _ticket: ticket });
        let staged = VecDeque::with_capacity(capacity.sends as usize);
        Ok((
            qp,
            Self { place, hub, signal, squeeze: None, staged, next_buffer: None, packets_seen: 0 },
        ))
    }

    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.hub.domain
    }

    pub(crate) fn packet_len(&self) -> usize {
        self.hub.layout.packet_len
    }

    pub(crate) fn context_len(&self) -> usize {
        self.hub.layout.context_len()
    }

    pub(crate) fn slot_memory(&self) -> Arc<Memory> {
        lock(&self.hub.pool).slot_memory()
    }

    /// The region of the send buffers, and where in it this seat's control messages go.
    pub(crate) fn send_memory(&self) -> (&MemoryRegion, usize) {
        (&self.hub.sends, self.hub.layout.control_offset(self.place.index))
    }

    pub(crate) fn beacon(&self) -> Option<&MemoryRegion> {
        self.hub.beacon.as_ref()
    }

    /// Empties the hub's completion queue into the seats' mail.
    pub(crate) fn refresh(&self) {
        self.hub.refresh();
    }

    /// Fills `into` from this seat's completions, and says how many there were.
    pub(crate) fn poll(&mut self, into: &mut [WorkCompletion]) -> Result<usize> {
        self.refresh();
        let pool = &mut *lock(&self.hub.pool);
        let mail = &mut pool.mail[self.place.index];
        self.squeeze = mail.squeeze.take().or(self.squeeze);
        let count = into.len().min(mail.completions.len());
        into.iter_mut().zip(mail.completions.drain(..count)).for_each(|(to, from)| *to = from);
        pool.fault.clone().filter(|_| count == 0).map_or(Ok(count), Err)
    }

    pub(crate) fn poll_notified(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.signal.poll_notified(cx)
    }

    /// Borrows slots for a peer that has run out of credit, and returns those that it can spare.
    pub(crate) fn balance(&mut self, link: &mut Link) {
        if let Some(share) = self.squeeze.take() {
            link.shrink_loan(share);
        }
        let (spare, wanted) = (link.take_spare(), link.take_demand());
        if spare > 0 {
            lock(&self.hub.pool).loans.repay(self.place.index, spare);
        }
        if wanted > 0 {
            link.lend(lock(&self.hub.pool).borrow(self.place.index, wanted));
        }
    }

    /// Recalls the loan of a peer that has sent nothing since the last call.
    pub(crate) fn recall_if_idle(&mut self, link: &mut Link) {
        if std::mem::replace(&mut self.packets_seen, link.packets_received()) == self.packets_seen {
            link.shrink_loan(0);
        }
    }

    /// Finds a buffer for the next packet. If there is none, the seat's own is in flight, and its
    /// completion will bring the poster back; so nobody waits for another peer.
    pub(crate) fn claim_buffer(&mut self) -> bool {
        if self.next_buffer.is_none() {
            let own = Some(self.place.index).filter(|own| !self.staged.contains(own));
            self.next_buffer = own.or_else(|| lock(&self.hub.pool).spare_buffers.pop());
        }
        self.next_buffer.is_some()
    }

    /// Copies a packet to the claimed buffer, and gives its bytes in the send memory.
    pub(crate) fn stage(&mut self, packet: &[u8]) -> Range<usize> {
        let buffer = self.next_buffer.take().expect("a buffer was claimed");
        assert!(packet.len() <= self.packet_len());
        self.staged.push_back(buffer);
        let offset = buffer * self.packet_len();
        // SAFETY: the buffer is inside the region, and ours until its send completes.
        unsafe {
            self.hub
                .sends
                .memory()
                .as_ptr()
                .add(offset)
                .copy_from_nonoverlapping(packet.as_ptr(), packet.len())
        };
        offset..offset + packet.len()
    }

    /// The oldest staged packet has completed.
    pub(crate) fn unstage(&mut self) {
        if let Some(spare) = self.staged.pop_front().filter(|&buffer| buffer != self.place.index) {
            lock(&self.hub.pool).spare_buffers.push(spare);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut pool = lock(&self.hub.pool);
        pool.unroute(self.place.index);
        let buffers = self.staged.iter().chain(&self.next_buffer);
        pool.spare_buffers.extend(buffers.filter(|&&buffer| buffer != self.place.index));
    }
}
