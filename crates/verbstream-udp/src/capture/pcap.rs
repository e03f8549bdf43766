//! The classic format: one header, and then a record for each frame.
//!
//! It is read here, since pcap-file lacks the modified format, and both it and pcap-parser buffer a whole
//! record, where [`Input`] keeps only a frame's first 256 KiB whatever length the file claims.

use std::io::Read;
use std::time::{Duration, UNIX_EPOCH};

use super::input::Input;
use super::{Error, Record, link};

const MAGIC_MICROSECONDS: u32 = 0xa1b2_c3d4;
const MAGIC_NANOSECONDS: u32 = 0xa1b2_3c4d;
/// The variant whose record headers have 8 more bytes, which some routers still write.
const MAGIC_MODIFIED: u32 = 0xa1b2_cd34;
/// Far above any network's frames. A record has no other check, so this is how damage shows.
const MAX_FRAME: u32 = 16 << 20;

pub(super) struct Pcap {
    link_type: u16,
    nanoseconds_per_tick: u64,
    is_modified: bool,
}

impl Pcap {
    /// Reads the header, whose first bytes were `magic`.
    pub(super) fn open(input: &mut Input<impl Read>, magic: [u8; 4]) -> Result<Self, Error> {
        input.big_endian = magic[0] == 0xa1;
        let number = if input.big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
        let nanoseconds_per_tick = match number(magic) {
            MAGIC_MICROSECONDS | MAGIC_MODIFIED => 1000,
            MAGIC_NANOSECONDS => 1,
            _ => return Err(Error::NotACapture(magic)),
        };
        if input.u16()? != 2 {
            return Err(input.damaged("its pcap version is not 2"));
        }
        // The minor version, two unused fields and the snapshot length.
        input.skip(14)?;
        // The upper half tells of frame check sequences, which follow the IP packet.
        let link_type = input.u32()? as u16;
        link::first_layer(link_type).ok_or(Error::LinkType(link_type))?;
        Ok(Self { link_type, nanoseconds_per_tick, is_modified: number(magic) == MAGIC_MODIFIED })
    }

    pub(super) fn next(&self, input: &mut Input<impl Read>) -> Result<Option<Record>, Error> {
        if !input.start_record()? {
            return Ok(None);
        }
        let (seconds, ticks) = (u64::from(input.u32()?), u64::from(input.u32()?));
        let (captured, original) = (input.u32()?, input.u32()?);
        if captured > MAX_FRAME {
            return Err(input.damaged("its frame is longer than 16 MiB"));
        }
        if self.is_modified {
            input.skip(8)?;
        }
        input.keep(captured as usize)?;
        let time = seconds * 1_000_000_000 + ticks * self.nanoseconds_per_tick;
        Ok(Some(Record {
            interface: 0,
            link_type: self.link_type,
            timestamp: UNIX_EPOCH.checked_add(Duration::from_nanos(time)),
            snapped: captured < original,
        }))
    }
}
