//! The queue pair, its rules and its slots.
#![allow(unsafe_code)]

use std::task::{Context, Poll};
use std::time::SystemTime;

use verbstream_cq::{Discarded, Drained, Prefetch};
use verbstream_verbs::raw::{Flow, PacketPair};
use verbstream_verbs::{DeviceEvent, DeviceEvents, EthernetPort, FlowRule, Status};

use super::frames::FrameParser;
use crate::config::Config;
use crate::nic::{Completions, POLL_LEN, ReceiveSlots};
use crate::recv::{Run, SlotDevice, SlotPool};
use crate::transport::udp::kernel::SocketDevice;
use crate::{Error, ErrorKind, Result};

/// A card writes whole cache lines fastest.
const CACHE_LINE: usize = 64;
/// A task that never yields hears no notification, so the sockets are read after this many polls and
/// frames. A guess, at which the system call is lost in their cost.
const SWEEP_INTERVAL: usize = 4096;

/// Whatever the longest payload is, since a frame that overflows its slot fails the queue pair.
pub(super) fn slot_len(port: &EthernetPort) -> usize {
    port.max_frame_len.next_multiple_of(CACHE_LINE)
}

/// The queue pair comes before the slots, so that it stops using them before they go.
pub(in crate::transport::udp) struct PacketQueue {
    flows: Vec<Flow>,
    qp: PacketPair,
    completions: Completions,
    events: DeviceEvents,
    pub(in crate::transport::udp) slots: ReceiveSlots,
    parser: FrameParser,
}

impl PacketQueue {
    /// Posts every slot. This blocks.
    pub(super) fn new(
        config: &Config,
        port: &EthernetPort,
        slots: usize,
        parser: FrameParser,
    ) -> Result<Self> {
        let domain = crate::nic::domain(&port.device, config)?;
        let completions = Completions::new(&port.device, slots)?;
        // Before the slots, so that a device that cannot do this costs no registration.
        let qp = PacketPair::new(port, &domain, completions.queue(), slots as u32);
        let qp = qp.map_err(Error::verbs)?;
        let slots = ReceiveSlots::new(&domain, slots, slot_len(port), 0..slot_len(port))?;
        let events = qp.events().map_err(Error::verbs)?;
        let mut queue = Self { flows: Vec::new(), qp, completions, events, slots, parser };
        queue.post_free().map(|()| queue)
    }

    /// This blocks.
    pub(super) fn steer(&mut self, rule: FlowRule) -> Result<()> {
        self.flows.push(self.qp.steer(rule).map_err(Error::verbs)?);
        Ok(())
    }

    #[inline]
    fn post_free(&mut self) -> Result<()> {
        // SAFETY: a slot is next read after its completion, and the slots outlive the queue pair.
        unsafe { self.qp.post(self.slots.requests()) }.map(drop).map_err(device_failed)
    }

    /// Empties the completion queue, which is bounded since nothing is posted meanwhile, and says how
    /// many frames it held. With `discarded`, packets are counted there and not delivered.
    fn read(
        &mut self,
        buffer: &mut Prefetch<Run>,
        mut discarded: Option<&mut Discarded>,
    ) -> Result<usize> {
        let (pool, mut frames) = (&mut self.slots.pool, 0);
        loop {
            let polled = self.completions.poll().map_err(device_failed)?;
            let now = if polled.is_empty() { return Ok(frames) } else { SystemTime::now() };
            for completion in polled {
                let (slot, status) = (completion.id() as usize, completion.status());
                if !status.is_success() {
                    buffer.drops().too_long += u64::from(status == Status::LOCAL_LENGTH);
                    return Err(completion_error(status, pool.bytes(0).len()));
                }
                // SAFETY: the device has finished with the slot.
                let bytes = unsafe { pool.bytes(slot).as_ref() };
                let frame = &bytes[..completion.byte_len().min(bytes.len())];
                let parsed =
                    self.parser.parse(frame, completion.has_good_checksums(), now, buffer.drops());
                match (parsed, &mut discarded) {
                    // SAFETY: the slot was posted, and this is its completion.
                    (Some((payload, metadata)), None) => unsafe {
                        pool.deliver(buffer, slot, payload, metadata);
                    },
                    (Some((payload, _)), Some(total)) => {
                        total.messages += 1;
                        total.bytes += payload.len() as u64;
                        pool.put_back(slot);
                    }
                    (None, _) => pool.put_back(slot),
                }
            }
            frames += polled.len();
            if polled.len() < POLL_LEN {
                return Ok(frames);
            }
        }
    }
}

