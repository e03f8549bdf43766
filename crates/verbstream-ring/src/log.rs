//! A log with one writer and any number of readers, none of which can write to it.
//!
//! An entry only names bytes that lie elsewhere. It takes as many positions as it costs. Each reader
//! says in a cursor of its own which positions it holds. The writer raises the floor, and then looks at
//! the cursors; a reader claims, and then looks at the floor. So either the reader finds that it is
//! too late, or the writer finds that it must keep those bytes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicU64, Site, at, full_barrier};

/// Words that another process may share. All zeros are an empty log, or a new cursor.
pub type Words = Arc<dyn AsRef<[AtomicU64]> + Send + Sync>;

/// The words of one writer are this far from another's, since some processors fetch lines in pairs.
const APART: usize = if cfg!(verbstream_loom) { 2 } else { 16 };
const HEAD: usize = 0;
const FLOOR: usize = APART;
const FIRST_SLOT: usize = 2 * APART;
const SLOT_WORDS: usize = 4;

const HELD_FROM: usize = 0;
const READ_TO: usize = 1;
const STOP: usize = APART;

/// What the log says of some messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    /// The number of the first.
    pub sequence: u64,
    /// Where their bytes are.
    pub offset: u64,
    /// How many bytes.
    pub len: u32,
    /// How to read them.
    pub tag: u64,
    /// Its positions: from 1 to half of the slots.
    pub cost: u32,
}

/// The words of a log of `slots`, which is a power of two.
pub const fn log_words(slots: usize) -> usize {
    FIRST_SLOT + slots * SLOT_WORDS
}

fn slot(words: &[AtomicU64], slots: u64, position: u64) -> &[AtomicU64] {
    &words[FIRST_SLOT + (position & (slots - 1)) as usize * SLOT_WORDS..][..SLOT_WORDS]
}

/// What one reader holds, and where it must stop.
#[derive(Clone)]
pub struct Cursor(pub Words);

impl Cursor {
    /// The words of one.
    pub const WORDS: usize = STOP + 1;

    fn word(&self, index: usize) -> &AtomicU64 {
        &(*self.0).as_ref()[index]
    }

    /// For the writer, before the reader has it.
    pub fn start_at(&self, position: u64) {
        self.word(HELD_FROM).store(position, Relaxed);
    }

    /// The positions that the reader may be using. It needs none below them, and has claimed none above.
    pub fn held(&self) -> Range<u64> {
        // Acquires the start that went with this claim.
        let end = self.word(READ_TO).load(Acquire);
        // Acquires, from `LogReader::release`, its last use of what lies below.
        self.word(HELD_FROM).load(at(Site::ReadHeld, Acquire))..end
    }

    /// Has the reader take nothing from the head of `log` on, unless it was stopped before.
    pub fn stop_at_head(&self, log: &Words) {
        // Relaxed: the news of the end follows, and orders it.
        let _ = self.word(STOP).compare_exchange(
            0,
            (**log).as_ref()[HEAD].load(Relaxed) + 1,
            Relaxed,
            Relaxed,
        );
    }

    /// Where the reader must stop, if anywhere.
    pub fn stop(&self) -> Option<u64> {
        self.word(STOP).load(Relaxed).checked_sub(1)
    }
}

/// The writer's side.
pub struct LogWriter {
    words: Words,
    slots: u64,
    head: u64,
    floor: u64,
}

impl LogWriter {
    /// `words` are zeros, and at least [`log_words`].
    pub fn new(words: Words, slots: usize) -> Self {
        Self { words, slots: slots as u64, head: 0, floor: 0 }
    }

    /// The position after the last entry.
    #[inline]
    pub fn head(&self) -> u64 {
        self.head
    }

    /// The positions from the floor to the head.
    #[inline]
    #[allow(clippy::len_without_is_empty, reason = "nobody asks")]
    pub fn len(&self) -> u64 {
        self.head - self.floor
    }

    /// Adds an entry. With its cost, the [length](Self::len) must not pass the slots.
    #[inline]
    pub fn append(&mut self, entry: Entry) {
        let words = (*self.words).as_ref();
        let values = [
            entry.sequence,
            entry.offset,
            entry.tag,
            u64::from(entry.len) << 32 | u64::from(entry.cost),
        ];
        slot(words, self.slots, self.head)
            .iter()
            .zip(values)
            .for_each(|(word, value)| word.store(value, Relaxed));
        self.head += u64::from(entry.cost);
        // Publishes the entry and its bytes to `LogReader::readable`.
        words[HEAD].store(self.head, at(Site::Append, Release));
    }

