//! The messages of a `shm://` socket that are not control messages.

use crate::{read_once, read_u32};

/// What a `shm://` socket carries besides control messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// So many bytes of frames follow.
    Chunk(usize),
    /// It comes with the region's file and that of its gate. Without them, it withdraws the offer of that key.
    Offer(RegionOffer),
    /// It comes with the feed's file, that of the subscriber's cursor, and a pipe to keep open while it reads.
    Feed(FeedOffer),
}

/// A feed that the peer is to read in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FeedOffer {
    /// The slots of its log.
    pub slots: u32,
    /// Whether a subscriber that is a window behind skips.
    pub may_skip: bool,
    /// The number of this subscriber's first message.
    pub sequence: u64,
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

impl Notice {
    /// The bytes of one.
    pub const LEN: usize = 32;
    const CHUNK: u8 = 3;
    const OFFER: u8 = 4;
    const FEED: u8 = 5;

    /// The bytes to send.
    pub fn encode(self) -> [u8; Self::LEN] {
        let (kind, offer) = match self {
            Self::Chunk(len) => {
                (Self::CHUNK, RegionOffer { len: len as u64, ..RegionOffer::default() })
            }
            Self::Offer(offer) => (Self::OFFER, offer),
            Self::Feed(FeedOffer { slots, may_skip, sequence }) => (
                Self::FEED,
                RegionOffer {
                    rights: may_skip.into(),
                    key: slots,
                    address: sequence,
                    ..RegionOffer::default()
                },
            ),
        };
        let start = u64::from(kind) | u64::from(offer.rights) << 8 | u64::from(offer.key) << 32;
        let words = [start, offer.address, offer.len, offer.offset].map(u64::to_le_bytes);
        std::array::from_fn(|index| words.as_flattened()[index])
    }

    /// Whether `bytes` start like one.
    pub fn starts(bytes: &[u8]) -> bool {
        matches!(bytes.first(), Some(&(Self::CHUNK..=Self::FEED)))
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
            Self::FEED => Some(Self::Feed(FeedOffer {
                slots: offer.key,
                may_skip: offer.rights != 0,
                sequence: offer.address,
            })),
            _ => None,
        }
    }
}
