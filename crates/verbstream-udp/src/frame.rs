//! Finds the UDP packet in a frame, in place and with no allocation.
//!
//! That leaves [checksums](crate::checksum) unverified: a card may have checked them, and a capture
//! made on the sending host holds packets whose checksums the card had yet to fill in.
//!
//! etherparse reads the IP headers. The walk between them is ours, since its own stops at three VLAN tags,
//! and takes the data of a later IPv6 fragment for further headers.

use etherparse::{Ipv4HeaderSlice, Ipv6FragmentHeaderSlice, Ipv6HeaderSlice, UdpHeaderSlice};
use std::net::{IpAddr, SocketAddr};

pub(crate) const ETHER_TYPE_IPV4: u16 = 0x0800;
pub(crate) const ETHER_TYPE_IPV6: u16 = 0x86dd;
/// 802.1Q, 802.1ad, and the outer tag that switches used before 802.1ad.
pub(crate) const ETHER_TYPES_VLAN: [u16; 3] = [0x8100, 0x88a8, 0x9100];

pub(crate) const UDP: u8 = 17;
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const DESTINATION_OPTIONS: u8 = 60;

pub(crate) const UDP_HEADER: usize = 8;

/// What a frame holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// A whole UDP packet.
    Udp(Packet<'a>),
    /// A piece of an IP packet that carries UDP.
    Fragment(Fragment<'a>),
    /// Headers that contradict each other, or promise more bytes than the frame has.
    Malformed {
        /// The destination port, if the frame is sound as far as that.
        port: Option<u16>,
    },
    /// Another protocol.
    NotUdp,
}

/// A UDP packet, borrowed from its frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// Who sent it.
    pub source: SocketAddr,
    /// Where it was sent.
    pub destination: SocketAddr,
    /// The bytes after the UDP header, without the frame's padding or trailer.
    pub payload: &'a [u8],
    /// Where `payload` starts in the bytes that were parsed.
    pub offset: usize,
}

/// A piece of a fragmented IP packet, borrowed from its frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fragment<'a> {
    /// Who sent it.
    pub source: IpAddr,
    /// Where it was sent.
    pub destination: IpAddr,
    /// The same in all pieces of one packet.
    pub id: u32,
    /// The IP protocol number of the first header in the fragmented bytes: UDP, or for IPv6 an
    /// extension header that UDP may follow.
    pub protocol: u8,
    /// Where `data` belongs among the fragmented bytes.
    pub position: usize,
    /// Whether the packet ends with this piece.
    pub last: bool,
    /// The piece.
    pub data: &'a [u8],
}

/// What an IP packet holds, of any protocol.
#[cfg_attr(not(feature = "pcap"), expect(dead_code, reason = "only captures look into tunnels"))]
pub(crate) enum Contents<'a> {
    Frame(Frame<'a>),
    /// Another protocol's number, and as many of its bytes as there are.
    Other(u8, &'a [u8]),
    /// Another protocol's number, and the fragment if it is sound.
    OtherFragment(u8, Option<Fragment<'a>>),
}

pub(crate) const MALFORMED: Contents<'static> = Contents::Frame(Frame::Malformed { port: None });

impl<'a> Frame<'a> {
    /// Parses an Ethernet frame, with any number of VLAN tags.
    #[inline]
    pub fn from_ethernet(frame: &'a [u8]) -> Self {
        let mut at = 14;
        let parsed = loop {
            match be16(frame, at - 2) {
                Some(ETHER_TYPE_IPV4) => break ipv4(frame, at),
                Some(ETHER_TYPE_IPV6) => break ipv6(frame, at),
                Some(tag) if ETHER_TYPES_VLAN.contains(&tag) => at += 4,
                Some(_) => return Self::NotUdp,
                None => break None,
            }
        };
        parsed.unwrap_or(MALFORMED).into_frame()
    }

    /// Parses an IPv4 or IPv6 packet that has no link header.
    pub fn from_ip(packet: &'a [u8]) -> Self {
        Contents::of_ip(packet).into_frame()
    }
}

impl<'a> Contents<'a> {
    #[inline]
    pub(crate) fn of_ip(packet: &'a [u8]) -> Self {
        let parsed = match packet.first().map(|first| first >> 4) {
            Some(4) => ipv4(packet, 0),
            Some(6) => ipv6(packet, 0),
            _ => None,
        };
        parsed.unwrap_or(MALFORMED)
    }

    /// Parses what the fragments of one packet make up, which starts with a header of `protocol`.
    #[cfg(feature = "pcap")]
    pub(crate) fn of_reassembled(ends: (IpAddr, IpAddr), protocol: u8, frame: &'a [u8]) -> Self {
        let body = Body { source: ends.0, destination: ends.1, frame, at: 0, end: frame.len() };
        body.after_extensions(protocol).unwrap_or(MALFORMED)
    }

    #[inline]
    fn into_frame(self) -> Frame<'a> {
        match self {
            Self::Frame(frame) => frame,
            Self::Other(..) | Self::OtherFragment(..) => Frame::NotUdp,
        }
    }
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<&[u8; N]> {
    bytes.get(at..)?.first_chunk()
}

pub(crate) fn be16(bytes: &[u8], at: usize) -> Option<u16> {
    array(bytes, at).copied().map(u16::from_be_bytes)
}

/// An IP packet's addresses, and the part of the frame that is still to be parsed.
struct Body<'a> {
    source: IpAddr,
    destination: IpAddr,
    frame: &'a [u8],
    at: usize,
    /// Where the IP header says that the packet ends, which may be past the frame's end.
    end: usize,
}

#[inline]
pub(crate) fn ipv4(frame: &[u8], at: usize) -> Option<Contents<'_>> {
    let header = Ipv4HeaderSlice::from_slice(frame.get(at..)?).ok()?;
    let body = Body {
        source: header.source_addr().into(),
        destination: header.destination_addr().into(),
        frame,
        at: at + header.slice().len(),
        end: at + usize::from(header.total_len()),
    };
    let protocol = header.protocol().0;
    match (header.fragments_offset().byte_offset().into(), !header.more_fragments()) {
        (0, true) if protocol == UDP => body.udp(),
        (0, true) if protocol == AUTHENTICATION => body.after_extensions(AUTHENTICATION),
        (0, true) => Some(body.other(protocol)),
        (position, last) => {
            let fragment = body.fragment(header.identification().into(), protocol, position, last);
            match protocol {
                UDP => Some(Contents::Frame(Frame::Fragment(fragment?))),
                other => Some(Contents::OtherFragment(other, fragment)),
            }
        }
    }
}

