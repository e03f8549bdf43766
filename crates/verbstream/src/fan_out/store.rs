//! A feed's memory: the log, the pool of loans and the arena, and when each byte may be used again.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use slab::Slab;
use verbstream_pages::Memory;
use verbstream_proto::LOAN_TAG;
use verbstream_ring::{BLOCK, Entry, LogWriter, Words, log_words};

use super::arena::{Arena, Block, CHUNK_LEN};
use super::follower::words;
use super::seats::{Hold, Seat};
use crate::memory_file::read_only_file;
use crate::{Config, Error, Lag, Result};

/// The most addresses for what stopped subscribers keep. A page is taken only when it is used.
const MAX_SPARE_LEN: usize = 4 << 30;
/// The window is used again in parts of at most this share.
const HOLDS_PER_WINDOW: u64 = 8;

/// What never changes.
pub(super) struct Layout {
    pub(super) memory: Arc<Memory>,
    /// Unless subscribers cannot map it.
    pub(super) file: Option<OwnedFd>,
    pub(super) log: Words,
    /// Two for each block of the window, so that a flush or a close need not wait for a subscriber's program.
    pub(super) slots: usize,
    pub(super) pool: Range<usize>,
}

impl Layout {
    pub(super) fn new(config: &Config, max_peers: usize) -> Result<Self> {
        let window = config.window_bytes().next_power_of_two().max(CHUNK_LEN);
        let slots = 2 * window / BLOCK;
        let start = (log_words(slots) * size_of::<u64>()).next_multiple_of(CHUNK_LEN);
        let pool = start..start + config.loan_pool / CHUNK_LEN * CHUNK_LEN;
        // A few blocks of every length.
        let len = pool.end
            + 16 * window
            + 12 * config.max_message_size.next_power_of_two().max(CHUNK_LEN);
        let spare =
            MAX_SPARE_LEN.min(max_peers.saturating_mul(4 * window + config.max_message_size));
        let (file, memory) = match read_only_file(len + spare) {
            Ok((file, memory)) => (Some(file), Arc::new(memory)),
            Err(error) => {
                tracing::info!(%error, "each subscriber over shared memory gets a copy of the feed");
                (None, Arc::new(Memory::new(len).map_err(Error::mapping)?))
            }
        };
        Ok(Self { log: words(memory.clone(), log_words(slots)), memory, file, slots, pool })
    }
}

pub(super) struct Store {
    pub(super) log: LogWriter,
    /// The number of the next message.
    pub(super) sequence: u64,
    pub(super) seats: Slab<Seat>,
    /// The log may take a second window.
    pub(super) is_urgent: bool,
    memory: Arc<Memory>,
    /// In positions.
    window: u64,
    pool: Range<usize>,
    may_skip: bool,
    /// From the floor to the head.
    holds: VecDeque<Hold>,
    arena: Arena,
    /// The block that small records go to, and the bytes of it that they have taken.
    chunk: Option<(Block, usize)>,
}

impl Store {
    pub(super) fn new(Layout { memory, log, slots, pool, .. }: &Layout, lag: Lag) -> Self {
        Self {
            log: LogWriter::new(log.clone(), *slots),
            sequence: 0,
            seats: Slab::new(),
            memory: memory.clone(),
            is_urgent: false,
            window: *slots as u64 / 2,
            pool: pool.clone(),
            may_skip: lag == Lag::Skip,
            holds: VecDeque::new(),
            arena: Arena::new(pool.end..memory.len()),
            chunk: None,
        }
    }

    /// Adds a record that has so many `messages`. `None` if there is no room.
    #[inline]
    pub(super) fn push_record(&mut self, tag: u64, body: &[u8], messages: usize) -> Option<()> {
        let cost = body.len().div_ceil(BLOCK).max(1);
        self.make_room(cost as u32)?;
        if self.chunk.as_ref().is_none_or(|(_, used)| used + cost * BLOCK > CHUNK_LEN) {
            self.chunk = None;
            self.chunk = Some((self.take_block(CHUNK_LEN)?, 0));
        }
        let (chunk, used) = self.chunk.as_mut()?;
        let (offset, head) =
            (**chunk + std::mem::replace(used, *used + cost * BLOCK), self.log.head());
        let joins = |hold: &&mut Hold| {
            std::ptr::addr_eq(Arc::as_ptr(&hold.memory), Arc::as_ptr(chunk))
                && head - hold.positions.start < self.window / HOLDS_PER_WINDOW
        };
        match self.holds.back_mut().filter(joins) {
            Some(hold) => hold.positions.end += cost as u64,
            None => self
                .holds
                .push_back(Hold { positions: head..head + cost as u64, memory: chunk.clone() }),
        }
        // SAFETY: no entry names this part of the chunk yet.
        unsafe { self.write(offset, body) };
        self.append(
            Entry {
                sequence: self.sequence,
                offset: offset as u64,
                len: body.len() as u32,
                tag,
                cost: cost as u32,
            },
            messages,
        );
        Some(())
    }