    /// Lets no reader claim below `floor`, where an entry starts. After this, the bytes of those entries are free
    /// unless a cursor [holds](Cursor::held) them.
    pub fn raise_floor(&mut self, floor: u64) {
        self.floor = floor;
        (*self.words).as_ref()[FLOOR].store(floor, Relaxed);
        full_barrier(Site::RaiseFloor);
    }
}

/// Why a reader can go no further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogError {
    /// The floor has passed it, and it may not skip, or has nothing left to skip to.
    Overtaken,
    /// An entry has an impossible cost.
    Corrupt,
}

/// A reader's side.
pub struct LogReader {
    words: Words,
    cursor: Cursor,
    slots: u64,
    may_skip: bool,
    position: u64,
    released: u64,
}

impl LogReader {
    /// A reader from where `cursor` [starts](Cursor::start_at).
    pub fn new(words: Words, slots: usize, cursor: Cursor, may_skip: bool) -> Self {
        // No honest log gets so far, and sums of positions then cannot overflow.
        let position = cursor.held().start.min(u64::MAX / 2);
        Self { words, cursor, slots: slots as u64, may_skip, position, released: position }
    }

    /// The position of the next entry.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// How many positions it holds.
    pub fn held(&self) -> u64 {
        self.position - self.released
    }

    fn readable(&self) -> u64 {
        // Acquires entries and their bytes from `LogWriter::append`.
        let head = (*self.words).as_ref()[HEAD].load(at(Site::ReadHead, Acquire));
        head.min(self.cursor.stop().unwrap_or(u64::MAX / 2)).min(u64::MAX / 2)
    }

    /// Whether there are entries that it has not taken.
    pub fn has_unread(&self) -> bool {
        self.position < self.readable()
    }

    /// Claims up to `most` entries, which end at the new position. It takes none while it holds a lap, or if
    /// it has just skipped to the floor.
    pub fn take(&mut self, entries: &mut Vec<Entry>, most: usize) -> Result<(), LogError> {
        let (words, stop) =
            ((*self.words).as_ref(), self.readable().min(self.released + self.slots));
        let mut end = self.position;
        entries.clear();
        while end < stop && entries.len() < most {
            // The writer may be lapping us, so these count only if the floor says so afterwards.
            let slot = slot(words, self.slots, end);
            let [sequence, offset, tag, sizes] =
                std::array::from_fn(|index| slot[index].load(Relaxed));
            entries.push(Entry {
                sequence,
                offset,
                tag,
                len: (sizes >> 32) as u32,
                cost: sizes as u32,
            });
            end += u64::from(sizes as u32).clamp(1, self.slots / 2);
        }
        if entries.is_empty() {
            return Ok(());
        }
        // Publishes the start that goes with it to `Cursor::held`.
        self.cursor.word(READ_TO).store(end, Release);
        full_barrier(Site::Claim);
        let floor = words[FLOOR].load(Relaxed).min(u64::MAX / 2);
        if floor <= self.position {
            let is_sound = entries.iter().map(|entry| u64::from(entry.cost)).sum::<u64>()
                == end - self.position;
            self.position = end;
            return if is_sound { Ok(()) } else { Err(LogError::Corrupt) };
        }
        entries.clear();
        // No later entry would tell it how many it has missed.
        if !self.may_skip || self.cursor.stop().is_some_and(|stop| stop <= floor) {
            return Err(LogError::Overtaken);
        }
        if std::mem::replace(&mut self.position, floor) == self.released {
            self.release(floor);
        }
        Ok(())
    }

    /// Lets go of the entries below `position`.
    pub fn release(&mut self, position: u64) {
        self.released = position.clamp(self.released, self.position);
        // Publishes our reads of their bytes to `Cursor::held`.
        self.cursor.word(HELD_FROM).store(self.released, at(Site::LetGo, Release));
    }
}

macro_rules! opaque_debug {
    ($($name:ident),+) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}
opaque_debug!(Cursor, LogWriter, LogReader);
