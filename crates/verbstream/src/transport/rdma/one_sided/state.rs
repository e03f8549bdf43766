//! The requests for remote memory that wait or are in flight.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use verbstream_proto::Link;
use verbstream_verbs::raw::{SendQueue, SendRequest};
use verbstream_verbs::{
    MemoryRegion, ProtectionDomain, QueuePairControl, RemoteAddress, Status, WorkCompletion,
};

use super::abilities::Abilities;
use super::grants::{GrantStep, Grants};
use super::operation::{INNER, Operation};
use super::receipts::{HANDOVER, Receipts};
use crate::error::{Error, ErrorKind, Result};
use crate::link::SendContexts;
use crate::nic::{or_lower, post_error, register};
use crate::remote::{Outcome, Verb, Work};
use crate::transport::rdma::requests::{Depths, ONE_SIDED, slot_of};

const SMALLEST_MTU: usize = 256;

/// What a request in the send queue is for.
#[derive(Clone, Copy)]
enum Purpose {
    /// Of an operation, in that many slots.
    Chain {
        operation: u64,
        slots: usize,
    },
    Window(GrantStep),
    /// Its completion empties the send queue.
    Barrier,
    /// The receipt for all that was read from a revoked region.
    Drain {
        grant: u64,
    },
}

impl Purpose {
    fn slots(self) -> usize {
        if let Self::Chain { slots, .. } = self { slots } else { 1 }
    }
}

/// It must be dropped before its queue pair, which a bound window keeps busy.
pub(crate) struct OneSided {
    pub(crate) abilities: Abilities,
    /// The most `slots`.
    depth: usize,
    /// Those that `in_flight` takes, not counting receipts.
    slots: usize,
    pub(crate) grants: Grants,
    /// The registrations beneath buffers.
    pub(crate) regions: HashMap<u64, MemoryRegion>,
    /// A word for each slot, which takes the result of an atomic.
    results: MemoryRegion,
    /// By rising id. Only the first `depth` can be with the device; each of the rest has a future.
    operations: VecDeque<Operation>,
    /// Only on iWARP.
    receipts: Option<Receipts>,
    has_failed: bool,
    /// Oldest first, with consecutive ids.
    in_flight: VecDeque<(u64, Purpose)>,
    next_request: u64,
}

impl OneSided {
    pub(crate) fn new(
        domain: &ProtectionDomain,
        abilities: Abilities,
        depths: Depths,
        runtime: Handle,
    ) -> Result<Self> {
        let results = register(domain, Depths::OWN.remote * size_of::<u64>());
        // A request and its receipt take a slot each.
        let depth =
            depths.remote / if abilities.is_iwarp || abilities.cuts_reads_short { 2 } else { 1 };
        Ok(Self {
            depth,
            slots: 0,
            abilities,
            grants: Grants::new(runtime),
            regions: HashMap::new(),
            results: results.map_err(|error| or_lower(error, "queue_depth"))?,
            operations: VecDeque::with_capacity(depth),
            receipts: abilities.is_iwarp.then(|| Receipts::new(domain)).transpose()?,
            has_failed: false,
            in_flight: VecDeque::with_capacity(depth),
            next_request: ONE_SIDED,
        })
    }

    /// Queues `work`. Its `id` must be above all before it.
    pub(crate) fn submit(
        &mut self,
        id: u64,
        work: Work,

        contexts: &mut SendContexts,
    ) -> oneshot::Receiver<Outcome> {
        let (operation, outcome) = Operation::new(id, work, contexts);
        self.operations.push_back(operation);
        outcome
    }

