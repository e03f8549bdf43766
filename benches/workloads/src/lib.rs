//! The timed loops of the benchmark, written once over [`Tx`] and [`Rx`], so that every transport
//! is filled, checked and timed by the same code.
//!
//! This is a crate of its own so that the `verbstream` command, and a peer outside the workspace,
//! can use it. It is internal to the project, and its API may change in any release.

mod allocations;
mod counters;
pub mod fan_out;
mod job;
mod latency;
mod link;
mod mixed;
mod outcome;
mod payload;
#[cfg(feature = "queues")]
pub mod queues;
mod rate;
pub mod statistics;

pub use allocations::Counting;
pub use counters::Counters;
pub use job::{Job, READY, Role, Workload, announce};
pub use latency::RoundTrips;
pub use link::{Rx, Tx};
pub use outcome::{Footprint, Latency, Outcome};
pub use rate::{stamp_and_check, write_stream};

/// Runs one end of `job` on a connected link.
pub async fn run(
    job: &Job,
    role: Role,
    tx: &mut impl Tx,
    rx: &mut impl Rx,
) -> anyhow::Result<Outcome> {
    match (job.workload, role) {
        (Workload::HandOver, Role::Server) => {
            rate::receive(job, tx, rx, payload::FirstLine(payload::Checker::new(payload::LINE)))
                .await
        }
        (Workload::Rate | Workload::Loans, Role::Server) => {
            rate::receive(job, tx, rx, payload::Checker::new(job.size)).await
        }
        (Workload::Mixed, Role::Server) => {
            rate::receive(job, tx, rx, mixed::Checker::default()).await
        }
        (Workload::Mixed, Role::Client) => mixed::send(job, tx, rx).await,
        (Workload::Rate | Workload::Loans | Workload::HandOver, Role::Client) => {
            rate::send(job, tx, rx).await
        }
        (Workload::PingPong, Role::Server) => latency::echo(job, tx, rx).await,
        (Workload::PingPong, Role::Client) => latency::ping(job, tx, rx).await,
        (Workload::Paced, Role::Server) => latency::receive_paced(job, tx, rx).await,
        (Workload::Paced, Role::Client) => latency::send_paced(job, tx, rx).await,
    }
}
