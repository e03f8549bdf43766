//! RDMA reads and writes of a region that the server exposes.
//!
//! As with messages, the server holds the clock: it starts it after the warm-up, tells the client
//! to go on, and stops it when the client says that it is done. The bytes are checked after that.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use verbstream::remote::{Access, Buffer, Descriptor, Region, RemoteMemory};
use verbstream::{Message, RecvQueue, SendQueue};
use verbstream_workloads::{Job, Outcome, Role, Workload};

use super::options::LinkOptions;

/// Operations under way at once, each on a buffer and a part of the region of its own.
const LANES: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Read,
    Write,
}

pub(crate) async fn run(
    operation: Operation,
    job: &Job,
    role: Role,
    address: &str,
    options: LinkOptions,
) -> Result<Outcome> {
    ensure!(job.workload == Workload::Rate, "remote memory is measured only by `rate`");
    let (mut rx, tx) = super::verbstream::connect(role, address, options).await?.into_split();
    let outcome = match role {
        Role::Server => serve(operation, job, &tx, &mut rx).await?,
        Role::Client => operate(operation, job, &tx, &mut rx).await?,
    };
    tx.shutdown().await?;
    ensure!(rx.recv().await?.is_none(), "a message came after the last");
    Ok(outcome)
}

async fn serve(
    operation: Operation,
    job: &Job,
    tx: &SendQueue,
    rx: &mut RecvQueue,
) -> Result<Outcome> {
    let mut region = Region::new(lanes(job) * job.size)?;
    let access = match operation {
        Operation::Read => {
            fill(region.chunks_mut(job.size));
            Access::READ
        }
        Operation::Write => Access::WRITE,
    };
    let exposure = tx.remote_memory()?.expose(region, access).await?;
    tx.send(&exposure.descriptor().to_bytes()).await?;
    next(rx).await?;
    let start = Instant::now();
    tx.send(b"go on").await?;
    next(rx).await?;
    let seconds = start.elapsed().as_secs_f64();
    check(exposure.revoke().await?.chunks(job.size))?;
    Ok(Outcome { messages: job.count, seconds, ..Outcome::default() })
}

async fn operate(
    operation: Operation,
    job: &Job,
    tx: &SendQueue,
    rx: &mut RecvQueue,
) -> Result<Outcome> {
    let memory = tx.remote_memory()?;
    let mut region = Region::new(lanes(job) * job.size)?;
    if operation == Operation::Write {
        fill(region.chunks_mut(job.size));
    }
    let buffers = memory.register(region, job.size).await?;
    let target = Descriptor::from_bytes(&next(rx).await?)?;
    let buffers = repeat(operation, &memory, target, buffers, job.warm_up()).await?;
    tx.send(b"warm").await?;
    next(rx).await?;
    let buffers = repeat(operation, &memory, target, buffers, job.count).await?;
    tx.send(b"done").await?;
    check(buffers.iter().map(|buffer| &buffer[..]))?;
    Ok(Outcome::default())
}

/// Performs `count` operations, spread evenly over the buffers.
async fn repeat(
    operation: Operation,
    memory: &RemoteMemory,
    target: Descriptor,
    buffers: Vec<Buffer>,
    count: u64,
) -> verbstream::Result<Vec<Buffer>> {
    let lanes = buffers.len();
    let lane = async |(mut buffer, index): (Buffer, u64)| {
        let offset = index * buffer.len() as u64;
        for _ in (index..count).step_by(lanes) {
            buffer = match operation {
                Operation::Read => memory.read(target, offset, buffer).await?,
                Operation::Write => memory.write(target, offset, buffer).await?,
            };
        }
        Ok(buffer)
    };
    try_join_all(buffers.into_iter().zip(0..).map(lane)).await
}

fn lanes(job: &Job) -> usize {
    job.count.min(LANES as u64) as usize
}

fn fill<'a>(parts: impl Iterator<Item = &'a mut [u8]>) {
    parts.zip(1..).for_each(|(part, number)| part.fill(number));
}

fn check<'a>(parts: impl Iterator<Item = &'a [u8]>) -> Result<()> {
    for (part, number) in parts.zip(1..) {
        ensure!(part.iter().all(|&byte| byte == number), "part {number} is damaged");
    }
    Ok(())
}

async fn next(rx: &mut RecvQueue) -> Result<Message> {
    rx.recv().await?.context("the peer ended early")
}
