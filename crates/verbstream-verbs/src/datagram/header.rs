//! The 40 bytes before each received datagram.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::{WorkCompletion, sys};

/// The addresses in a received datagram's network header.
///
/// On RoCE they are IP addresses. On InfiniBand they are GIDs, which have the form of IPv6 ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatagramHeader {
    /// The sender.
    pub source: IpAddr,
    /// This port, or the multicast group.
    pub destination: IpAddr,
}

impl DatagramHeader {
    /// The payload starts this far into every datagram receive, with a header or without, and the
    /// completion's [length](WorkCompletion::byte_len) counts these bytes too.
    pub const LEN: usize = 40;

    /// Reads the first `bytes` of the receive that `completion` is for. There is no header on
    /// unicast within one InfiniBand subnet.
    #[inline]
    pub fn parse(completion: &WorkCompletion, bytes: &[u8; Self::LEN]) -> Option<Self> {
        if !completion.status().is_success() || completion.0.wc_flags & sys::IBV_WC_GRH == 0 {
            return None;
        }
        // An IPv4 header fills the second half, and the first may be left from an IPv6 one. Its
        // checksum tells it from the addresses that IPv6 has there.
        let (is_v6, second_half) = (bytes[0] >> 4 == 6, &bytes[20..]);
        if second_half[0] == 0x45 && (!is_v6 || internet_checksum::checksum(second_half) == [0; 2])
        {
            let address = |at: usize| Some(Ipv4Addr::from(*bytes[at..].first_chunk::<4>()?).into());
            return Some(Self { source: address(32)?, destination: address(36)? });
        }
        // RoCE v1 carries IPv4 addresses mapped into GIDs.
        let address = |at: usize| {
            Some(Ipv6Addr::from(*bytes[at..].first_chunk::<16>().filter(|_| is_v6)?).to_canonical())
        };
        Some(Self { source: address(8)?, destination: address(24)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From 192.0.2.1 to 192.0.2.2.
    const IPV4: [u8; 20] =
        [0x45, 0, 0, 60, 0, 0, 0x40, 0, 64, 17, 0xb6, 0xad, 192, 0, 2, 1, 192, 0, 2, 2];

    fn ipv6(source: &str, destination: &str) -> [u8; 40] {
        let mut bytes = [0x60; 40];
        bytes[8..24].copy_from_slice(&source.parse::<Ipv6Addr>().unwrap().octets());
        bytes[24..].copy_from_slice(&destination.parse::<Ipv6Addr>().unwrap().octets());
        bytes
    }

    fn parse(wc_flags: u32, bytes: [u8; 40]) -> Option<String> {
        let completion = WorkCompletion(sys::ibv_wc { wc_flags, ..Default::default() });
        let header = DatagramHeader::parse(&completion, &bytes)?;
        Some(format!("{} {}", header.source, header.destination))
    }

    #[test]
    fn ipv4_is_found_whatever_precedes_it() {
        for mut bytes in [[0; 40], ipv6("fd00::1", "fd00::2")] {
            bytes[20..].copy_from_slice(&IPV4);
            assert_eq!(parse(sys::IBV_WC_GRH, bytes).unwrap(), "192.0.2.1 192.0.2.2");
        }
    }

    #[test]
    fn an_ipv6_address_is_not_taken_for_an_ipv4_header() {
        let bytes = ipv6("fd00::4500:1", "fd00::2");
        assert_eq!(parse(sys::IBV_WC_GRH, bytes).unwrap(), "fd00::4500:1 fd00::2");
    }

    #[test]
    fn a_mapped_gid_is_an_ipv4_address() {
        let bytes = ipv6("::ffff:192.0.2.1", "::ffff:192.0.2.2");
        assert_eq!(parse(sys::IBV_WC_GRH, bytes).unwrap(), "192.0.2.1 192.0.2.2");
    }

    #[test]
    fn stale_or_unknown_bytes_are_no_header() {
        assert_eq!(parse(0, ipv6("fd00::1", "fd00::2")), None);
        assert_eq!(parse(sys::IBV_WC_GRH, [0; 40]), None);
    }
}
