//! verbstream, through its public API.

use std::ops::Range;
use std::slice::ChunksExact;

use anyhow::{Context, Result, ensure};
use verbstream::{Config, Connection, RecvQueue, SendQueue};
use verbstream_workloads::{Counters, Job, Outcome, Role, Rx, Tx, announce, write_stream};

use crate::worker::{Tuning, Wait};

pub(crate) async fn run(job: &Job, role: Role, address: &str, tuning: Tuning) -> Result<Outcome> {
    let (rx, tx) = connect(role, address, tuning).await?.into_split();
    let mut writers = vec![tx.clone(); job.writers.into()];
    if tuning.own_contexts && role == Role::Client {
        for writer in &mut writers[1..] {
            *writer = tx.with_own_context()?;
        }
    }
    let (mut tx, mut rx) = (Sender { queue: tx, writers }, Receiver(rx));
    let outcome = verbstream_workloads::run(job, role, &mut tx, &mut rx).await?;
    tx.queue.shutdown().await?;
    // A plain end has no end mark, so the client disconnects.
    let ends_first = tuning.plain.is_some() && role == Role::Client;
    ensure!(ends_first || rx.0.next_batch(1).await?.is_none(), "a message came after the last");
    Ok(outcome)
}

pub(super) async fn connect(role: Role, address: &str, tuning: Tuning) -> Result<Connection> {
    let config = config(role, tuning);
    Ok(match role {
        Role::Server => {
            let listener = config.listen(address).await?;
            announce(listener.local_addr());
            listener.accept().await?
        }
        Role::Client => config.connect(address).await?,
    })
}

pub(super) fn config(role: Role, tuning: Tuning) -> Config {
    let mut config = Config::new();
    if let Some(wait) = tuning.wait {
        config = config.wait(match wait {
            Wait::Sleep => verbstream::Wait::Sleep,
            Wait::Adaptive => verbstream::Wait::Adaptive,
            Wait::Busy => verbstream::Wait::Busy,
        });
    }
    if let Some(size) = tuning.plain {
        config = config.plain().max_message_size(size);
    }
    if let Some(messages) = tuning.prefetch {
        config = config.prefetch(messages);
    }
    if let (Role::Client, Some(ip)) = (role, tuning.client_ip) {
        config = config.local_addr(ip);
    }
    config
}

pub(super) struct Sender {
    pub(super) queue: SendQueue,
    /// The handle of each writer's task.
    writers: Vec<SendQueue>,
}

impl Sender {
    pub(super) fn new(queue: SendQueue) -> Self {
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

pub(super) struct Receiver(pub(super) RecvQueue);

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
