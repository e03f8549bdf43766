//! The link headers that a capture may have, by their numbers in tcpdump's registry.
//!
//! Of these, etherparse knows only Ethernet, raw IP and the first cooked header of Linux.

use super::tally::Kind;
use super::tunnel::Layer;
use crate::frame::be16;

const RAW_IP: u16 = 101;

/// Gives what follows a link header, and its bytes. `None` if the header is cut short.
pub(super) type Opener = fn(&[u8]) -> Option<(Layer, &[u8])>;

/// The opener of frames of `link_type`, if there is one.
pub(super) fn first_layer(link_type: u16) -> Option<Opener> {
    Some(match link_type {
        1 => |frame| Some((Layer::Ethernet, frame)),
        // Old programs wrote their system's own number for raw IP, which is 12 or 14.
        RAW_IP | 228 | 229 | 12 | 14 => |frame| Some((Layer::Ip, frame)),
        0 | 108 => bsd_loopback,
        // Linux cooked, versions 1 and 2.
        113 => |frame| typed(frame, 14, 16),
        276 => |frame| typed(frame, 0, 20),
        9 | 50 => |frame| Some((Layer::Ppp, frame)),
        // PPP, after a byte for the direction.
        204 => |frame| Some((Layer::Ppp, frame.get(1..)?)),
        51 => |frame| Some((Layer::Pppoe, frame)),
        // Cisco HDLC.
        104 => |frame| typed(frame, 2, 4),
        // OpenBSD's IPsec interface.
        109 => |frame| Some((Layer::Ip, frame.get(12..)?)),
        // The log of `pf`, whose header starts with its length.
        117 => |frame| {
            Some((Layer::Ip, frame.get(usize::from(*frame.first()?).next_multiple_of(4)..)?))
        },
        192 => ppi,
        // Solaris ipnet.
        226 => |frame| Some((Layer::Ip, frame.get(24..)?)),
        239 => nflog,
        // IP over InfiniBand.
        242 => |frame| typed(frame, 40, 44),
        // macOS writes 149 for PKTAP.
        258 | 149 => pktap,
        _ => return None,
    })
}

/// A header of `len` bytes, with an EtherType at `type_at`.
pub(super) fn typed(frame: &[u8], type_at: usize, len: usize) -> Option<(Layer, &[u8])> {
    Some((Layer::EtherType(be16(frame, type_at)?), frame.get(len..)?))
}

/// The header is an address family, in the byte order and the numbering of the capturing system.
fn bsd_loopback(frame: &[u8]) -> Option<(Layer, &[u8])> {
    match frame {
        [family, 0, 0, 0, ip @ ..] | [0, 0, 0, family, ip @ ..] => match family {
            2 | 10 | 23 | 24 | 28 | 30 => Some((Layer::Ip, ip)),
            _ => Some((Layer::Skipped(Kind::Named("not IP")), ip)),
        },
        _ => None,
    }
}

fn le32(bytes: &[u8], at: usize) -> Option<u32> {
    bytes.get(at..)?.first_chunk().copied().map(u32::from_le_bytes)
}

fn ppi(frame: &[u8]) -> Option<(Layer, &[u8])> {
    Some((Layer::Link(le32(frame, 4)? as u16), frame.get((le32(frame, 0)? >> 16) as usize..)?))
}

fn pktap(frame: &[u8]) -> Option<(Layer, &[u8])> {
    Some((Layer::Link(le32(frame, 8)? as u16), frame.get(le32(frame, 0)? as usize..)?))
}

/// A list of attributes, each with its length and type in the capturing system's byte order.
fn nflog(frame: &[u8]) -> Option<(Layer, &[u8])> {
    const PAYLOAD: u16 = 9;
    let (&[family, ..], mut rest) = frame.split_first_chunk::<4>()?;
    // A type is below 256, apart from two flags that the first attribute lacks.
    let number = if rest.get(2) == Some(&0) { u16::from_be_bytes } else { u16::from_le_bytes };
    while let Some((&[a, b, c, d], value)) = rest.split_first_chunk() {
        if number([c, d]) == PAYLOAD {
            // The bridge family, 7, may carry IP or not.
            let is_ip = matches!((family, value.first()? >> 4), (2 | 10, _) | (_, 4 | 6));
            return Some((
                if is_ip { Layer::Ip } else { Layer::Skipped(Kind::Named("not IP")) },
                value,
            ));
        }
        rest = rest.get(usize::from(number([a, b])).max(4).next_multiple_of(4)..)?;
    }
    Some((Layer::Skipped(Kind::Opaque("NFLOG without the packet")), rest))
}
