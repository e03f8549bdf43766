//! pcapng: sections of blocks, each section with its own byte order and interfaces.
//!
//! It is read here, since pcap-file and pcap-parser buffer each block whole, so that a large block of no
//! interest costs its length or is refused. pcap-file also keeps interfaces without a bound.

use std::io::Read;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::input::Input;
use super::{Error, Record};

/// It reads the same in both byte orders.
pub(super) const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
const ENHANCED_PACKET: u32 = 6;
const BYTE_ORDER_MAGIC: u32 = 0x1a2b_3c4d;

const END_OF_OPTIONS: u16 = 0;
const TIME_RESOLUTION: u16 = 9;
const TIME_OFFSET: u16 = 14;

/// In one section. It bounds their table to 2 MiB.
const MAX_INTERFACES: usize = 1 << 16;

struct Interface {
    link_type: u16,
    /// 0 for no limit.
    snapshot_len: u32,
    ticks_per_second: u128,
    offset_seconds: i64,
}

#[derive(Default)]
pub(super) struct Pcapng {
    interfaces: Vec<Interface>,
}

impl Pcapng {
    /// Reads the first section's header, whose type was read already.
    pub(super) fn open(input: &mut Input<impl Read>) -> Result<Self, Error> {
        let mut file = Self::default();
        file.section(input)?;
        Ok(file)
    }

    pub(super) fn next(&mut self, input: &mut Input<impl Read>) -> Result<Option<Record>, Error> {
        while input.start_record()? {
            let kind = input.u32()?;
            if kind == SECTION {
                self.section(input)?;
                continue;
            }
            let len = input.u32()?;
            let mut block = Block::new(input, len, 8)?;
            let record = match kind {
                INTERFACE => self.interface(&mut block).map(|()| None)?,
                ENHANCED_PACKET | OBSOLETE_PACKET => Some(self.packet(&mut block, kind)?),
                SIMPLE_PACKET => Some(self.simple_packet(&mut block)?),
                _ => None,
            };
            block.finish()?;
            if record.is_some() {
                return Ok(record);
            }
        }
        Ok(None)
    }

    fn section(&mut self, input: &mut Input<impl Read>) -> Result<(), Error> {
        let (len, magic) = (input.bytes()?, input.bytes()?);
        input.big_endian = magic == BYTE_ORDER_MAGIC.to_be_bytes();
        let number = if input.big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
        if number(magic) != BYTE_ORDER_MAGIC {
            return Err(input.damaged("its section has no byte-order mark"));
        }
        let mut block = Block::new(input, number(len), 12)?;
        if block.next(2)?.u16()? != 1 {
            return Err(block.input.damaged("its pcapng version is not 1"));
        }
        self.interfaces.clear();
        block.finish()
    }

    fn interface(&mut self, block: &mut Block<'_, impl Read>) -> Result<(), Error> {
        let input = block.next(8)?;
        if self.interfaces.len() == MAX_INTERFACES {
            return Err(input.damaged("its section has more than 65,536 interfaces"));
        }
        let (link_type, _reserved, snapshot_len) = (input.u16()?, input.u16()?, input.u32()?);
        let mut interface =
            Interface { link_type, snapshot_len, ticks_per_second: 1_000_000, offset_seconds: 0 };
        while block.left() > 0 {
            let input = block.next(4)?;
            let (code, len) = (input.u16()?, usize::from(input.u16()?));
            let input = block.next(len.next_multiple_of(4))?;
            match (code, len) {
                (END_OF_OPTIONS, _) => break,
                (TIME_RESOLUTION, 1) => {
                    let [exponent, ..] = input.bytes::<4>()?;
                    let base: u128 = if exponent & 0x80 == 0 { 10 } else { 2 };
                    interface.ticks_per_second = base.saturating_pow((exponent & 0x7f).into());
                }
                (TIME_OFFSET, 8) => interface.offset_seconds = i64::from_le_bytes(input.number()?),
                _ => input.skip(len.next_multiple_of(4))?,
            }
        }
        self.interfaces.push(interface);
        Ok(())
    }

    fn described(&self, index: u32, input: &Input<impl Read>) -> Result<&Interface, Error> {
        let interface = self.interfaces.get(index as usize);
        interface.ok_or_else(|| input.damaged("its interface is not described before it"))
    }

    fn packet(&self, block: &mut Block<'_, impl Read>, kind: u32) -> Result<Record, Error> {
        let input = block.next(20)?;
        let index = match kind {
            ENHANCED_PACKET => input.u32()?,
            _ => (input.u16()?, input.u16()?).0.into(),
        };
        let interface = self.described(index, input)?;
        let ticks = u64::from(input.u32()?) << 32 | u64::from(input.u32()?);
        let (captured, original) = (input.u32()? as usize, input.u32()? as usize);
        block.next(captured)?.keep(captured)?;
        let (link_type, timestamp) = (interface.link_type, interface.time(ticks));
        Ok(Record { interface: index, link_type, timestamp, snapped: captured < original })
    }

    fn simple_packet(&self, block: &mut Block<'_, impl Read>) -> Result<Record, Error> {
        let original = block.next(4)?.u32()? as usize;
        let interface = self.described(0, block.input)?;
        let captured = match interface.snapshot_len {
            0 => original,
            limit => original.min(limit as usize),
        };
        block.next(captured)?.keep(captured)?;
        let (link_type, snapped) = (interface.link_type, captured < original);
        Ok(Record { interface: 0, link_type, timestamp: None, snapped })
    }
}

impl Interface {
    /// `None` if the system cannot express it.
    fn time(&self, ticks: u64) -> Option<SystemTime> {
        let since = match self.ticks_per_second {
            1_000_000 => Duration::from_micros(ticks),
            1_000_000_000 => Duration::from_nanos(ticks),
            rate => {
                let (seconds, rest) = (u128::from(ticks) / rate, u128::from(ticks) % rate);
                Duration::new(seconds as u64, (rest * 1_000_000_000 / rate) as u32)
            }
        };
        let offset = Duration::from_secs(self.offset_seconds.unsigned_abs());
        let origin = match self.offset_seconds {
            0 => UNIX_EPOCH,
            1.. => UNIX_EPOCH.checked_add(offset)?,
            _ => UNIX_EPOCH.checked_sub(offset)?,
        };
        origin.checked_add(since)
    }
}

/// Keeps reads inside one block, which is never held whole, and so may have any length.
struct Block<'a, R> {
    input: &'a mut Input<R>,
    len: u32,
    /// The offset of the second copy of `len`.
    end: u64,
}

impl<'a, R: Read> Block<'a, R> {
    /// A block of `len` bytes, of which `read` are behind us.
    fn new(input: &'a mut Input<R>, len: u32, read: u32) -> Result<Self, Error> {
        match len.checked_sub(read + 4) {
            Some(left) if len.is_multiple_of(4) => {
                Ok(Self { end: input.offset + u64::from(left), input, len })
            }
            _ => Err(input.damaged("its length is impossible")),
        }
    }

    fn left(&self) -> usize {
        (self.end - self.input.offset) as usize
    }

    /// The input, for reading up to `len` bytes.
    fn next(&mut self, len: usize) -> Result<&mut Input<R>, Error> {
        if len > self.left() {
            return Err(self.input.damaged("its contents are longer than its block"));
        }
        Ok(self.input)
    }

    fn finish(self) -> Result<(), Error> {
        self.input.skip(self.left())?;
        if self.input.u32()? != self.len {
            return Err(self.input.damaged("the lengths at its two ends differ"));
        }
        Ok(())
    }
}
