//! Large messages that lie in a pool, and are only named in a record.
//!
//! Both ends divide a pool into the same granules. A loan takes a run of them, and is known by its
//! first. Where the two ends share no memory, the receiver has a pool of the same size, and a loan
//! lands at the offset that it has in the sender's.

use std::ops::Range;

use crate::{Violation, read_once, read_u32};

/// The most granules in a pool.
pub const GRANULES: usize = 2048;
/// The largest pool.
pub const MAX_POOL_LEN: usize = 1 << 36;
/// The bytes of a [`LoanFrame`].
pub const LOAN_FRAME_LEN: usize = 24;
pub(crate) const PAGE_LEN: usize = 4096;
/// The first byte of an escaped frame says what it is.
const LOAN: u8 = 1;

/// How far a loan that was sent has come. It only ever moves on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LoanStatus {
    /// The peer's device has yet to read it.
    Unfetched,
    /// It waits to be read, or is being read.
    InFlight,
    /// The receiver may hold it for ever, so nobody should wait for it.
    Kept,
    /// The sender may use its memory again.
    Returned,
}

impl LoanStatus {
    /// The status in the two lowest bits of `bits`.
    pub fn from_bits(bits: u8) -> Self {
        [Self::Unfetched, Self::InFlight, Self::Kept, Self::Returned][usize::from(bits & 3)]
    }
}

/// News of the loans that start in some granules. Neighbours share one, since a long path carries few
/// control messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoanReport {
    /// The first granule.
    pub first: usize,
    /// The one after the last.
    pub end: usize,
    /// How far they have come.
    pub status: LoanStatus,
}

impl LoanReport {
    pub(crate) fn encode(self) -> u32 {
        (self.end << 16 | self.first << 2 | self.status as usize) as u32
    }

    pub(crate) fn decode(bits: u32) -> Option<Self> {
        let (first, end) = ((bits as usize >> 2) % GRANULES, GRANULES.min(bits as usize >> 16));
        (bits & 3 != 0).then(|| Self { first, end, status: LoanStatus::from_bits(bits as u8) })
    }
}

/// A sender's loans must lie within its loan window: the first so many bytes of the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolMessage {
    /// The sender wants a window of this length. With 0 it gives its window back.
    Request(usize),
    /// The window, once the receiver has taken a request.
    Answer(usize),
    /// The receiver needs no request from now on.
    Unlimited,
}

/// Stands for a message in the sender's pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LoanFrame {
    /// Its first granule.
    pub first: usize,
    /// Its length.
    pub len: usize,
    /// If it is fetched, where the receiver's device reads it.
    pub address: u64,
    /// The key to read it with.
    pub key: u32,
}

impl LoanFrame {
    /// The body of its record, whose tag is [`LOAN_TAG`](crate::LOAN_TAG).
    pub fn encode(&self) -> [u8; LOAN_FRAME_LEN] {
        let mut bytes = [0; LOAN_FRAME_LEN];
        bytes[0] = LOAN;
        bytes[4..8].copy_from_slice(&(self.first as u32).to_le_bytes());
        bytes[8..12].copy_from_slice(&(self.len as u32).to_le_bytes());
        bytes[12..16].copy_from_slice(&self.key.to_le_bytes());
        bytes[16..].copy_from_slice(&self.address.to_le_bytes());
        bytes
    }

    /// Reads the body of a record.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let bytes: [u8; LOAN_FRAME_LEN] = read_once(bytes, 0).filter(|bytes| bytes[0] == LOAN)?;
        Some(Self {
            first: read_u32(&bytes, 4)? as usize,
            len: read_u32(&bytes, 8)? as usize,
            key: read_u32(&bytes, 12)?,
            address: u64::from_le_bytes(read_once(&bytes, 16)?),
        })
    }
}

/// Which granules of a pool are taken.
#[derive(Clone, Debug)]
pub struct Granules {
    taken: [u64; GRANULES / 64],
    count: usize,
    granule_len: usize,
}

