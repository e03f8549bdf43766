//! One busy peer among idle ones, all in one queue.

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use verbstream::Config;
use verbstream_workloads::queues::{Receiver, Sender};
use verbstream_workloads::{Footprint, Job, Outcome, Role, announce};

use super::options::LinkOptions;
use super::verbstream::config;

pub(crate) async fn run(
    job: &Job,
    role: Role,
    address: &str,
    options: LinkOptions,
) -> Result<Outcome> {
    allow_all_descriptors()?;
    match role {
        Role::Server => serve(job, address, config(role, options), options.peers).await,
        Role::Client => connect(job, address, config(role, options), options.peers).await,
    }
}

pub(super) fn allow_all_descriptors() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?)
}

async fn serve(job: &Job, address: &str, config: Config, peers: u32) -> Result<Outcome> {
    let listener = config.listen(address).await?;
    announce(listener.local_addr());
    let (mut rx, mut last, mut with_one) = (listener.into_recv_queue(), None, 0);
    for greeted in 0..peers {
        let greeting = rx.recv().await?.context("the queue ended")?;
        let tx = greeting.reply_to().context("a message has no peer")?;
        tx.send(&greeting).await?;
        last = Some(tx.clone());
        if greeted == 0 {
            with_one = status_bytes("VmRSS")?;
        }
    }
    let growth = status_bytes("VmRSS")?.saturating_sub(with_one);
    let footprint = (peers > 1).then_some(Footprint {
        resident_a_peer: growth / u64::from(peers.max(2) - 1),
        locked: status_bytes("VmPin")?,
    });

    let roster = rx.peers().context("the queue has no peers")?;
    let (mut tx, mut rx) = (Sender::new(last.context("--peers must be at least 1")?), Receiver(rx));
    let outcome = verbstream_workloads::run(job, Role::Server, &mut tx, &mut rx).await?;
    ensure!(roster.count() == peers as usize, "a peer was lost");
    tx.queue.shutdown().await?;
    Ok(Outcome { footprint, ..outcome })
}

/// Each peer exchanges one message, so that its memory is in use. The last goes on to be busy.
async fn connect(job: &Job, address: &str, config: Config, peers: u32) -> Result<Outcome> {
    let mut ends = Vec::new();
    for remaining in (0..peers).rev() {
        // Only the server's memory is measured, and this keeps the client's small.
        let config = if remaining > 0 { config.clone().queue_depth(1) } else { config.clone() };
        let (mut rx, tx) = config.connect(address).await?.into_split();
        tx.send(b"hello").await?;
        rx.recv().await?;
        ends.push((rx, tx));
    }
    let (rx, tx) = ends.pop().context("--peers must be at least 1")?;
    let (mut tx, mut rx) = (Sender::new(tx), Receiver(rx));
    let outcome = verbstream_workloads::run(job, Role::Client, &mut tx, &mut rx).await?;
    ensure!(rx.0.next_batch(1).await?.is_none(), "a message came after the last");
    Ok(outcome)
}

fn status_bytes(field: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let kibibytes = value.and_then(|value| value.split_whitespace().next());
    Ok(kibibytes.with_context(|| format!("the kernel reports no {field}"))?.parse::<u64>()? << 10)
}
