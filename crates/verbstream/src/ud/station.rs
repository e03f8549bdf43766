//! A receiver's queue pair and slots on one port of one device.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ptr::NonNull;

use verbstream_cq::Prefetch;
use verbstream_verbs::raw::ReceiveRequest;
use verbstream_verbs::{Capacity, CmId, DatagramHeader, MemoryRegion, WorkCompletion};

use super::adapter::{Adapter, POLL_LEN, completion_error};
use super::format::{MAX_PAYLOAD, Ports, encode_answer};
use crate::datagram::Pool;
use crate::rdma::{Cm, post_error, verbs_error};
use crate::recv::{Details, Run};
use crate::{Config, Error, ErrorKind, Result};

/// 2 MiB of locked memory, a quarter of what an unprivileged user usually has.
const DEFAULT_SLOTS: usize = 512;
/// The header ends here, so that the payload starts on a cache line.
const PAYLOAD_AT: usize = 64;
const HEADER_AT: usize = PAYLOAD_AT - DatagramHeader::LEN;
/// Whatever the MTU is now, since a datagram that overflows its slot may fail the queue pair.
const SLOT_LEN: usize = PAYLOAD_AT + MAX_PAYLOAD;

pub(super) fn slots(config: &Config) -> usize {
    config.datagram_slots.unwrap_or(DEFAULT_SLOTS)
}

/// The queue pair comes before the region, so that it stops using it before it goes.
pub(super) struct Station {
    pub(super) adapter: Adapter,
    region: MemoryRegion,
    pub(super) pool: Pool,
    /// The port number of the device.
    device_port: u8,
    /// The port that datagrams must be for.
    port: u16,
    /// The interface of a link-local address, which a header does not name.
    scope_id: u32,
    max_len: usize,
    completions: [WorkCompletion; POLL_LEN],
}

impl Station {
    /// Posts every slot on the device of `cm`, for datagrams to `port`. Leases carry `index`. This
    /// blocks.
    pub(super) fn new(cm: Cm, port: u16, index: usize, config: &Config) -> Result<Self> {
        let (slots, device_port) = (slots(config), cm.id.port().map_err(verbs_error)?.number);
        let scope_id = match cm.id.local_addr() {
            Some(SocketAddr::V6(local)) => local.scope_id(),
            _ => 0,
        };
        let adapter = Adapter::new(cm, Capacity::new(1, slots as u32))?;
        let region = adapter.register(slots * SLOT_LEN).map_err(|error| match error.kind() {
            kind @ ErrorKind::LockedMemory => {
                Error::new(kind, format_args!("{error}; or lower `Config::queue_depth`"))
            }
            _ => error,
        })?;
        let memory = region.memory().clone();
        let start = NonNull::new(memory.as_ptr()).expect("a mapping is not null");
        // SAFETY: the mapping is zeroed and that long, and the device writes only posted slots.
        let pool = unsafe { Pool::new((start, memory), slots, SLOT_LEN, index as u64) };
        let mut station = Self {
            adapter,
            region,
            pool,
            device_port,
            port,
            scope_id,
            max_len: config.max_message_size.min(MAX_PAYLOAD),
            completions: [WorkCompletion::default(); POLL_LEN],
        };
        station.refill()?;
        Ok(station)
    }

    /// Whether the lookup that brought `request` came in through this station's port.
    pub(super) fn serves(&self, request: &CmId) -> bool {
        request.device().is_ok_and(|device| device == *self.adapter.domain.device())
            && request.port().is_ok_and(|port| port.number == self.device_port)
    }

    pub(super) fn answer(&self, request: &CmId) -> Result<()> {
        let mtu = request.port().map_err(verbs_error)?.mtu as usize;
        let answer = encode_answer(self.max_len.min(mtu));
        request.answer(&self.adapter.qp.control, &answer).map_err(verbs_error)
    }

    /// Posts every free slot.
    pub(super) fn refill(&mut self) -> Result<()> {
        let request = |slot: usize| {
            let offset = slot * SLOT_LEN + HEADER_AT;
            ReceiveRequest::new(slot as u64, &self.region, offset, SLOT_LEN - HEADER_AT)
        };
        // SAFETY: nothing points into a free slot, and it is next read after its completion. The
        // region outlives the queue pair.
        let posted = unsafe { self.adapter.qp.receives.post(self.pool.take().map(request)) };
        posted.map(drop).map_err(post_error)
    }

    /// Empties the completion queue, which is bounded since nothing is posted meanwhile.
    pub(super) fn drain(&mut self, buffer: &mut Prefetch<Run>) -> Result<()> {
        let mut polled = POLL_LEN;
        while polled == POLL_LEN {
            polled = self.adapter.poll(&mut self.completions)?.len();
            for index in 0..polled {
                self.take(self.completions[index], buffer)?;
            }
        }
        Ok(())
    }

    fn take(&mut self, completion: WorkCompletion, buffer: &mut Prefetch<Run>) -> Result<()> {
        if !completion.status().is_success() {
            return Err(completion_error(completion.status()));
        }
        let slot = completion.id() as usize;
        // Another program's datagram may have no immediate data.
        let unnamed = Ports { source: 0, destination: self.port };
        let ports = completion.immediate().map_or(unnamed, Ports::decode);
        // SAFETY: the header is inside the slot, which the device has finished with.
        let header = unsafe { self.pool.bytes(slot).cast::<u8>().add(HEADER_AT).cast().as_ref() };
        let header = DatagramHeader::parse(&completion, header);
        let is_ours = ports.destination == self.port;
        match completion.byte_len().checked_sub(DatagramHeader::LEN).filter(|_| is_ours) {
            Some(len) if len <= self.max_len => {
                let details = Details {
                    source: header.map(|header| self.socket(header.source, ports.source)),
                    destination: header.map(|header| self.socket(header.destination, self.port)),
                    ..Details::default()
                };
                // SAFETY: the slot was posted, and this is its completion.
                unsafe { self.pool.deliver(buffer, slot, PAYLOAD_AT..PAYLOAD_AT + len, details) };
                return Ok(());
            }
            Some(_) => buffer.drops().too_long += 1,
            // The device brings every port's datagrams to each member of a group.
            None if !is_ours && header.is_some_and(|header| header.destination.is_multicast()) => {}
            None => buffer.drops().malformed += 1,
        }
        self.pool.put_back(slot);
        Ok(())
    }

    fn socket(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, port, 0, self.scope_id).into()
            }
            ip => SocketAddr::new(ip, port),
        }
    }
}