    /// Posts all that may go now. Windows come first, so that nothing can delay a revocation.
    pub(crate) fn post(
        &mut self,
        sends: &mut SendQueue,
        link: &mut Link,
        contexts: &SendContexts,
        peer_beacon: Option<RemoteAddress>,
    ) -> Result<()> {
        link.hold_data(self.grants.is_revoking());
        while let Some(id) = self.receipts.as_mut().and_then(|it| it.next_echoed(link)) {
            self.finish_request(id);
        }
        while link.may_send() && self.slots < self.depth {
            if self.abilities.repeats_binds && self.grants.is_bind_next() && sends.outstanding() > 0
            {
                return self.await_empty_queue(sends, link);
            }
            let id = self.next_request;
            // For a read that may be cut short, a read of one byte, which is then flushed.
            let mut check = None;
            // If the request needs a receipt, the byte that it may read for one.
            let mut readable = None;
            let mut chain = Vec::new();
            let purpose = if let Some(grant) = self.grants.next_to_drain() {
                readable = Some(peer_beacon);
                Purpose::Drain { grant }
            } else if let Some((step, request)) = self.grants.next_request(id) {
                chain.push(request);
                Purpose::Window(step)
            } else if let Some(index) = self.operations.iter().position(Operation::has_unposted) {
                let operation = &mut self.operations[index];
                // Two chains fill the queue, so that one is posted while the other runs.
                let most = operation.work.spans_left().min(self.depth / 2);
                if self.slots + most > self.depth {
                    break;
                }
                match operation.clear_next_chain(link, contexts) {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(refusal) => {
                        operation.stop(Some(refusal));
                        self.retire(index, 0);
                        continue;
                    }
                }
                let (region, offset) = match operation.registration() {
                    Some(registration) => (&self.regions[&registration], 0),
                    None => (&self.results, result_offset(id)),
                };
                let (verb, byte) = (operation.work.verb, operation.work.readable_byte());
                let needs_receipt = self.receipts.is_some() && matches!(verb, Verb::Write(_));
                readable = needs_receipt.then(|| peer_beacon.or(byte));
                chain.reserve_exact(most + 1);
                let last_len = operation.take_chain(
                    &mut chain,
                    (if needs_receipt { id | HANDOVER } else { id }, most),
                    region,
                    offset,
                );
                if self.abilities.cuts_reads_short && verb == Verb::Read && last_len > SMALLEST_MTU
                {
                    let read =
                        |from| SendRequest::read(id, &self.results, result_offset(id), 1, from);
                    check = byte.map(|from| read(from).signalled(true));
                }
                Purpose::Chain { operation: operation.id, slots: chain.len() }
            } else {
                break;
            };
            let receipts = self.receipts.as_mut().zip(readable);
            let receipt = receipts.and_then(|(receipts, from)| receipts.follow(id, from, link));
            self.in_flight.push_back((id, purpose));
            (self.next_request, self.slots) = (id + 1, self.slots + purpose.slots());
            let last = chain.pop().map(|request| request.signalled(check.is_none()));
            chain.extend(last.into_iter().chain(receipt.or(check)));
            // SAFETY: an operation keeps its buffer, and so its region, until its pieces complete
            // or that region is deregistered. A result's word is reused `depth` requests later. A
            // window stays until its invalidation completes, or `fail` has stopped the queue pair.
            // Nothing looks at the byte that a receipt fills.
            unsafe { sends.post(chain) }.map_err(post_error)?;
            // The echo goes next, or all that follows would delay it. A completion brings us back.
            if readable == Some(None) {
                break;
            }
        }
        Ok(())
    }

    /// Holds everything back, since a bind with nothing before it is never run again.
    fn await_empty_queue(&mut self, sends: &mut SendQueue, link: &mut Link) -> Result<()> {
        link.hold_all();
        if !self.in_flight.iter().any(|(_, purpose)| matches!(purpose, Purpose::Barrier)) {
            let barrier = SendRequest::empty_write(self.next_request).signalled(true);
            self.in_flight.push_back((self.next_request, Purpose::Barrier));
            (self.next_request, self.slots) = (self.next_request + 1, self.slots + 1);
            // SAFETY: it names no memory.
            unsafe { sends.post_one(barrier) }.map_err(post_error)?;
        }
        Ok(())
    }

    /// Whether anything waits for a completion or for credit.
    pub(crate) fn is_busy(&self) -> bool {
        !self.in_flight.is_empty() || !self.operations.is_empty()
    }

    /// Whether the peer has yet to answer a read, a write or an atomic.
    pub(crate) fn awaits_answer(&self) -> bool {
        self.in_flight.iter().any(|(_, purpose)| matches!(purpose, Purpose::Chain { .. }))
    }

    /// Takes the successful completion of one of these requests.
    pub(crate) fn complete(&mut self, completion: &WorkCompletion, sends: &mut SendQueue) {
        sends.complete(completion);
        if completion.id() & INNER == 0
            && !self.receipts.as_mut().is_some_and(|it| it.take_handover(completion.id()))
        {
            self.finish_request(completion.id());
        }
    }

