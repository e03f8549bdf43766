//! Reads one send context, and gathers its committed records into packets where they lie.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use verbstream_pages::Memory;
use verbstream_proto::{PacketHeader, write_record_header};
use verbstream_ring::{BLOCK, Context, Reader, Record};

/// Where a data packet lies in its send context.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packet {
    pub(crate) context: usize,
    pub(crate) offset: usize,
    pub(crate) len: usize,
    /// The context's position after it.
    pub(super) end: u64,
}

impl Packet {
    /// # Safety
    ///
    /// `context` is its context's memory, and its request has not completed.
    #[inline]
    pub(crate) unsafe fn bytes<'a>(&self, context: &'a Memory) -> &'a [u8] {
        // SAFETY: it is inside the context, whose writers leave it alone until it is released.
        unsafe { std::slice::from_raw_parts(context.as_ptr().add(self.offset), self.len) }
    }
}

pub(super) struct Packetizer {
    pub(super) context: usize,
    reader: Reader,
    memory: Arc<Memory>,
    /// Gathered and not yet posted. It ends at the reader's position.
    packet: Range<u64>,
    /// Where its bytes start in `memory`.
    offset: usize,
    packet_blocks: u64,
    /// Nothing more can join the packet.
    sealed: bool,
    in_flight: usize,
    /// A flush waits for everything below this position.
    flush_to: u64,
}

impl Packetizer {
    /// `memory` must be new, and its length a power of two, with or without a hot area. The peer takes packets of `packet_len`.
    pub(super) fn new(context: usize, memory: Arc<Memory>, packet_len: usize) -> (Self, Context) {
        let start = memory.at(0);
        let blocks = 1 << (memory.len() / BLOCK).ilog2();
        let has_hot_area =
            memory.len() == blocks * BLOCK + verbstream_ring::Memory::hot_len(blocks);
        // SAFETY: the mapping is zeroed and long enough. Besides the context, only the fabric uses
        // it, and only to read records that are not yet released.
        let ring = unsafe {
            let ring = verbstream_ring::Memory::private(start, blocks, memory.clone());
            if has_hot_area { ring.with_hot_area() } else { ring }
        };
        let (writers, reader) = Context::with_reader(ring);
        let packet_blocks = (packet_len / BLOCK) as u64;
        let packetizer = Self {
            context,
            reader,
            memory,
            packet: 0..0,
            offset: 0,
            packet_blocks,
            sealed: false,
            in_flight: 0,
            flush_to: 0,
        };
        (packetizer, writers)
    }

    /// Adds committed records to the packet. Returns whether it passed a skipped one. Skipped
    /// blocks never go on the wire: a voided permit may still be writing to them.
    #[inline]
    pub(super) fn gather(&mut self) -> bool {
        let mut skipped = false;
        // Only this process writes the commit words, so they are never corrupt.
        while !self.sealed
            && let Ok(Some(mut record)) = self.reader.peek()
        {
            let offset = self.offset_of(&record);
            let joins = || {
                offset == self.offset + (record.start - self.packet.start) as usize * BLOCK
                    && record.end - self.packet.start <= self.packet_blocks
            };
            match record.tag {
                Some(tag) if self.packet.is_empty() || joins() => {
                    // SAFETY: a committed record is the reader's until it is released.
                    let bytes = unsafe { record.bytes.as_mut() };
                    write_record_header(bytes, tag);
                    if self.packet.is_empty() {
                        self.offset = offset;
                    }
                    self.packet.end = record.end;
                    self.sealed = self.packet.end - self.packet.start >= self.packet_blocks;
                }
                None if self.packet.is_empty() => {
                    self.packet = record.end..record.end;
                    skipped = true;
                }
                _ => {
                    self.sealed = true;
                    break;
                }
            }
            self.reader.advance(&record);
        }
        skipped
    }

    /// [`gather`](Self::gather) for an empty packet, if the next record is the last and has at most
    /// `max_len` bytes. Returns whether it was.
    #[inline(always)]
    pub(super) fn gather_lone(&mut self, max_len: usize) -> bool {
        let Ok(Some(mut record)) = self.reader.peek() else { return false };
        let is_lone = record.bytes.len() <= max_len && self.reader.is_last(&record);
        let Some(tag) = record.tag.filter(|_| is_lone && self.packet.is_empty()) else {
            return false;
        };
        // SAFETY: as in `gather`.
        write_record_header(unsafe { record.bytes.as_mut() }, tag);
        (self.offset, self.packet.end) = (self.offset_of(&record), record.end);
        self.reader.advance(&record);
        true
    }

    #[inline]
    fn offset_of(&self, record: &Record) -> usize {
        record.bytes.addr().get() - self.memory.as_ptr().addr()
    }

    #[inline]
    pub(super) fn has_next_record(&self) -> bool {
        matches!(self.reader.peek(), Ok(Some(_)))
    }

    pub(super) fn has_packet(&self) -> bool {
        !self.packet.is_empty()
    }

    pub(super) fn has_full_packet(&self) -> bool {
        self.sealed
    }

    /// Writes the packet's header, and counts it as in flight.
    #[inline(always)]
    pub(super) fn take_packet(&mut self, header: PacketHeader) -> Packet {
        assert!(self.has_packet());
        let Range { start, end } = self.packet;
        let offset = self.offset;
        // SAFETY: this is the headroom of a committed record that is not posted yet.
        unsafe { self.memory.as_ptr().add(offset).cast::<[u8; 8]>().write(header.encode()) };
        (self.packet, self.sealed) = (end..end, false);
        self.in_flight += 1;
        Packet { context: self.context, offset, len: (end - start) as usize * BLOCK, end }
    }

    /// The oldest packet in flight, which ends at `end`, has completed.
    #[inline]
    pub(super) fn complete(&mut self, end: u64) {
        self.in_flight -= 1;
        self.reader.release(end);
    }

    /// Frees skipped blocks that no packet in flight precedes. Returns whether there were any.
    pub(super) fn release_skipped(&mut self) -> bool {
        let due = self.in_flight == 0 && self.reader.released() < self.packet.start;
        if due {
            self.reader.release(self.packet.start);
        }
        due
    }

    /// Gives the position that a flush must reach.
    pub(super) fn start_flush(&mut self) -> u64 {
        self.flush_to = self.reader.committed_end();
        self.flush_to
    }

    /// The position that the latest flush must reach.
    pub(super) fn flush_end(&self) -> u64 {
        self.flush_to
    }

    /// The position below which all is posted or skipped.
    pub(super) fn posted(&self) -> u64 {
        self.packet.start
    }

    pub(super) fn has_reached(&self, position: u64) -> bool {
        self.reader.released() >= position
    }

    pub(super) fn is_flushing(&self) -> bool {
        !self.has_reached(self.flush_to)
    }

    pub(super) fn has_unposted(&self) -> bool {
        self.has_packet() || self.reader.committed_end() > self.reader.position()
    }

    /// Whether the context is closed and all of it posted.
    pub(super) fn is_finished(&self) -> bool {
        !self.has_packet() && self.reader.is_finished()
    }
}
