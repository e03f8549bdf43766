//! The checksums of IP and UDP.

use std::net::IpAddr;

use crate::frame::UDP;

/// The Internet checksum (RFC 1071) of under 128 KiB. Only the last part may have an odd length.
pub(super) fn checksum(parts: &[&[u8]]) -> u16 {
    let mut sum = 0;
    for part in parts {
        let (words, odd) = part.as_chunks();
        sum += words.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum::<u32>();
        sum += odd.first().map_or(0, |&byte| u32::from(byte) << 8);
    }
    let folded = (sum >> 16) + (sum & 0xffff);
    !((folded + (folded >> 16)) as u16)
}

/// Whether the checksum and the length of `udp`, a header and its payload, are right. `None` if it
/// has no checksum.
pub(super) fn verify(ends: (IpAddr, IpAddr), udp: &[u8]) -> Option<bool> {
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
