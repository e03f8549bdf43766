//! The receive slots that have completed. Runs read them in place, and free them in any order.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use verbstream_cq::Prefetch;
use verbstream_proto::{Arrival, Control, Link, Violation, lone_message_tag};

use super::fabric::{Fabric, SlotKeeper};
use crate::error::Result;
use crate::recv::{Inbox, Lease, Metadata, Origin, Run, Shape};

pub(super) struct LeasedSlots {
    /// For each slot, the runs that point into it.
    leases: Vec<u16>,
    leased_slots: usize,
    free: Vec<usize>,
    /// Counts the data packets that were done with.
    pub(super) freed: u64,
    /// From when the fabric goes until every slot is back.
    pub(super) keeper: Option<Box<dyn SlotKeeper>>,
}

impl LeasedSlots {
    /// Of all `slots`, which other links may share, it has up to `held` at once.
    pub(super) fn new(slots: usize, held: usize) -> Self {
        let free = Vec::with_capacity(held);
        Self { leases: vec![0; slots], leased_slots: 0, free, freed: 0, keeper: None }
    }

    pub(super) fn post_free(&mut self, fabric: &mut impl Fabric) -> Result<()> {
        // SAFETY: a free slot has completed, and no run points into it.
        let posted = unsafe { fabric.post_receives(&self.free) };
        self.free.clear();
        posted
    }

    /// Once the fabric has gone, hands slots to their keeper as they come free.
    #[cold]
    pub(super) fn wind_up(&mut self) {
        if let Some(keeper) = &mut self.keeper {
            // SAFETY: as in `post_free`.
            unsafe { keeper.give_back(&std::mem::take(&mut self.free)) };
        }
        self.keeper.take_if(|_| self.leased_slots == 0);
    }

    /// Takes a slot that holds nothing to deliver.
    pub(super) fn discard(&mut self, slot: usize) {
        self.free.push(slot);
    }

    /// Adds the messages of `packet` to `buffer`, or returns its control message.
    ///
    /// # Safety
    ///
    /// `packet` stays valid and unchanged until `slot` is posted again or given to the keeper.
    #[inline]
    pub(super) unsafe fn take_packet(
        &mut self,
        (slot, packet): (usize, &[u8]),
        link: &mut Link,
        inbox: &mut Inbox,
        buffer: &mut Prefetch<Run>,
    ) -> Result<Option<Control>, Violation> {
        match link.receive(packet).inspect_err(|_| self.discard(slot))? {
            Arrival::Data(context, records) => {
                let origin = origin(slot, context, link);
                // SAFETY: the caller's promise, and a slot with leases is not free.
                let (unpacked, outcome) = unsafe { inbox.unpack(buffer, origin, packet, records) };
                self.lease(slot, unpacked.leases, link);
                outcome.map(|()| None)
            }
            Arrival::Control(control) => {
                self.discard(slot);
                Ok(Some(control))
            }
        }
    }

    /// Leaves `message`, the only one of `packet`, in `runs`, which are [replaceable](Run::is_replaceable).
    ///
    /// # Safety
    ///
    /// As for [`take_packet`](Self::take_packet).
    #[inline(always)]
    pub(super) unsafe fn exchange(
        &mut self,
        (slot, packet): (usize, &[u8]),
        message: &[u8],
        link: &mut Link,
        runs: &mut Vec<Run>,
    ) -> Result<(), Violation> {
        link.receive(packet).inspect_err(|_| self.discard(slot))?;
        self.lease(slot, 1, link);
        if let Some(read) = runs.first().and_then(Run::lease) {
            self.unlease(read, link);
        }
        let shape = Shape { len: message.len(), stride: packet.len() as u32, count: 1 };
        let (start, lease) = (NonNull::from(message).cast(), Lease { index: slot, mark: 0 });
        // SAFETY: the caller's promise, and a slot with leases is not free.
        unsafe { Run::in_window(start, shape, lease) }.replace(runs);
        Ok(())
    }

    /// Adds an empty message with immediate data, which holds its slot like any other.
    pub(super) fn take_immediate(
        &mut self,
        (slot, immediate): (usize, Option<u32>),
        link: &mut Link,
        inbox: &mut Inbox,
        buffer: &mut Prefetch<Run>,
    ) -> Result<(), Violation> {
        link.receive_immediate().inspect_err(|_| self.discard(slot))?;
        let body: &[u8] = &[];
        let record = std::iter::once(Ok((lone_message_tag(0), body)));
        // SAFETY: the body is empty and static.
        let (unpacked, outcome) =
            unsafe { inbox.unpack(buffer, origin(slot, 0, link), body, record) };
        self.lease(slot, unpacked.leases, link);
        outcome?;
        if let Some(run) = buffer.iter_mut().next_back() {
            run.metadata = Some(Arc::new(Metadata { immediate, ..Metadata::default() }));
        }
        Ok(())
    }

    #[inline]
    fn lease(&mut self, slot: usize, runs: usize, link: &mut Link) {
        self.leases[slot] = runs as u16;
        self.leased_slots += 1;
        if runs == 0 {
            self.free_data(slot, link);
        }
    }

    #[inline(always)]
    pub(super) fn unlease(&mut self, lease: Lease, link: &mut Link) {
        self.leases[lease.index] -= 1;
        if self.leases[lease.index] == 0 {
            self.free_data(lease.index, link);
        }
    }

    #[inline]
    fn free_data(&mut self, slot: usize, link: &mut Link) {
        (self.leased_slots, self.freed) = (self.leased_slots - 1, self.freed + 1);
        self.free.push(slot);
        link.free_slot();
    }
}

#[inline]
fn origin(slot: usize, context: usize, link: &Link) -> Origin {
    let lease = Lease { index: slot, mark: 0 };
    Origin { context, lease, start_mark: 0, copy: link.is_over_window() }
}
