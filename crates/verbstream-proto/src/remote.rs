//! Remote memory where no device serves it: requests, and their answers.
//!
//! They travel in chunks that need no credit, so a peer that receives nothing still serves.

use crate::{Violation, read_once, read_u32};

/// The most requests that may be unanswered.
pub const MAX_REQUESTS: usize = 32;
/// The most ranges in one request.
pub const MAX_RANGES: usize = 512;

const HEAD_LEN: usize = 24;
const RANGE_LEN: usize = 12;

/// What a frame asks or says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemoteKind {
    /// Its answer is followed by the bytes of its ranges.
    Read,
    /// It is followed by those bytes.
    Write,
    /// Of one word: the expected value, and the new one.
    CompareAndSwap(u64, u64),
    /// Of one word.
    FetchAdd(u64),
    /// The oldest unanswered request was carried out. It has the old value of an atomic.
    Done(u64),
    /// That request was refused, and no later one is looked at.
    Refused,
}

/// The start of a frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemoteHead {
    /// What it asks or says.
    pub kind: RemoteKind,
    /// The exposure that a request is for.
    pub key: u32,
    /// The address and the length of each range.
    pub ranges: Vec<(u64, u32)>,
}

impl RemoteHead {
    /// Appends its bytes to `to`.
    pub fn encode(&self, to: &mut Vec<u8>) {
        let (kind, first, second): (u16, _, _) = match self.kind {
            RemoteKind::Read => (1, 0, 0),
            RemoteKind::Write => (2, 0, 0),
            RemoteKind::CompareAndSwap(expected, new) => (3, expected, new),
            RemoteKind::FetchAdd(addend) => (4, addend, 0),
            RemoteKind::Done(old) => (5, old, 0),
            RemoteKind::Refused => (6, 0, 0),
        };
        to.extend([kind, self.ranges.len() as u16].map(u16::to_le_bytes).as_flattened());
        to.extend(self.key.to_le_bytes());
        to.extend([first, second].map(u64::to_le_bytes).as_flattened());
        for (address, len) in &self.ranges {
            to.extend(address.to_le_bytes());
            to.extend(len.to_le_bytes());
        }
    }

    /// The length of the head that starts with `bytes`, as far as they show it.
    pub fn whole_len(bytes: &[u8]) -> usize {
        HEAD_LEN
            + RANGE_LEN * MAX_RANGES.min(read_u32(bytes, 0).map_or(0, |word| word as usize >> 16))
    }

    /// Reads a whole head, whose ranges are not empty and have at most `most` bytes in all.
    pub fn decode(bytes: &[u8], most: usize) -> Result<Self, Violation> {
        let word = |at| read_once(bytes, at).map(u64::from_le_bytes);
        let decode = || {
            let (start, first) = (read_u32(bytes, 0)?, word(8)?);
            let range = |index| {
                Some((
                    word(HEAD_LEN + index * RANGE_LEN)?,
                    read_u32(bytes, HEAD_LEN + index * RANGE_LEN + 8)?,
                ))
            };
            let ranges: Vec<_> = (0..start as usize >> 16).map(range).collect::<Option<_>>()?;
            let kind = match (start as u16, &ranges[..]) {
                (1, [_, ..]) => RemoteKind::Read,
                (2, [_, ..]) => RemoteKind::Write,
                (3, [(_, 8)]) => RemoteKind::CompareAndSwap(first, word(16)?),
                (4, [(_, 8)]) => RemoteKind::FetchAdd(first),
                (5, []) => RemoteKind::Done(first),
                (6, []) => RemoteKind::Refused,
                _ => return None,
            };
            let total = ranges.iter().try_fold(0_usize, |sum, &(_, len)| {
                sum.checked_add(len as usize).filter(|_| len > 0)
            })?;
            (total <= most && ranges.len() <= MAX_RANGES).then_some(Self {
                kind,
                key: read_u32(bytes, 4)?,
                ranges,
            })
        };
        decode().ok_or(Violation("a request for remote memory is malformed"))
    }
}
