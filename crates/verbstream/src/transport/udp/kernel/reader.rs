//! Reads a socket into slots.
//!
//! An arrival may be 64 KiB of joined packets, so each has an overflow buffer behind its slots. What lands
//! there, or across two slots, is copied to slots of its own, and waits while none is free.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::sync::Arc;

use rustix::mm::{Advice, madvise};
use verbstream_cq::{Discarded, Prefetch};
use verbstream_pages::Memory;
use verbstream_udp::socket::{MAX_ARRIVAL_LEN, Reader};

use super::gro::{GroSegments, MAX_SPAN, Scatter};
use super::sockets::BoundSocket;
use crate::recv::{Metadata, Run, SlotPool};
use crate::{Config, Error, ErrorKind, Result};

/// The most arrivals of one read, by when the system call is a small part of their cost.
const MAX_WIDTH: usize = 32;
/// The fewest. Each costs a slot and a header to offer, whether or not it comes.
const MIN_WIDTH: usize = 4;
/// The most slots and overflows of one read.
const MAX_BUFFERS: usize = 2 * (MAX_SPAN + 1);
const FEW_BUFFERS: usize = 2 * MIN_WIDTH;
/// So much of the slots gets its pages at once, since faults in the first burst would lose packets.
/// The rest waits until it is used, so that a large setting cannot exhaust the machine.
const MAX_POPULATED: usize = 256 << 20;

pub(super) struct SocketReader {
    reader: Reader,
    /// The slots of the read under way, `span` for each arrival.
    offered: Vec<usize>,
    /// How many arrivals the next read has room for.
    width: usize,
    pub(super) store: PacketStore,
}

/// Where packets are until they are read.
pub(super) struct PacketStore {
    pub(super) pool: SlotPool,
    slot_size: usize,
    max_len: usize,
    /// [`MAX_ARRIVAL_LEN`] bytes for each arrival of a read. A byte has the same offset in its
    /// overflow as in its arrival.
    overflows: Box<[u8]>,
    /// Arrivals by their overflow, oldest first. They hold no slot, and nothing is read while any wait.
    parked: VecDeque<(usize, GroSegments, Metadata)>,
}

impl SocketReader {
    /// This blocks.
    pub(super) fn new(config: &Config) -> Result<Self> {
        let (slots, slot_size) = (config.udp.slot_count(), config.udp.slot_size);
        // Each slot starts on a cache line.
        let stride = slot_size.next_multiple_of(64);
        let memory = Memory::new(slots.saturating_mul(stride)).map_err(|error| {
            let text = format!(
                "cannot map the slots: {error}; lower `Config::slots` or `Config::slot_size`"
            );
            Error::new(ErrorKind::Io, text)
        })?;
        let store = PacketStore {
            // SAFETY: the mapping is new, and this module writes only taken slots.
            pool: unsafe { SlotPool::new(Arc::new(memory), slots, stride) },
            slot_size,
            max_len: slot_size.min(config.receive_limit()),
            overflows: vec![0; MAX_WIDTH * MAX_ARRIVAL_LEN].into(),
            parked: VecDeque::with_capacity(MAX_WIDTH),
        };
        let (reader, offered) = (Reader::new(MAX_WIDTH), Vec::with_capacity(MAX_BUFFERS));
        Ok(Self { reader, offered, width: MIN_WIDTH, store })
    }

    /// This blocks.
    pub(super) fn populate(&self) {
        let first = self.store.pool.bytes(0);
        let len = (first.len() * self.store.pool.slots()).min(MAX_POPULATED);
        for advice in [Advice::LinuxHugepage, Advice::LinuxPopulateWrite] {
            // SAFETY: neither changes the mapping's contents. A kernel may lack either.
            let _ = unsafe { madvise(first.as_ptr().cast(), len, advice) };
        }
    }

