//! Reads one send context, and gathers its committed records into packets where they lie.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use verbstream_proto::{MAX_CONTEXTS, PacketHeader, write_record_header};
use verbstream_ring::{BLOCK, Context, Reader};
use verbstream_verbs::Memory;

/// The bytes of a send context: 15 full packets in flight. A guess, which leaves room for five
/// connections in 8 MiB of locked memory.
pub(super) const CONTEXT_LEN: usize = verbstream_proto::MAX_SEND_MEMORY / MAX_CONTEXTS;

pub(super) struct Feed {
    reader: Reader,
    memory: Arc<Memory>,
    /// Gathered and not yet posted. It ends at the reader's position.
    packet: Range<u64>,
    packet_blocks: u64,
    /// Nothing more can join the packet.
    sealed: bool,
    in_flight: usize,
    /// A flush waits for everything below this position.
    flush_to: u64,
}

impl Feed {
    /// `memory` must be new, and `len` a power of two. The peer takes packets of `packet_len`.
    pub(super) fn new(memory: Arc<Memory>, len: usize, packet_len: usize) -> (Self, Arc<Context>) {
        let start =
            NonNull::new(memory.as_ptr()).filter(|_| memory.len() >= len).expect("a whole context");
        // SAFETY: the mapping is zeroed and long enough. Besides the context, only the device uses
        // it, and only to read records that are not yet released.
        let ring = unsafe { verbstream_ring::Memory::private(start, len / BLOCK, memory.clone()) };
        let (context, reader) = Context::with_reader(ring);
        (
            Self {
                reader,
                memory,
                packet: 0..0,
                packet_blocks: (packet_len / BLOCK) as u64,
                sealed: false,
                in_flight: 0,
                flush_to: 0,
            },
            Arc::new(context),
        )
    }

    /// Adds committed records to the packet. Returns whether it passed a skipped one. Skipped
    /// blocks never go on the wire: a voided permit may still be writing to them.
    pub(super) fn gather(&mut self) -> bool {
        let mut skipped = false;
        // Only this process writes the commit words, so they are never corrupt.
        while let (false, Ok(Some(mut record))) = (self.sealed, self.reader.peek()) {
            let joins = self.reader.offset(record.start) > 0
                && record.end - self.packet.start <= self.packet_blocks;
            match record.tag {
                Some(tag) if self.packet.is_empty() || joins => {
                    // SAFETY: a committed record is the reader's until it is released.
                    write_record_header(unsafe { record.bytes.as_mut() }, tag);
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

    pub(super) fn has_next_record(&self) -> bool {
        matches!(self.reader.peek(), Ok(Some(_)))
    }

    pub(super) fn has_packet(&self) -> bool {
        !self.packet.is_empty()
    }

    pub(super) fn has_full_packet(&self) -> bool {
        self.sealed
    }

    /// Heads the packet, and gives its bytes in the region and its end position.
    pub(super) fn take_packet(&mut self, header: PacketHeader) -> (Range<usize>, u64) {
        assert!(self.has_packet());
        let Range { start, end } = self.packet;
        let offset = self.reader.offset(start);
        // SAFETY: this is the headroom of a committed record that is not posted yet.
        unsafe { self.memory.as_ptr().add(offset).cast::<[u8; 8]>().write(header.encode()) };
        (self.packet, self.sealed) = (end..end, false);
        self.in_flight += 1;
        (offset..offset + (end - start) as usize * BLOCK, end)
    }

    /// The bytes of the packet that was just taken.
    pub(super) fn packet_bytes(&self, bytes: Range<usize>) -> &[u8] {
        assert!(bytes.end <= self.memory.len());
        // SAFETY: they are in the mapping, and committed records are the reader's until released.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(bytes.start), bytes.len()) }
    }

    /// The oldest packet in flight, which ends at `end`, has completed.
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
