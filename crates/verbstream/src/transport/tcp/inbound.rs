//! Reads the stream into chunks of memory, in which packets stay until their slots are free.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use verbstream_proto::{PACKET_LEN, PREFIX_LEN, Violation, first_packet};
use verbstream_verbs::Memory;

use super::outbound::broken;
use crate::error::{Error, Result};
use crate::link::{Completion, SlotKeeper};

/// The most that one system call reads. A guess: seven full packets.
const CHUNK_LEN: usize = 128 << 10;
/// Reads in one poll, beyond one for each slot. Only keepalives, which need no credit, come to that.
const EXTRA_READS: usize = 16;

struct Chunk {
    memory: Memory,
    /// The slots whose packets are in it.
    packets: usize,
}

/// There is at most a chunk for each slot and one more, and usually only enough to hold the window.
#[derive(Default)]
pub(super) struct Inbound {
    chunks: Vec<Chunk>,
    /// The chunk that is being filled, and its bytes that are not yet a whole packet.
    current: usize,
    start: usize,
    end: usize,
    /// For each slot in use, its chunk.
    chunk_of: Vec<usize>,
    free_slots: Vec<usize>,
}

impl SlotKeeper for Inbound {}

impl Inbound {
    pub(super) fn new(slots: usize) -> Result<Self> {
        let (chunk_of, free_slots) = (vec![0; slots], (0..slots).rev().collect());
        Ok(Self { chunks: vec![Chunk::new()?], chunk_of, free_slots, ..Self::default() })
    }

    pub(super) fn slots(&self) -> usize {
        self.chunk_of.len()
    }

    pub(super) fn free(&mut self, slots: &[usize]) {
        slots.iter().for_each(|&slot| self.chunks[self.chunk_of[slot]].packets -= 1);
        self.free_slots.extend(slots);
    }

    /// Gives `take` each packet that has come. Returns whether the socket was seen empty.
    pub(super) fn read(
        &mut self,
        socket: BorrowedFd<'_>,
        take: &mut impl FnMut(Completion<'_>),
    ) -> Result<bool> {
        for _ in 0..self.slots() + EXTRA_READS {
            self.make_room()?;
            let (base, room) = (self.chunks[self.current].memory.as_ptr(), CHUNK_LEN - self.end);
            // SAFETY: the range is inside the chunk, and after every packet in it.
            let space = unsafe { std::slice::from_raw_parts_mut(base.add(self.end), room) };
            let len = match recv(socket, space, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(Error::peer_lost("it disconnected, or its process died")),
                Ok((len, _)) => len,
                Err(Errno::AGAIN) => return Ok(true),
                Err(error) => return Err(broken(error)),
            };
            self.end += len;
            self.split(take).map_err(Error::violation)?;
            if len < room {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn split(&mut self, take: &mut impl FnMut(Completion<'_>)) -> Result<(), Violation> {
        let chunk = &mut self.chunks[self.current];
        // SAFETY: the range is inside the chunk, and is not written while it has packets.
        let filled = unsafe { std::slice::from_raw_parts(chunk.memory.as_ptr(), self.end) };
        while let Some(bytes) = first_packet(&filled[self.start..])? {
            if !bytes.is_empty() {
                let slot = self.free_slots.pop().ok_or(Violation("it sent without credit"))?;
                (self.chunk_of[slot], chunk.packets) = (self.current, chunk.packets + 1);
                take(Completion::Packet { slot, bytes });
            }
            self.start += PREFIX_LEN + bytes.len();
        }
        Ok(())
    }

    /// Sees that the packet which has begun will fit. It starts a chunk afresh whenever it can, so
    /// that light traffic touches few pages.
    fn make_room(&mut self) -> Result<()> {
        let is_spent = self.chunks[self.current].packets == 0;
        if self.start == 0 || (!is_spent && self.start + PREFIX_LEN + PACKET_LEN <= CHUNK_LEN) {
            return Ok(());
        }
        let spent = self.chunks.iter().position(|chunk| chunk.packets == 0);
        let next = spent.unwrap_or(self.chunks.len());
        if spent.is_none() {
            self.chunks.push(Chunk::new()?);
        }
        let [from, to] = [self.current, next].map(|index| self.chunks[index].memory.as_ptr());
        // SAFETY: both ranges are inside their chunks, and the second chunk has no packets.
        unsafe { to.copy_from(from.add(self.start), self.end - self.start) };
        (self.current, self.start, self.end) = (next, 0, self.end - self.start);
        Ok(())
    }

    /// Unmaps the last chunks, if they are not in use.
    pub(super) fn shrink(&mut self) {
        let last_used = self.chunks.iter().rposition(|chunk| chunk.packets > 0);
        self.chunks.truncate(last_used.unwrap_or(0).max(self.current) + 1);
    }
}

impl Chunk {
    fn new() -> Result<Self> {
        Ok(Self { memory: Memory::new(CHUNK_LEN).map_err(Error::verbs)?, packets: 0 })
    }
}
