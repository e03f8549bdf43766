//! The queue pair, its rules and its slots.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::SystemTime;

use verbstream_cq::{Discarded, Prefetch};
use verbstream_verbs::raw::{Flow, PacketPair, ReceiveRequest};
use verbstream_verbs::{
    CompletionChannel, CompletionQueue, DeviceEvent, DeviceEvents, EthernetPort, FlowRule, Memory,
    MemoryRegion, ProtectionDomain, Status, WorkCompletion,
};

use super::frames::Parser;
use crate::datagram::Pool;
use crate::rdma::{Channel, verbs_error};
use crate::recv::Run;
use crate::{Error, ErrorKind, Result};

/// Completions taken in one call to the device. A guess: 3 KiB, which stays in the cache.
const POLL_LEN: usize = 64;
/// A card writes whole cache lines fastest.
const CACHE_LINE: usize = 64;

/// Whatever the longest payload is, since a frame that overflows its slot fails the queue pair.
pub(super) fn slot_len(port: &EthernetPort) -> usize {
    port.max_frame_len.next_multiple_of(CACHE_LINE)
}

/// The queue pair comes before the region, so that it stops using it before it goes.
pub(super) struct Station {
    flows: Vec<Flow>,
    qp: PacketPair,
    cq: CompletionQueue,
    channel: Channel,
    events: DeviceEvents,
    region: MemoryRegion,
    pub(super) pool: Pool,
    slot_len: usize,
    parser: Parser,
    completions: Box<[WorkCompletion; POLL_LEN]>,
}

impl Station {
    /// Posts every slot. This blocks.
    pub(super) fn new(port: &EthernetPort, slots: usize, parser: Parser) -> Result<Self> {
        let (depth, slot_len) = (slots as u32, slot_len(port));
        let make = || {
            let domain = ProtectionDomain::new(&port.device)?;
            let channel = CompletionChannel::new(&port.device)?;
            let cq = CompletionQueue::with_channel(&channel, depth)?;
            // Before the slots, so that a device that cannot do this costs no registration.
            let qp = PacketPair::new(port, &domain, &cq, depth)?;
            let region = domain.register(Arc::new(Memory::new(slots * slot_len)?))?;
            Ok((qp.events()?, qp, cq, channel, region))
        };
        let (events, qp, cq, channel, region) = make().map_err(verbs_error)?;
        let memory = region.memory().clone();
        let start = NonNull::new(memory.as_ptr()).expect("a mapping is not null");
        let mut station = Self {
            flows: Vec::new(),
            qp,
            cq,
            channel: Channel::new(channel)?,
            events,
            region,
            // SAFETY: the mapping is zeroed and that long, and the device writes only posted slots.
            pool: unsafe { Pool::new((start, memory), slots, slot_len, 0) },
            slot_len,
            parser,
            completions: Box::new([WorkCompletion::default(); POLL_LEN]),
        };
        station.refill()?;
        Ok(station)
    }

    /// This blocks.
    pub(super) fn steer(&mut self, rule: FlowRule) -> Result<()> {
        self.flows.push(self.qp.steer(rule).map_err(verbs_error)?);
        Ok(())
    }

    /// No more frames come.
    pub(super) fn remove_rules(&mut self) {
        self.flows.clear();
    }

    /// Posts every free slot.
    #[inline]
    pub(super) fn refill(&mut self) -> Result<()> {
        let request = |slot: usize| {
            ReceiveRequest::new(slot as u64, &self.region, slot * self.slot_len, self.slot_len)
        };
        // SAFETY: nothing points into a free slot, and it is next read after its completion. The
        // region outlives the queue pair.
        let posted = unsafe { self.qp.post(self.pool.take().map(request)) };
        posted.map(drop).map_err(device_failed)
    }

    /// Empties the completion queue, which is bounded since nothing is posted meanwhile, and says how
    /// many frames it held. With `discarded`, packets are counted there and not delivered.
    pub(super) fn drain(
        &mut self,
        buffer: &mut Prefetch<Run>,
        mut discarded: Option<&mut Discarded>,
    ) -> Result<usize> {
        let mut frames = 0;
        loop {
            let polled = self.cq.poll(&mut self.completions[..]).map_err(device_failed)?;
            if polled > 0 {
                let now = SystemTime::now();
                for index in 0..polled {
                    self.take(self.completions[index], now, buffer, discarded.as_deref_mut())?;
                }
            }
            frames += polled;
            if polled < POLL_LEN {
                return Ok(frames);
            }
        }
    }

    #[inline]
    fn take(
        &mut self,
        completion: WorkCompletion,
        now: SystemTime,
        buffer: &mut Prefetch<Run>,
        discarded: Option<&mut Discarded>,
    ) -> Result<()> {
        if !completion.status().is_success() {
            buffer.drops().too_long += u64::from(completion.status() == Status::LOCAL_LENGTH);
            return Err(self.completion_error(completion.status()));
        }
        let slot = completion.id() as usize;
        // SAFETY: the device has finished with the slot.
        let bytes = unsafe { self.pool.bytes(slot).as_ref() };
        let frame = &bytes[..completion.byte_len().min(bytes.len())];
        let parsed = self.parser.parse(frame, completion.has_good_checksums(), now, buffer.drops());
        match (parsed, discarded) {
            // SAFETY: the slot was posted, and this is its completion.
            (Some((payload, details)), None) => unsafe {
                self.pool.deliver(buffer, slot, payload, details);
            },
            (Some((payload, _)), Some(total)) => {
                total.messages += 1;
                total.bytes += payload.len() as u64;
                self.pool.put_back(slot);
            }
            (None, _) => self.pool.put_back(slot),
        }
        Ok(())
    }

    #[cold]
    fn completion_error(&self, status: Status) -> Error {
        if status != Status::LOCAL_LENGTH {
            return device_failed(status);
        }
        let text = format!(
            "a frame was longer than the {} bytes of a slot, which stops the card's queue; if the \
             MTU was raised, bind again",
            self.slot_len
        );
        Error::fatal(ErrorKind::Device, text)
    }

    /// The faults that no completion reports. It makes no system call.
    #[inline]
    pub(super) fn check(&mut self) -> Result<()> {
        std::iter::from_fn(|| self.events.try_next()).try_for_each(judge)
    }

    pub(super) fn arm(&self) -> Result<()> {
        self.cq.arm().map_err(device_failed)
    }

    /// Consumes a notification of the completion queue, or gives a fault.
    pub(super) fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while let Poll::Ready(event) = self.events.poll_next(cx) {
            judge(event)?;
        }
        self.channel.poll_notified(cx)
    }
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