/// The card, and the sockets that hold its addresses. Those get what no rule matches: packets from this
/// machine, from another port of a bond or a bridge, and in fragments.
pub(in crate::transport::udp) struct PacketDevice {
    queue: PacketQueue,
    sockets: SocketDevice,
    until_sweep: usize,
}

impl PacketDevice {
    pub(in crate::transport::udp) fn new(queue: PacketQueue, sockets: SocketDevice) -> Self {
        Self { queue, sockets, until_sweep: 0 }
    }

    /// Says how many frames the card had.
    fn read_card(
        &mut self,
        buffer: &mut Prefetch<Run>,
        discarded: Option<&mut Discarded>,
    ) -> Result<usize> {
        // These are the faults that no completion reports. Looking makes no system call.
        let events = std::iter::from_fn(|| self.queue.events.try_next()).try_for_each(judge);
        events.and(self.queue.read(buffer, discarded))
    }
}

impl SlotDevice for PacketDevice {
    fn pools(&mut self) -> impl Iterator<Item = &mut SlotPool> {
        std::iter::once(&mut self.queue.slots.pool).chain(self.sockets.pools())
    }

    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> Result<Drained> {
        let frames = self.read_card(buffer, None)?;
        self.until_sweep = self.until_sweep.saturating_sub(frames + 1);
        if self.until_sweep > 0 && self.sockets.is_quiet() {
            return Ok(Drained::Empty);
        }
        let before = buffer.len();
        let drained = self.sockets.sweep(buffer);
        self.until_sweep = if buffer.len() > before { 0 } else { SWEEP_INTERVAL };
        drained
    }

    fn refill(&mut self, urgent: bool) -> Result<()> {
        self.sockets.refill(urgent).and(self.queue.post_free())
    }

    fn discard(&mut self, buffer: &mut Prefetch<Run>, total: &mut Discarded) -> Result<bool> {
        self.read_card(buffer, Some(total))?;
        self.sockets.discard(buffer, total)
    }

    fn arm(&mut self) -> Result<()> {
        self.queue.completions.arm().map_err(device_failed)
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while let Poll::Ready(event) = self.queue.events.poll_next(cx) {
            judge(event)?;
        }
        let sockets = self.sockets.poll_notified(cx)?;
        match self.queue.completions.poll_notified(cx) {
            Poll::Pending => sockets.map(Ok),
            notified => notified,
        }
    }

    fn unbind(&mut self) {
        self.queue.flows.clear();
        self.sockets.unbind();
    }
}

#[cold]
fn completion_error(status: Status, slot_len: usize) -> Error {
    if status != Status::LOCAL_LENGTH {
        return device_failed(status);
    }
    let text = format!(
        "a frame was longer than the {slot_len} bytes of a slot, which stops the card's queue; if \
         the MTU was raised, bind again"
    );
    Error::fatal(ErrorKind::Device, text)
}

fn judge(event: DeviceEvent) -> Result<()> {
    match event {
        // Its own text asks for a deeper queue, but ours has room for every slot.
        DeviceEvent::CompletionQueueError => Err(device_failed("its completion queue overran")),
        event if event.is_fatal() => Err(device_failed(event)),
        event => {
            tracing::info!(%event, "device event");
            Ok(())
        }
    }
}

#[cold]
fn device_failed(cause: impl std::fmt::Display) -> Error {
    let text = format!(
        "the card stopped receiving ({cause}); see `dmesg` and bind again, or choose the kernel \
         path with `Config::udp_path`"
    );
    Error::fatal(ErrorKind::Device, text)
}
