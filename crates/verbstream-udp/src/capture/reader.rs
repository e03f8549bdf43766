//! From the records of either format to UDP packets.

use std::fmt;
use std::io::Read;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::SystemTime;

use super::input::Input;
use super::pcap::Pcap;
use super::pcapng::{self, Pcapng};
use super::reassembly::Reassembly;
use super::{Error, Record, link};
use crate::frame::Frame;

/// A UDP packet of a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// Who sent it.
    pub source: SocketAddr,
    /// Where it was sent.
    pub destination: SocketAddr,
    /// When it was captured, or the fragment that completed it. pcapng's simple blocks do not say.
    pub timestamp: Option<SystemTime>,
    /// The bytes after the UDP header.
    pub payload: &'a [u8],
}

/// Frames that may have been UDP and gave no packet, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drops {
    /// The capture's snapshot length cut it short.
    pub truncated: u64,
    /// Its headers made no sense, or its interface has an unknown link type.
    pub malformed: u64,
    /// It was a fragment of a packet that could not be put together.
    pub fragment: u64,
}

enum Format {
    Pcap(Pcap),
    Pcapng(Pcapng),
}

/// Streams the UDP packets of a pcap or pcapng capture, plain or in gzip, in bounded memory.
///
/// It buffers its source, never seeks, and reads no further than the next packet needs, so the
/// source may be a pipe.
///
/// Up to 256 fragmented packets are put together at once, in up to 20 MiB. One is given up after
/// 30 s of the capture's time or 32,768 further fragments, or when its pieces disagree.
pub struct Reader<R> {
    input: Input<R>,
    /// `None` after the end or an error.
    format: Option<Format>,
    reassembly: Reassembly,
    tally: Tally,
    /// The link type of a frame that had no parser, and whether any frame had one.
    unknown_link: Option<u16>,
    parsed_any: bool,
}

#[derive(Debug, Default)]
struct Tally {
    /// Sorted.
    ports: Option<Vec<u16>>,
    drops: Drops,
}

impl Tally {
    /// What has no known port may have been for one of ours.
    fn wants(&self, port: Option<u16>) -> bool {
        self.ports.as_ref().zip(port).is_none_or(|(ports, port)| ports.binary_search(&port).is_ok())
    }

    fn lose_fragments(&mut self, port: Option<u16>, pieces: u64) {
        if self.wants(port) {
            self.drops.fragment += pieces;
        }
    }
}

/// A packet without its borrow, which could not leave the loop that looks for it.
struct Found {
    packet: Packet<'static>,
    reassembled: bool,
    payload: Range<usize>,
}

impl<R: Read> Reader<R> {
    /// Reads the capture's header, and tells its format by that.
    ///
    /// # Errors
    ///
    /// The source fails, is not a capture, or is a pcap file of an unknown link type.
    pub fn new(source: R) -> Result<Self, Error> {
        let mut input = Input::new(source)?;
        if !input.start_record()? {
            return Err(Error::Empty);
        }
        let format = match input.bytes()? {
            magic if magic == pcapng::SECTION.to_le_bytes() => {
                Format::Pcapng(Pcapng::open(&mut input)?)
            }
            magic => Format::Pcap(Pcap::open(&mut input, magic)?),
        };
        Ok(Self {
            input,
            format: Some(format),
            reassembly: Reassembly::default(),
            tally: Tally::default(),
            unknown_link: None,
            parsed_any: false,
        })
    }

    /// Gives only the packets to these destination ports. Those to others are not drops.
    #[must_use]
    pub fn port_filter(mut self, ports: impl IntoIterator<Item = u16>) -> Self {
        self.tally.ports.insert(Vec::from_iter(ports)).sort_unstable();
        self
    }

    /// What was dropped so far. Fragments that still wait count once the capture has ended.
    pub fn drops(&self) -> Drops {
        self.tally.drops
    }

    /// The next packet, or `None` at the end. Frames of other protocols are skipped.
    ///
    /// # Errors
    ///
    /// The source fails, or the capture is cut off or damaged; or it has ended, and all its frames
    /// were of unknown link types. Every whole packet comes first, and `None` follows.
    pub fn next_packet(&mut self) -> Result<Option<Packet<'_>>, Error> {
        let outcome = loop {
            let record = match &mut self.format {
                Some(Format::Pcap(file)) => file.next(&mut self.input),
                Some(Format::Pcapng(file)) => file.next(&mut self.input),
                None => return Ok(None),
            };
            let found = match record {
                Ok(Some(record)) => self.examine(&record),
                Ok(None) => {
                    break self.unknown_link.filter(|_| !self.parsed_any).map(Error::LinkType);
                }
                Err(error) => break Some(error),
            };
            if let Some(Found { packet, reassembled, payload }) = found {
                let bytes = if reassembled { self.reassembly.whole() } else { &self.input.kept };
                return Ok(Some(Packet { payload: &bytes[payload], ..packet }));
            }
        };
        self.format = None;
        self.reassembly.give_up_all(|port, pieces| self.tally.lose_fragments(port, pieces));
        outcome.map_or(Ok(None), Err)
    }

    fn examine(&mut self, record: &Record) -> Option<Found> {
        let (tally, timestamp) = (&mut self.tally, record.timestamp);
        let Some(parse) = link::parser(record.link_type) else {
            self.unknown_link = Some(record.link_type);
            tally.drops.malformed += 1;
            return None;
        };
        self.parsed_any = true;
        let (mut bytes, mut reassembled) = (&self.input.kept[..], false);
        let mut frame = parse(bytes);
        if let Frame::Fragment(piece) = frame {
            let lost = |port, pieces| tally.lose_fragments(port, pieces);
            let protocol = self.reassembly.add(&piece, timestamp, lost)?;
            (bytes, reassembled) = (self.reassembly.whole(), true);
            frame = Frame::from_reassembled(piece.source, piece.destination, protocol, bytes);
        }
        match frame {
            Frame::Udp(udp) if tally.wants(Some(udp.destination.port())) => {
                // A loopback header is cut off before the parser, whose offset leaves it out.
                let start = udp.payload.as_ptr().addr() - bytes.as_ptr().addr();
                let (source, destination) = (udp.source, udp.destination);
                let packet = Packet { source, destination, timestamp, payload: &[] };
                return Some(Found {
                    packet,
                    reassembled,
                    payload: start..start + udp.payload.len(),
                });
            }
            Frame::Udp(_) | Frame::NotUdp => {}
            Frame::Malformed { port } if !tally.wants(port) => {}
            Frame::Malformed { .. } if record.snapped && !reassembled => tally.drops.truncated += 1,
            Frame::Malformed { .. } | Frame::Fragment(_) => tally.drops.malformed += 1,
        }
        None
    }
}

impl<R> fmt::Debug for Reader<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (offset, drops) = (&self.input.offset, &self.tally.drops);
        f.debug_struct("Reader")
            .field("offset", offset)
            .field("drops", drops)
            .finish_non_exhaustive()
    }
}
