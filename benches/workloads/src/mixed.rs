//! A rate of messages whose lengths run from 16 to 112 bytes, with no two neighbours alike.
//!
//! A message is its number, and then as much of a fixed pattern as fits.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

use crate::job::Job;
use crate::link::{Rx, Tx};
use crate::outcome::{Outcome, Stopwatch};
use crate::payload::Check;
use crate::rate::phases;

/// The lengths repeat after this many messages, which are numbered together ahead of their sends.
const ROUND: usize = 256;

fn round() -> Vec<Vec<u8>> {
    (0..ROUND).map(|index| (0..16 + index * 37 % 97).map(|byte| byte as u8).collect()).collect()
}

pub(crate) async fn send(job: &Job, tx: &mut impl Tx, rx: &mut impl Rx) -> Result<Outcome> {
    ensure!(job.writers == 1, "mixed lengths have one writer");
    let ([warm_up, timed], mut messages) = (phases(job), round());
    write(tx, job, &mut messages, warm_up).await?;
    rx.receive(1, |_| ()).await?;
    let stopwatch = Stopwatch::start(tx, rx);
    write(tx, job, &mut messages, timed).await?;
    rx.receive(1, |_| ()).await?;
    Ok(stopwatch.stop(job.count, tx, rx))
}

async fn write(
    tx: &mut impl Tx,
    job: &Job,
    round: &mut [Vec<u8>],
    mut numbers: Range<u64>,
) -> Result<()> {
    while !numbers.is_empty() {
        let rest = &mut round[numbers.start as usize % ROUND..];
        let count = rest.len().min((numbers.end - numbers.start) as usize);
        for (message, number) in rest[..count].iter_mut().zip(&mut numbers) {
            message[..8].copy_from_slice(&number.to_le_bytes());
        }
        for batch in rest[..count].chunks(job.send_batch) {
            match batch {
                [message] => tx.send(message).await?,
                _ => tx.send_all(batch).await?,
            }
        }
    }
    Ok(())
}

/// Checks the number, the length and every byte of each message.
pub(crate) struct Checker {
    expected: Vec<Vec<u8>>,
    seen: u64,
    first_wrong: Option<u64>,
}

impl Default for Checker {
    fn default() -> Self {
        Self { expected: round(), seen: 0, first_wrong: None }
    }
}

impl Check for Checker {
    #[inline]
    fn check(&mut self, message: &[u8]) {
        let pattern = &self.expected[self.seen as usize % ROUND][8..];
        if message.split_first_chunk() != Some((&self.seen.to_le_bytes(), pattern)) {
            self.first_wrong.get_or_insert(self.seen);
        }
        self.seen += 1;
    }

    #[inline]
    fn seen(&self) -> Result<u64> {
        match self.first_wrong {
            None => Ok(self.seen),
            Some(number) => bail!("message {number} is out of order or damaged"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_differ_and_the_mean_is_about_64_bytes() {
        let lengths: Vec<_> = round().iter().map(Vec::len).collect();
        assert!((0..ROUND).all(|index| lengths[index] != lengths[(index + 1) % ROUND]));
        assert!((63 * ROUND..=65 * ROUND).contains(&lengths.iter().sum()));
    }

    #[test]
    fn a_wrong_number_length_or_byte_is_caught() {
        let is_accepted = |message: &[u8]| {
            let mut checker = Checker::default();
            checker.check(message);
            checker.seen().is_ok()
        };
        let mut first = round().swap_remove(0);
        first[..8].fill(0);
        assert!(is_accepted(&first) && !is_accepted(&first[..15]));
        for byte in 0..first.len() {
            let mut damaged = first.clone();
            damaged[byte] ^= 1;
            assert!(!is_accepted(&damaged), "byte {byte}");
        }
    }
}
