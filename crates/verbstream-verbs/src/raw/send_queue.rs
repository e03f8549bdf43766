//! Posting sends.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::chain::{Chain, Target, post_links};
use super::control::OwnedQueuePair;
use super::send_slots::{SendSlots, Slot};
use super::{PostError, SendRequest};
use crate::{Result, WorkCompletion, sys};

/// The sending half of a [`QueuePair`](super::QueuePair).
///
/// Each request takes a slot until its completion, or that of a later request, is passed to
/// [`complete`](Self::complete). On iWARP a read may complete after later requests, and keeps its slot
/// until then.
#[derive(Debug)]
pub struct SendQueue {
    chain: Chain<sys::ibv_send_wr>,
    slots: SendSlots,
    queue_pair: Arc<OwnedQueuePair>,
}

impl SendQueue {
    pub(super) fn new(queue_pair: Arc<OwnedQueuePair>) -> Self {
        Self {
            chain: Chain::new(queue_pair.capacity.sends),
            slots: SendSlots::new(queue_pair.capacity.sends, queue_pair.is_iwarp),
            queue_pair,
        }
    }

    /// How many more requests fit.
    #[inline]
    pub fn free_slots(&self) -> usize {
        self.slots.free()
    }

    /// How many requests hold a slot.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.slots.taken()
    }

    /// Posts as many of `requests` as there are free slots, as one chain, and says how many. The rest
    /// are not taken from the iterator. The connection must be established, or at least accepted.
    ///
    /// The request that takes the last slot is signalled even if it did not ask to be, so that a
    /// full queue always yields a completion. On iWARP so is every read, and every send or write of
    /// 4,096 bytes or more, whose bytes the device could otherwise read after a later completion.
    /// Ids need not be unique.
    ///
    /// # Safety
    ///
    /// Until the completion of a posted request or of a later one is polled, or the queue pair is
    /// destroyed, nothing may write its bytes, and its region must stay alive. Inline bytes are
    /// exempt. Nor may anything use the bytes that a read or an atomic fills, until its own
    /// completion, or except on iWARP that of a later request. A window must stay alive as a region must, or until the queue pair has failed.
    /// No completion may be passed to the safe
    /// [`QueuePair::complete`](crate::QueuePair::complete), which trusts ids.
    #[inline]
    pub unsafe fn post<'a>(
        &mut self,
        requests: impl IntoIterator<Item = SendRequest<'a>>,
    ) -> Result<usize, PostError> {
        // SAFETY: the caller's promise, and the requests are borrowed for this call.
        unsafe { self.post_as(requests, SendRequest::to_raw) }
    }

    /// [`post`](Self::post) for one request, in a third of the instructions.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub unsafe fn post_one(&mut self, request: SendRequest<'_>) -> Result<usize, PostError> {
        let (queue_pair, free) = (&*self.queue_pair, self.slots.free());
        let invalid = |error| PostError { posted: 0, error };
        queue_pair.admit().map_err(invalid)?;
        if free == 0 {
            return Ok(0);
        }
        let mut link = [request.to_raw(queue_pair, free == 1).map_err(invalid)?];
        let slot = Slot::of(&link[0].0);
        // SAFETY: as in `post_as`.
        let post = |head, bad| unsafe { sys::ibv_post_send(queue_pair.handle.as_ptr(), head, bad) };
        let result = post_links(&mut link, queue_pair, post);
        if !matches!(result, Err(PostError { posted: 0, .. })) {
            self.slots.take(slot);
        }
        result
    }

    /// # Safety
    ///
    /// As for [`post`](Self::post). `to_raw` gives requests that are valid for this queue pair.
    #[inline]
    pub(super) unsafe fn post_as<R>(
        &mut self,
        requests: impl IntoIterator<Item = R>,
        to_raw: impl Fn(R, &OwnedQueuePair, bool) -> Result<(sys::ibv_send_wr, sys::ibv_sge)>,
    ) -> Result<usize, PostError> {
        let queue_pair = &*self.queue_pair;
        let admitted = self.slots.admit(requests.into_iter());
        let links = admitted.map(|(request, must_signal)| to_raw(request, queue_pair, must_signal));
        // SAFETY: the queue pair is alive, the chain is well formed, and inline bytes are borrowed
        // for this call. The caller answers for the other bytes.
        let post = |head, bad| unsafe { sys::ibv_post_send(queue_pair.handle.as_ptr(), head, bad) };
        let result = self.chain.post(queue_pair, links, post);
        let posted = result.as_ref().map_or_else(|error| error.posted, |&posted| posted);
        self.chain.requests().take(posted).for_each(|request| self.slots.take(Slot::of(request)));
        result
    }

    /// Frees the slots of the request that `completion` is for and of all before it, and says how
    /// many. Pass every send completion once, in the order polled; one that matches nothing here
    /// frees nothing.
    ///
    /// After a failed completion, both halves refuse further posts.
    #[inline]
    pub fn complete(&mut self, completion: &WorkCompletion) -> usize {
        if completion.qp_num() != self.queue_pair.number {
            return 0;
        }
        let succeeded = completion.status().is_success();
        let freed = self.slots.complete(completion.id(), succeeded);
        if !succeeded && freed != 0 {
            self.queue_pair.note_failure();
        }
        freed
    }
}
