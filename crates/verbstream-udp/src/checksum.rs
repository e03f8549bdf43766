//! The checksums of IP and UDP.

use std::net::IpAddr;

use crate::frame::{ETHER_TYPE_IPV4, Packet, UDP, UDP_HEADER};

/// Where a frame's first EtherType is. A VLAN tag moves it on by four bytes.
const ETHER_TYPE_AT: usize = 12;

/// Whether the kernel would accept the checksums of `packet`.
///
/// # Panics
///
/// It may, unless `packet` was [parsed](crate::frame::Frame::from_ethernet) from `frame`.
pub fn is_right(frame: &[u8], packet: &Packet<'_>) -> bool {
    let udp_at = packet.offset - UDP_HEADER;
    let udp = &frame[udp_at..packet.offset + packet.payload.len()];
    let udp_is_right = verify((packet.source.ip(), packet.destination.ip()), udp);
    if packet.source.is_ipv6() {
        return udp_is_right == Some(true);
    }
    let mut ether_types = (ETHER_TYPE_AT..udp_at).step_by(4);
    let type_at = ether_types.find(|&at| frame[at..at + 2] == ETHER_TYPE_IPV4.to_be_bytes());
    type_at.is_some_and(|at| checksum(&[&frame[at + 2..udp_at]]) == 0)
        && udp_is_right != Some(false)
}

/// The Internet checksum (RFC 1071) of `parts` together.
fn checksum(parts: &[&[u8]]) -> u16 {
    let mut sum = internet_checksum::Checksum::new();
    parts.iter().for_each(|part| sum.add_bytes(part));
    u16::from_be_bytes(sum.checksum())
}

/// Whether the checksum and the length of `udp`, a header and its payload, are right. `None` if it
/// has no checksum.
pub(crate) fn verify(ends: (IpAddr, IpAddr), udp: &[u8]) -> Option<bool> {
    let &[.., high, low, a, b] = udp.first_chunk::<8>()?;
    let rest = [0, UDP, high, low];
    let sum = || match ends {
        (IpAddr::V4(from), IpAddr::V4(to)) => checksum(&[&from.octets(), &to.octets(), &rest, udp]),
        (IpAddr::V6(from), IpAddr::V6(to)) => checksum(&[&from.octets(), &to.octets(), &rest, udp]),
        _ => unreachable!("one header has both addresses"),
    };
    ([a, b] != [0, 0])
        .then(|| usize::from(u16::from_be_bytes([high, low])) == udp.len() && sum() == 0)
}
