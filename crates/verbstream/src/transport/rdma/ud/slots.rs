//! A receiver's queue pair and slots on one port of one device.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use verbstream_cq::Prefetch;
use verbstream_verbs::{Capacity, CmId, DatagramHeader};

use super::format::{MAX_PAYLOAD, Ports, encode_answer};
use super::queue_pair::{UdQueuePair, check_status};
use crate::error::Error;
use crate::nic::{Cm, post_error};
use crate::nic::{ReceiveSlots, or_lower};
use crate::recv::{Metadata, Run};
use crate::{Config, Result};

/// 2 MiB of locked memory, a quarter of what an unprivileged user usually has.
const DEFAULT_SLOTS: usize = 512;
/// The header ends here, so that the payload starts on a cache line.
const PAYLOAD_AT: usize = 64;
const HEADER_AT: usize = PAYLOAD_AT - DatagramHeader::LEN;
/// Whatever the MTU is now, since a datagram that overflows its slot may fail the queue pair.
const SLOT_LEN: usize = PAYLOAD_AT + MAX_PAYLOAD;

pub(super) fn slot_count(config: &Config) -> usize {
    config.chosen_depth.unwrap_or(DEFAULT_SLOTS)
}

/// The queue pair comes before the slots, so that it stops using them before they go.
pub(super) struct UdReceiveSlots {
    pub(super) pair: UdQueuePair,
    pub(super) slots: ReceiveSlots,
    /// The port number of the device.
    device_port: u8,
    /// The port that datagrams must be for.
    port: u16,
    /// The interface of a link-local address, which a header does not name.
    scope_id: u32,
    max_len: usize,
}

impl UdReceiveSlots {
    /// Posts every slot on the device of `cm`, for datagrams to `port`. This blocks.
    pub(super) fn new(cm: Cm, port: u16, config: &Config) -> Result<Self> {
        let (slots, device_port) = (slot_count(config), cm.id.port().map_err(Error::verbs)?.number);
        let scope_id = match cm.id.local_addr() {
            Some(SocketAddr::V6(local)) => local.scope_id(),
            _ => 0,
        };
        let pair = UdQueuePair::new(cm, Capacity::new(1, slots as u32), config)?;
        let slots = ReceiveSlots::new(&pair.domain, slots, SLOT_LEN, HEADER_AT..SLOT_LEN);
        let slots = slots.map_err(|error| or_lower(error, "queue_depth"))?;
        let max_len = config.receive_limit().min(MAX_PAYLOAD);
        let mut this = Self { pair, slots, device_port, port, scope_id, max_len };
        this.refill().map(|()| this)
    }

    /// Whether the lookup that brought `request` came in through this port of the device.
    pub(super) fn serves(&self, request: &CmId) -> bool {
        request.device().is_ok_and(|device| device == *self.pair.domain.device())
            && request.port().is_ok_and(|port| port.number == self.device_port)
    }

    pub(super) fn answer(&self, request: &CmId) -> Result<()> {
        let mtu = request.port().map_err(Error::verbs)?.mtu as usize;
        let answer = encode_answer(self.max_len.min(mtu));
        request.answer(&self.pair.qp.control, &answer).map_err(Error::verbs)
    }

    /// Posts every free slot.
    pub(super) fn refill(&mut self) -> Result<()> {
        // SAFETY: a slot is next read after its completion, and the slots outlive the queue pair.
        unsafe { self.pair.qp.receives.post(self.slots.requests()) }.map(drop).map_err(post_error)
    }

    /// Empties the completion queue, which is bounded since nothing is posted meanwhile.
    pub(super) fn drain(&mut self, buffer: &mut Prefetch<Run>) -> Result<()> {
        let (pool, port) = (&mut self.slots.pool, self.port);
        let socket = |ip, port| match ip {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, port, 0, self.scope_id).into()
            }
            ip => SocketAddr::new(ip, port),
        };
        self.pair.completions.drain(|completion| {
            check_status(completion.status())?;
            let slot = completion.id() as usize;
            // Another program's datagram may have no immediate data.
            let unnamed = Ports { source: 0, destination: port };
            let ports = completion.immediate().map_or(unnamed, Ports::decode);
            // SAFETY: the header is inside the slot, which the device has finished with.
            let header = unsafe { pool.bytes(slot).cast::<u8>().add(HEADER_AT).cast().as_ref() };
            let header = DatagramHeader::parse(completion, header);
            let is_ours = ports.destination == port;
            match completion.byte_len().checked_sub(DatagramHeader::LEN).filter(|_| is_ours) {
                Some(len) if len <= self.max_len => {
                    let metadata = Metadata {
                        source: header.map(|header| socket(header.source, ports.source)),
                        destination: header.map(|header| socket(header.destination, port)),
                        ..Metadata::default()
                    };
                    // SAFETY: the slot was posted, and this is its completion.
                    unsafe { pool.deliver(buffer, slot, PAYLOAD_AT..PAYLOAD_AT + len, metadata) };
                    return Ok(());
                }
                Some(_) => buffer.drops().too_long += 1,
                // The device brings every port's datagrams to each member of a group.
                None if !is_ours
                    && header.is_some_and(|header| header.destination.is_multicast()) => {}
                None => buffer.drops().malformed += 1,
            }
            pool.put_back(slot);
            Ok(())
        })
    }
}
