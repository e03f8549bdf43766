//! Writes UDP packets as pcapng, with IP and UDP headers made up for them.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::{SystemTime, UNIX_EPOCH};

use etherparse::PacketBuilder;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::{DataLink, Endianness};

const HOP_LIMIT: u8 = 64;

/// Writes a pcapng capture of raw IP packets, with times in nanoseconds and valid checksums.
///
/// Nothing is written twice and there is no trailer, so a file whose writer was interrupted can be
/// read up to its last whole packet. Each packet is one write: give it a
/// [`BufWriter`](io::BufWriter).
pub struct Writer<W> {
    sink: W,
    blocks: PcapNgWriter<Vec<u8>>,
    packet: Vec<u8>,
    /// A write failed, perhaps halfway, and whatever followed it could not be read.
    broken: bool,
}

impl<W: std::fmt::Debug> std::fmt::Debug for Writer<W> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Writer").field("sink", &self.sink).finish_non_exhaustive()
    }
}

impl<W: Write> Writer<W> {
    /// Writes the capture's header.
    ///
    /// # Errors
    ///
    /// Those of `sink`.
    pub fn new(sink: W) -> io::Result<Self> {
        let mut blocks = PcapNgWriter::with_endianness(Vec::new(), Endianness::Little)
            .map_err(io::Error::other)?;
        let options = vec![InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO)];
        let interface = InterfaceDescriptionBlock { linktype: DataLink::RAW, snaplen: 0, options };
        blocks.write_pcapng_block(interface).map_err(io::Error::other)?;
        let mut writer = Self { sink, blocks, packet: Vec::new(), broken: false };
        writer.write_blocks().map(|()| writer)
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
        let timestamp =
            time.duration_since(UNIX_EPOCH).ok().filter(|it| u64::try_from(it.as_nanos()).is_ok());
        let timestamp = timestamp
            .ok_or_else(|| invalid("the time does not fit; give one from 1970 to 2554"))?;
        let as_v6 = |ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let ip = match [source, destination].map(|address| address.ip().to_canonical()) {
            [IpAddr::V4(from), IpAddr::V4(to)] => {
                PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT)
            }
            [from, to] => PacketBuilder::ipv6(as_v6(from), as_v6(to), HOP_LIMIT),
        };
        self.packet.clear();
        ip.udp(source.port(), destination.port()).write_to_vec(&mut self.packet, payload).map_err(|_| {
            invalid("the payload does not fit a UDP packet; keep to 65,507 bytes, or 65,527 over IPv6")
        })?;
        let (original_len, data) = (self.packet.len() as u32, self.packet.as_slice().into());
        let block = EnhancedPacketBlock { timestamp, original_len, data, ..Default::default() };
        self.blocks.write_pcapng_block(block).map_err(io::Error::other)?;
        self.write_blocks()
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

    fn write_blocks(&mut self) -> io::Result<()> {
        let blocks = self.blocks.get_mut().drain(..);
        if self.broken {
            return Err(io::Error::other(
                "an earlier write to the capture failed; start a new one",
            ));
        }
        self.sink.write_all(blocks.as_slice()).inspect_err(|_| self.broken = true)
    }
}
