//! The handshake: one message each way.

use std::time::Duration;

use crate::loan::PAGE_LEN;
use crate::{BLOCK, MAX_DEPTH, MAX_MESSAGE_SIZE, PACKET_LEN, read_once, read_u32};

/// The one wire version that this build speaks.
pub const VERSION: u16 = 2;
/// The bytes in a hello. It fits the private data of every rdma_cm transport.
pub const HELLO_LEN: usize = 32;
/// A kibibyte of payload, and a block for its headers.
const MIN_PACKET_LEN: usize = 1024 + BLOCK;
pub(crate) const MAGIC: [u8; 4] = *b"VBST";
const MOVES: u8 = 1;
const PUBLISHES: u8 = 1 << 1;

/// What one end can receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// Its receive window, in slots.
    pub depth: usize,
    /// The largest message that it takes.
    pub max_message_size: usize,
    /// The largest packet that it takes on a verbs link: whole blocks, from 1,088 to [`PACKET_LEN`].
    pub packet_len: usize,
    /// The largest pool that its loans may pass through: whole pages, or 0 for none.
    pub pool_len: usize,
    /// How long its shutdown waits without progress, to the millisecond.
    pub close_timeout: Duration,
    /// Over TCP: it speaks `auto://`. If both ends do, an [`Offer`](crate::Offer) follows the listener's hello.
    pub moves: bool,
    /// It is a feed, and takes no messages.
    pub publishes: bool,
    /// A number for the peer's program.
    pub tag: u16,
}

/// Why a listener turned a peer away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It did not understand the hello.
    Incompatible = 1,
    /// The peer runs as another user.
    OtherUser = 2,
    /// It lacks memory, descriptors or the like.
    Resources = 3,
    /// The path has a larger MTU than its port.
    Mtu = 4,
    /// Its program has said no.
    NotAdmitted = 5,
    /// It requires TLS.
    NeedsTls = 6,
    /// It has no TLS.
    NoTls = 7,
    /// The hello was slow to come, while others waited.
    Late = 8,
}

/// Why a hello was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HandshakeError {
    /// The bytes are not a hello.
    #[error("the peer does not speak the verbstream protocol")]
    OtherProtocol,
    /// The two ends have no version in common.
    #[error("the wire versions differ: the peer speaks {0}, and this end {VERSION}")]
    OtherVersion(u16),
    /// A size is outside the protocol's bounds.
    #[error("the peer's queue depth, message size or packet size is outside the protocol's bounds")]
    OutOfBounds,
    /// The peer said no.
    #[error("the listener refused the connection")]
    Refused(Refusal),
}

impl Hello {
    /// One that offers no pool, and none of what depends on the transport.
    pub const fn new(depth: usize, max_message_size: usize) -> Self {
        let (packet_len, close_timeout) = (PACKET_LEN, Duration::from_secs(10));
        Self {
            depth,
            max_message_size,
            packet_len,
            pool_len: 0,
            close_timeout,
            moves: false,
            publishes: false,
            tag: 0,
        }
    }

    /// The bytes of each direction's pool: the smaller of the two offers.
    pub fn pool_shared_with(&self, peer: &Self) -> usize {
        self.pool_len.min(peer.pool_len) / PAGE_LEN * PAGE_LEN
    }

    /// The bytes to send.
    pub fn encode(&self) -> [u8; HELLO_LEN] {
        let mut bytes = preamble();
        bytes[9] = if self.moves { MOVES } else { 0 } | if self.publishes { PUBLISHES } else { 0 };
        bytes[10..12].copy_from_slice(&self.tag.to_le_bytes());
        bytes[12..16].copy_from_slice(&(self.depth as u32).to_le_bytes());
        bytes[16..20].copy_from_slice(&(self.max_message_size as u32).to_le_bytes());
        bytes[20..24].copy_from_slice(&(self.packet_len as u32).to_le_bytes());
        bytes[24..28].copy_from_slice(&((self.pool_len / PAGE_LEN) as u32).to_le_bytes());
        bytes[28..].copy_from_slice(&(self.close_timeout.as_millis() as u32).to_le_bytes());
        bytes
    }

    /// Reads a hello or a refusal. Later bytes, such as rdma_cm's padding, are ignored.
    pub fn decode(bytes: &[u8]) -> Result<Self, HandshakeError> {
        let bytes: [u8; HELLO_LEN] = read_once(bytes, 0).ok_or(HandshakeError::OtherProtocol)?;
        if bytes[..4] != MAGIC {
            return Err(HandshakeError::OtherProtocol);
        }
        let [newest, oldest, tag] =
            [4, 6, 10].map(|at| u16::from_le_bytes([bytes[at], bytes[at + 1]]));
        if !(oldest..=newest).contains(&VERSION) {
            return Err(HandshakeError::OtherVersion(newest));
        }
        if bytes[8] != 0 {
            use Refusal::*;
            let known = [Incompatible, OtherUser, Mtu, NotAdmitted, NeedsTls, NoTls, Late];
            let refusal = known.into_iter().find(|&refusal| refusal as u8 == bytes[8]);
            return Err(HandshakeError::Refused(refusal.unwrap_or(Resources)));
        }
        let [depth, max_message_size, packet_len, pool_pages, close_millis] =
            [12, 16, 20, 24, 28].map(|at| read_u32(&bytes, at).unwrap_or(0) as usize);
        if !(1..=MAX_DEPTH).contains(&depth)
            || max_message_size > MAX_MESSAGE_SIZE
            || packet_len < MIN_PACKET_LEN
        {
            return Err(HandshakeError::OutOfBounds);
        }
        // A peer may take more than we would send.
        let packet_len = packet_len.min(PACKET_LEN) / BLOCK * BLOCK;
        Ok(Self {
            depth,
            max_message_size,
            packet_len,
            pool_len: pool_pages * PAGE_LEN,
            close_timeout: Duration::from_millis(close_millis as u64),
            moves: bytes[9] & MOVES != 0,
            publishes: bytes[9] & PUBLISHES != 0,
            tag,
        })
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
    bytes[6..8].copy_from_slice(&VERSION.to_le_bytes());
    bytes
}
