//! The reader's side of a ring. It believes nothing that it finds there.

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::memory::prefetch;
use crate::sync::{Site, at};
use crate::word::{State, Word};
use crate::{BLOCK, Memory};

/// A commit word names blocks that no writer could have claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

impl fmt::Display for Corrupt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a commit word names blocks outside the ring or its credit")
    }
}

impl std::error::Error for Corrupt {}

/// A claim that its writer has finished with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// The position of its first block.
    pub start: u64,
    /// The position after its last block.
    pub end: u64,
    /// What it was committed with, or `None` if it is to be skipped, unread.
    pub tag: Option<u64>,
    /// Its blocks: inside the ring, and left alone by writers until they are released.
    pub bytes: NonNull<[u8]>,
    /// What the reader goes by, since the public fields can be changed.
    found: Found,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Found {
    reader: u64,
    start: u64,
    word: Word,
}

/// The one reader of a context.
#[derive(Debug)]
pub struct Reader {
    /// Tells its records from all others. An address would not, since a record can outlive its ring.
    id: u64,
    memory: Memory,
    position: u64,
    /// Whether the record before `position` was in the hot area.
    is_hot: bool,
    released: u64,
    /// Where a salvage first passed an open claim, whose writer might live after all.
    release_limit: u64,
}

impl Reader {
    /// The reader's side of `memory`, whose writers are in another process.
    pub fn new(memory: Memory) -> Self {
        // Relaxed: the ids only have to differ.
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self { id, memory, position: 0, is_hot: false, released: 0, release_limit: u64::MAX }
    }

    /// The position of the next record.
    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The position up to which credit was returned.
    #[inline]
    pub fn released(&self) -> u64 {
        self.released
    }

    /// The offset of `position` from the first block, in bytes.
    pub fn offset(&self, position: u64) -> usize {
        self.memory.index(position) as usize * BLOCK
    }

    /// The next record, if it is finished.
    #[inline(always)]
    pub fn peek(&self) -> Result<Option<Record>, Corrupt> {
        self.record_at(self.position)
    }

    /// Starts fetching the next record's first block, so that it comes together with its commit word.
    #[inline]
    pub fn prefetch(&self) {
        prefetch(self.memory.block(self.position, self.is_hot).as_ptr());
    }

    /// Returns as soon as the next record may be finished, or after `loads` looks at its word.
    #[inline]
    pub fn watch(&self, loads: u32) {
        let (word, lap) = (self.memory.word(self.position), self.memory.lap(self.position));
        for _ in 0..loads {
            // Only a hint, so it acquires nothing.
            if Word(word.load(Relaxed)).state(lap) != State::Empty {
                // Not before: fetching the block early takes it from under the writer.
                return self.prefetch();
            }
            std::hint::spin_loop();
        }
    }

    /// Moves past `record`, which must be the one that [`peek`](Self::peek) gave. Any other is
    /// ignored.
    #[inline]
    pub fn advance(&mut self, record: &Record) {
        let Found { reader, start, word } = record.found;
        if start == self.position && reader == self.id {
            (self.position, self.is_hot) = (start + word.blocks(), word.is_hot());
        }
    }

    /// After [`advance`](Self::advance), moves past up to `most` more records that are committed
    /// just as `record` was and follow it in memory. Returns how many.
    #[inline]
    pub fn advance_alike(&mut self, record: &Record, most: usize) -> usize {
        let Found { reader, start, word } = record.found;
        let blocks = word.blocks();
        if start + blocks != self.position || reader != self.id {
            return 0;
        }
        let lap_end = self.memory.wrap_after(start, word.is_hot());
        let stop = lap_end.min(self.released + self.memory.blocks());
        let words = self.memory.words_from(self.position, stop.saturating_sub(self.position));
        // Acquires each record's blocks from `Context::publish`.
        let records = words.chunks_exact(blocks as usize).take(most);
        let count = records.take_while(|words| words[0].load(Acquire) == word.0).count();
        self.position += count as u64 * blocks;
        count
    }

