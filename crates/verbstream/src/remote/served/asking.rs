//! This end's operations, which it cuts into requests. The peer answers those in order.

use std::collections::VecDeque;

use tokio::sync::oneshot;
use verbstream_proto::{MAX_RANGES, MAX_REQUESTS, RemoteHead, RemoteKind, Violation};

use super::frames::{Body, Chunk};
use crate::remote::work::{Outcome, Verb, Work};
use crate::{Error, Result};

const UNASKED: Violation = Violation("it answered a request that was never made");

struct Operation {
    id: u64,
    work: Work,
    unanswered: usize,
    reply: oneshot::Sender<Outcome>,
}

#[derive(Default)]
pub(super) struct Asking {
    /// By rising id. Each has a request that is unanswered, or that is still to be made.
    operations: VecDeque<Operation>,
    /// For each unanswered request, where the bytes of its answer go.
    unanswered: VecDeque<Body>,
}

impl Asking {
    pub(super) fn submit(&mut self, id: u64, work: Work) -> oneshot::Receiver<Outcome> {
        let (reply, outcome) = oneshot::channel();
        self.operations.push_back(Operation { id, work, unanswered: 0, reply });
        outcome
    }

    /// Its buffer stays until all that was asked is answered.
    pub(super) fn withdraw(&mut self, id: u64) {
        if let Ok(index) = self.operations.binary_search_by_key(&id, |operation| operation.id) {
            match &mut self.operations[index] {
                Operation { unanswered: 0, .. } => drop(self.operations.remove(index)),
                operation => operation.work.stop(),
            }
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.operations.is_empty()
    }

    pub(super) fn has_request(&self) -> bool {
        self.unanswered.len() < MAX_REQUESTS
            && self.operations.iter().any(|it| it.work.spans_left() > 0)
    }

    /// Adds a request for up to `most` bytes, if one may go.
    pub(super) fn ask(&mut self, chunk: &mut Chunk, most: usize) -> bool {
        let next = self.operations.iter_mut().find(|operation| operation.work.spans_left() > 0);
        let Some(Operation { work, unanswered, .. }) =
            next.filter(|_| self.unanswered.len() < MAX_REQUESTS)
        else {
            return false;
        };
        let kind = match work.verb {
            Verb::Read => RemoteKind::Read,
            Verb::Write(_) => RemoteKind::Write,
            Verb::CompareAndSwap { expected, new } => RemoteKind::CompareAndSwap(expected, new),
            Verb::FetchAdd(addend) => RemoteKind::FetchAdd(addend),
        };
        let (key, memory) = (
            work.target.start.key,
            work.buffer.as_ref().map(|it| it.registration().memory.clone()),
        );
        let pieces = work.take(most).take(MAX_RANGES);
        let (ranges, ours) = pieces
            .map(|it| ((it.remote.address, it.len as u32), it.local..it.local + it.len))
            .unzip();
        let (body, none) = (Body { memory, ranges: ours }, Body::default);
        let (sent, awaited) = match kind {
            RemoteKind::Read => (none(), body),
            RemoteKind::Write => (body, none()),
            _ => (none(), none()),
        };
        chunk.push(&RemoteHead { kind, key, ranges }, sent);
        self.unanswered.push_back(awaited);
        *unanswered += 1;
        true
    }

    /// Where the bytes of the answer that has begun go. [`finish`](Self::finish) must follow them.
    pub(super) fn take_answer(&mut self) -> Result<Body> {
        self.unanswered.front_mut().map(std::mem::take).ok_or_else(|| Error::violation(UNASKED))
    }

    pub(super) fn finish(&mut self, old: u64) {
        self.unanswered.pop_front();
        let Some(operation) = self.operations.front_mut() else { return };
        operation.unanswered -= 1;
        if operation.unanswered + operation.work.spans_left() == 0
            && let Some(Operation { work, reply, .. }) = self.operations.pop_front()
        {
            // If the caller has gone, the buffer goes back to its pool.
            let _ = reply.send(Ok((work, old)));
        }
    }

    pub(super) fn refusal(&self) -> Error {
        let refused = self.operations.front().filter(|operation| operation.unanswered > 0);
        refused
            .map_or_else(|| Error::violation(UNASKED), |it| it.work.refusal("it is not exposed so"))
    }
}
