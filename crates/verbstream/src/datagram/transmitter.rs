//! What a transport does for a sender of datagrams.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};

use verbstream_pages::Memory;
use verbstream_udp::socket::Losses;

use crate::{Error, ErrorKind, Result};

/// The bytes of a send context: 64 datagrams of the largest MTU. A guess.
pub(crate) const CONTEXT_LEN: usize = 256 * 1024;

/// One message, where its writer left it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Datagram<'a> {
    pub(crate) context: usize,
    /// From the start of that context's memory.
    pub(crate) offset: usize,
    pub(crate) bytes: &'a [u8],
    pub(crate) immediate: Option<u32>,
}

/// Sends datagrams to one destination, in order. No method blocks, and every error is fatal.
///
/// # Safety
///
/// What `open_context` gives has `context_len` bytes, and no other user. The transmitter
/// reads only datagrams that it has
/// accepted and not yet reported as completed, and writes nothing.
pub(crate) unsafe trait Transmitter: Send + 'static {
    /// A power of two that holds at least two of the largest message, and never changes.
    fn context_len(&self) -> usize {
        CONTEXT_LEN
    }

    /// Whether it sends [`Datagram::immediate`].
    fn carries_immediates(&self) -> bool {
        false
    }

    /// The text of the error for a message of `len` bytes, which is above `limit`.
    fn too_large(len: usize, limit: usize) -> String {
        format!(
            "the message has {len} bytes, and a datagram here holds {limit}; split it, or raise the \
             MTU or `Config::max_message_size`, whichever is lowest at either end"
        )
    }

    /// New memory for context `index`. It succeeds at most once for each.
    fn open_context(&mut self, index: usize) -> Result<Arc<Memory>>;

    /// Accepts as many as fit, from the front, and says how many. There is at least one on offer.
    ///
    /// A notification must follow, once they are all completed or, if none fitted, once more do.
    fn transmit<'a>(
        &mut self,
        datagrams: impl Iterator<Item = Datagram<'a>> + Clone,
    ) -> Result<usize>;

    /// How many more of the accepted datagrams have left, oldest first.
    fn completed(&mut self) -> Result<usize>;

    /// The running totals of datagrams that are known to be lost.
    fn losses(&self) -> Losses {
        Losses::default()
    }

    /// Whether a flush must wait for more than [`completed`](Self::completed). It never changes.
    fn needs_receipts(&self) -> bool {
        false
    }

    /// The datagrams that have left and are not known to have arrived, numbered from 0.
    fn unconfirmed(&mut self) -> Result<Range<u64>> {
        Ok(0..0)
    }

    /// Starts to find out whether they have, unless it already has. A notification follows.
    fn ask_for_receipt(&mut self) {}

    /// Asks for one notification.
    fn arm(&mut self) -> Result<()>;

    /// Consumes a notification or reports a fault, or has `cx` woken by the next of either.
    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>>;
}

pub(crate) fn wildcard_peer() -> Error {
    let text = "a wildcard address or port 0 cannot be sent to; give one of the receiver's \
                addresses, and the port of its `local_addr()`";
    Error::new(ErrorKind::InvalidAddress, text)
}
