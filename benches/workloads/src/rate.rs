//! Messages one way, as fast as they go.
//!
//! The receiver takes the whole warm-up, starts its clock and only then tells the sender to go on,
//! so no timed message is under way before the clock runs.

use std::hint::black_box;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::job::{Job, Workload};
use crate::link::{Rx, Tx};
use crate::outcome::{Outcome, Stopwatch};
use crate::payload::{Check, Checker, LINE, Messages, write_whole};

/// Small messages are numbered this many bytes ahead of their sends. A copy straight after the
/// store of its number would stall on that store, and the benchmark would measure the stall.
const STAMP_AHEAD: usize = 4096;

/// The numbers of each writer's warm-up and timed messages.
pub(crate) fn phases(job: &Job) -> [Range<u64>; 2] {
    let [warm_up, timed] = [job.warm_up(), job.count].map(|all| all.div_ceil(job.writers.into()));
    [0..warm_up, warm_up..warm_up + timed]
}

fn of_all_writers(job: &Job, numbers: &Range<u64>) -> u64 {
    (numbers.end - numbers.start) * u64::from(job.writers)
}

fn is_in_place(job: &Job) -> bool {
    matches!(job.workload, Workload::Loans | Workload::HandOver)
}

fn stamped_at_once(job: &Job) -> usize {
    (STAMP_AHEAD / job.size).max(1).next_multiple_of(job.send_batch)
}

pub(crate) async fn send(job: &Job, tx: &mut impl Tx, rx: &mut impl Rx) -> Result<Outcome> {
    let [warm_up, timed] = phases(job);
    let messages = of_all_writers(job, &timed);
    // Made here, so that the timed part counts no allocation of the harness.
    let mut buffer = Messages::new(0, job.size, stamped_at_once(job));
    send_phase(tx, job, &mut buffer, warm_up).await?;
    rx.receive(1, |_| ()).await?;
    let stopwatch = Stopwatch::start(tx, rx);
    send_phase(tx, job, &mut buffer, timed).await?;
    rx.receive(1, |_| ()).await?;
    Ok(stopwatch.stop(messages, tx, rx))
}

async fn send_phase(
    tx: &mut impl Tx,
    job: &Job,
    buffer: &mut Messages,
    numbers: Range<u64>,
) -> Result<()> {
    if is_in_place(job) {
        let written = if job.workload == Workload::Loans { job.size } else { LINE };
        for number in numbers {
            tx.send_in_place(job.size, |message| write_whole(&mut message[..written], number))
                .await?;
        }
        return Ok(());
    }
    match job.writers {
        1 => write(tx, job, buffer, numbers).await,
        _ => tx.send_from_writers(job, numbers).await,
    }
}

/// Sends the messages of one writer among several.
pub async fn write_stream(
    tx: &mut impl Tx,
    job: &Job,
    writer: u8,
    numbers: Range<u64>,
) -> Result<()> {
    write(tx, job, &mut Messages::new(writer, job.size, stamped_at_once(job)), numbers).await
}

async fn write(
    tx: &mut impl Tx,
    job: &Job,
    messages: &mut Messages,
    numbers: Range<u64>,
) -> Result<()> {
    let at_once = stamped_at_once(job);
    for first in numbers.clone().step_by(at_once) {
        let stamped = messages.stamp(first, (numbers.end - first).min(at_once as u64) as usize);
        if job.send_batch == 1 {
            for message in stamped.chunks_exact(job.size) {
                tx.send(message).await?;
            }
        } else {
            for batch in stamped.chunks(job.size * job.send_batch) {
                tx.send_batch(batch.chunks_exact(job.size)).await?;
            }
        }
    }
    Ok(())
}

pub(crate) async fn receive(
    job: &Job,
    tx: &mut impl Tx,
    rx: &mut impl Rx,
    mut checker: impl Check,
) -> Result<Outcome> {
    let [warm_up, timed] = phases(job).map(|numbers| of_all_writers(job, &numbers));
    // A byte stream knows a message only by its length.
    let signal = vec![0; if is_in_place(job) { LINE } else { job.size }];
    read_until(warm_up, job.receive_batch, rx, &mut checker).await?;
    let stopwatch = Stopwatch::start(tx, rx);
    tx.send(&signal).await?;
    read_until(warm_up + timed, job.receive_batch, rx, &mut checker).await?;
    let outcome = stopwatch.stop(timed, tx, rx);
    tx.send(&signal).await?;
    Ok(outcome)
}

async fn read_until(
    total: u64,
    most: usize,
    rx: &mut impl Rx,
    checker: &mut impl Check,
) -> Result<()> {
    while checker.seen()? < total {
        rx.receive(most, |message| checker.check(message)).await?;
    }
    ensure!(checker.seen()? == total, "more messages came than were sent");
    Ok(())
}

/// Makes and checks the job's messages with no transport between: the harness's own cost.
pub fn stamp_and_check(job: &Job) -> Result<Outcome> {
    let at_once = stamped_at_once(job);
    let mut messages = Messages::new(0, job.size, at_once);
    let mut checker = Checker::new(job.size);
    let start = Instant::now();
    for first in (0..job.count).step_by(at_once) {
        for message in black_box(messages.stamp(first, at_once)).chunks_exact(job.size) {
            checker.check(message);
        }
    }
    let seconds = start.elapsed().as_secs_f64();
    Ok(Outcome { messages: checker.seen()?, seconds, ..Outcome::default() })
}
