//! Peels tags, labels and tunnels off a frame, down to its first UDP packet or fragment.
//!
//! A tunnel that runs over UDP, such as VXLAN, is a UDP packet itself, and stays closed. etherparse opens VLAN
//! tags, but none of the other layers here.

use super::link::{self, typed};
use super::tally::Kind;
use crate::frame::{
    self, Contents, ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, ETHER_TYPES_VLAN, Frame, MALFORMED, be16,
};

/// What the next bytes of a frame are.
#[derive(Clone, Copy)]
pub(super) enum Layer {
    Link(u16),
    Ethernet,
    EtherType(u16),
    Mpls,
    Pppoe,
    Ppp,
    Gre,
    Ip,
    Skipped(Kind),
}

/// A hash of the interface, VLANs and tunnels that a frame came by. Separate networks may use the
/// same addresses.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Network(u64);

impl Network {
    pub(super) fn enter(&mut self, id: u32) {
        self.0 = (self.0.rotate_left(29) ^ u64::from(id)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }
}

/// What a frame of `link_type` holds, or why it is skipped.
#[inline]
pub(super) fn open_frame<'a>(
    link_type: u16,
    frame: &'a [u8],
    network: &mut Network,
) -> Result<Frame<'a>, Kind> {
    open_ip(to_ip(Layer::Link(link_type), frame, network)?, network)
}

/// Goes on through IP tunnels. Each takes a header off, so the frame's length bounds the walk.
#[inline]
pub(super) fn open_ip<'a>(
    mut contents: Contents<'a>,
    network: &mut Network,
) -> Result<Frame<'a>, Kind> {
    loop {
        contents = match contents {
            Contents::Frame(frame) => return Ok(frame),
            Contents::Other(protocol, bytes) => {
                let (layer, header) = tunnel(protocol).ok_or(Kind::Ip(protocol))?;
                to_ip(layer, bytes.get(header..).unwrap_or_default(), network)?
            }
            Contents::OtherFragment(protocol, fragment) => {
                tunnel(protocol).ok_or(Kind::Ip(protocol))?;
                return Ok(fragment.map_or(Frame::Malformed { port: None }, Frame::Fragment));
            }
        };
    }
}

/// What an IP protocol carries, and after how many bytes.
fn tunnel(protocol: u8) -> Option<(Layer, usize)> {
    match protocol {
        4 | 41 => Some((Layer::Ip, 0)),
        47 => Some((Layer::Gre, 0)),
        // EtherIP.
        97 => Some((Layer::Ethernet, 2)),
        137 => Some((Layer::Mpls, 0)),
        _ => None,
    }
}

#[inline]
fn to_ip<'a>(
    mut layer: Layer,
    mut bytes: &'a [u8],
    network: &mut Network,
) -> Result<Contents<'a>, Kind> {
    /// Far more than any network stacks. A damaged header may name itself as the next.
    const MAX_LAYERS: usize = 1 << 16;
    for _ in 0..MAX_LAYERS {
        let next = match layer {
            Layer::Ip => return Ok(Contents::of_ip(bytes)),
            Layer::EtherType(ETHER_TYPE_IPV4) => {
                return Ok(frame::ipv4(bytes, 0).unwrap_or(MALFORMED));
            }
            Layer::EtherType(ETHER_TYPE_IPV6) => {
                return Ok(frame::ipv6(bytes, 0).unwrap_or(MALFORMED));
            }
            Layer::Skipped(kind) => return Err(kind),
            Layer::Link(number) => link::first_layer(number).ok_or(Kind::Link(number))?(bytes),
            Layer::Ethernet => typed(bytes, 12, 14),
            Layer::EtherType(number) => ether_type(number, bytes, network),
            Layer::Mpls => mpls(bytes, network),
            Layer::Pppoe => be16(bytes, 2).zip(bytes.get(6..)).map(|(session, rest)| {
                network.enter(session.into());
                (Layer::Ppp, rest)
            }),
            Layer::Ppp => ppp(bytes),
            Layer::Gre => gre(bytes, network),
        };
        let Some(next) = next else { break };
        (layer, bytes) = next;
    }
    Ok(MALFORMED)
}

