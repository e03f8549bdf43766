//! The figures of one run.

use serde::{Deserialize, Serialize};
use verbstream_workloads::Outcome;

use crate::process::PairOutput;

/// One run of one case. A program gives only the figures that it measures.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Sample {
    pub(crate) messages_per_second: Option<f64>,
    pub(crate) median_one_way_ns: Option<f64>,
    pub(crate) mean_one_way_ns: Option<f64>,
    pub(crate) quiet_p99_ns: Option<f64>,
    pub(crate) receiver_cpu_seconds_a_message: Option<f64>,
    /// All that were sent, the warm-up among them, since the CPU time covers it.
    pub(crate) messages: u64,
    pub(crate) cpu_seconds: f64,
    pub(crate) wall_seconds: f64,
    /// The reports of our own workers.
    pub(crate) server: Option<Outcome>,
    pub(crate) client: Option<Outcome>,
}

impl Sample {
    pub(super) fn new(finished: &PairOutput, messages: u64) -> Self {
        let (cpu_seconds, wall_seconds) = (finished.cpu.as_secs_f64(), finished.wall.as_secs_f64());
        Self { messages, cpu_seconds, wall_seconds, ..Self::default() }
    }
}