    fn finish_request(&mut self, request: u64) {
        let position = self.in_flight.iter().position(|&(id, _)| id == request);
        let finished = position.and_then(|position| self.in_flight.remove(position));
        self.slots -= finished.map_or(0, |(_, purpose)| purpose.slots());
        match finished {
            Some((_, Purpose::Window(step))) => self.grants.complete(step),
            Some((_, Purpose::Drain { grant })) => self.grants.release(grant),
            Some((id, Purpose::Chain { operation, .. })) => {
                let Some(index) = self.position(operation) else { return };
                let word = self.results.memory().as_ptr().wrapping_add(result_offset(id));
                // SAFETY: the word is aligned and inside the region, and its request has completed.
                let result = unsafe { word.cast::<u64>().read_volatile() };
                self.operations[index].complete_chain();
                self.retire(index, result);
            }
            Some((_, Purpose::Barrier)) | None => {}
        }
    }

    /// The error for a failed completion, if remote memory is its cause.
    pub(crate) fn explain(&self, completion: &WorkCompletion) -> Option<Error> {
        let status = completion.status();
        let request = self.in_flight.iter().find(|&&(id, _)| id == completion.id() & !INNER);
        let text = match (request, status) {
            (
                Some(&(_, Purpose::Chain { operation, .. })),
                Status::REMOTE_ACCESS | Status::REMOTE_INVALID_REQUEST | Status::REMOTE_OPERATION,
            ) => {
                return Some(self.operations[self.position(operation)?].work.refusal(status));
            }
            (_, Status::FLUSHED | Status::LOCAL_OPERATION) if self.abilities.is_iwarp => {
                return self.infer_refusal(slot_of(completion).is_none());
            }
            // Without a receive to fail, a device that refuses its peer only flushes.
            (_, Status::FLUSHED | Status::LOCAL_ACCESS | Status::REMOTE_ACCESS)
                if self.grants.was_used && !self.abilities.is_iwarp =>
            {
                format!(
                    "the device ended the connection, as it does when the peer reaches for memory \
                     that is not exposed to it: {status}; see the peer's error, and connect again"
                )
            }
            _ => return None,
        };
        Some(Error::fatal(ErrorKind::RemoteAccess, text))
    }

    /// An iWARP peer refuses an operation by ending the connection, so that is the likely cause of an
    /// end that leaves one wholly unanswered. `cut_short` says that the end flushed the send queue;
    /// otherwise only what was seen to leave can have reached the peer.
    pub(crate) fn infer_refusal(&self, cut_short: bool) -> Option<Error> {
        let receipts = self.receipts.as_ref()?;
        let operation = self.in_flight.iter().find_map(|&(id, purpose)| {
            let Purpose::Chain { operation, .. } = purpose else { return None };
            let operation = &self.operations[self.position(operation)?];
            (!operation.was_accepted && (cut_short || receipts.has_left(id))).then_some(operation)
        })?;
        Some(operation.work.refusal("the connection ended before it answered, so it refused that or a later operation, unless it died just then"))
    }

    /// Sends every waiter to look at the connection's fault. Buffers stay until this is dropped.
    pub(crate) fn fail(&mut self, queue_pair: &QueuePairControl) {
        if std::mem::replace(&mut self.has_failed, true) {
            return;
        }
        self.operations.iter_mut().for_each(Operation::abandon);
        self.grants.abandon();
        // Deregistering does not stop a request that Soft-iWARP has begun.
        if !self.in_flight.is_empty() {
            // If this fails, the device is gone and runs nothing.
            let _ = queue_pair.fail();
        }
    }

    /// Posts no more of an operation whose caller has gone.
    pub(crate) fn withdraw(&mut self, operation: u64) {
        if let Some(index) = self.position(operation) {
            self.operations[index].stop(None);
            self.retire(index, 0);
        }
    }

    /// Hands an operation back, if the device has finished with it.
    fn retire(&mut self, index: usize, result: u64) {
        if self.operations[index].is_over()
            && let Some(operation) = self.operations.remove(index)
        {
            operation.finish(result);
        }
    }

    fn position(&self, id: u64) -> Option<usize> {
        self.operations.binary_search_by_key(&id, |operation| operation.id).ok()
    }
}

impl Drop for OneSided {
    /// A buffer returns to its pool, and so to the user, only once the device cannot write to it.
    fn drop(&mut self) {
        let failures = self.regions.drain().filter_map(|(_, region)| region.deregister().err());
        if failures.count() > 0 {
            self.operations.drain(..).for_each(std::mem::forget);
        }
    }
}

fn result_offset(request: u64) -> usize {
    (request % Depths::OWN.remote as u64) as usize * size_of::<u64>()
}
