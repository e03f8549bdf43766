//! Cuts a loan into writes to the peer's pool. They go ahead of the packet that names the loan, and
//! a connection keeps its order, so the receiver finds it in place.

use std::ops::Range;

use verbstream_proto::PoolAddress;

use super::fabric::Body;

/// Together they are a send window, so a loan delays other requests no more than messages do.
const MAX_WRITES: usize = 8;
const SHORTEST_WRITE: usize = 32 << 10;

pub(super) struct LoanWrites {
    /// Known before any loan is sent.
    pub(super) to: PoolAddress,
    write_len: usize,
    in_flight: usize,
    pub(super) completed: u64,
}

impl LoanWrites {
    pub(super) fn new(send_window: usize) -> Self {
        let write_len = SHORTEST_WRITE.max(send_window / MAX_WRITES);
        Self { to: PoolAddress::default(), write_len, in_flight: 0, completed: 0 }
    }

    /// Takes the start of `unwritten`, unless too many writes are in flight. Gives its length too.
    pub(super) fn next(&mut self, unwritten: &mut Range<usize>) -> Option<(Body, usize)> {
        (self.in_flight < MAX_WRITES).then(|| {
            let (offset, len) = (unwritten.start, unwritten.len().min(self.write_len));
            (unwritten.start, self.in_flight) = (offset + len, self.in_flight + 1);
            (Body::Write { offset, len, to: self.to }, len)
        })
    }

    pub(super) fn complete(&mut self) {
        (self.in_flight, self.completed) = (self.in_flight - 1, self.completed + 1);
    }
}
