//! From the records of either format to UDP packets.

use std::fmt;
use std::io::Read;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::SystemTime;

use super::held::{Doubt, Held};
use super::input::Input;
use super::pcap::Pcap;
use super::pcapng::{self, Pcapng};
use super::reassembly::Reassembly;
use super::tally::{Drops, Kind, Protocol, Tally};
use super::tunnel::{self, Network};
use super::{Error, Record};
use crate::frame::{Contents, Frame};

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

enum Format {
    Pcap(Pcap),
    Pcapng(Pcapng),
}

/// Streams the UDP packets of a pcap or pcapng capture, in bounded memory. The file may be in gzip,
/// lz4, xz or zstd, the last two with a window of up to 128 MiB.
///
/// It buffers its source, never seeks, and reads no further than the next packet needs, so the
/// source may be a pipe.
///
/// Up to 256 fragmented packets are put together at once, in up to 24 MiB. One is given up after
/// 30 s of the capture's time or 32,768 further fragments, or when its pieces disagree or seem to be
/// of two packets. One that no checksum vouches for waits for up to 64 more frames, which may show
/// that, if its pieces came out of order or its checksum is bad. A bad one is then dropped, unless
/// its sender has shown two bad checksums and no good one.
pub struct Reader<R> {
    input: Input<R>,
    /// `None` after the end or an error.
    format: Option<Format>,
    /// What follows the held packets, once `format` is gone.
    error: Option<Error>,
    frames: u64,
    reassembly: Reassembly,
    held: Held,
    /// The bytes of the last packet that was reassembled or held.
    copy: Vec<u8>,
    tally: Tally,
    /// The link type of a frame that had no parser, and whether any frame had one.
    unknown_link: Option<u16>,
    parsed_any: bool,
}

/// A packet without its borrow, which could not leave the loop that looks for it.
struct Found {
    packet: Packet<'static>,
    is_copy: bool,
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
            error: None,
            frames: 0,
            reassembly: Reassembly::default(),
            held: Held::default(),
            copy: Vec::new(),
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

    /// The frames so far that held no wanted UDP, counted by what they held. After 32 protocols, the
    /// rest are counted together.
    pub fn skipped(&self) -> &[(Protocol, u64)] {
        &self.tally.skipped
    }

    /// The next packet, or `None` at the end. Frames of other protocols are skipped.
    ///
    /// # Errors
    ///
    /// The source fails, or the capture is cut off or damaged; or it has ended, and all its frames
    /// were of unknown link types. Every whole packet comes first, and `None` follows.
    pub fn next_packet(&mut self) -> Result<Option<Packet<'_>>, Error> {
        let Found { packet, is_copy, payload } = loop {
            let frame = if self.format.is_some() { self.frames } else { u64::MAX };
            if let Some((packet, payload, doubt)) = self.held.pop(frame) {
                if let Some(Doubt { ends, bad_pieces: Some(pieces), .. }) = doubt
                    && !self.reassembly.excuses(ends)
                {
                    self.tally.drops.fragment += pieces;
                    continue;
                }
                self.copy = payload;
                break Found { packet, is_copy: true, payload: 0..self.copy.len() };
            }
            let record = match &mut self.format {
                Some(Format::Pcap(file)) => file.next(&mut self.input),
                Some(Format::Pcapng(file)) => file.next(&mut self.input),
                None => return self.error.take().map_or(Ok(None), Err),
            };
            match record {
                Ok(Some(record)) => match self.examine(&record) {
                    Some(found) => break found,
                    None => continue,
                },
                Ok(None) => {
                    self.error =
                        self.unknown_link.filter(|_| !self.parsed_any).map(Error::LinkType);
                }
                Err(error) => self.error = Some(error),
            }
            self.format = None;
            self.reassembly.give_up_all(&mut self.tally);
        };
        let bytes = if is_copy { &self.copy } else { &self.input.kept };
        Ok(Some(Packet { payload: &bytes[payload], ..packet }))
    }

    fn examine(&mut self, record: &Record) -> Option<Found> {
        self.frames += 1;
        let (tally, timestamp) = (&mut self.tally, record.timestamp);
        let (mut network, mut is_copy, mut doubt) = (Network::default(), false, None);
        network.enter(record.interface);
        let mut frame = tunnel::open_frame(record.link_type, &self.input.kept, &mut network);
        match frame {
            Err(Kind::Link(number)) => self.unknown_link = Some(number),
            _ => self.parsed_any = true,
        }
        // A tunnel's packet may hold a fragment itself. Each turn uses up a packet in pieces.
        while let Ok(Frame::Fragment(piece)) = frame {
            let ends = (piece.source, piece.destination);
            let progress = self.reassembly.add(&piece, network, timestamp, tally);
            let withdrawn = progress.withdrawn.filter(|packet| self.held.withdraw(packet.ticket));
            tally.drops.fragment += withdrawn.map_or(0, |packet| packet.lost);
            let whole = progress.whole?;
            self.held.confirm(ends);
            let (frame_number, bad_pieces) = (self.frames, whole.bad_pieces);
            doubt = whole
                .ticket
                .map(|ticket| Doubt { ticket, ends, frame: frame_number, bad_pieces })
                .or(doubt);
            whole.bytes.clone_into(&mut self.copy);
            is_copy = true;
            let contents = Contents::of_reassembled(ends, whole.protocol, &self.copy);
            frame = tunnel::open_ip(contents, &mut network);
        }
        match frame {
            Ok(Frame::Udp(udp)) if tally.admits(Some(udp.destination.port())) => {
                let (source, destination) = (udp.source, udp.destination);
                let packet = Packet { source, destination, timestamp, payload: &[] };
                if doubt.is_none() && self.held.is_empty() {
                    let bytes = if is_copy { &self.copy } else { &self.input.kept };
                    let start = udp.payload.as_ptr().addr() - bytes.as_ptr().addr();
                    return Some(Found {
                        packet,
                        is_copy,
                        payload: start..start + udp.payload.len(),
                    });
                }
                self.held.push(packet, udp.payload, doubt);
            }
            Ok(Frame::Malformed { port }) if tally.admits(port) => match record.snapped && !is_copy
            {
                true => tally.drops.truncated += 1,
                false => tally.drops.malformed += 1,
            },
            Ok(_) => {}
            Err(kind) => tally.skip(kind),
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
