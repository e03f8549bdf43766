//! Posting receives.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::PostError;
use super::chain::Chain;
use super::control::OwnedQueuePair;
use crate::{Error, MemoryRegion, ProtectionDomain, Result, sys};

/// mana counts a call's receives in 8 bits, and rings no doorbell for 256.
const MAX_PER_CALL: usize = 128;

/// A place for one incoming message.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveRequest<'a> {
    id: u64,
    region: &'a MemoryRegion,
    offset: usize,
    len: usize,
}

impl<'a> ReceiveRequest<'a> {
    /// Receives into `len` bytes of `region`, from `offset`. A longer message fails the connection.
    #[inline]
    pub fn new(id: u64, region: &'a MemoryRegion, offset: usize, len: usize) -> Self {
        Self { id, region, offset, len }
    }

    #[inline]
    pub(super) fn to_raw(
        self,
        domain: &ProtectionDomain,
    ) -> Result<(sys::ibv_recv_wr, sys::ibv_sge)> {
        let element = self.region.element(domain, self.offset, self.len)?;
        Ok((sys::ibv_recv_wr { wr_id: self.id, ..Default::default() }, element))
    }
}

/// The receiving half of a [`QueuePair`](super::QueuePair).
#[derive(Debug)]
pub struct ReceiveQueue {
    chain: Chain<sys::ibv_recv_wr>,
    queue_pair: Arc<OwnedQueuePair>,
}

impl ReceiveQueue {
    pub(super) fn new(queue_pair: Arc<OwnedQueuePair>) -> Self {
        Self {
            chain: Chain::new(queue_pair.capacity.receives).in_calls_of(MAX_PER_CALL),
            queue_pair,
        }
    }

    /// Posts `requests` in order, at most the queue's depth, and says how many that was.
    ///
    /// Keep no more receives outstanding (posted, and their completions not yet polled) than that
    /// depth. The completion queue has no room for more, and may overrun.
    ///
    /// # Safety
    ///
    /// Until a posted request's completion is polled, or the queue pair is destroyed, nothing else
    /// may read or write its bytes, and its region must stay alive. The completion must not be
    /// passed to the safe [`QueuePair::complete`](crate::QueuePair::complete), which trusts ids.
    #[inline]
    pub unsafe fn post<'a>(
        &mut self,
        requests: impl IntoIterator<Item = ReceiveRequest<'a>>,
    ) -> Result<usize, PostError> {
        let queue_pair = &*self.queue_pair;
        let depth = queue_pair.capacity.receives as usize;
        if depth == 0 {
            let text =
                "the queue pair has no receives of its own; post to its `SharedReceiveQueue`";
            return Err(PostError { posted: 0, error: Error::invalid(text) });
        }
        let links =
            requests.into_iter().take(depth).map(|request| request.to_raw(&queue_pair.domain));
        // SAFETY: the queue pair is alive and the chain well formed; the caller answers for the bytes.
        let post = |head, bad| unsafe { sys::ibv_post_recv(queue_pair.handle.as_ptr(), head, bad) };
        self.chain.post(queue_pair, links, post)
    }

    pub(crate) fn note_failure(&self) {
        self.queue_pair.note_failure();
    }
}
