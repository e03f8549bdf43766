//! The writers' side of a ring.

use std::fmt;
use std::ptr::NonNull;
use std::sync::PoisonError;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::memory::HOT_BLOCKS;
use crate::memory::prefetch_to_write;
use crate::sync::{AtomicU64, Mutex, MutexGuard, Site, at, full_barrier};
use crate::word::{SCRUB_EVERY, State, Word};
use crate::{BLOCK, Claim, MAX_CLAIM_BLOCKS, Memory, QUICK_BLOCKS, Reader};

const CLOSED: u64 = 1 << 63;
/// Set while the free blocks are lent out, under the lock of `pins`.
const FROZEN: u64 = 1 << 62;
/// How far ahead a writer fetches lines. Its next claim waits for its stores, so
/// without this each would wait for a line from the reader's core.
pub(crate) const PREFETCH_BLOCKS: u64 = 32;
/// A longer copy is left to the processor's own prefetching. A guess.
const MAX_PREFETCH_BLOCKS: u64 = 128;

/// A writer whose reader is far behind looks this seldom whether it has caught up.
const CATCH_UP_BLOCKS: u64 = 2048;

/// Why nothing was claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClaimError {
    /// There is no room until the reader returns credit.
    Full,
    /// The context is closed.
    Closed,
    /// The claim is empty, or above [`Context::max_claim`].
    Size,
}

impl fmt::Display for ClaimError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full => "the context is full; wait for credit",
            Self::Closed => "the context is closed",
            Self::Size => "a claim takes from one block to half the context",
        })
    }
}

impl std::error::Error for ClaimError {}

/// Blocks that one writer owns. They never cross the end of the ring.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) start: u64,
    pub(crate) blocks: u64,
    pub(crate) is_hot: bool,
}

/// A ring that any number of threads write to.
#[derive(Debug)]
#[repr(align(128))]
pub struct Context {
    pub(crate) memory: Memory,
    /// The next position to claim, and the `CLOSED` and `FROZEN` bits.
    tail: AtomicU64,
    /// The last known position that claims must stay below; it spares reading the reader's line.
    limit: AtomicU64,
    /// Starts of skipped records that a part still writes to. Only a dropped part adds one.
    pins: Mutex<Vec<u64>>,
    /// The least of `pins`.
    first_pin: AtomicU64,
    /// A quick claim stays inside a group of this many blocks.
    quick_group: u64,
    /// It is closed, and that voided no reservation.
    is_unreserved: AtomicBool,
}

impl Context {
    /// The writers' side of `memory`, whose reader is in another process.
    pub fn new(memory: Memory) -> Self {
        Self {
            tail: AtomicU64::new(0),
            limit: AtomicU64::new(memory.blocks()),
            pins: Mutex::default(),
            first_pin: AtomicU64::new(u64::MAX),
            is_unreserved: AtomicBool::new(false),
            quick_group: (QUICK_BLOCKS as u64).min(memory.blocks() / 2),
            memory,
        }
    }

    /// Both sides of `memory`.
    pub fn with_reader(memory: Memory) -> (Self, Reader) {
        let reader = Reader::new(memory.alias());
        (Self::new(memory), reader)
    }

    /// Both sides of a new ring on the heap.
    ///
    /// # Panics
    ///
    /// Unless `blocks` is a power of two.
    pub fn on_heap(blocks: usize) -> (Self, Reader) {
        Self::with_reader(Memory::on_heap(blocks))
    }

    /// The most blocks in one claim: with its padding, that always fits an empty ring.
    #[inline]
    pub fn max_claim(&self) -> usize {
        (self.memory.blocks() as usize / 2).min(MAX_CLAIM_BLOCKS)
    }

    /// The position after the last claim.
    #[inline]
    pub fn tail(&self) -> u64 {
        self.tail.load(Relaxed) & !(CLOSED | FROZEN)
    }

    /// The blocks that are free now.
    pub fn free(&self) -> usize {
        let tail = self.tail();
        self.refresh_limit().saturating_sub(tail) as usize
    }

    /// The blocks that were claimed, and for which the reader has returned no credit yet.
    pub fn in_use(&self) -> usize {
        let tail = self.tail();
        (tail - self.first_unread(tail)) as usize
    }

