//! The commit word of a block: `lap:4 state:2 hot:1 blocks:15 tag:42`, from the top bit down.
//!
//! The words have an array of their own, so a payload can never be read as one.

use crate::TAG_BITS;

const STATE_SHIFT: u32 = 58;
const HOT_SHIFT: u32 = 57;
const LAP_SHIFT: u32 = 60;
const LAP_MASK: u64 = 0xf;

/// On one lap in this many, writers clear the words inside their claims. No stale word then lives
/// the 16 laps that would make it look current.
pub(crate) const SCRUB_EVERY: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Empty = 0,
    Committed = 1,
    Skipped = 2,
    /// Claimed for a long time; closing the context turns it into `Skipped`.
    Held = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Word(pub(crate) u64);

impl Word {
    #[inline]
    pub(crate) fn new(lap: u64, state: State, blocks: u64, tag: u64) -> Self {
        let tag = tag & ((1 << TAG_BITS) - 1);
        Self(
            (lap & LAP_MASK) << LAP_SHIFT
                | (state as u64) << STATE_SHIFT
                | blocks << TAG_BITS
                | tag,
        )
    }

    /// The same for a record that may lie in the hot area.
    #[inline]
    pub(crate) fn placed(self, is_hot: bool) -> Self {
        Self(self.0 | u64::from(is_hot) << HOT_SHIFT)
    }

    #[inline]
    pub(crate) fn is_hot(self) -> bool {
        self.0 >> HOT_SHIFT & 1 != 0
    }

    /// A word of any other lap is empty.
    #[inline]
    pub(crate) fn state(self, lap: u64) -> State {
        match (self.0 ^ lap << LAP_SHIFT) >> STATE_SHIFT {
            1 => State::Committed,
            2 => State::Skipped,
            3 => State::Held,
            _ => State::Empty,
        }
    }

    #[inline]
    pub(crate) fn is_committed(self, lap: u64) -> bool {
        self.0 >> STATE_SHIFT == Self::new(lap, State::Committed, 0, 0).0 >> STATE_SHIFT
    }

    #[inline]
    pub(crate) fn blocks(self) -> u64 {
        self.0 >> TAG_BITS & 0x7fff
    }

    #[inline]
    pub(crate) fn tag(self) -> u64 {
        self.0 & ((1 << TAG_BITS) - 1)
    }
}
