//! Reads the stream into buffers, in which packets stay until their slots are free.
#![allow(unsafe_code)]

use std::io::IoSliceMut;
use std::sync::Arc;

use verbstream_pages::Memory;
use verbstream_proto::{
    PACKET_LEN, PREFIX_LEN, Violation, first_chunk, first_packet, first_progress,
    first_remote_chunk,
};

use super::landing::Landing;
use super::socket::Received;
use super::stream::Stream;
use crate::bulk::PeerPool;
use crate::error::{Error, Result};
use crate::link::{Completion, SlotKeeper};
use crate::remote::Served;

/// The most that one system call reads. A guess: seven full packets.
const BUFFER_LEN: usize = 128 << 10;
/// Reads in one poll, beyond one for each slot. Only keepalives, which need no credit, come to that.
const EXTRA_READS: usize = 16;
/// An idle link keeps this much of a buffer, so that keepalives do not map it again and again.
const KEPT_LEN: usize = 4096;

/// After a loan, a read takes only this much, since more could be the start of the next loan.
const WARY_LEN: usize = 1024;
/// The most bytes in one request for remote memory. What the socket leaves of one is copied.
const REQUEST_LEN: usize = 256 << 10;
/// A poll ends once it has read this much of loans, so that the messages are handed over.
const LOAN_BYTES_PER_POLL: usize = 1 << 20;

/// Those of the default window.
const FIRST_SLOTS: usize = 72;

struct Buffer {
    memory: Memory,
    /// The slots whose packets are in it.
    packets: usize,
}

/// There is at most a buffer for each slot and one more, and usually only enough to hold the window.
#[derive(Default)]
pub(super) struct Inbound {
    buffers: Vec<Buffer>,
    /// The buffer that is being filled, and its bytes that are not yet a whole packet.
    current: usize,
    start: usize,
    end: usize,
    /// The furthest that a buffer was filled since its pages were last freed.
    most_filled: usize,
    /// For each slot in use, its buffer.
    buffer_of: Vec<usize>,
    free_slots: Vec<usize>,
    /// The most slots, of which those two hold only as many as were ever in use at once.
    slots: usize,
    landing: Option<Landing>,
    /// Made when either end first uses remote memory.
    pub(super) served: Option<Arc<Served>>,
    is_wary: bool,
    /// [`read_lone`](Self::read_lone) has just emptied the socket, and left the rest to `read`.
    pub(super) has_seen_empty: bool,
    loan_bytes: usize,
    /// The bytes that have come, and those of ours that the peer says it has.
    pub(super) received: u64,
    pub(super) delivered: u64,
}

impl SlotKeeper for Inbound {}

impl Inbound {
    pub(super) fn new(slots: usize, landing: Option<Landing>) -> Result<Self> {
        let first = slots.min(FIRST_SLOTS);
        let (buffer_of, free_slots) = (vec![0; first], (0..first).rev().collect());
        Ok(Self {
            buffers: vec![Buffer::new()?],
            buffer_of,
            free_slots,
            slots,
            landing,
            ..Self::default()
        })
    }

    pub(super) fn slots(&self) -> usize {
        self.slots
    }

    pub(super) fn served(&mut self) -> &Arc<Served> {
        self.served.get_or_insert_with(|| Served::new(REQUEST_LEN, false))
    }

    /// Remote memory, if the next bytes of the stream are its own.
    #[inline]
    fn in_remote_chunk(&self) -> Option<&Served> {
        self.served.as_deref().filter(|served| served.is_in_chunk())
    }

    pub(super) fn free(&mut self, slots: &[usize]) {
        slots.iter().for_each(|&slot| self.buffers[self.buffer_of[slot]].packets -= 1);
        self.free_slots.extend(slots);
    }