    /// Shows `visit` the bytes of the free blocks and of their commit words, in a few parts.
    /// Writers wait meanwhile, so it may set them to zero, as freeing their pages does.
    pub fn with_free_memory(&self, mut visit: impl FnMut(NonNull<[u8]>)) {
        struct Thaw<'a>(&'a AtomicU64);
        impl Drop for Thaw<'_> {
            fn drop(&mut self) {
                // Publishes the zeros to the next claim.
                self.0.fetch_and(!FROZEN, Release);
            }
        }
        let _pins = self.lock_pins();
        // Acquires, from a trim in `finish`, the last use of the blocks given back.
        let (tail, _thaw) = (self.tail.fetch_or(FROZEN, Acquire), Thaw(&self.tail));
        // A voided reservation may still be written to.
        if tail & CLOSED == 0 || self.is_abandoned() {
            let tail = tail & !CLOSED;
            let (limit, wrap) =
                (self.refresh_limit(), tail - self.memory.index(tail) + self.memory.blocks());
            let parts =
                [tail..limit.min(wrap), wrap..limit].into_iter().filter(|part| !part.is_empty());
            parts.flat_map(|part| self.memory.bytes_of(part)).for_each(&mut visit);
            self.memory
                .hot_area()
                .filter(|_| self.memory.fits_hot(tail + HOT_BLOCKS, limit))
                .into_iter()
                .for_each(visit);
        }
    }

    #[cold]
    fn wait_for_thaw(&self) -> u64 {
        drop(self.lock_pins());
        self.tail.load(Relaxed)
    }

    fn lock_pins(&self) -> MutexGuard<'_, Vec<u64>> {
        self.pins.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Claims `blocks`, provided that `keep` more stay free for writers who asked earlier.
    #[inline]
    pub fn claim(&self, blocks: usize, keep: usize) -> Result<Claim<'_>, ClaimError> {
        self.claim_up_to(blocks, blocks, keep)
    }

    /// Claims `blocks` in as few instructions as can be, or gives `None` if that takes any more:
    /// new credit, a second try, or reaching a multiple of [`QUICK_BLOCKS`].
    #[inline(always)]
    pub fn claim_quickly(&self, blocks: usize) -> Option<Claim<'_>> {
        let (start, limit) = self.advance_quickly(blocks as u64)?;
        Some(self.place(start, blocks as u64, limit))
    }

    /// Gives the first of the blocks, and the limit.
    #[inline(always)]
    pub(crate) fn advance_quickly(&self, blocks: u64) -> Option<(u64, u64)> {
        // With either bit set, `end` is above any limit. The orderings are those of `claim_up_to`.
        let start = self.tail.load(Relaxed);
        if blocks.wrapping_sub(1) >= !start & (self.quick_group - 1) {
            return None;
        }
        let (end, limit) = (start + blocks, self.limit.load(Acquire));
        if end > limit {
            return None;
        }
        self.tail.compare_exchange_weak(start, end, Acquire, Relaxed).ok()?;
        Some((start, limit))
    }

    /// Claims as many blocks from `least` to `most` as fit, leaving `keep` free.
    #[inline]
    pub fn claim_up_to(
        &self,
        least: usize,
        most: usize,
        keep: usize,
    ) -> Result<Claim<'_>, ClaimError> {
        if least == 0 || least > self.max_claim() {
            return Err(ClaimError::Size);
        }
        let most = most.clamp(least, self.max_claim()) as u64;
        let (least, keep) = (least as u64, keep as u64);
        let mut tail = self.tail.load(Relaxed);
        loop {
            if tail & CLOSED != 0 {
                return Err(ClaimError::Closed);
            }
            if tail & FROZEN != 0 {
                tail = self.wait_for_thaw();
                continue;
            }
            let before_wrap = self.memory.blocks() - self.memory.index(tail);
            let (padding, most) =
                if least > before_wrap { (before_wrap, most) } else { (0, most.min(before_wrap)) };
            let start = tail + padding;
            // Acquires, from `refresh_limit`, the reader's last use of the blocks below it.
            let mut limit = self.limit.load(Acquire);
            if limit.saturating_sub(keep) < start + most
                || self.may_turn_hot(start, start + most, limit)
            {
                limit = self.refresh_limit();
            }
            let blocks = limit.saturating_sub(keep).saturating_sub(start).min(most);
            if blocks < least {
                return Err(ClaimError::Full);
            }
            // Acquires, from a trim in `finish`, the last use of the blocks given back.
            match self.tail.compare_exchange_weak(tail, start + blocks, Acquire, Relaxed) {
                Ok(_) => {
                    if padding > 0 {
                        self.publish(
                            Span { start: tail, blocks: padding, is_hot: false },
                            State::Skipped,
                            0,
                        );
                    }
                    return Ok(self.place(start, blocks, limit));
                }
                Err(current) => tail = current,
            }
        }
    }

    /// Whether fresh credit might let this claim, and the quick ones after it, be hot. Reading it takes a
    /// line from the reader's core.
    #[inline]
    fn may_turn_hot(&self, start: u64, end: u64, limit: u64) -> bool {
        let was_hot = self.memory.fits_hot(end, limit + HOT_BLOCKS);
        !self.memory.fits_hot(end + QUICK_BLOCKS as u64, limit)
            && (was_hot || start ^ end >= CATCH_UP_BLOCKS)
    }

    #[inline(always)]
    fn place(&self, start: u64, blocks: u64, limit: u64) -> Claim<'_> {
        let is_hot = self.memory.fits_hot(start + blocks, limit);
        // A reader that keeps up may not need the next blocks for long, and has read these lately.
        let ahead = if is_hot { start } else { start + blocks.max(PREFETCH_BLOCKS) };
        if blocks <= MAX_PREFETCH_BLOCKS && ahead + blocks <= limit {
            self.prefetch(Span { start: ahead, blocks, is_hot });
        }
        Claim::new(self, Span { start, blocks, is_hot })
    }

    /// Refuses further claims and voids every [`Reservation`](crate::Reservation), whose blocks
    /// are then never used again. Plain claims may still commit.
    pub fn close(&self) {
        let tail = self.tail.fetch_or(CLOSED, AcqRel);
        if tail & CLOSED != 0 {
            return;
        }
        let tail = tail & !FROZEN;
        // With the barrier in `hold`: either we see its word, or it sees `CLOSED`.
        full_barrier(Site::Close);
        let mut has_voided = false;
        for start in self.first_unread(tail)..tail {
            let word = Word(self.memory.word(start).load(Relaxed));
            if word.state(self.memory.lap(start)) == State::Held {
                has_voided |= self.replace_held(
                    Span { start, blocks: word.blocks(), is_hot: word.is_hot() },
                    State::Skipped,
                );
            }
        }
        // Relaxed: it is true only if nothing is left to publish.
        self.is_unreserved.store(!has_voided, Relaxed);
        // Publishes nothing: each record has its own commit.
        self.memory.end().store(tail + 1, Relaxed);
    }

    /// Whether [`close`](Self::close) was called.
    pub fn is_closed(&self) -> bool {
        self.tail.load(Relaxed) & CLOSED != 0
    }

    /// Whether the context is closed, and no [`Reservation`](crate::Reservation) or part of one can
    /// still reach its memory.
    pub fn is_abandoned(&self) -> bool {
        // Acquires, from `edit_pins`, the last writes of a part.
        self.is_unreserved.load(Relaxed) && self.first_pin.load(Acquire) == u64::MAX
    }

    /// Whether the context is closed, and every claim committed or given up.
    pub fn is_settled(&self) -> bool {
        let tail = self.tail();
        let mut position = self.first_unread(tail);
        while position < tail {
            // Acquires each commit, so that what the caller does next comes after them all.
            let word = Word(self.memory.word(position).load(Acquire));
            if !matches!(word.state(self.memory.lap(position)), State::Committed | State::Skipped) {
                return false;
            }
            position += word.blocks().max(1);
        }
        self.memory.end().load(Relaxed) == tail + 1
    }

    /// Whether a [`Reservation`](crate::Reservation), or a part of one, keeps blocks from being
    /// used again. It takes a look at each unread block.
    pub fn has_reservation(&self) -> bool {
        // Relaxed: no block is touched on the strength of the answer.
        let is_held = |start| {
            Word(self.memory.word(start).load(Relaxed)).state(self.memory.lap(start)) == State::Held
        };
        let tail = self.tail();
        (self.first_unread(tail)..tail).any(is_held) || self.first_pin.load(Relaxed) != u64::MAX
    }

    /// Whether the reader has returned credit for everything below `position`.
    pub fn is_released(&self, position: u64) -> bool {
        // Acquires from `Reader::release`, like `refresh_limit`.
        self.memory.released().load(Acquire) >= position
    }

    fn first_unread(&self, tail: u64) -> u64 {
        self.memory.released().load(Relaxed).clamp(tail.saturating_sub(self.memory.blocks()), tail)
    }

    #[cold]
    fn refresh_limit(&self) -> u64 {
        // Acquires, from `Reader::release`, its last use of the blocks below.
        let released = self.memory.released().load(at(Site::ReadCredit, Acquire));
        // Acquires, from `edit_pins`, the last writes of a part. The reader may be another
        // process, so it is not believed beyond what was claimed.
        let reusable = released.min(self.first_pin.load(Acquire)).min(self.tail());
        let limit = reusable + self.memory.blocks();
        // Passes both on to other writers. Losing a race leaves a lower limit, which is safe.
        self.limit.store(limit, Release);
        limit
    }

    #[inline(never)]
    fn prefetch(&self, Span { start, blocks, is_hot }: Span) {
        // Past the wrap this fetches lines of no use, which does no harm.
        let mut block = self.memory.block(start, is_hot).as_ptr();
        for _ in 0..blocks.div_ceil(4) {
            prefetch_to_write::<0>(block);
            prefetch_to_write::<BLOCK>(block);
            prefetch_to_write::<{ 2 * BLOCK }>(block);
            prefetch_to_write::<{ 3 * BLOCK }>(block);
            block = block.wrapping_add(4 * BLOCK);
        }
        prefetch_to_write::<0>(std::ptr::from_ref(self.memory.word(start)).cast());
    }

    /// Commits the first `used` blocks of `span`, and gives back or skips the rest.
    #[inline(always)]
    pub(crate) fn finish(&self, span: Span, used: u64, tag: u64) {
        if used < span.blocks {
            self.give_back(Span { start: span.start + used, blocks: span.blocks - used, ..span });
        }
        if used > 0 {
            self.publish(Span { blocks: used, ..span }, State::Committed, tag);
        }
    }

    fn give_back(&self, rest: Span) {
        // Publishes our use of these blocks to the writer that claims them next.
        let trim = at(Site::Trim, Release);
        if self.tail.compare_exchange(rest.start + rest.blocks, rest.start, trim, Relaxed).is_err()
        {
            self.publish(rest, State::Skipped, 0);
        }
    }

    #[inline(never)]
    fn scrub(&self, span: Span) {
        self.memory.words_from(span.start, span.blocks)[1..]
            .iter()
            .for_each(|word| word.store(0, Relaxed));
    }

    #[inline(always)]
    fn publish(&self, span: Span, state: State, tag: u64) {
        let lap = self.memory.lap(span.start);
        if span.blocks > 1 && lap.is_multiple_of(SCRUB_EVERY) {
            self.scrub(span);
        }
        // Publishes the blocks and the cleared words to the load in `Reader::record_at`.
        let word = Word::new(lap, state, span.blocks, tag).placed(span.is_hot);
        self.memory.word(span.start).store(word.0, at(Site::Commit, Release));
    }

    /// Marks `span` so that `close` can void it. Returns `false` if `close` came first.
    pub(crate) fn hold(&self, span: Span) -> bool {
        self.publish(span, State::Held, 0);
        // See `close`.
        full_barrier(Site::Hold);
        !self.is_closed()
    }

    /// Returns `false` if somebody else replaced the mark first.
    pub(crate) fn replace_held(&self, span: Span, state: State) -> bool {
        let word = |state| {
            Word::new(self.memory.lap(span.start), state, span.blocks, 0).placed(span.is_hot).0
        };
        // Publishes a pin to the reader, and through its credit to `refresh_limit`.
        let swap = self.memory.word(span.start).compare_exchange(
            word(State::Held),
            word(state),
            Release,
            Relaxed,
        );
        swap.is_ok()
    }

    pub(crate) fn edit_pins(&self, edit: impl FnOnce(&mut Vec<u64>)) {
        let mut pins = self.lock_pins();
        edit(&mut pins);
        // Publishes the writes of the part that is unpinned; see `refresh_limit`.
        self.first_pin.store(pins.iter().copied().min().unwrap_or(u64::MAX), Release);
    }
}