    /// Makes room for one large message, and gives its cost. A window holds at least two, and at most half the pool.
    pub(super) fn room_for_large(&mut self, len: usize) -> Option<u32> {
        let of_pool =
            (2 * len as u64 * self.window).checked_div(self.pool.len() as u64).unwrap_or(0);
        let cost = (len.div_ceil(BLOCK) as u64)
            .min(self.window / 4)
            .max(of_pool)
            .clamp(1, self.window / 2) as u32;
        // At once, so that the next one finds warm pages.
        self.retire(0);
        self.make_room(cost).map(|()| cost)
    }

    /// Adds the message at `place`, which `memory` keeps, and for which there [is room](Self::room_for_large).
    pub(super) fn push_large(
        &mut self,
        place: Range<usize>,
        memory: Arc<dyn Any + Send + Sync>,
        cost: u32,
    ) {
        self.holds.push_back(Hold {
            positions: self.log.head()..self.log.head() + u64::from(cost),
            memory,
        });
        self.append(
            Entry {
                sequence: self.sequence,
                offset: place.start as u64,
                len: place.len() as u32,
                tag: LOAN_TAG,
                cost,
            },
            1,
        );
    }

    pub(super) fn pool_start(&self) -> usize {
        self.pool.start
    }

    #[inline]
    fn append(&mut self, entry: Entry, messages: usize) {
        self.log.append(entry);
        self.sequence += messages as u64;
    }

    /// # Safety
    ///
    /// The range is in a block of the caller's, and no entry names it.
    #[inline]
    pub(super) unsafe fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the caller's promise, and blocks lie inside the memory.
        unsafe {
            self.memory.at(offset).as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
    }

    pub(super) fn take_block(&mut self, len: usize) -> Option<Block> {
        self.arena.take(len).or_else(|| {
            self.retire(u64::MAX);
            self.arena.take(len)
        })
    }

    #[inline]
    fn make_room(&mut self, cost: u32) -> Option<()> {
        let cost = u64::from(cost);
        if self.log.len() + cost > self.window {
            // A quarter more than is needed, so that the cursors are seldom looked at.
            self.retire(self.log.head() + cost + self.window / 4 - self.window);
        }
        (self.log.len() + cost <= self.window << u32::from(self.is_urgent)).then_some(())
    }

    /// Whether the floor cannot rise until that subscriber reads.
    pub(super) fn waits_for(&self, seat: &Seat) -> bool {
        !self.may_skip
            && self
                .holds
                .front()
                .zip(seat.needs_from())
                .is_some_and(|(hold, from)| from < hold.positions.end)
    }

    /// The positions of the log, and the key of the last subscriber that it waits for. All must move, so it is enough
    /// to hear from one.
    pub(super) fn awaited(&self) -> (Range<u64>, Option<usize>) {
        let slowest = self.seats.iter().rev().find(|(_, seat)| self.waits_for(seat));
        (self.log.head() - self.log.len()..self.log.head(), slowest.map(|(key, _)| key))
    }

    /// Raises the floor past what all have read, and if subscribers may skip, past what starts below `wanted`.
    #[inline(never)]
    fn retire(&mut self, wanted: u64) {
        let read =
            self.seats.iter().filter_map(|(_, seat)| seat.needs_from()).min().unwrap_or(u64::MAX);
        let is_over = |Hold { positions, .. }: &&Hold| {
            positions.end <= read || (self.may_skip && positions.start < wanted)
        };
        let count = self.holds.iter().take_while(is_over).count();
        if let Some(last) = self.holds.range(..count).next_back() {
            self.log.raise_floor(last.positions.end);
        }
        self.seats
            .iter_mut()
            .for_each(|(_, seat)| seat.pin(self.holds.range(..count), 2 * self.window));
        self.holds.drain(..count);
    }
}
