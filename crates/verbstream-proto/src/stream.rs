//! Packets in a byte stream: each follows a prefix with its length.

use crate::hello::MAGIC;
use crate::{PACKET_LEN, Violation};

/// The bytes before each packet. Every packet's length is a multiple of it, so all stay aligned.
pub const PREFIX_LEN: usize = 8;

/// The prefix of a packet of `len` bytes. With 0, it is a keepalive.
#[inline]
pub fn length_prefix(len: usize) -> [u8; PREFIX_LEN] {
    (len as u64).to_le_bytes()
}

/// The most bytes in a chunk.
pub const MAX_CHUNK_LEN: usize = 1 << 26;
const CHUNK_OFFSET_SHIFT: u32 = 27;

/// The prefix of a chunk: `len` bytes of a loan, for `offset` in the receiver's pool. They are padded
/// to a multiple of [`PREFIX_LEN`], and need no credit, since they lie in the loan window.
pub fn chunk_prefix(offset: usize, len: usize) -> [u8; PREFIX_LEN] {
    (1 << 63 | (offset as u64) << CHUNK_OFFSET_SHIFT | len as u64).to_le_bytes()
}

/// The offset and the length of a chunk, if `stream` starts with the prefix of one.
#[inline]
pub fn first_chunk(stream: &[u8]) -> Option<(usize, usize)> {
    let prefix = u64::from_le_bytes(*stream.first_chunk()?).checked_sub(1 << 63)?;
    Some(((prefix >> CHUNK_OFFSET_SHIFT) as usize, (prefix % (1 << CHUNK_OFFSET_SHIFT)) as usize))
}

/// A prefix that stands alone, and says how many bytes of the stream have arrived.
pub fn progress_prefix(received: u64) -> [u8; PREFIX_LEN] {
    (1 << 62 | received).to_le_bytes()
}

/// That number, if `stream` starts with such a prefix.
#[inline]
pub fn first_progress(stream: &[u8]) -> Option<u64> {
    let prefix = u64::from_le_bytes(*stream.first_chunk()?);
    (prefix >> 62 == 1).then_some(prefix ^ 1 << 62)
}

/// The prefix of `len` bytes of [remote memory's frames](crate::RemoteHead), which are not padded.
pub fn remote_prefix(len: usize) -> [u8; PREFIX_LEN] {
    (1 << 61 | len as u64).to_le_bytes()
}

/// That length, if `stream` starts with such a prefix.
#[inline]
pub fn first_remote_chunk(stream: &[u8]) -> Option<usize> {
    let prefix = u64::from_le_bytes(*stream.first_chunk()?);
    (prefix >> 32 == 1 << 29).then_some(prefix as u32 as usize)
}

/// The first packet of `stream`, without its prefix, or `None` if not all of it has come.
#[inline]
pub fn first_packet(stream: &[u8]) -> Result<Option<&[u8]>, Violation> {
    let Some((prefix, rest)) = stream.split_first_chunk() else { return Ok(None) };
    let len = u64::from_le_bytes(*prefix);
    if len > PACKET_LEN as u64 || !len.is_multiple_of(PREFIX_LEN as u64) {
        return Err(Violation("a packet has an impossible length"));
    }
    Ok(rest.get(..len as usize))
}

/// Whether a hello can start with `bytes`, so that a stranger is known by its first byte.
pub fn may_start_hello(bytes: &[u8]) -> bool {
    bytes.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic)
}
