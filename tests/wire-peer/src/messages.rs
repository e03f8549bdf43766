//! The messages that each end sends, and the check that they all arrived.

use anyhow::{Result, ensure};
use verbstream::SendQueue;

/// Empty, around a block, a packet and a fan-in queue's packet, and larger than a window.
const LENGTHS: [usize; 16] =
    [0, 1, 7, 63, 64, 65, 0, 1_000, 2_047, 2_048, 16_383, 16_384, 16_385, 100_001, 1_500_000, 0];
/// Short messages in the batch that follows: first of one length, then of many.
const BATCH: usize = 2_000;
const COUNT: usize = LENGTHS.len() + BATCH;

/// The end that sends. Each has bytes of its own, so an echo does not pass.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Sender {
    Server,
    Client,
}

impl Sender {
    fn message(self, index: usize) -> Vec<u8> {
        let short = if index < COUNT / 2 { 24 } else { index * 37 % 300 };
        let mut bytes = vec![0; LENGTHS.get(index).copied().unwrap_or(short)];
        fastrand::Rng::with_seed(2 * index as u64 + self as u64).fill(&mut bytes);
        bytes
    }

    /// Sends every message, and then the end mark.
    pub(crate) async fn send_all(self, tx: SendQueue) -> Result<()> {
        for index in 0..LENGTHS.len() {
            tx.send(&self.message(index)).await?;
        }
        tx.send_batch((LENGTHS.len()..COUNT).map(|index| self.message(index))).await?;
        Ok(tx.shutdown().await?)
    }
}

/// Compares what arrives with what [`Sender::send_all`] sends.
pub(crate) struct Checker {
    from: Sender,
    received: usize,
}

impl Checker {
    pub(crate) fn new(from: Sender) -> Self {
        Self { from, received: 0 }
    }

    pub(crate) fn check(&mut self, message: &[u8]) -> Result<()> {
        let Self { from, received } = *self;
        ensure!(*message == *from.message(received), "message {received} of {from:?} differs");
        self.received += 1;
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<()> {
        let Self { from, received } = self;
        ensure!(received == COUNT, "{from:?} ended after {received} of {COUNT} messages");
        Ok(())
    }
}