    /// Passes committed records for as long as they lie `within` these positions, end to end, and
    /// `take` accepts them. It gets each one's tag, and its bytes counted from the first position.
    #[inline]
    pub fn advance_while(
        &mut self,
        within: Range<u64>,
        mut take: impl FnMut(u64, Range<usize>) -> bool,
    ) {
        let from = within.start;
        let lap_end = self.memory.wrap_after(from, self.is_hot);
        let stop = lap_end.min(self.released + self.memory.blocks()).min(within.end);
        if !(from..stop).contains(&self.position) {
            return;
        }
        let (words, lap) = (self.memory.words_from(from, stop - from), self.memory.lap(from));
        let mut at = (self.position - from) as usize;
        while let Some(word) = words.get(at) {
            // Acquires each record's blocks from `Context::publish`.
            let word = Word(word.load(Acquire));
            let blocks = word.blocks() as usize;
            let is_sound = word.is_committed(lap)
                && word.is_hot() == self.is_hot
                && blocks.wrapping_sub(1) < words.len() - at;
            if !is_sound || !take(word.tag(), at * BLOCK..(at + blocks) * BLOCK) {
                break;
            }
            at += blocks;
        }
        self.position = from + at as u64;
    }

    /// Whether nothing is committed, skipped or held behind `record`.
    #[inline]
    pub fn is_last(&self, record: &Record) -> bool {
        // Relaxed: no block is read on the strength of the answer.
        let word = Word(self.memory.word(record.end).load(Relaxed));
        word.state(self.memory.lap(record.end)) == State::Empty
    }

    /// Moves past unfinished claims to the next committed record, once its writers are dead.
    /// Returns whether there is one. No credit is ever returned past them.
    pub fn salvage(&mut self) -> bool {
        let next = self.committed().next();
        if let Some(record) = next {
            self.release_limit = self.release_limit.min(self.position);
            self.position = record.start;
        }
        next.is_some()
    }

    /// The position after the last committed record, even one behind an unfinished claim.
    pub fn committed_end(&self) -> u64 {
        self.committed().last().map_or(self.position, |record| record.end)
    }

    /// Whether the context is closed and every record was passed.
    pub fn is_finished(&self) -> bool {
        self.memory.end().load(Relaxed) == self.position + 1
    }

    /// Returns credit for the blocks below `position`, which must no longer be in use.
    #[inline]
    pub fn release(&mut self, position: u64) {
        self.released = position.min(self.position).min(self.release_limit).max(self.released);
        // Publishes our reads of those blocks to the load in `Context::refresh_limit`.
        self.memory.released().store(self.released, at(Site::ReturnCredit, Release));
    }

    fn committed(&self) -> impl Iterator<Item = Record> {
        let mut position = self.position;
        std::iter::from_fn(move || {
            while position < self.released + self.memory.blocks() {
                let record = self.record_at(position).ok()?;
                position = record.map_or(position + 1, |record| record.end);
                if record.is_some_and(|record| record.tag.is_some()) {
                    return record;
                }
            }
            None
        })
    }

    #[inline(always)]
    fn record_at(&self, start: u64) -> Result<Option<Record>, Corrupt> {
        // Acquires the record's blocks from `Context::publish`.
        let word = Word(self.memory.word(start).load(at(Site::ReadCommit, Acquire)));
        let tag = match word.state(self.memory.lap(start)) {
            State::Empty | State::Held => return Ok(None),
            State::Committed => Some(word.tag()),
            State::Skipped => None,
        };
        let (blocks, capacity) = (word.blocks(), self.memory.blocks());
        let end = start + blocks;
        if blocks == 0
            || self.memory.index(start) + blocks > capacity
            || end > self.released + capacity
            || (word.is_hot() && !self.memory.fits_hot(blocks, capacity))
        {
            return Err(Corrupt);
        }
        if tag.is_some() {
            self.memory.probe(start);
        }
        let bytes = NonNull::slice_from_raw_parts(
            self.memory.block(start, word.is_hot()),
            blocks as usize * BLOCK,
        );
        Ok(Some(Record { start, end, tag, bytes, found: Found { reader: self.id, start, word } }))
    }
}
