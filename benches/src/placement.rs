//! Notices when the two cores move.
//!
//! A hypervisor may put two virtual cores on one cache, and a moment later on two. That changes every
//! figure over shared memory by up to three times, so runs on either side of a move do not compare.

use anyhow::{Context, Result};
use verbstream_workloads::statistics::Spread;

use crate::peers::{RunContext, workers};

/// About 10 ms of round trips.
const ROUND_TRIPS: u64 = 20_000;
/// Probes of one placement differ by a tenth or so, and those of two by a factor of three.
const MOVE_FACTOR: f64 = 1.6;

/// The nanoseconds that a cache line takes from one core to the other.
pub(crate) fn probe(context: &RunContext<'_>) -> Result<f64> {
    let pair = workers::own("ping-pong --link cache-line", ROUND_TRIPS, context)?;
    workers::run(pair, context)?.median_one_way_ns.context("the probe gave no latency")
}

/// Whether all the probes saw one placement.
pub(crate) fn steady(probes: &[f64]) -> bool {
    Spread::of(probes.iter().copied()).is_none_or(|spread| spread.max <= spread.min * MOVE_FACTOR)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_is_not_a_move_but_a_change_of_cache_is() {
        assert!(steady(&[]) && steady(&[175.0, 205.0]));
        assert!(!steady(&[190.0, 60.0, 190.0]));
    }
}
