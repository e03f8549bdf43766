//! The receive slots. Each is posted, free, or read by runs, and they return in any order.
#![allow(unsafe_code)]

use std::sync::Arc;

use verbstream_cq::Prefetch;
use verbstream_proto::{Arrival, Control, Link, PACKET_LEN, Violation, lone_message_tag};
use verbstream_verbs::raw::ReceiveRequest;
use verbstream_verbs::{Memory, MemoryRegion, Opcode, WorkCompletion};

use super::hardware::{Hardware, Queues};
use super::hub::Place;
use crate::Result;
use crate::nic::post_error;
use crate::recv::{Inbox, Lease, Metadata, Origin, Run};

/// Marks the ids of receives, since a failed completion has no opcode.
const RECEIVE: u64 = 1 << 63;
/// The body of the record that a write with immediate data stands for.
static EMPTY: &[u8] = &[];

pub(super) fn memory_len(depth: usize) -> usize {
    Link::slots(depth) * PACKET_LEN
}

/// `None` unless it is a receive's.
#[inline]
pub(super) fn slot_of(completion: &WorkCompletion) -> Option<usize> {
    (completion.id() & RECEIVE != 0).then_some((completion.id() & !RECEIVE) as usize)
}

#[inline]
pub(super) fn receive_request(
    region: &MemoryRegion,
    slot: usize,
    len: usize,
) -> ReceiveRequest<'_> {
    ReceiveRequest::new(RECEIVE | slot as u64, region, slot * len, len)
}

pub(super) struct Slots {
    /// Keeps runs readable after the device has gone.
    memory: Arc<Memory>,
    slot_len: usize,
    /// For each slot, the runs that point into it.
    leases: Vec<u16>,
    leased_slots: usize,
    free: Vec<usize>,
    /// In a hub, until the connection is over and every slot is back.
    place: Option<Arc<Place>>,
}

impl Slots {
    /// Posts every slot, unless they are a hub's.
    pub(super) fn new(hardware: &mut Hardware) -> Result<Self> {
        let (memory, slot_len, place) = match &hardware.queues {
            Queues::Own(own) => (own.slots.memory().clone(), PACKET_LEN, None),
            Queues::Shared(seat) => {
                (seat.slot_memory(), seat.packet_len(), Some(seat.place.clone()))
            }
        };
        let count = memory.len() / slot_len;
        let free = if place.is_some() { Vec::new() } else { (0..count).collect() };
        let mut slots =
            Self { memory, slot_len, leases: vec![0; count], leased_slots: 0, free, place };
        slots.post_free(hardware)?;
        Ok(slots)
    }

    pub(super) fn post_free(&mut self, hardware: &mut Hardware) -> Result<()> {
        let Queues::Own(own) = &hardware.queues else {
            self.post_to_hub();
            return Ok(());
        };
        let requests =
            self.free.drain(..).map(|slot| receive_request(&own.slots, slot, PACKET_LEN));
        // SAFETY: no run points into a free slot, and it is next read after its completion. The
        // region outlives the queue pair.
        let posted = unsafe { hardware.qp.receives.post(requests) };
        posted.map(drop).map_err(post_error)
    }

    fn post_to_hub(&mut self) {
        if let Some(place) = self.place.as_ref().filter(|_| !self.free.is_empty()) {
            // SAFETY: a free slot has completed, and no run points into it.
            unsafe { place.post(self.free.drain(..)) };
        }
    }

    /// After a fault, gives a hub its slots as they come free, and at last the seat.
    pub(super) fn wind_up(&mut self, more_may_come: bool) {
        self.post_to_hub();
        self.place.take_if(|_| !more_may_come && self.leased_slots == 0);
    }

    /// Takes a receive that failed or is not to be believed.
    pub(super) fn discard(&mut self, slot: usize) {
        self.free.push(slot);
    }

    /// Takes a successful receive: its messages go to `buffer`, or its control message is returned.
    pub(super) fn take(
        &mut self,
        slot: usize,
        completion: &WorkCompletion,
        link: &mut Link,
        inbox: &mut Inbox,
        buffer: &mut Prefetch<Run>,
    ) -> Result<Option<Control>, Violation> {
        // Held while unpacking, so that a packet which leaves no run is freed like any other.
        self.leases[slot] = 1;
        self.leased_slots += 1;
        let taken = self.unpack(slot, completion, link, inbox, buffer);
        if self.drop_lease(slot) && taken == Ok(None) {
            link.free_slot();
        }
        taken
    }

    fn unpack(
        &mut self,
        slot: usize,
        completion: &WorkCompletion,
        link: &mut Link,
        inbox: &mut Inbox,
        buffer: &mut Prefetch<Run>,
    ) -> Result<Option<Control>, Violation> {
        let lease = Lease { index: slot, mark: 0 };
        let origin = |context, link: &Link| Origin {
            context,
            lease,
            start_mark: 0,
            copy: link.is_over_window(),
        };
        // A write with immediate data is an empty message, which holds its slot like any other.
        if completion.opcode() == Some(Opcode::ReceiveWriteImmediate) {
            link.receive_immediate()?;
            let record = [Ok((lone_message_tag(0), EMPTY))].into_iter();
            // SAFETY: the body is empty and static.
            let (unpacked, outcome) =
                unsafe { inbox.unpack(buffer, origin(0, link), EMPTY, record) };
            self.leases[slot] += unpacked.leases as u16;
            outcome?;
            if let Some(run) = buffer.iter_mut().next_back() {
                let metadata =
                    Metadata { immediate: completion.immediate(), ..Metadata::default() };
                run.metadata = Some(Arc::new(metadata));
            }
            return Ok(None);
        }
        let len = completion.byte_len();
        if len > self.slot_len {
            return Err(Violation("a receive completed with more than its slot holds"));
        }
        // SAFETY: the range is inside the slot, which the device has finished with.
        let packet = unsafe {
            std::slice::from_raw_parts(self.memory.as_ptr().add(slot * self.slot_len), len)
        };
        let (origin, records) = match link.receive(packet)? {
            Arrival::Data(context, records) => (origin(context, link), records),
            Arrival::Control(control) => return Ok(Some(control)),
        };
        // SAFETY: the slot is not posted again while a run leases it, and we hold its memory.
        let (unpacked, outcome) = unsafe { inbox.unpack(buffer, origin, packet, records) };
        self.leases[slot] += unpacked.leases as u16;
        outcome.map(|()| None)
    }

    pub(super) fn unlease(&mut self, lease: Lease, link: &mut Link) {
        if self.drop_lease(lease.index) {
            link.free_slot();
        }
    }

    /// Returns whether that freed the slot.
    #[inline]
    fn drop_lease(&mut self, slot: usize) -> bool {
        self.leases[slot] -= 1;
        let is_free = self.leases[slot] == 0;
        if is_free {
            self.leased_slots -= 1;
            self.free.push(slot);
        }
        is_free
    }
}
