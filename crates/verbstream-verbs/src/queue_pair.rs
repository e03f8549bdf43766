//! The safe queue pair, which owns the buffers that are in flight.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::raw::{self, PostError, ReceiveRequest, SendRequest};
use crate::{
    Buffer, Capacity, CmId, CompletionQueue, ProtectionDomain, QueuePairControl, Result,
    WorkCompletion,
};

/// Which sends of a chain yield a completion when they succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// Every one.
    Each,
    /// Only the last, whose completion gives back all the buffers. On iWARP, each send of 4,096
    /// bytes or more yields one too, since only that keeps the device from reading it later.
    Last,
}

/// A reliable-connection queue pair that owns each [`Buffer`] from posting until
/// [`complete`](Self::complete) or [`destroy`](Self::destroy) gives it back.
///
/// Neither posting nor completing allocates. Dropping it disconnects, and drops the buffers.
#[derive(Debug)]
pub struct QueuePair {
    // Declared first, so that the device stops before the buffers go.
    raw: raw::QueuePair,
    sends: InFlight,
    receives: InFlight,
}

/// Buffers with their request ids, which ascend.
type InFlight = VecDeque<(u64, Buffer)>;

/// Set in the ids of receives, since a failed completion does not tell its kind.
const RECEIVE: u64 = 1 << 63;

/// The first of `count` ids that this process has never used. Thus no completion that is stale,
/// blank, repeated or another queue pair's can free a buffer that the device still has.
fn fresh_ids(count: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(count as u64, Ordering::Relaxed)
}

impl QueuePair {
    /// Creates the queue pair of `id`; see [`raw::QueuePair::new`] for what the arguments must be.
    pub fn new(
        id: &CmId,
        domain: &ProtectionDomain,
        send_completions: &CompletionQueue,
        receive_completions: &CompletionQueue,
        capacity: Capacity,
    ) -> Result<Self> {
        Ok(Self {
            raw: raw::QueuePair::new(id, domain, send_completions, receive_completions, capacity)?,
            sends: VecDeque::with_capacity(capacity.sends as usize),
            receives: VecDeque::with_capacity(capacity.receives as usize),
        })
    }

    /// Its number, capacity, events and error state.
    pub fn control(&self) -> &QueuePairControl {
        &self.raw.control
    }

    /// Posts as many receives as fit, as one chain, taking them from the front of `buffers`, and says
    /// how many. After an error too, `buffers` holds exactly those that were not posted.
    pub fn post_receives(&mut self, buffers: &mut VecDeque<Buffer>) -> Result<usize> {
        let room = self.control().capacity().receives as usize - self.receives.len();
        let count = buffers.len().min(room);
        let first_id = RECEIVE | fresh_ids(count);
        let requests = buffers.range(..count).zip(first_id..).map(|(buffer, id)| {
            ReceiveRequest::new(id, buffer.region(), buffer.offset(), buffer.capacity())
        });
        // SAFETY: the posted buffers move into `self`, which hides them until they complete. The ids
        // are fresh.
        let result = unsafe { self.raw.receives.post(requests) };
        keep_posted(result, first_id, buffers, &mut self.receives)
    }

    /// Like [`post_receives`](Self::post_receives), but sends each buffer's contents as one message,
    /// inline if they fit.
    ///
    /// If an error cuts a [`Signal::Last`] chain short, the buffers that were posted come back with
    /// the next chain's.
    pub fn post_sends(&mut self, buffers: &mut VecDeque<Buffer>, signal: Signal) -> Result<usize> {
        let count = buffers.len().min(self.raw.sends.free_slots());
        let first_id = fresh_ids(count);
        let end_id = first_id + count as u64;
        let requests = buffers.iter().zip(first_id..end_id).map(|(buffer, id)| {
            let request = SendRequest::new(id, buffer.region(), buffer.offset(), buffer.len())
                .inline_if_small();
            request.signalled(signal == Signal::Each || id + 1 == end_id)
        });
        // SAFETY: as in `post_receives`.
        let result = unsafe { self.raw.sends.post(requests) };
        keep_posted(result, first_id, buffers, &mut self.sends)
    }

    /// Gives back the buffers that `completion` frees, whether it succeeded or failed.
    ///
    /// For a receive that is one buffer, holding the message, or nothing after a failure. For a send
    /// it is that buffer and all sent before it, oldest first. A completion that is not for a request
    /// in flight here frees none.
    #[must_use = "buffers that are not taken are dropped"]
    pub fn complete(
        &mut self,
        completion: &WorkCompletion,
    ) -> impl ExactSizeIterator<Item = Buffer> + use<'_> {
        let find = |queue: &InFlight| queue.binary_search_by_key(&completion.id(), |&(id, _)| id);
        let freed = if completion.id() & RECEIVE == 0 {
            self.raw.sends.complete(completion);
            let count = find(&self.sends).map_or(0, |index| index + 1);
            self.sends.drain(..count)
        } else if let Ok(index) = find(&self.receives) {
            if !completion.status().is_success() {
                self.raw.receives.note_failure();
            }
            self.receives[index].1.set_received(completion.byte_len());
            self.receives.drain(index..=index)
        } else {
            self.receives.drain(..0)
        };
        freed.map(|(_, buffer)| buffer)
    }

    /// Disconnects, destroys the queue pair, and gives back the buffers still in flight: the sends,
    /// then the receives, emptied. If the device refuses, they are leaked.
    pub fn destroy(self) -> Result<Vec<Buffer>> {
        let Self { raw, sends, mut receives } = self;
        if let Err(error) = raw.destroy() {
            mem::forget((sends, receives));
            return Err(error);
        }
        receives.iter_mut().for_each(|(_, buffer)| buffer.set_received(0));
        Ok(sends.into_iter().chain(receives).map(|(_, buffer)| buffer).collect())
    }
}

fn keep_posted(
    result: Result<usize, PostError>,
    first_id: u64,
    buffers: &mut VecDeque<Buffer>,
    in_flight: &mut InFlight,
) -> Result<usize> {
    let posted = result.as_ref().map_or_else(|error| error.posted, |&posted| posted);
    in_flight.extend((first_id..).zip(buffers.drain(..posted)));
    Ok(result?)
}