    /// Reads `socket` once, unless no slot is free. Returns how many arrivals came, and whether it
    /// may have more.
    pub(super) fn read(
        &mut self,
        socket: &mut BoundSocket,
        buffer: &mut Prefetch<Run>,
    ) -> io::Result<Option<(usize, bool)>> {
        let Self { reader, offered, store, .. } = self;
        if !store.unpark(buffer) {
            return Ok(None);
        }
        let mut layout = socket.guess.layout;
        let width = self.width.min(buffer.room().max(1)).min(MAX_BUFFERS / (layout.span + 1));
        offered.clear();
        offered.extend(store.pool.take().take(width * layout.span));
        if offered.is_empty() {
            return Ok(None);
        }
        layout.span = layout.span.min(offered.len());
        let width = offered.len() / layout.span;

        let parts = layout.span + 1;
        // Most reads are narrow, and need not fill the long array.
        let buffers: &mut [_] = match width * parts {
            ..=FEW_BUFFERS => &mut empty_buffers::<FEW_BUFFERS>(),
            _ => &mut empty_buffers::<MAX_BUFFERS>(),
        };
        let overflows = store.overflows.chunks_exact_mut(MAX_ARRIVAL_LEN);
        let places = offered.chunks_exact(layout.span).zip(overflows);
        for (buffers, (slots, overflow)) in buffers.chunks_exact_mut(parts).zip(places) {
            for (buffer, &slot) in buffers.iter_mut().zip(slots) {
                // SAFETY: the slot is taken, so nothing else points into it.
                let bytes = unsafe { store.pool.bytes(slot).as_mut() };
                *buffer = IoSliceMut::new(&mut bytes[..layout.piece]);
            }
            let in_slots = (layout.span * layout.piece).min(MAX_ARRIVAL_LEN);
            buffers[layout.span] = IoSliceMut::new(&mut overflow[in_slots..]);
        }
        let arrivals = reader.read(&socket.inner, &mut buffers[..width * parts], parts);

        let count = arrivals.as_ref().map_or(0, ExactSizeIterator::len);
        offered.drain(count * layout.span..).rev().for_each(|slot| store.pool.put_back(slot));
        let longest_lone = layout.piece.min(store.max_len);
        let mut widest = Scatter::one_slot(store.slot_size);
        for (overflow, (arrival, slots)) in arrivals?.zip(offered.chunks(layout.span)).enumerate() {
            socket.took(arrival.len);
            let metadata = Metadata {
                source: arrival.source,
                destination: Some(arrival.destination),
                timestamp: arrival.timestamp,
                ..Metadata::default()
            };
            // Without GRO every arrival is one packet, which is in its slot already.
            if let &[slot] = slots
                && arrival.len == arrival.segment_len
                && arrival.len <= longest_lone
                && !store.has_parked()
            {
                // SAFETY: the slot is taken, and the read that filled it is over.
                unsafe { store.pool.deliver(buffer, slot, 0..arrival.len, metadata) };
                continue;
            }
            let fitting = Scatter::fitting(&arrival, store.slot_size);
            widest = if fitting.span > widest.span { fitting } else { widest };
            store.place(
                buffer,
                (overflow, GroSegments::new(&arrival), metadata),
                slots,
                layout.piece,
            );
        }
        if count > 0 {
            socket.guess.learn(widest);
        }
        self.width = (2 * count).clamp(MIN_WIDTH, MAX_WIDTH);
        Ok(Some((count, count == width)))
    }

    /// Drops what is parked.
    pub(super) fn discard_parked(&mut self, total: &mut Discarded) {
        self.store.parked.drain(..).for_each(|(_, segments, _)| add(total, segments));
    }

    /// Drops what `socket` holds, and under continuing traffic no more than its buffer could.
    pub(super) fn discard(
        &mut self,
        socket: &mut BoundSocket,
        total: &mut Discarded,
    ) -> io::Result<()> {
        let mut buffers = empty_buffers::<MAX_WIDTH>();
        let mut allowance = socket.most_held();
        while allowance > 0 {
            let arrivals = self.reader.read(&socket.inner, &mut buffers, 1)?;
            if arrivals.len() < MAX_WIDTH {
                allowance = 0;
            }
            for arrival in arrivals {
                allowance = allowance.saturating_sub(BoundSocket::least_charge(arrival.len));
                add(total, GroSegments::new(&arrival));
            }
        }
        Ok(())
    }
}

fn empty_buffers<'a, const N: usize>() -> [IoSliceMut<'a>; N] {
    std::array::from_fn(|_| IoSliceMut::new(&mut []))
}

fn add(total: &mut Discarded, segments: GroSegments) {
    total.messages += segments.left as u64;
    total.bytes += (segments.end - segments.at) as u64;
}

impl PacketStore {
    /// Hands back `slots`, each of which was offered for `piece` bytes of the segments.
    #[inline]
    fn place(
        &mut self,
        buffer: &mut Prefetch<Run>,
        (overflow, mut segments, metadata): (usize, GroSegments, Metadata),
        slots: &[usize],
        piece: usize,
    ) {
        buffer.drops().too_long += segments.drop_too_long(self.max_len) as u64;
        for (index, &slot) in slots.iter().enumerate() {
            let start = index * piece;
            let is_next = segments.at == start && self.parked.is_empty();
            let run = segments.next_run(piece).filter(|_| is_next);
            run.inspect(|&run| segments.advance(run));
            let stray = segments.at.max(start)..segments.end.min(start + piece);
            if segments.left > 0 && !stray.is_empty() {
                // SAFETY: the slot is taken, and the read that filled it is over.
                let bytes = unsafe { self.pool.bytes(slot).as_ref() };
                self.overflows[overflow * MAX_ARRIVAL_LEN..][stray.clone()]
                    .copy_from_slice(&bytes[stray.start - start..stray.end - start]);
            }
            match run {
                // SAFETY: as above.
                Some((len, count)) => unsafe {
                    self.pool.deliver_alike(buffer, slot, 0..len, count, metadata.clone());
                },
                None => self.pool.put_back(slot),
            }
        }
        if segments.left > 0 {
            self.parked.push_back((overflow, segments, metadata));
            self.unpark(buffer);
        }
    }

    /// Copies parked packets into free slots. Returns whether none is left.
    #[inline]
    fn unpark(&mut self, buffer: &mut Prefetch<Run>) -> bool {
        while let Some((overflow, segments, metadata)) = self.parked.front_mut() {
            while let Some((len, count)) = segments.next_run(self.slot_size) {
                let Some(slot) = self.pool.take().next() else { return false };
                let packets =
                    &self.overflows[*overflow * MAX_ARRIVAL_LEN + segments.at..][..len * count];
                // SAFETY: the slot is taken, so nothing else points into it.
                unsafe {
                    self.pool.bytes(slot).as_mut()[..packets.len()].copy_from_slice(packets);
                    self.pool.deliver_alike(buffer, slot, 0..len, count, metadata.clone());
                }
                buffer.count_copied(count);
                segments.advance((len, count));
            }
            self.parked.pop_front();
        }
        true
    }

    pub(super) fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }
}
