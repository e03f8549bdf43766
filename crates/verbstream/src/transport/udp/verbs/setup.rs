//! Finds the card for a queue's destinations, and fits the slots to it.

use std::net::SocketAddr;

use rustix::process::{Resource, getrlimit};
use verbstream_udp::socket::Interface;
use verbstream_verbs::{EthernetPort, FlowRule};

use super::device::{PacketQueue, slot_len};
use super::frames::FrameParser;
use crate::nic::or_lower;
use crate::transport::udp::destination::Destination;
use crate::{Config, Error, ErrorKind, Result};

/// With fewer than these by default, a socket's buffer rides out a pause better. A guess.
const FEWEST_DEFAULT_SLOTS: usize = 256;

/// A queue pair that takes the destinations' packets, and a phrase that names its device; or why there
/// can be none. This blocks.
pub(in crate::transport::udp) fn open(
    config: &Config,
    destinations: &[Destination],
) -> Result<(PacketQueue, String)> {
    let interface = common_interface(destinations)?;
    let port = EthernetPort::of_interface(interface).map_err(Error::verbs)?;
    let max_len = config.udp.slot_size.min(config.receive_limit());
    let mut queue = fit(config, &port, FrameParser { max_len, interface })?;
    for destination in destinations {
        let rule = FlowRule::udp(destination.socket.local_addr());
        queue.steer(destination.source.map_or(rule, |source| rule.source(source)))?;
    }
    let reason = format!(
        "{} has a raw-packet queue pair on port {} of {}",
        port.interface,
        port.number,
        port.device.name()
    );
    Ok((queue, reason))
}

/// The index of the interface that every destination is on.
fn common_interface(destinations: &[Destination]) -> Result<u32> {
    let indices = destinations.iter().map(interface_of).collect::<Result<Vec<_>>>()?;
    match indices[..] {
        [first, ..] if indices.iter().all(|&index| index == first) => Ok(first),
        _ => Err(unsupported("the destinations are on several interfaces; bind a queue for each")),
    }
}

fn interface_of(destination: &Destination) -> Result<u32> {
    match (destination.socket.local_addr(), &destination.interface) {
        (address, _) if address.ip().is_unspecified() => Err(unsupported(
            "a flow rule cannot match a wildcard address; bind to an address of the card",
        )),
        (SocketAddr::V6(address), None) if address.scope_id() != 0 => Ok(address.scope_id()),
        (address, None) if address.ip().is_multicast() => Err(unsupported(
            "a group's flow rule needs an interface; name it with `Config::interface`",
        )),
        (address, Some(chosen)) if address.ip().is_multicast() => Ok(chosen.index()),
        (address, chosen) => match Interface::with_address(address.ip()) {
            Ok(owner) => Ok(chosen.as_ref().unwrap_or(&owner).index()),
            // A broadcast address, say, whose frames have a hardware address of their own.
            Err(_) => Err(unsupported(format_args!(
                "no interface has the address {}; bind to an address of the card",
                address.ip()
            ))),
        },
    }
}

fn unsupported(text: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, text)
}

/// A queue pair with as many of the slots as the device takes and, unless the user has set their number,
/// as locked memory allows.
fn fit(config: &Config, port: &EthernetPort, parser: FrameParser) -> Result<PacketQueue> {
    let limits = port.device.limits().map_err(Error::verbs)?;
    let most = limits.max_queue_depth.min(limits.max_completion_queue_depth) as usize;
    let asked = config.udp.slot_count();
    let mut slots = asked.min(most);
    // Only trying tells: the limit is shared with the rest of the process, and a capability lifts it.
    let queue = loop {
        match PacketQueue::new(config, port, slots, parser) {
            Err(error) if error.kind() == ErrorKind::LockedMemory => {
                slots = (slots / 2).min(slots_in_half_the_limit(port));
                if config.udp.slots.is_some() {
                    return Err(or_lower(error, "slots"));
                }
                if slots < FEWEST_DEFAULT_SLOTS {
                    return Err(error);
                }
            }
            made => break made?,
        }
    };
    if slots < asked.min(most) {
        tracing::warn!(asked, slots, "the slots were cut to fit locked memory; raise `ulimit -l`");
    } else if slots < asked {
        let device = port.device.name();
        tracing::warn!(asked, slots, device, "the slots were cut to the device's limit");
    }
    Ok(queue)
}

/// The other half is left for the rest of the process.
fn slots_in_half_the_limit(port: &EthernetPort) -> usize {
    let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
    (limit / 2) as usize / slot_len(port)
}
