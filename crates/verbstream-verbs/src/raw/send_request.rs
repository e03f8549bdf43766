//! One piece of work for a send queue.

use super::control::OwnedQueuePair;
use crate::{Error, MemoryRegion, Result, sys};

/// A request for [`SendQueue::post`](super::SendQueue::post). It is unsignalled unless
/// [`signalled`](Self::signalled) says otherwise.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest<'a> {
    id: u64,
    opcode: sys::ibv_wr_opcode,
    payload: Payload<'a>,
    signalled: bool,
}

#[derive(Clone, Copy, Debug)]
enum Payload<'a> {
    Registered { region: &'a MemoryRegion, offset: usize, len: usize },
    Inline(&'a [u8]),
}

impl<'a> SendRequest<'a> {
    /// Sends `len` bytes of `region` from `offset`, up to the port's
    /// [largest message](crate::Port::max_message_size).
    #[inline]
    pub fn new(id: u64, region: &'a MemoryRegion, offset: usize, len: usize) -> Self {
        Self {
            id,
            opcode: sys::IBV_WR_SEND,
            payload: Payload::Registered { region, offset, len },
            signalled: false,
        }
    }

    /// Sends `bytes`, up to the queue pair's [inline size](crate::QueuePairControl::capacity). They
    /// are copied while posting, and need not be registered.
    #[inline]
    pub fn inline(id: u64, bytes: &'a [u8]) -> Self {
        Self { id, opcode: sys::IBV_WR_SEND, payload: Payload::Inline(bytes), signalled: false }
    }

    /// An RDMA write of no bytes. The peer's device answers it without a receive, a key or help from
    /// its program, which makes it a keepalive.
    #[inline]
    pub fn empty_write(id: u64) -> Self {
        Self { opcode: sys::IBV_WR_RDMA_WRITE, ..Self::inline(id, &[]) }
    }

    /// Whether success yields a completion. Failure always does.
    #[inline]
    #[must_use]
    pub fn signalled(mut self, signalled: bool) -> Self {
        self.signalled = signalled;
        self
    }

    #[inline]
    pub(super) fn to_raw(
        self,
        queue_pair: &OwnedQueuePair,
        must_signal: bool,
    ) -> Result<(sys::ibv_send_wr, sys::ibv_sge)> {
        let mut request =
            sys::ibv_send_wr { wr_id: self.id, opcode: self.opcode, ..Default::default() };
        if self.signalled || must_signal {
            request.send_flags |= sys::IBV_SEND_SIGNALED;
        }
        let element = match self.payload {
            Payload::Registered { region, offset, len } => {
                check_len(len, queue_pair.max_message_size, "the port's largest message")?;
                region.element(&queue_pair.domain, offset, len)?
            }
            Payload::Inline([]) => sys::ibv_sge::default(),
            Payload::Inline(bytes) => {
                request.send_flags |= sys::IBV_SEND_INLINE;
                sys::ibv_sge {
                    addr: bytes.as_ptr().expose_provenance() as u64,
                    length: check_len(
                        bytes.len(),
                        queue_pair.capacity.inline_size,
                        "the inline size",
                    )?,
                    lkey: 0,
                }
            }
        };
        Ok((request, element))
    }
}

#[inline]
fn check_len(len: usize, limit: u32, name: &str) -> Result<u32> {
    u32::try_from(len).ok().filter(|&len| len <= limit).ok_or_else(|| {
        Error::invalid(format!(
            "cannot send {len} bytes when {name} is {limit}; send them in pieces"
        ))
    })
}
