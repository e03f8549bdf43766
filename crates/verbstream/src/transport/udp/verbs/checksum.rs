//! Checks the checksums that the card has not vouched for, since it delivers bad frames too.

use std::net::IpAddr;

use verbstream_udp::frame::Packet;

const UDP: u64 = 17;
const UDP_HEADER_LEN: usize = 8;
/// Where the first EtherType is. A VLAN tag moves it on by four bytes.
const ETHER_TYPE_AT: usize = 12;

/// Whether the kernel would accept the checksums of `packet`, which was parsed from `frame`.
pub(super) fn is_right(frame: &[u8], packet: &Packet<'_>) -> bool {
    let udp_at = packet.offset - UDP_HEADER_LEN;
    let udp = &frame[udp_at..packet.offset + packet.payload.len()];
    let is_absent = udp[6..8] == [0, 0];
    let addresses = sum_address(packet.source.ip()) + sum_address(packet.destination.ip());
    let udp_is_right = || is_all_ones(addresses + UDP + udp.len() as u64 + sum(udp));
    if packet.source.is_ipv6() {
        return !is_absent && udp_is_right();
    }
    let mut ether_types = (ETHER_TYPE_AT..udp_at).step_by(4);
    let ip_at = ether_types.find(|&at| frame[at..at + 2] == [8, 0]).map(|at| at + 2);
    ip_at.is_some_and(|at| is_all_ones(sum(&frame[at..udp_at]))) && (is_absent || udp_is_right())
}

fn sum_address(ip: IpAddr) -> u64 {
    match ip {
        IpAddr::V4(ip) => sum(&ip.octets()),
        IpAddr::V6(ip) => sum(&ip.octets()),
    }
}

/// Words of 32 bits fold to the same sum as those of 16 (RFC 1071).
fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let value = |word: &[u8; 4]| u64::from(u32::from_be_bytes(*word));
    words.iter().map(value).sum::<u64>() + value(&last)
}

/// Folding the carries back in is a remainder by 0xffff, and no sum here is 0.
fn is_all_ones(sum: u64) -> bool {
    sum.is_multiple_of(0xffff)
}
