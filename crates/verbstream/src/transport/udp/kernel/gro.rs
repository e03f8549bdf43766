//! The packets of one arrival, and how they are shared among slots.

use verbstream_udp::socket::{Arrival, MAX_ARRIVAL_LEN};

/// The most slots that one arrival is read into. GRO joins no more packets than this.
pub(super) const MAX_SPAN: usize = 64;

/// Packets that lie end to end, and are not yet in the queue. All but the last have one length.
#[derive(Clone, Copy, Debug)]
pub(super) struct GroSegments {
    /// Where the next starts, from the start of the arrival.
    pub(super) at: usize,
    pub(super) end: usize,
    segment_len: usize,
    pub(super) left: usize,
}

impl GroSegments {
    #[inline]
    pub(super) fn new(arrival: &Arrival) -> Self {
        let &Arrival { len, segment_len, .. } = arrival;
        let left = if segment_len == len { 1 } else { len.div_ceil(segment_len) };
        Self { at: 0, end: len, segment_len, left }
    }

    /// Drops the packets that are longer than `max_len` or were cut off, and says how many.
    #[inline]
    pub(super) fn drop_too_long(&mut self, max_len: usize) -> usize {
        let before = self.left;
        if self.end > MAX_ARRIVAL_LEN {
            self.left = 0;
        }
        while self.left > 0 && self.next_len() > max_len {
            self.advance((self.next_len(), 1));
        }
        before - self.left
    }

    /// The length and number of the next packets that are alike and fit in `room` together.
    #[inline]
    pub(super) fn next_run(&self, room: usize) -> Option<(usize, usize)> {
        let len = self.next_len();
        match self.left {
            0 => None,
            _ if len > room => None,
            1 => Some((len, 1)),
            _ => Some((len, room.min(self.end - self.at) / len)),
        }
    }

    #[inline]
    pub(super) fn advance(&mut self, (len, count): (usize, usize)) {
        self.at += len * count;
        self.left -= count;
    }

    #[inline]
    fn next_len(&self) -> usize {
        self.segment_len.min(self.end - self.at)
    }
}

/// How a read spreads each arrival: `piece` bytes into each of `span` slots.
///
/// The length of the packets is known only afterwards, so it is guessed from earlier reads. A
/// wrong guess costs a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Scatter {
    pub(super) piece: usize,
    pub(super) span: usize,
}

impl Scatter {
    pub(super) fn one_slot(slot_size: usize) -> Self {
        Self { piece: slot_size, span: 1 }
    }

    /// The layout that would have cut `arrival` only between its packets.
    #[inline]
    pub(super) fn fitting(arrival: &Arrival, slot_size: usize) -> Self {
        if arrival.len <= slot_size || arrival.segment_len > slot_size {
            return Self::one_slot(slot_size);
        }
        let piece = slot_size - slot_size % arrival.segment_len;
        Self { piece, span: arrival.len.div_ceil(piece).min(MAX_SPAN) }
    }
}

/// The layout for the next read of one socket.
#[derive(Debug)]
pub(super) struct ScatterGuess {
    pub(super) layout: Scatter,
    /// How many more reads may need less before the layout shrinks.
    patience: u8,
}

impl ScatterGuess {
    /// Short arrivals come between long ones, and spare slots cost far less than a copy. A guess.
    const PATIENCE: u8 = 16;

    pub(super) fn new(layout: Scatter) -> Self {
        Self { layout, patience: Self::PATIENCE }
    }

    /// The last read would have been served best by `needed`.
    #[inline]
    pub(super) fn learn(&mut self, needed: Scatter) {
        let is_covered = needed.span < self.layout.span
            && (needed.span == 1 || needed.piece == self.layout.piece);
        if is_covered && self.patience > 0 {
            self.patience -= 1;
        } else {
            *self = Self::new(needed);
        }
    }
}