impl Granules {
    /// A pool of `len` bytes, with none taken.
    pub fn new(len: usize) -> Self {
        let granule_len = len.div_ceil(GRANULES).next_power_of_two().max(PAGE_LEN);
        Self { taken: [0; GRANULES / 64], count: len / granule_len, granule_len }
    }

    /// How many granules the pool has.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The granules of `len` bytes that start at `first`.
    pub fn span(&self, first: usize, len: usize) -> Range<usize> {
        first..first + len.div_ceil(self.granule_len)
    }

    /// Where granule `index` starts.
    pub fn offset(&self, index: usize) -> usize {
        index * self.granule_len
    }

    /// The granule that holds byte `offset`.
    pub fn index(&self, offset: usize) -> usize {
        offset / self.granule_len
    }

    /// Takes the lowest free run that holds `len` bytes, so that few pages are in use.
    pub fn take_lowest(&mut self, len: usize) -> Option<Range<usize>> {
        let needed = self.span(0, len).end;
        let first = self.gaps().find(|gap| gap.len() >= needed)?.start;
        self.set(first..first + needed, true);
        Some(first..first + needed)
    }

    /// Takes the run that a peer has named.
    pub fn take_named(&mut self, first: usize, len: usize) -> Result<Range<usize>, Violation> {
        let span = self.span(first.min(GRANULES), len);
        if span.is_empty() || span.end > self.count {
            return Err(Violation("it named a range outside its pool"));
        }
        if self.next(span.start, true) < span.end {
            return Err(Violation("it named a range of its pool that is still being read"));
        }
        self.set(span.clone(), true);
        Ok(span)
    }

    /// Frees a run.
    pub fn free(&mut self, span: Range<usize>) {
        self.set(span, false);
    }

    /// The free runs, lowest first.
    pub fn gaps(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        std::iter::from_fn(move || {
            let start = self.next(end, false);
            end = self.next(start, true);
            (start < end).then_some(start..end)
        })
    }

    /// The first granule from `index` on that is taken, or that is not. The count if there is none.
    fn next(&self, mut index: usize, is_taken: bool) -> usize {
        while index < self.count {
            let word = self.taken[index / 64];
            match (if is_taken { word } else { !word }) >> (index % 64) {
                0 => index = (index + 1).next_multiple_of(64),
                bits => return self.count.min(index + bits.trailing_zeros() as usize),
            }
        }
        self.count
    }

    fn set(&mut self, Range { mut start, end }: Range<usize>, is_taken: bool) {
        while start < end {
            let bits = (end - start).min(64 - start % 64);
            let (word, mask) =
                (&mut self.taken[start / 64], u64::MAX >> (64 - bits) << (start % 64));
            *word = if is_taken { *word | mask } else { *word & !mask };
            start += bits;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn the_lowest_gap_that_fits_is_taken() {
        let mut pool = Granules::new(64 * MIB);
        let spans = [3, 1, 60].map(|len| pool.take_lowest(len * MIB).unwrap());
        assert_eq!((spans.clone(), pool.take_lowest(1)), ([0..96, 96..128, 128..2048], None));
        pool.free(spans[0].clone());
        assert_eq!(pool.take_lowest(3 * MIB + 1), None);
        assert_eq!([1, MIB].map(|len| pool.take_lowest(len)), [Some(0..1), Some(1..33)]);
        assert!(pool.gaps().eq(std::iter::once(33..96)));
    }

    #[test]
    fn a_peer_may_name_only_free_ranges_inside_the_pool() {
        let mut pool = Granules::new(MIB);
        assert_eq!(pool.take_named(60, 10 * PAGE_LEN), Ok(60..70));
        for (first, len) in
            [(69, 1), (0, 61 * PAGE_LEN), (255, PAGE_LEN + 1), (usize::MAX, 1), (0, 0)]
        {
            assert!(pool.take_named(first, len).is_err(), "{first}, {len}");
        }
        assert_eq!(pool.take_named(255, PAGE_LEN), Ok(255..256));
    }
}
