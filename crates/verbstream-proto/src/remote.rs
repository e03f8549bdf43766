//! Remote memory where no device serves it: requests, their answers, and offers of shared memory.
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

/// What a `shm://` socket carries besides control messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemoteNotice {
    /// So many bytes of frames follow.
    Chunk(usize),
    /// It comes with the region's file and that of its gate. Without them, it withdraws the offer of that key.
    Offer(RegionOffer),
}

/// An exposure that the peer may map.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegionOffer {
    /// The rights, key, address and length of its descriptor.
    pub rights: u8,
    /// See `rights`.
    pub key: u32,
    /// See `rights`.
    pub address: u64,
    /// See `rights`.
    pub len: u64,
    /// Where it starts in the file.
    pub offset: u64,
}

impl RemoteNotice {
    /// The bytes of one.
    pub const LEN: usize = 32;
    const CHUNK: u8 = 3;
    const OFFER: u8 = 4;

    /// The bytes to send.
    pub fn encode(self) -> [u8; Self::LEN] {
        let (kind, offer) = match self {
            Self::Chunk(len) => {
                (Self::CHUNK, RegionOffer { len: len as u64, ..RegionOffer::default() })
            }
            Self::Offer(offer) => (Self::OFFER, offer),
        };
        let start = u64::from(kind) | u64::from(offer.rights) << 8 | u64::from(offer.key) << 32;
        let words = [start, offer.address, offer.len, offer.offset].map(u64::to_le_bytes);
        std::array::from_fn(|index| words.as_flattened()[index])
    }

    /// Whether `bytes` start like one.
    pub fn starts(bytes: &[u8]) -> bool {
        matches!(bytes.first(), Some(&(Self::CHUNK | Self::OFFER)))
    }

    /// `None` unless `bytes` start with a whole one.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let word = |at| read_once(bytes, at).map(u64::from_le_bytes);
        let offer = RegionOffer {
            offset: word(24)?,
            rights: bytes[1],
            key: read_u32(bytes, 4)?,
            address: word(8)?,
            len: word(16)?,
        };
        match bytes[0] {
            Self::CHUNK => Some(Self::Chunk(offer.len as usize)),
            Self::OFFER => Some(Self::Offer(offer)),
            _ => None,
        }
    }
}
