//! One publisher, and subscribers that one thread reads in turn. That thread holds the clock.
//!
//! Each message starts with its number, and no more of it is read.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::job::{Job, Workload};
use crate::link::{Rx, Tx};
use crate::outcome::Outcome;

/// The small messages that one subscriber reads before the next has its turn. Every peer buffers more.
const TURN: u64 = 256;

/// The warm-up, and all messages. Both are whole turns and batches.
fn counts(job: &Job) -> [u64; 2] {
    [job.warm_up(), job.warm_up() + job.count]
        .map(|count| count.next_multiple_of(TURN * job.send_batch as u64))
}

/// Call it once all the subscribers are there.
pub async fn publish(job: &Job, tx: &mut impl Tx) -> Result<Outcome> {
    let mut batch = vec![0; job.size * job.send_batch];
    for first in (0..counts(job)[1]).step_by(job.send_batch) {
        let stamp =
            |message: &mut [u8], number: u64| message[..8].copy_from_slice(&number.to_le_bytes());
        if job.workload == Workload::HandOver {
            tx.send_in_place(job.size, |message| stamp(message, first)).await?;
        } else {
            batch
                .chunks_exact_mut(job.size)
                .zip(first..)
                .for_each(|(message, number)| stamp(message, number));
            tx.send_batch(batch.chunks_exact(job.size)).await?;
        }
    }
    Ok(Outcome::default())
}

/// Its count is that of the messages which were published, and which each subscriber has checked.
pub async fn subscribe(job: &Job, subscribers: &mut [impl Rx]) -> Result<Outcome> {
    let ([warm, all], mut start) = (counts(job), Instant::now());
    let turn = if job.workload == Workload::HandOver { 1 } else { TURN };
    for first in (0..all).step_by(turn as usize) {
        if first == warm {
            start = Instant::now();
        }
        for rx in &mut *subscribers {
            let (mut next, mut is_sound) = (first, true);
            while next < first + turn {
                let most = job.receive_batch.min((first + turn - next) as usize);
                let check = |message: &[u8]| {
                    is_sound &= message.len() == job.size && message[..8] == next.to_le_bytes();
                    next += 1;
                };
                rx.receive(most, check).await?;
            }
            ensure!(is_sound, "a message before {next} is lost or damaged");
        }
    }
    Ok(Outcome {
        messages: all - warm,
        seconds: start.elapsed().as_secs_f64(),
        ..Outcome::default()
    })
}
