//! The time of single messages: round trips, and paced messages one way.

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

use crate::job::Job;
use crate::link::{Rx, Tx};
use crate::outcome::{Latency, Outcome, Stopwatch};
use crate::payload::{self, Check, Checker, Messages};

/// Nanoseconds on a clock that both processes share, which `Instant` cannot express.
#[inline]
fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Spins, since a timer is far coarser than the intervals. Returns the time.
#[inline]
fn spin_until(due: u64) -> u64 {
    loop {
        let time = now();
        if time >= due {
            return time;
        }
    }
}

/// Times round trips. Back to back, each includes one read of the clock, as in `ucx_perftest`.
#[derive(Debug)]
pub struct RoundTrips {
    interval: u64,
    warm_up: usize,
    start: u64,
    due: u64,
    times: Vec<u64>,
}

impl RoundTrips {
    /// Makes room for the job's round trips, the warm-up among them.
    pub fn new(job: &Job) -> Self {
        let times = Vec::with_capacity((job.warm_up() + job.count) as usize);
        let warm_up = job.warm_up() as usize;
        Self { interval: job.interval_us * 1000, warm_up, start: now(), due: 0, times }
    }

    /// Waits until the next ping is due.
    #[inline]
    pub fn begin(&mut self) {
        if self.interval > 0 {
            self.start = spin_until(self.due);
            self.due = self.start + self.interval;
        }
    }

    /// Notes that the answer has come.
    #[inline]
    pub fn end(&mut self) {
        let end = now();
        self.times.push(end - self.start);
        self.start = end;
    }

    /// The round trips after the warm-up, halved.
    pub fn outcome(&self) -> Outcome {
        let timed = &self.times[self.warm_up..];
        Outcome {
            messages: timed.len() as u64,
            seconds: timed.iter().sum::<u64>() as f64 / 1e9,
            latency: Latency::of(timed.iter().map(|&time| time as f64 / 2.0).collect()),
            ..Outcome::default()
        }
    }
}

pub(crate) async fn ping(job: &Job, tx: &mut impl Tx, rx: &mut impl Rx) -> Result<Outcome> {
    let (mut messages, mut checker) = (Messages::new(0, job.size, 1), Checker::new(job.size));
    let mut round_trips = RoundTrips::new(job);
    let mut stopwatch = Stopwatch::start(tx, rx);
    let mut next = messages.stamp(0, 1);
    for number in 0..job.warm_up() + job.count {
        if number == job.warm_up() {
            stopwatch = Stopwatch::start(tx, rx);
        }
        round_trips.begin();
        tx.send(next).await?;
        next = messages.stamp(number + 1, 1);
        rx.receive(1, |message| checker.check(message)).await?;
        round_trips.end();
    }
    let counters = stopwatch.stop(job.count, tx, rx).counters;
    checker.seen()?;
    Ok(Outcome { counters, ..round_trips.outcome() })
}

pub(crate) async fn echo(job: &Job, tx: &mut impl Tx, rx: &mut impl Rx) -> Result<Outcome> {
    let (mut messages, mut checker) = (Messages::new(0, job.size, 1), Checker::new(job.size));
    let mut stopwatch = Stopwatch::start(tx, rx);
    for number in 0..job.warm_up() + job.count {
        if number == job.warm_up() {
            stopwatch = Stopwatch::start(tx, rx);
        }
        let answer = messages.stamp(number, 1);
        rx.receive(1, |message| checker.check(message)).await?;
        tx.send(answer).await?;
    }
    checker.seen()?;
    Ok(stopwatch.stop(job.count, tx, rx))
}

pub(crate) async fn send_paced(job: &Job, tx: &mut impl Tx, rx: &mut impl Rx) -> Result<Outcome> {
    let mut messages = Messages::new(0, job.size, 1);
    let mut stopwatch = Stopwatch::start(tx, rx);
    let mut due = 0;
    for number in 0..job.warm_up() + job.count {
        if number == job.warm_up() {
            stopwatch = Stopwatch::start(tx, rx);
        }
        let message = messages.stamp(number, 1);
        let sent = spin_until(due);
        payload::set_value(message, sent);
        tx.send(message).await?;
        due = sent + job.interval_us * 1000;
    }
    rx.receive(1, |_| ()).await?;
    Ok(stopwatch.stop(job.count, tx, rx))
}

pub(crate) async fn receive_paced(
    job: &Job,
    tx: &mut impl Tx,
    rx: &mut impl Rx,
) -> Result<Outcome> {
    let mut checker = Checker::new(job.size);
    let mut times = Vec::with_capacity((job.warm_up() + job.count) as usize);
    let mut stopwatch = Stopwatch::start(tx, rx);
    for number in 0..job.warm_up() + job.count {
        if number == job.warm_up() {
            stopwatch = Stopwatch::start(tx, rx);
        }
        let read = |message: &[u8]| {
            checker.check(message);
            if checker.seen().is_ok() {
                times.push(now().saturating_sub(payload::value(message)) as f64);
            }
        };
        rx.receive(1, read).await?;
    }
    let outcome = stopwatch.stop(job.count, tx, rx);
    checker.seen()?;
    tx.send(&vec![0; job.size]).await?;
    Ok(Outcome { latency: Latency::of(times.split_off(job.warm_up() as usize)), ..outcome })
}
