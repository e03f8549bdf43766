//! verbstream, through its public API.

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use verbstream::{Config, Connection, MessageStream};
use verbstream_workloads::queues::{Receiver, Sender};
use verbstream_workloads::{Job, Outcome, Role, Rx, announce, fan_out};

use super::options::{LinkOptions, Wait};

pub(crate) async fn run(
    job: &Job,
    role: Role,
    address: &str,
    options: LinkOptions,
) -> Result<Outcome> {
    let (rx, tx) = connect(role, address, options).await?.into_split();
    let mut writers = vec![tx.clone(); job.writers.into()];
    if options.own_contexts && role == Role::Client {
        for writer in &mut writers[1..] {
            *writer = tx.with_own_context()?;
        }
    }
    let (mut tx, mut rx) = (Sender { queue: tx, writers }, Receiver(rx));
    let outcome = if options.stream && role == Role::Server {
        let mut stream = StreamReceiver(rx.0.into_stream());
        let outcome = verbstream_workloads::run(job, role, &mut tx, &mut stream).await?;
        rx = Receiver(stream.0.into_inner());
        outcome
    } else {
        verbstream_workloads::run(job, role, &mut tx, &mut rx).await?
    };
    tx.queue.shutdown().await?;
    // A plain end has no end mark, so the client disconnects.
    let ends_first = options.plain.is_some() && role == Role::Client;
    ensure!(ends_first || rx.0.next_batch(1).await?.is_none(), "a message came after the last");
    Ok(outcome)
}

/// The server publishes to the client's `--peers` subscribers.
pub(crate) async fn run_feed(
    job: &Job,
    role: Role,
    address: &str,
    options: LinkOptions,
) -> Result<Outcome> {
    let config = config(role, options);
    if role == Role::Server {
        let listener = config.listen(address).await?;
        announce(listener.local_addr());
        let queue = listener.into_send_queue();
        let peers = queue.peers().context("it is no feed")?;
        while peers.count() < options.peers as usize && peers.next_event().await.is_some() {}
        let mut tx = Sender { queue, writers: Vec::new() };
        let outcome = fan_out::publish(job, &mut tx).await?;
        return Ok(tx.queue.shutdown().await.map(|()| outcome)?);
    }
    let mut subscribers = Vec::new();
    for _ in 0..options.peers {
        subscribers.push(Receiver(config.clone().connect(address).await?.into_split().0));
    }
    fan_out::subscribe(job, &mut subscribers).await
}

struct StreamReceiver(MessageStream);

impl Rx for StreamReceiver {
    #[inline]
    async fn receive(&mut self, _: usize, mut read: impl FnMut(&[u8])) -> Result<()> {
        read(&self.0.next().await.context("the peer ended early")??);
        Ok(())
    }
}

pub(super) async fn connect(role: Role, address: &str, options: LinkOptions) -> Result<Connection> {
    let config = config(role, options);
    let config = if options.tls { super::tls::protect(config, role)? } else { config };
    Ok(match role {
        Role::Server => {
            let listener = config.listen(address).await?;
            announce(listener.local_addr());
            listener.accept().await?
        }
        Role::Client => config.connect(address).await?,
    })
}

pub(super) fn config(role: Role, options: LinkOptions) -> Config {
    let mut config = Config::new();
    if let Some(wait) = options.wait {
        config = config.wait(match wait {
            Wait::Sleep => verbstream::Wait::Sleep,
            Wait::Adaptive => verbstream::Wait::Adaptive,
            Wait::Busy => verbstream::Wait::Busy,
        });
    }
    if let Some(size) = options.plain {
        config = config.plain().max_message_size(size);
    }
    if let Some(bytes) = options.loan_pool {
        config = config.loan_pool(bytes);
    }
    if let Some(messages) = options.prefetch {
        config = config.prefetch(messages);
    }
    if let (Role::Client, Some(ip)) = (role, options.client_ip) {
        config = config.local_addr(ip);
    }
    config
}
