//! What a worker reports.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::allocations;
use crate::counters::Counters;
use crate::link::{Rx, Tx};
use crate::statistics::quantile;

/// What one end saw of the timed messages.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Outcome {
    /// The timed messages, or round trips.
    pub messages: u64,
    /// How long they took.
    pub seconds: f64,
    /// Present on the end that timed each message.
    pub latency: Option<Latency>,
    /// Present beside pipelining clients: the whole round trips of a quiet one.
    pub quiet_client: Option<Latency>,
    /// What they cost.
    #[serde(default)]
    pub counters: Counters,
    /// Present on a server with several peers.
    pub footprint: Option<Footprint>,
    /// Present on a UDP sender: the CPU time of its receiver.
    pub receiver_cpu_seconds: Option<f64>,
}

/// A server's memory, in bytes.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Footprint {
    /// What each peer after the first added to its resident memory.
    pub resident_a_peer: u64,
    /// All that it had locked for a device.
    pub locked: u64,
}

impl Outcome {
    /// Prints the line that the harness reads.
    pub fn print(&self) -> serde_json::Result<()> {
        println!("{}", serde_json::to_string(self)?);
        Ok(())
    }
}

/// Times in nanoseconds.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Latency {
    pub median: f64,
    pub mean: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Latency {
    /// `None` if there are no times.
    pub fn of(mut times: Vec<f64>) -> Option<Self> {
        times.sort_by(f64::total_cmp);
        Some(Self {
            median: quantile(&times, 0.5)?,
            mean: times.iter().sum::<f64>() / times.len() as f64,
            p90: quantile(&times, 0.9)?,
            p99: quantile(&times, 0.99)?,
            p999: quantile(&times, 0.999)?,
            max: *times.last()?,
        })
    }
}

/// The clock and the counters at the start of the timed messages.
pub(crate) struct Stopwatch {
    counters: Counters,
    start: Instant,
}

impl Stopwatch {
    pub(crate) fn start(tx: &impl Tx, rx: &impl Rx) -> Self {
        Self { counters: read_counters(tx, rx), start: Instant::now() }
    }

    pub(crate) fn stop(&self, messages: u64, tx: &impl Tx, rx: &impl Rx) -> Outcome {
        let seconds = self.start.elapsed().as_secs_f64();
        let counters = read_counters(tx, rx).since(self.counters);
        Outcome { messages, seconds, counters, ..Outcome::default() }
    }
}

fn read_counters(tx: &impl Tx, rx: &impl Rx) -> Counters {
    let mut counters = Counters { allocations: allocations::so_far(), ..Counters::default() };
    tx.count(&mut counters);
    rx.count(&mut counters);
    counters
}
