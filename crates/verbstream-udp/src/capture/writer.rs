//! Writes UDP packets as pcapng, with IP and UDP headers made up for them.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::{SystemTime, UNIX_EPOCH};

use super::link::RAW_IP;
use super::pcapng::{BYTE_ORDER_MAGIC, ENHANCED_PACKET, INTERFACE, SECTION, TIME_RESOLUTION};
use crate::checksum::checksum;
use crate::frame::{IPV4_HEADER, IPV6_HEADER, UDP, UDP_HEADER};

const HOP_LIMIT: u8 = 64;

/// Writes a pcapng capture of raw IP packets, with times in nanoseconds and valid checksums.
///
/// Nothing is written twice and there is no trailer, so a file whose writer was interrupted can be
/// read up to its last whole packet. Each packet is one write: give it a
/// [`BufWriter`](io::BufWriter).
#[derive(Debug)]
pub struct Writer<W> {
    sink: W,
    block: Vec<u8>,
    /// A write failed, perhaps halfway, and whatever followed it could not be read.
    broken: bool,
}

impl<W: Write> Writer<W> {
    /// Writes the capture's header.
    ///
    /// # Errors
    ///
    /// Those of `sink`.
    pub fn new(sink: W) -> io::Result<Self> {
        let mut writer = Self { sink, block: Vec::new(), broken: false };
        // Version 1.0, and a section of unknown length.
        writer
            .write_block(SECTION, &[&BYTE_ORDER_MAGIC.to_le_bytes(), &[1, 0, 0, 0], &[0xff; 8]])?;
        // No snapshot length; one option of one byte, 10^-9 s; and the end of the options.
        let option = TIME_RESOLUTION.to_le_bytes();
        let rest = [1, 0, 9, 0, 0, 0, 0, 0, 0, 0];
        writer.write_block(INTERFACE, &[&RAW_IP.to_le_bytes(), &[0; 6], &option, &rest])?;
        Ok(writer)
    }

    /// Writes one packet: as IPv4 if both addresses are IPv4 or mapped from it, or else as IPv6.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](io::ErrorKind::InvalidInput), which writes nothing, for a payload above
    /// 65,507 bytes (65,527 over IPv6) or a time outside the years 1970 to 2554. After an error of
    /// the sink, every write fails.
    pub fn write(
        &mut self,
        payload: &[u8],
        source: SocketAddr,
        destination: SocketAddr,
        time: SystemTime,
    ) -> io::Result<()> {
        let invalid = |text| io::Error::new(io::ErrorKind::InvalidInput, text);
        let since = time.duration_since(UNIX_EPOCH).ok();
        let ticks = since.and_then(|since| u64::try_from(since.as_nanos()).ok());
        let ticks =
            ticks.ok_or_else(|| invalid("the time does not fit; give one from 1970 to 2554"))?;
        let mut space = [0; IPV6_HEADER + UDP_HEADER];
        let headers = headers(&mut space, payload, source, destination).ok_or_else(|| {
            invalid(
                "the payload does not fit a UDP packet; keep to 65,507 bytes, or 65,527 over IPv6",
            )
        })?;
        let len = (headers.len() + payload.len()) as u32;
        let fields = [0, (ticks >> 32) as u32, ticks as u32, len, len].map(u32::to_le_bytes);
        self.write_block(ENHANCED_PACKET, &[fields.as_flattened(), headers, payload])
    }

    /// Flushes the sink.
    ///
    /// # Errors
    ///
    /// Those of the sink.
    pub fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }

    /// Flushes the sink, and gives it back.
    ///
    /// # Errors
    ///
    /// Those of the sink.
    pub fn finish(mut self) -> io::Result<W> {
        self.flush().map(|()| self.sink)
    }

    fn write_block(&mut self, kind: u32, parts: &[&[u8]]) -> io::Result<()> {
        if self.broken {
            return Err(io::Error::other(
                "an earlier write to the capture failed; start a new one",
            ));
        }
        let body = parts.iter().map(|part| part.len()).sum::<usize>().next_multiple_of(4);
        let len = (body as u32 + 12).to_le_bytes();
        self.block.clear();
        self.block.extend_from_slice([kind.to_le_bytes(), len].as_flattened());
        parts.iter().for_each(|part| self.block.extend_from_slice(part));
        self.block.resize(8 + body, 0);
        self.block.extend_from_slice(&len);
        self.sink.write_all(&self.block).inspect_err(|_| self.broken = true)
    }
}

/// The IP and UDP headers, in `space`, which is zeroed. `None` if the payload is too long.
fn headers<'a>(
    space: &'a mut [u8; IPV6_HEADER + UDP_HEADER],
    payload: &[u8],
    source: SocketAddr,
    destination: SocketAddr,
) -> Option<&'a [u8]> {
    let udp_len = u16::try_from(UDP_HEADER + payload.len()).ok()?;
    // In both versions the addresses end the header.
    let addresses = match [source, destination].map(|address| address.ip().to_canonical()) {
        [IpAddr::V4(from), IpAddr::V4(to)] => {
            let [high, low] = udp_len.checked_add(IPV4_HEADER as u16)?.to_be_bytes();
            space[..10].copy_from_slice(&[0x45, 0, high, low, 0, 0, 0x40, 0, HOP_LIMIT, UDP]);
            space[12..IPV4_HEADER].copy_from_slice([from.octets(), to.octets()].as_flattened());
            let sum = checksum(&[&space[..IPV4_HEADER]]);
            space[10..12].copy_from_slice(&sum.to_be_bytes());
            12..IPV4_HEADER
        }
        addresses => {
            let [high, low] = udp_len.to_be_bytes();
            let octets = addresses.map(|address| match address {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            });
            space[..8].copy_from_slice(&[0x60, 0, 0, 0, high, low, UDP, HOP_LIMIT]);
            space[8..IPV6_HEADER].copy_from_slice(octets.as_flattened());
            8..IPV6_HEADER
        }
    };
    let summed = [source.port(), destination.port(), udp_len, udp_len, UDP.into()];
    let summed = summed.map(u16::to_be_bytes);
    // A checksum of 0 would say that there is none.
    let sum = match checksum(&[&space[addresses.clone()], summed.as_flattened(), payload]) {
        0 => u16::MAX,
        sum => sum,
    };
    let udp = [source.port(), destination.port(), udp_len, sum].map(u16::to_be_bytes);
    space[addresses.end..][..UDP_HEADER].copy_from_slice(udp.as_flattened());
    Some(&space[..addresses.end + UDP_HEADER])
}
