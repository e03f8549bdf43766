//! The bytes of one fragmented packet, and the order in which they came.

use std::ops::Range;
use std::time::Duration;

use crate::frame::{Fragment, UDP};

/// Fragments start at multiples of this.
const UNIT: usize = 8;

/// The latest pieces, which came one after another and lie side by side. A sender emits a packet's
/// pieces that way, upwards or downwards, so they are of one packet even if the others are not.
#[derive(Clone, Default)]
pub(super) struct Streak {
    bytes: Range<usize>,
    has_last: bool,
    has_risen: bool,
    pub(super) pieces: u64,
    /// The position of the piece that began it.
    pub(super) began_at: usize,
    /// How long after the piece before it that one came.
    pub(super) pause_before: Duration,
}

impl Streak {
    /// Whether `fragment` is the piece that its sender would emit next.
    pub(super) fn leads_to(&self, fragment: &Fragment<'_>) -> bool {
        let bytes = span(fragment).0;
        !self.bytes.is_empty()
            && ((bytes.start == self.bytes.end
                && !self.has_last
                && self.began_at == self.bytes.start)
                || (bytes.end == self.bytes.start && !fragment.last && !self.has_risen))
    }
}

#[derive(Default)]
pub(super) struct Partial {
    pub(super) bytes: Vec<u8>,
    /// For each unit of `bytes`, whether it has come.
    present: Vec<bool>,
    present_units: usize,
    /// The last piece has come, so `bytes` has its full length.
    is_sized: bool,
    /// As the piece at position 0 gives it.
    pub(super) protocol: Option<u8>,
    /// Those that brought something new.
    pub(super) pieces: u64,
    /// Some piece left a hole below itself.
    pub(super) is_out_of_order: bool,
    /// The position of the piece that came first.
    pub(super) began_at: usize,
    pub(super) streak: Streak,
}

fn span(fragment: &Fragment<'_>) -> (Range<usize>, Range<usize>) {
    let (start, end) = (fragment.position, fragment.position + fragment.data.len());
    (start..end, start / UNIT..end.div_ceil(UNIT))
}

impl Partial {
    /// Whether `fragment` agrees with the length, and with every byte that has come.
    pub(super) fn agrees_with(&self, fragment: &Fragment<'_>) -> bool {
        let (bytes, units) = span(fragment);
        let present = self.present.iter().skip(units.start);
        let ours = self.bytes.get(bytes.start..).unwrap_or_default().chunks(UNIT);
        let mut pairs = present.zip(ours.zip(fragment.data.chunks(UNIT)));
        self.has_place_for(fragment) && pairs.all(|(&present, (ours, new))| !present || ours == new)
    }

    /// Whether `fragment` repeats a part of the packet that was last whole here.
    pub(super) fn had(&self, fragment: &Fragment<'_>) -> bool {
        self.has_place_for(fragment) && self.bytes.get(span(fragment).0) == Some(fragment.data)
    }

    fn has_place_for(&self, fragment: &Fragment<'_>) -> bool {
        let end = span(fragment).0.end;
        match (fragment.last, self.is_sized) {
            (true, true) => end == self.bytes.len(),
            (true, false) => end >= self.bytes.len(),
            (false, is_sized) => !is_sized || end <= self.bytes.len(),
        }
    }

    /// Adds a fragment that agrees, and came after `pause`.
    pub(super) fn insert(&mut self, fragment: &Fragment<'_>, pause: Duration) {
        let (bytes, units) = span(fragment);
        if bytes.end > self.bytes.len() {
            // Doubling could pass the 64 KiB that the stated bound counts on.
            self.bytes.reserve_exact(bytes.end.next_power_of_two() - self.bytes.len());
            self.bytes.resize(bytes.end, 0);
            self.present.resize(units.end, false);
        }
        self.bytes[bytes.clone()].copy_from_slice(fragment.data);
        let new = self.present[units.clone()].iter().filter(|&&present| !present).count();
        self.is_out_of_order |= units.start > self.present_units;
        self.present[units].fill(true);
        if self.pieces == 0 && !self.is_sized {
            self.began_at = fragment.position;
        }
        self.present_units += new;
        self.pieces += u64::from(new > 0);
        self.is_sized |= fragment.last;
        if fragment.position == 0 {
            self.protocol = Some(fragment.protocol);
        }

        // That two pieces fit together says nothing if they are all there is.
        let is_pair = self.pieces == 2 && self.is_whole();
        let streak = &mut self.streak;
        let overlaps = bytes.start < streak.bytes.end && streak.bytes.start < bytes.end;
        if is_pair || !(overlaps || streak.leads_to(fragment)) {
            let (bytes, began_at) = (bytes.clone(), fragment.position);
            *streak = Streak { bytes, began_at, pause_before: pause, ..Streak::default() };
        }
        streak.has_risen |= bytes.end > streak.bytes.end;
        streak.bytes = streak.bytes.start.min(bytes.start)..streak.bytes.end.max(bytes.end);
        streak.has_last |= fragment.last;
        streak.pieces += u64::from(new > 0);
    }

    pub(super) fn is_whole(&self) -> bool {
        self.is_sized && self.present_units == self.present.len()
    }

    /// Keeps the bytes of a whole packet, and waits for each of them again.
    pub(super) fn rewind(&mut self) {
        self.present.fill(false);
        (self.present_units, self.pieces, self.is_out_of_order) = (0, 0, false);
        self.streak = Streak::default();
    }

    /// Forgets all but the pieces of `streak`, which may be empty.
    pub(super) fn keep_only(&mut self, streak: Streak) {
        let units = streak.bytes.start / UNIT..streak.bytes.end.div_ceil(UNIT);
        self.bytes.truncate(streak.bytes.end);
        self.present.clear();
        self.present.resize(units.start, false);
        self.present.resize(units.end, true);
        self.protocol = self.protocol.filter(|_| units.contains(&0));
        (self.present_units, self.is_out_of_order) = (units.len(), units.start > 0);
        (self.is_sized, self.pieces) = (streak.has_last, streak.pieces);
        self.began_at = streak.began_at;
        self.streak = streak;
    }

    pub(super) fn port(&self) -> Option<u16> {
        let port = self.bytes.get(2..)?.first_chunk().filter(|_| self.protocol == Some(UDP))?;
        Some(u16::from_be_bytes(*port))
    }
}
