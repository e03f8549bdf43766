//! Cuts a loan into writes to the peer's pool. They go ahead of the packet that names the loan, and
//! a connection keeps its order, so the receiver finds it in place.

use std::collections::VecDeque;
use std::sync::Arc;

use verbstream_proto::{LoanFrame, PoolAddress};

use super::fabric::Body;
use crate::send::LoanPool;

/// Together they are a send window, so a loan delays other requests no more than messages do.
const MAX_WRITES: usize = 8;
const SHORTEST_WRITE: usize = 32 << 10;

pub(super) struct LoanWrites {
    pool: Arc<LoanPool>,
    /// Known before any loan is sent.
    pub(super) to: PoolAddress,
    write_len: usize,
    /// Oldest first. The last write of a loan has its first granule.
    in_flight: VecDeque<Option<usize>>,
    pub(super) completed: u64,
}

impl LoanWrites {
    pub(super) fn new(pool: Arc<LoanPool>, send_window: usize) -> Self {
        let write_len = SHORTEST_WRITE.max(send_window / MAX_WRITES);
        Self {
            pool,
            to: PoolAddress::default(),
            write_len,
            in_flight: VecDeque::new(),
            completed: 0,
        }
    }

    /// Takes the start of `unwritten`, unless too many writes are in flight. Gives its length too.
    pub(super) fn next(&mut self, unwritten: &mut LoanFrame) -> Option<(Body, usize)> {
        (self.in_flight.len() < MAX_WRITES).then(|| {
            let (offset, len) = (unwritten.address as usize, unwritten.len.min(self.write_len));
            (unwritten.address, unwritten.len) = ((offset + len) as u64, unwritten.len - len);
            self.in_flight.push_back((unwritten.len == 0).then_some(unwritten.first));
            (Body::Write { offset, len, to: self.to }, len)
        })
    }

    #[cold]
    pub(super) fn complete(&mut self) {
        self.completed += 1;
        if let Some(first) = self.in_flight.pop_front().flatten() {
            self.pool.mark_written(first);
        }
    }
}