    /// Gives `take` each packet that has come. Returns whether the socket was seen empty.
    pub(super) fn read(
        &mut self,
        stream: &mut Stream,
        take: &mut impl FnMut(Completion<'_>),
    ) -> Result<bool> {
        self.split(take)?;
        if std::mem::take(&mut self.has_seen_empty) {
            return Ok(true);
        }
        self.loan_bytes = 0;
        for _ in 0..self.slots() + EXTRA_READS {
            let is_empty = self.fill(stream)?;
            self.split(take)?;
            if is_empty || self.loan_bytes >= LOAN_BYTES_PER_POLL {
                return Ok(is_empty);
            }
        }
        Ok(false)
    }

    /// Reads once. If that empties the socket of just one packet, offers it to `take`. Says whether that took
    /// it, or `None` if [`read`](Self::read) must follow at once, as it must after a failure.
    #[inline]
    pub(super) fn read_lone(
        &mut self,
        stream: &mut Stream,
        take: impl FnOnce(usize, &[u8]) -> bool,
    ) -> Option<bool> {
        if self.start != self.end
            || self.is_wary
            || self.in_remote_chunk().is_some()
            || !matches!(self.fill(stream), Ok(true))
        {
            return None;
        }
        let unsplit = self.unsplit();
        if let (Some(&slot), Ok(Some(packet))) = (self.free_slots.last(), first_packet(unsplit))
            && PREFIX_LEN + packet.len() == unsplit.len()
            && take(slot, packet)
        {
            self.start = self.end;
            self.take_slot();
            return Some(true);
        }
        self.has_seen_empty = !unsplit.is_empty();
        unsplit.is_empty().then_some(false)
    }

    /// Reads once, behind less than a whole packet. Returns whether the socket was seen empty.
    #[inline]
    fn fill(&mut self, stream: &mut Stream) -> Result<bool> {
        self.make_room()?;
        let base = self.buffers[self.current].memory.as_ptr();
        let room = (BUFFER_LEN - self.end).min(if self.is_wary { WARY_LEN } else { BUFFER_LEN });
        // SAFETY: the range is inside the buffer, and after every packet in it.
        let space = unsafe { std::slice::from_raw_parts_mut(base.add(self.end), room) };
        let (Received { len: whole, is_all }, len) = if let Some(served) = self.in_remote_chunk() {
            let mut received = Ok(Received { len: 0, is_all: true });
            let len = served.read_with(space, |spaces| {
                received = stream.receive(spaces);
                received.as_ref().map_or(0, |received| received.len)
            });
            (received?, len)
        } else if let Some(landing) = self.landing.as_mut().filter(|landing| landing.is_arriving())
        {
            let received = stream.receive(&mut [landing.space(), space].map(IoSliceMut::new))?;
            (received, received.len - landing.advance(received.len))
        } else {
            stream
                .receive(&mut [IoSliceMut::new(space)])
                .map(|received| (received, received.len))?
        };
        (self.received, self.loan_bytes) =
            (self.received + whole as u64, self.loan_bytes + whole - len);
        self.is_wary &= len < room;
        self.end += len;
        self.most_filled = self.most_filled.max(self.end);
        Ok(is_all)
    }

    /// What was read, and is no packet yet.
    #[inline]
    fn unsplit<'a>(&self) -> &'a [u8] {
        let start = self.buffers[self.current].memory.as_ptr().wrapping_add(self.start);
        // SAFETY: the range is inside the buffer. The callers use it only until the next read, or
        // give it a slot, which keeps the buffer from being written.
        unsafe { std::slice::from_raw_parts(start, self.end - self.start) }
    }

    #[inline]
    fn take_slot(&mut self) -> Option<usize> {
        if self.free_slots.is_empty() && self.buffer_of.len() < self.slots {
            self.free_slots.push(self.buffer_of.len());
            self.buffer_of.push(0);
        }
        let slot = self.free_slots.pop()?;
        self.buffer_of[slot] = self.current;
        self.buffers[self.current].packets += 1;
        Some(slot)
    }

    fn split(&mut self, take: &mut impl FnMut(Completion<'_>)) -> Result<()> {
        loop {
            if let Some(served) = self.in_remote_chunk() {
                self.start += served.feed(self.unsplit())?;
            }
            if let Some(len) = first_remote_chunk(self.unsplit()) {
                self.served().begin_chunk(len);
                (self.start, self.is_wary) = (self.start + PREFIX_LEN, len > PACKET_LEN);
                continue;
            }
            if let Some((offset, len)) = first_chunk(self.unsplit()) {
                self.begin_loan(offset, len).map_err(Error::violation)?;
                continue;
            }
            if let Some(delivered) = first_progress(self.unsplit()) {
                (self.delivered, self.start) = (delivered, self.start + PREFIX_LEN);
                continue;
            }
            let Some(bytes) = first_packet(self.unsplit()).map_err(Error::violation)? else {
                return Ok(());
            };
            if !bytes.is_empty() {
                let slot = self
                    .take_slot()
                    .ok_or_else(|| Error::violation(Violation("it sent without credit")))?;
                take(Completion::Packet { slot, bytes });
            }
            self.start += PREFIX_LEN + bytes.len();
        }
    }

    /// Moves what has come of a loan's chunk to its place. The rest is read there.
    fn begin_loan(&mut self, offset: usize, len: usize) -> Result<(), Violation> {
        let early = &self.unsplit()[PREFIX_LEN..];
        let landing = self.landing.as_mut().ok_or(PeerPool::MISSING)?;
        landing.begin(offset, len)?;
        let space = landing.space();
        let len = early.len().min(space.len());
        space[..len].copy_from_slice(&early[..len]);
        (self.start, self.is_wary) = (self.start + PREFIX_LEN + landing.advance(len), true);
        Ok(())
    }

    /// Sees that the packet which has begun will fit. It starts a buffer afresh whenever it can, so
    /// that light traffic touches few pages.
    fn make_room(&mut self) -> Result<()> {
        let is_spent = self.buffers[self.current].packets == 0;
        if self.start == 0 || (!is_spent && self.start + PREFIX_LEN + PACKET_LEN <= BUFFER_LEN) {
            return Ok(());
        }
        let spent = self.buffers.iter().position(|buffer| buffer.packets == 0);
        let next = spent.unwrap_or(self.buffers.len());
        if spent.is_none() {
            self.buffers.push(Buffer::new()?);
        }
        let [from, to] = [self.current, next].map(|index| self.buffers[index].memory.as_ptr());
        // SAFETY: both ranges are inside their buffers, and the second buffer has no packets.
        unsafe { to.copy_from(from.add(self.start), self.end - self.start) };
        (self.current, self.start, self.end) = (next, 0, self.end - self.start);
        Ok(())
    }

    /// Gives the memory of buffers that are not in use back to the system.
    pub(super) fn shrink(&mut self) -> Result<()> {
        let last_used = self.buffers.iter().rposition(|buffer| buffer.packets > 0);
        self.buffers.truncate(last_used.unwrap_or(0).max(self.current) + 1);
        if std::mem::take(&mut self.most_filled) > KEPT_LEN {
            for (index, buffer) in self.buffers.iter_mut().enumerate() {
                if buffer.packets == 0 && (index != self.current || self.start == self.end) {
                    *buffer = Buffer::new()?;
                } else {
                    self.most_filled = BUFFER_LEN;
                }
            }
        }
        Ok(())
    }
}

impl Buffer {
    fn new() -> Result<Self> {
        Ok(Self { memory: Memory::new(BUFFER_LEN).map_err(Error::mapping)?, packets: 0 })
    }
}