fn ether_type<'a>(
    number: u16,
    bytes: &'a [u8],
    network: &mut Network,
) -> Option<(Layer, &'a [u8])> {
    match number {
        _ if ETHER_TYPES_VLAN.contains(&number) || number == 0x9200 => {
            network.enter((be16(bytes, 0)? & 0xfff).into());
            typed(bytes, 2, 4)
        }
        // A length, of 802.3. SNAP has an EtherType after all.
        ..=1500 => match bytes.first_chunk::<6>()? {
            [0xaa, 0xaa, 3, 0, 0, 0 | 0xf8] => typed(bytes, 6, 8),
            _ => Some((Layer::Skipped(Kind::Named("LLC")), bytes)),
        },
        0x6558 => Some((Layer::Ethernet, bytes)),
        0x880b => Some((Layer::Ppp, bytes)),
        0x8847 | 0x8848 => Some((Layer::Mpls, bytes)),
        0x8864 => Some((Layer::Pppoe, bytes)),
        // ERSPAN II, and III with its optional subheader.
        0x88be => Some((Layer::Ethernet, bytes.get(8..)?)),
        0x22eb => {
            let flags = be16(bytes, 10)?;
            let layer = if flags >> 10 & 0x1f == 2 { Layer::Ip } else { Layer::Ethernet };
            Some((layer, bytes.get(if flags & 1 == 0 { 12 } else { 20 }..)?))
        }
        // Provider backbone bridging, VN-Tag and E-Tag.
        0x88e7 => Some((Layer::Ethernet, bytes.get(4..)?)),
        0x8926 => typed(bytes, 4, 6),
        0x893f => typed(bytes, 6, 8),
        _ => Some((Layer::Skipped(Kind::Ether(number)), bytes)),
    }
}

/// Nothing says what follows the last label, so its first four bits have to.
fn mpls<'a>(bytes: &'a [u8], network: &mut Network) -> Option<(Layer, &'a [u8])> {
    let (&label, rest) = bytes.split_first_chunk()?;
    network.enter(u32::from_be_bytes(label) >> 12);
    let carries_ip =
        |frame| matches!(be16(frame, 12), Some(ETHER_TYPE_IPV4 | ETHER_TYPE_IPV6 | 0x8100));
    Some(match rest.first()? >> 4 {
        _ if label[2] & 1 == 0 => (Layer::Mpls, rest),
        4 | 6 => (Layer::Ip, rest),
        // An Ethernet pseudowire, with a control word or without.
        0 if rest.get(4..).is_some_and(carries_ip) => (Layer::Ethernet, &rest[4..]),
        _ if carries_ip(rest) => (Layer::Ethernet, rest),
        _ => (Layer::Skipped(Kind::Opaque("MPLS with an unknown payload")), rest),
    })
}

fn ppp(bytes: &[u8]) -> Option<(Layer, &[u8])> {
    let (protocol, rest) = match bytes.strip_prefix(&[0xff, 3]).unwrap_or(bytes) {
        // Cisco's framing shares a link type with PPP's.
        cisco @ [0x0f | 0x8f, 0, ..] => return typed(cisco, 2, 4),
        [short, rest @ ..] if short & 1 == 1 => (u16::from(*short), rest),
        long => (be16(long, 0)?, &long[2..]),
    };
    let layer = match protocol {
        0x21 | 0x57 => Layer::Ip,
        0x281 | 0x283 => Layer::Mpls,
        0x8000.. => Layer::Skipped(Kind::Named("PPP control")),
        _ => Layer::Skipped(Kind::Opaque("PPP with a compressed or unknown payload")),
    };
    Some((layer, rest))
}

fn gre<'a>(bytes: &'a [u8], network: &mut Network) -> Option<(Layer, &'a [u8])> {
    let (flags, protocol) = (be16(bytes, 0)?, be16(bytes, 2)?);
    let [checksum, routing, key, sequence, acknowledgement] =
        [15, 14, 13, 12, 7].map(|bit| usize::from(flags >> bit & 1));
    if key == 1 {
        // PPTP keeps a length in the key's first half.
        network.enter(be16(bytes, 6 + 4 * checksum)?.into());
    }
    let layer = match protocol {
        _ if routing == 1 => Layer::Skipped(Kind::Opaque("GRE with source routing")),
        // ERSPAN I has no header of its own.
        0x88be if sequence == 0 => Layer::Ethernet,
        _ => Layer::EtherType(protocol),
    };
    Some((layer, bytes.get(4 * (1 + checksum + key + sequence + acknowledgement)..)?))
}
