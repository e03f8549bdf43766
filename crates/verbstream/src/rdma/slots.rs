//! The receive slots. Each is posted, free, or read by runs, and they return in any order.
#![allow(unsafe_code)]

use std::sync::Arc;

use verbstream_cq::Prefetch;
use verbstream_proto::{Arrival, Control, Link, PACKET_LEN, Violation, lone_message_tag};
use verbstream_verbs::raw::ReceiveRequest;
use verbstream_verbs::{Memory, Opcode, WorkCompletion};

use super::hardware::Hardware;
use super::verbs_error;
use crate::Result;
use crate::recv::{Details, Inbox, Lease, Origin, Run};

/// Marks the ids of receives, since a failed completion has no opcode.
const RECEIVE: u64 = 1 << 63;

pub(super) fn memory_len(depth: usize) -> usize {
    Link::slots(depth) * PACKET_LEN
}

pub(super) fn is_receive(completion: &WorkCompletion) -> bool {
    completion.id() & RECEIVE != 0
}

pub(super) struct Slots {
    /// Keeps runs readable after the device has gone.
    memory: Arc<Memory>,
    /// For each slot, the runs that point into it.
    leases: Vec<u32>,
    free: Vec<usize>,
}

impl Slots {
    /// Posts every slot.
    pub(super) fn new(hardware: &mut Hardware, depth: usize) -> Result<Self> {
        let count = Link::slots(depth);
        let mut slots = Self {
            memory: hardware.slots.memory().clone(),
            leases: vec![0; count],
            free: (0..count).collect(),
        };
        slots.post_free(hardware)?;
        Ok(slots)
    }

    pub(super) fn post_free(&mut self, hardware: &mut Hardware) -> Result<()> {
        let region = &hardware.slots;
        let request = |slot: usize| {
            ReceiveRequest::new(RECEIVE | slot as u64, region, slot * PACKET_LEN, PACKET_LEN)
        };
        // SAFETY: no run points into a free slot, and it is next read after its completion. The
        // region outlives the queue pair.
        let posted = unsafe { hardware.qp.receives.post(self.free.drain(..).map(request)) };
        posted.map(drop).map_err(|error| verbs_error(error.into()))
    }

    /// Takes a successful receive: its messages go to `buffer`, or its control message is returned.
    pub(super) fn take(
        &mut self,
        completion: &WorkCompletion,
        link: &mut Link,
        inbox: &mut Inbox,
        buffer: &mut Prefetch<Run>,
    ) -> Result<Option<Control>, Violation> {
        let (slot, len) = ((completion.id() & !RECEIVE) as usize, completion.byte_len());
        if slot >= self.leases.len() || len > PACKET_LEN {
            return Err(Violation("a receive completed with more than its slot holds"));
        }
        if completion.opcode() == Some(Opcode::ReceiveWriteImmediate) {
            return self.take_immediate(slot, completion, link, inbox, buffer).map(|()| None);
        }
        // SAFETY: the range is inside the slot, which the device has finished with.
        let packet =
            unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(slot * PACKET_LEN), len) };
        let (context, records) = match link.receive(packet)? {
            Arrival::Data(context, records) => (context, records),
            Arrival::Control(control) => {
                self.free.push(slot);
                return Ok(Some(control));
            }
        };
        let lease = Lease { place: slot, mark: 0 };
        let origin = Origin { context, lease, start_mark: 0, copy: link.is_over_window() };
        // Held while unpacking, so that a packet which leaves no run is freed like any other.
        self.leases[slot] = 1;
        for record in records {
            let (tag, body) = record?;
            // SAFETY: the slot is not posted again while it has leases, and we hold its memory.
            unsafe { inbox.unpack(buffer, origin, tag, body, || self.leases[slot] += 1) }?;
        }
        self.unlease(lease, link);
        Ok(None)
    }

    /// A write with immediate data is an empty message, which holds its slot like any other.
    fn take_immediate(
        &mut self,
        slot: usize,
        completion: &WorkCompletion,
        link: &mut Link,
        inbox: &mut Inbox,
        buffer: &mut Prefetch<Run>,
    ) -> Result<(), Violation> {
        link.receive_immediate()?;
        let lease = Lease { place: slot, mark: 0 };
        let origin = Origin { context: 0, lease, start_mark: 0, copy: link.is_over_window() };
        self.leases[slot] = 1;
        // SAFETY: the body is empty and static.
        unsafe {
            inbox.unpack(buffer, origin, lone_message_tag(0), &[], || self.leases[slot] += 1)
        }?;
        if let Some(run) = buffer.iter_mut().next_back() {
            let details = Details { immediate: completion.immediate(), ..Details::default() };
            run.details = Some(Arc::new(details));
        }
        self.unlease(lease, link);
        Ok(())
    }

    pub(super) fn unlease(&mut self, lease: Lease, link: &mut Link) {
        self.leases[lease.place] -= 1;
        if self.leases[lease.place] == 0 {
            self.free.push(lease.place);
            link.free_slot();
        }
    }
}
