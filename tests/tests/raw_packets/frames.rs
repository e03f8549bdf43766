//! Puts Ethernet frames together.

use std::net::{IpAddr, SocketAddr};

/// The hardware address of the test device's interface.
pub(crate) const CARD_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const SENDER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
const SHORTEST_FRAME: usize = 60;
const UDP: u8 = 17;

#[derive(Clone, Debug)]
pub(crate) struct Packet {
    pub(crate) source: SocketAddr,
    pub(crate) destination: SocketAddr,
    pub(crate) payload: Vec<u8>,
    /// Where it goes unless it is for a group.
    pub(crate) mac: [u8; 6],
    pub(crate) tags: &'static [u8],
    /// IPv4 options, or an IPv6 header of destination options.
    pub(crate) has_options: bool,
}

impl Packet {
    pub(crate) fn new(destination: &str, payload: impl Into<Vec<u8>>) -> Self {
        let destination: SocketAddr = destination.parse().unwrap();
        let source = if destination.is_ipv4() { "192.0.2.2:5000" } else { "[fd00::2]:5000" };
        let (source, payload) = (source.parse().unwrap(), payload.into());
        Self { source, destination, payload, mac: CARD_MAC, tags: &[], has_options: false }
    }

    pub(crate) fn sent_by(self, source: &str) -> Self {
        Self { source: source.parse().unwrap(), ..self }
    }

    pub(crate) fn frame(&self) -> Vec<u8> {
        self.carrying(&self.udp(), None)
    }

    /// The frames of its fragments, of `size` bytes each.
    pub(crate) fn fragments(&self, size: usize) -> Vec<Vec<u8>> {
        let udp = self.udp();
        let frame = |(index, piece): (usize, &[u8])| {
            let at = index * size;
            self.carrying(piece, Some((at as u16, at + piece.len() < udp.len())))
        };
        udp.chunks(size).enumerate().map(frame).collect()
    }

    fn addresses(&self) -> Vec<u8> {
        let octets = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        [octets(self.source), octets(self.destination)].concat()
    }

    fn udp(&self) -> Vec<u8> {
        let len = 8 + self.payload.len() as u16;
        let header = [self.source.port(), self.destination.port(), len, 0].map(u16::to_be_bytes);
        let mut udp = [header.as_flattened(), &self.payload].concat();
        let covered = [&self.addresses()[..], &[0, UDP], &len.to_be_bytes(), &udp].concat();
        let sum = Some(checksum(&covered)).filter(|&sum| sum != [0; 2]).unwrap_or([0xff; 2]);
        udp[6..8].copy_from_slice(&sum);
        udp
    }

    /// `fragment` is the position of `body`, and whether more follows.
    fn carrying(&self, body: &[u8], fragment: Option<(u16, bool)>) -> Vec<u8> {
        let (ether_type, header) = match self.destination {
            SocketAddr::V4(_) => ([8, 0], self.ipv4(body.len(), fragment)),
            SocketAddr::V6(_) => ([0x86, 0xdd], self.ipv6(body.len(), fragment)),
        };
        let mac = match (self.destination.ip(), &self.addresses()[..]) {
            (ip, _) if !ip.is_multicast() => self.mac,
            (IpAddr::V4(_), &[.., a, b, c]) => [1, 0, 0x5e, a & 0x7f, b, c],
            (_, &[.., a, b, c, d]) => [0x33, 0x33, a, b, c, d],
            _ => unreachable!(),
        };
        let mut frame = [&mac[..], &SENDER_MAC, self.tags, &ether_type, &header, body].concat();
        frame.resize(frame.len().max(SHORTEST_FRAME), 0xee);
        frame
    }

    fn ipv4(&self, body_len: usize, fragment: Option<(u16, bool)>) -> Vec<u8> {
        let options: &[u8] = if self.has_options { &[1; 8] } else { &[] };
        let header_len = 20 + options.len() as u16;
        let fragmentation = fragment.map_or(0, |(at, more)| (at / 8) | (u16::from(more) << 13));
        let version = 0x4000 | ((header_len / 4) << 8);
        let words = [version, header_len + body_len as u16, 7, fragmentation, 0x4011, 0];
        let words = words.map(u16::to_be_bytes);
        let mut header = [words.as_flattened(), &self.addresses(), options].concat();
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum);
        header
    }

    fn ipv6(&self, body_len: usize, fragment: Option<(u16, bool)>) -> Vec<u8> {
        let (next, extension) =
            match fragment.map(|(at, more)| (at | u16::from(more)).to_be_bytes()) {
                Some([high, low]) => (44, vec![UDP, 0, high, low, 0, 0, 0, 7]),
                None if self.has_options => (60, vec![UDP, 0, 1, 4, 0, 0, 0, 0]),
                None => (UDP, Vec::new()),
            };
        let len = ((extension.len() + body_len) as u16).to_be_bytes();
        [&[0x60, 0, 0, 0][..], &len, &[next, 64], &self.addresses(), &extension].concat()
    }
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let add = |sum: u16, pair: &[u8]| {
        let (sum, carry) =
            sum.overflowing_add(u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
        sum + u16::from(carry)
    };
    (!bytes.chunks(2).fold(0, add)).to_be_bytes()
}
