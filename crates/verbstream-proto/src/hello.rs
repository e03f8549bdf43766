//! The handshake: one message each way.

use crate::loan::PAGE_LEN;
use crate::{BLOCK, MAX_DEPTH, MAX_MESSAGE_SIZE, PACKET_LEN, read_once, read_u32};

/// The newest wire version that this build speaks.
pub const VERSION: u16 = 1;
/// The oldest.
const OLDEST_VERSION: u16 = 1;
/// The bytes in a hello. It fits the private data of every rdma_cm transport.
pub const HELLO_LEN: usize = 32;
/// A kibibyte of payload, and a block for its headers.
const MIN_PACKET_LEN: usize = 1024 + BLOCK;
pub(crate) const MAGIC: [u8; 4] = *b"VBST";

/// What one end can receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// Its receive window, in slots.
    pub depth: usize,
    /// The largest message that it takes.
    pub max_message_size: usize,
    /// The largest packet that it takes on a verbs link: whole blocks, from 1,088 to [`PACKET_LEN`].
    pub packet_len: usize,
    /// What it offers beyond version 1.
    pub features: Features,
}

/// A set of additions to version 1, one bit each. A connection uses only those that are
/// [`shared_with`](Self::shared_with) its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features(u64);

impl Features {
    /// Version 1 exactly.
    pub const NONE: Self = Self(0);
    /// A [`Beacon`](crate::Beacon) follows the hello. Only iWARP needs one.
    pub const BEACON: Self = Self(1);
    /// Over TCP: an [`Offer`](crate::Offer) follows the listener's hello.
    pub const MOVE: Self = Self(1 << 1);
    /// Large messages may be loans. The upper 32 bits are then the pool's size, in pages.
    const LOANS: Self = Self(1 << 2);
    /// Over verbs: loans are fetched through memory windows. Otherwise their sender writes them.
    pub const FETCH: Self = Self(1 << 3);
    /// All that this build offers on every transport.
    pub const SUPPORTED: Self = Self::NONE;

    /// The set with these bits, known or not.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The offer of loans, from a pool of up to `len` bytes. With 0 there is none.
    pub const fn loans(len: usize) -> Self {
        if len < PAGE_LEN {
            Self::NONE
        } else {
            Self(((len / PAGE_LEN) as u64) << 32 | Self::LOANS.0)
        }
    }

    /// The bytes of each direction's pool: the smaller of the two offers.
    pub fn pool_shared_with(self, peer: Self) -> usize {
        let pages = (self.0 >> 32).min(peer.0 >> 32) as usize;
        if self.shared_with(peer).contains(Self::LOANS) { pages * PAGE_LEN } else { 0 }
    }

    /// These and `more`.
    #[must_use]
    pub const fn with(self, more: Self) -> Self {
        Self(self.0 | more.0)
    }

    /// Those that both ends offer. No end offers a bit that it does not know, so those drop out.
    #[must_use]
    pub const fn shared_with(self, peer: Self) -> Self {
        Self(self.0 & peer.0)
    }

    /// Whether it has every one of `features`.
    pub const fn contains(self, features: Self) -> bool {
        self.0 & features.0 == features.0
    }
}

/// Why a listener turned a peer away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It did not understand the hello.
    Incompatible = 1,
    /// The peer runs as another user.
    OtherUser = 2,
    /// It lacks memory, descriptors or the like; also any reason of a later version.
    Resources = 3,
    /// The path has a larger MTU than its port.
    Mtu = 4,
}

/// Why a hello was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeError {
    /// The bytes are not a hello.
    #[error("the peer does not speak the verbstream protocol")]
    OtherProtocol,
    /// The two ends have no version in common.
    #[error(
        "the peer speaks wire versions {oldest} to {newest}, and this end {OLDEST_VERSION} to {VERSION}"
    )]
    OtherVersion {
        /// The peer's oldest version.
        oldest: u16,
        /// Its newest.
        newest: u16,
    },
    /// A size is outside the protocol's bounds.
    #[error("the peer's queue depth, message size or packet size is outside the protocol's bounds")]
    OutOfBounds,
    /// The peer said no.
    #[error("the peer refused the connection")]
    Refused(Refusal),
}

impl Hello {
    /// The bytes to send.
    pub fn encode(&self) -> [u8; HELLO_LEN] {
        let mut bytes = preamble();
        bytes[12..16].copy_from_slice(&(self.depth as u32).to_le_bytes());
        bytes[16..20].copy_from_slice(&(self.max_message_size as u32).to_le_bytes());
        bytes[20..24].copy_from_slice(&(self.packet_len as u32).to_le_bytes());
        bytes[24..32].copy_from_slice(&self.features.0.to_le_bytes());
        bytes
    }

    /// Reads a hello or a refusal. Later bytes, such as rdma_cm's padding, are ignored.
    pub fn decode(bytes: &[u8]) -> Result<Self, HandshakeError> {
        let bytes: [u8; HELLO_LEN] = read_once(bytes, 0).ok_or(HandshakeError::OtherProtocol)?;
        if bytes[..4] != MAGIC {
            return Err(HandshakeError::OtherProtocol);
        }
        let [newest, oldest] = [4, 6].map(|at| u16::from_le_bytes([bytes[at], bytes[at + 1]]));
        if oldest > VERSION || newest < OLDEST_VERSION {
            return Err(HandshakeError::OtherVersion { oldest, newest });
        }
        match bytes[8] {
            0 => {}
            1 => return Err(HandshakeError::Refused(Refusal::Incompatible)),
            2 => return Err(HandshakeError::Refused(Refusal::OtherUser)),
            4 => return Err(HandshakeError::Refused(Refusal::Mtu)),
            _ => return Err(HandshakeError::Refused(Refusal::Resources)),
        }
        let [depth, max_message_size, packet_len] =
            [12, 16, 20].map(|at| read_u32(&bytes, at).unwrap_or(0) as usize);
        if !(1..=MAX_DEPTH).contains(&depth)
            || max_message_size > MAX_MESSAGE_SIZE
            || packet_len < MIN_PACKET_LEN
        {
            return Err(HandshakeError::OutOfBounds);
        }
        // A peer may take more than we would send.
        let packet_len = packet_len.min(PACKET_LEN) / BLOCK * BLOCK;
        let features = Features(read_once(&bytes, 24).map_or(0, u64::from_le_bytes));
        Ok(Self { depth, max_message_size, packet_len, features })
    }
}

impl Refusal {
    /// The bytes to send in place of a hello.
    pub fn encode(self) -> [u8; HELLO_LEN] {
        let mut bytes = preamble();
        bytes[8] = self as u8;
        bytes
    }
}

fn preamble() -> [u8; HELLO_LEN] {
    let mut bytes = [0; HELLO_LEN];
    bytes[..4].copy_from_slice(&MAGIC);
    bytes[4..6].copy_from_slice(&VERSION.to_le_bytes());
    bytes[6..8].copy_from_slice(&OLDEST_VERSION.to_le_bytes());
    bytes
}
