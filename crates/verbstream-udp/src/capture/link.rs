//! The link headers that a capture may have, by their numbers in tcpdump's registry.

use crate::frame::Frame;

const BSD_LOOPBACK: u16 = 0;
const ETHERNET: u16 = 1;
pub(super) const RAW_IP: u16 = 101;
const OPENBSD_LOOPBACK: u16 = 108;
const LINUX_COOKED: u16 = 113;
const RAW_IPV4: u16 = 228;
const RAW_IPV6: u16 = 229;
const LINUX_COOKED_2: u16 = 276;

/// The parser for frames of `link_type`, if there is one.
pub(super) fn parser(link_type: u16) -> Option<fn(&[u8]) -> Frame<'_>> {
    Some(match link_type {
        ETHERNET => |frame| Frame::from_ethernet(frame),
        // Old programs wrote their system's own number for raw IP, which is 12 or 14.
        RAW_IP | RAW_IPV4 | RAW_IPV6 | 12 | 14 => |frame| Frame::from_ip(frame),
        BSD_LOOPBACK | OPENBSD_LOOPBACK => loopback,
        LINUX_COOKED => |frame| Frame::from_link(frame, 14, 16),
        LINUX_COOKED_2 => |frame| Frame::from_link(frame, 0, 20),
        _ => return None,
    })
}

/// The header is an address family, in the byte order and the numbering of the capturing system.
fn loopback(frame: &[u8]) -> Frame<'_> {
    match frame {
        [family, 0, 0, 0, ip @ ..] | [0, 0, 0, family, ip @ ..] => match family {
            2 | 10 | 23 | 24 | 28 | 30 => Frame::from_ip(ip),
            _ => Frame::NotUdp,
        },
        _ => Frame::Malformed { port: None },
    }
}
