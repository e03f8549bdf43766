//! verbstream's queues as a link.

use std::ops::Range;
use std::slice::ChunksExact;

use anyhow::{Context, Result};
use verbstream::{RecvQueue, SendQueue};

use crate::counters::Counters;
use crate::job::Job;
use crate::link::{Rx, Tx};
use crate::rate::write_stream;

/// A sending half.
#[derive(Debug)]
pub struct Sender {
    /// What a lone writer sends through.
    pub queue: SendQueue,
    /// The handle of each writer's task.
    pub writers: Vec<SendQueue>,
}

impl Sender {
    /// One with a lone writer.
    pub fn new(queue: SendQueue) -> Self {
        Self { queue, writers: Vec::new() }
    }
}

impl Tx for Sender {
    type Error = verbstream::Error;

    #[inline]
    fn send(&mut self, message: &[u8]) -> impl Future<Output = Result<(), Self::Error>> {
        self.queue.send(message)
    }

    #[inline]
    fn send_batch(
        &mut self,
        messages: ChunksExact<'_, u8>,
    ) -> impl Future<Output = Result<(), Self::Error>> {
        self.queue.send_batch(messages)
    }

    #[inline]
    fn send_all(&mut self, messages: &[Vec<u8>]) -> impl Future<Output = Result<(), Self::Error>> {
        self.queue.send_batch(messages)
    }

    #[inline]
    async fn send_in_place(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut loan = self.queue.loan(len).await?;
        fill(&mut loan);
        Ok(self.queue.send_loan(loan).await?)
    }

    async fn send_from_writers(&mut self, job: &Job, numbers: Range<u64>) -> Result<()> {
        let mut tasks = tokio::task::JoinSet::new();
        for (writer, queue) in (0..job.writers).zip(&self.writers) {
            let mut tx = Self::new(queue.clone());
            let (job, numbers) = (*job, numbers.clone());
            tasks.spawn(async move { write_stream(&mut tx, &job, writer, numbers).await });
        }
        tasks.join_all().await.into_iter().collect()
    }

    fn count(&self, counters: &mut Counters) {
        let stats = self.queue.stats();
        (counters.doorbells, counters.waits) = (stats.doorbells, stats.waits);
    }
}

/// A receiving half.
#[derive(Debug)]
pub struct Receiver(pub RecvQueue);

impl Rx for Receiver {
    #[inline]
    async fn receive(&mut self, most: usize, mut read: impl FnMut(&[u8])) -> Result<()> {
        let batch = self.0.next_batch(most).await?.context("the peer ended early")?;
        for message in &batch {
            read(&message);
        }
        Ok(())
    }

    fn count(&self, counters: &mut Counters) {
        let stats = self.0.stats();
        (counters.batches, counters.polls, counters.arms) =
            (stats.batches, stats.polls, stats.arms);
        (counters.sleeps, counters.spins) = (stats.sleeps, stats.spins);
    }
}
