//! Captures put together byte by byte, and all that a reader makes of one.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::SystemTime;

use flate2::Compression;
use flate2::write::GzEncoder;
use verbstream_udp::capture::{Error, Reader};

pub(crate) const RAW: u16 = 101;

pub(crate) fn udp(port: u16, payload: &[u8]) -> Vec<u8> {
    let header = [7, port, 8 + payload.len() as u16, 0].map(u16::to_be_bytes);
    [header.as_flattened(), payload].concat()
}

/// An IPv4 packet that has `data` at `position` of a UDP packet.
pub(crate) fn piece4(id: u16, position: usize, last: bool, data: &[u8]) -> Vec<u8> {
    let place = (position / 8) as u16 | u16::from(!last) << 13;
    let header = [0x4500, 20 + data.len() as u16, id, place, 0x4011, 0, 0xa00, 1, 0xa00, 2];
    [header.map(u16::to_be_bytes).as_flattened(), data].concat()
}

/// The same in IPv6, where the fragmented bytes start with a header of `protocol`.
pub(crate) fn piece6(id: u16, protocol: u8, position: usize, last: bool, data: &[u8]) -> Vec<u8> {
    let header = [0x6000, 0, 8 + data.len() as u16, 0x2c40].map(u16::to_be_bytes);
    let addresses = [1, 2].map(u128::to_be_bytes);
    let fragment = [u16::from(protocol) << 8, position as u16 | u16::from(!last), 0, id];
    let fragment = fragment.map(u16::to_be_bytes);
    [header.as_flattened(), addresses.as_flattened(), fragment.as_flattened(), data].concat()
}

pub(crate) fn ip(port: u16, payload: &[u8]) -> Vec<u8> {
    piece4(0, 0, true, &udp(port, payload))
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Order {
    Little,
    Big,
}

impl Order {
    /// Numbers, each with its width in bytes.
    pub(crate) fn pack(self, fields: &[(u64, usize)]) -> Vec<u8> {
        let bytes = |&(value, width): &(u64, usize)| match self {
            Self::Little => value.to_le_bytes()[..width].to_vec(),
            Self::Big => value.to_be_bytes()[8 - width..].to_vec(),
        };
        fields.iter().flat_map(bytes).collect()
    }

    pub(crate) fn header(self, magic: u64, link: u16) -> Vec<u8> {
        self.pack(&[(magic, 4), (2, 2), (4, 2), (0, 8), (65535, 4), (link.into(), 4)])
    }

    /// A record that lacks the last `snapped` bytes of its frame.
    pub(crate) fn record(self, time: (u64, u64), frame: &[u8], snapped: usize) -> Vec<u8> {
        let kept = frame.len() - snapped;
        let fields = [time.0, time.1, kept as u64, frame.len() as u64].map(|field| (field, 4));
        [&self.pack(&fields), &frame[..kept]].concat()
    }

    pub(crate) fn block(self, kind: u64, fields: &[(u64, usize)], rest: &[u8]) -> Vec<u8> {
        let mut body = [&self.pack(fields), rest].concat();
        body.resize(body.len().next_multiple_of(4), 0);
        let len = self.pack(&[(body.len() as u64 + 12, 4)]);
        [self.pack(&[(kind, 4)]), len.clone(), body, len].concat()
    }

    pub(crate) fn section(self) -> Vec<u8> {
        self.block(0x0a0d_0d0a, &[(0x1a2b_3c4d, 4), (1, 2), (0, 2), (u64::MAX, 8)], &[])
    }

    pub(crate) fn interface(self, link: u16, options: &[(u64, usize)]) -> Vec<u8> {
        self.block(1, &[(link.into(), 2), (0, 2), (0, 4)], &self.pack(options))
    }

    pub(crate) fn packet(self, interface: u64, ticks: u64, frame: &[u8]) -> Vec<u8> {
        let len = frame.len() as u64;
        self.block(6, &[interface, ticks >> 32, ticks, len, len].map(|field| (field, 4)), frame)
    }
}

pub(crate) fn pcap(link: u16, frames: &[Vec<u8>]) -> Vec<u8> {
    let records = frames.iter().flat_map(|frame| Order::Little.record((1, 0), frame, 0));
    Order::Little.header(0xa1b2_c3d4, link).into_iter().chain(records).collect()
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) payloads: Vec<Vec<u8>>,
    pub(crate) ends: Vec<[SocketAddr; 2]>,
    pub(crate) times: Vec<Option<SystemTime>>,
    /// Truncated, malformed, fragment.
    pub(crate) drops: [u64; 3],
    pub(crate) undecoded: u64,
    pub(crate) skipped: Vec<String>,
    pub(crate) error: Option<Error>,
}

pub(crate) fn read(file: &[u8]) -> Outcome {
    drain(Reader::new(file))
}

pub(crate) fn drain(reader: Result<Reader<impl Read>, Error>) -> Outcome {
    let mut outcome = Outcome::default();
    let result = reader.and_then(|mut reader| {
        let result = loop {
            match reader.next_packet() {
                Ok(Some(packet)) => {
                    outcome.payloads.push(packet.payload.to_vec());
                    outcome.ends.push([packet.source, packet.destination]);
                    outcome.times.push(packet.timestamp);
                }
                end => break end.map(drop),
            }
        };
        assert!(matches!(reader.next_packet(), Ok(None)));
        let drops = reader.drops();
        outcome.drops = [drops.truncated, drops.malformed, drops.fragment];
        outcome.undecoded = drops.undecoded;
        outcome.skipped =
            Vec::from_iter(reader.skipped().iter().map(|(name, n)| format!("{n} {name}")));
        result
    });
    Outcome { error: result.err(), ..outcome }
}

impl Outcome {
    /// Asserts that the capture ended well, with these payloads and drops.
    #[track_caller]
    pub(crate) fn is(&self, payloads: &[&[u8]], drops: [u64; 3]) {
        assert!(self.error.is_none(), "{:?}", self.error);
        assert_eq!(self.payloads, payloads);
        assert_eq!(self.drops, drops);
    }
}