pub(crate) fn ipv6(frame: &[u8], at: usize) -> Option<Contents<'_>> {
    let header = Ipv6HeaderSlice::from_slice(frame.get(at..)?).ok()?;
    let (source, destination) = (header.source_addr().into(), header.destination_addr().into());
    let at = at + header.header_len();
    let end = at + usize::from(header.payload_length());
    Body { source, destination, frame, at, end }.after_extensions(header.next_header().0)
}

impl<'a> Body<'a> {
    /// Each turn moves on by at least 8 bytes, so the frame's length bounds the walk.
    fn after_extensions(mut self, mut protocol: u8) -> Option<Contents<'a>> {
        loop {
            let header = array::<8>(self.frame, self.at);
            self.at += match protocol {
                UDP => return self.udp(),
                HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS => (usize::from(header?[1]) + 1) * 8,
                AUTHENTICATION => (usize::from(header?[1]) + 2) * 4,
                FRAGMENT => 8,
                _ => return Some(self.other(protocol)),
            };
            let header = header?;
            // A packet in one piece needs no reassembly (RFC 6946).
            if protocol == FRAGMENT
                && let Ok(piece) = Ipv6FragmentHeaderSlice::from_slice(header)
                && piece.is_fragmenting_payload()
            {
                let position = piece.fragment_offset().byte_offset().into();
                let fragment = self.fragment(
                    piece.identification(),
                    header[0],
                    position,
                    !piece.more_fragments(),
                );
                return match header[0] {
                    UDP | ROUTING | AUTHENTICATION | DESTINATION_OPTIONS => {
                        Some(Contents::Frame(Frame::Fragment(fragment?)))
                    }
                    other => Some(Contents::OtherFragment(other, fragment)),
                };
            }
            protocol = header[0];
        }
    }

    fn fragment(self, id: u32, protocol: u8, position: usize, last: bool) -> Option<Fragment<'a>> {
        let Self { source, destination, frame, at, end } = self;
        let data = frame.get(at..end)?;
        let aligned = last || data.len() % 8 == 0;
        let sound = aligned && !data.is_empty() && position + data.len() <= usize::from(u16::MAX);
        let fragment = Fragment { source, destination, id, protocol, position, last, data };
        sound.then_some(fragment)
    }

    fn other(self, protocol: u8) -> Contents<'a> {
        let bytes = self.frame.get(self.at..self.end.min(self.frame.len()));
        Contents::Other(protocol, bytes.unwrap_or_default())
    }

    #[inline]
    fn udp(self) -> Option<Contents<'a>> {
        let port = be16(self.frame, self.at + 2)?;
        let frame = self.packet(port).map_or(Frame::Malformed { port: Some(port) }, Frame::Udp);
        Some(Contents::Frame(frame))
    }

    fn packet(self, port: u16) -> Option<Packet<'a>> {
        let udp = self.frame.get(self.at..self.end)?;
        let header = UdpHeaderSlice::from_slice(udp).ok()?;
        Some(Packet {
            source: SocketAddr::new(self.source, header.source_port()),
            destination: SocketAddr::new(self.destination, port),
            payload: udp.get(UDP_HEADER..header.length().into())?,
            offset: self.at + UDP_HEADER,
        })
    }
}
