//! A cursor over the bytes of a queue's messages.

use std::task::{Context, Poll, ready};

use super::RecvQueue;
use crate::Result;

/// Messages in one batch. Their window returns only when all are read. A guess.
const BATCH: usize = 8;

#[derive(Debug)]
pub(crate) struct ByteReader {
    queue: RecvQueue,
    /// In the queue's last batch: the messages left, and the run, message and byte that come next.
    left: usize,
    run: usize,
    message: usize,
    offset: usize,
}

impl ByteReader {
    pub(crate) fn new(queue: RecvQueue) -> Self {
        Self { queue, left: 0, run: 0, message: 0, offset: 0 }
    }

    /// Afterwards, [`bytes`](Self::bytes) is empty only at the end.
    pub(crate) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        while self.left == 0 {
            let Some(batch) = ready!(self.queue.poll_next_batch(cx, BATCH))? else { break };
            (self.left, self.run, self.message, self.offset) = (batch.len(), 0, batch.0.skip(), 0);
            self.consume(0);
        }
        Poll::Ready(Ok(()))
    }

    /// The rest of the current message.
    pub(crate) fn bytes(&self) -> &[u8] {
        let run = self.queue.stream.lent().get(self.run).filter(|_| self.left > 0);
        run.and_then(|run| run.message(self.message)).map_or(&[], |message| &message[self.offset..])
    }

    /// Moves on by `len` of those bytes, and past any empty messages.
    pub(crate) fn consume(&mut self, len: usize) {
        self.offset += len.min(self.bytes().len());
        while self.left > 0 && self.bytes().is_empty() {
            (self.left, self.message, self.offset) = (self.left - 1, self.message + 1, 0);
            if self.left == 0 {
                // The reader may now write for a long time, and the peer must be able to as well.
                self.queue.stream.release();
            } else if self.message == self.queue.stream.lent()[self.run].count() {
                (self.run, self.message) = (self.run + 1, 0);
            }
        }
    }
}
