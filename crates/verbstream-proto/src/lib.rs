//! The verbstream protocol: handshake, framing, credits, keepalive and close.
//!
//! Nothing here does I/O or reads a clock. Each type takes events and says what to do, so two ends
//! can be stepped against each other in one thread. `docs/internals/wire-formats.md` gives the bytes.
//!
//! This crate is internal to `verbstream`, and its API may change in any release.
#![forbid(unsafe_code)]

mod assembler;
mod beacon;
mod control;
mod frame;
mod hello;
mod keepalive;
mod link;
mod loan;
mod notice;
mod offer;
mod packer;
mod packet;
mod remote;
mod session;
mod stream;

pub use assembler::Assembler;
pub use beacon::Beacon;
pub use control::{CONTROL_LEN, Control, Ending, Gone, LAST_WORD_LEN, Urgency};
pub use frame::{
    Frame, Frames, LOAN_TAG, PIECE_PREFIX, Piece, SEQUENCE_TAG, Span, alike_messages_within,
    lone_message_tag, lone_message_within, write_piece,
};
pub use hello::{HELLO_LEN, HandshakeError, Hello, Refusal, VERSION};
pub use keepalive::{Keepalive, Tick};
pub use link::{Arrival, Link, Role};
pub use loan::{
    GRANULES, Granules, LOAN_FRAME_LEN, LoanFrame, LoanReport, LoanStatus, MAX_POOL_LEN,
    PoolMessage,
};
pub use notice::{FeedOffer, Notice, RegionOffer};
pub use offer::{Choice, OFFER_LEN, Offer, TOKEN_LEN, Token};
pub use packer::{Packer, copy_message};
pub use packet::{HEADROOM, PacketHeader, Records, loans_of, lone_message_of, write_record_header};
pub use remote::{MAX_RANGES, MAX_REQUESTS, RemoteHead, RemoteKind};
pub use session::Session;
pub use stream::{
    MAX_CHUNK_LEN, PREFIX_LEN, chunk_prefix, first_chunk, first_packet, first_progress,
    first_remote_chunk, length_prefix, may_start_hello, progress_prefix, remote_prefix,
};

/// The most send contexts in one direction of a connection.
pub const MAX_CONTEXTS: usize = 16;
/// The payload bytes that one receive slot holds.
pub const SLOT_PAYLOAD: usize = 16 * 1024;
/// The most bytes in one packet on a verbs link: the payload, and a block for its headers.
pub const PACKET_LEN: usize = SLOT_PAYLOAD + BLOCK;
/// The deepest receive window, in slots.
pub const MAX_DEPTH: usize = 4096;

/// The largest message that an end may offer to take.
pub const MAX_MESSAGE_SIZE: usize = 1 << 30;

/// Records start at multiples of this.
const BLOCK: usize = 64;

/// The peer broke the protocol. The text says how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Violation(pub &'static str);

impl Violation {
    /// A message is above the receiver's limit.
    pub const TOO_LARGE: Self = Self("a message is above the size that this end offered to take");
    /// A message cannot be allocated. The peer is not at fault, but the connection ends likewise.
    pub const OUT_OF_MEMORY: Self = Self("there is no memory for a message from the peer");
}

/// Copies `N` bytes out once, so that memory which a peer shares cannot change between a check of
/// them and their use.
#[inline]
fn read_once<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().map(|chunk| std::hint::black_box(*chunk))
}

fn read_u32(bytes: &[u8], at: usize) -> Option<u32> {
    read_once(bytes, at).map(u32::from_le_bytes)
}
