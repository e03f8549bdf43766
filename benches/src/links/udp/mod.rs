//! UDP on loopback: one sender, and the receivers that this binary runs itself.

mod receivers;
mod sender;
mod tally;

use anyhow::{Result, ensure};
use verbstream_workloads::{Job, Outcome, Role};

pub(crate) use receivers::{Receiver, socket_buffer};

use crate::worker::Tuning;

pub(crate) async fn run(
    receiver: Receiver,
    job: &Job,
    role: Role,
    address: &str,
    tuning: Tuning,
) -> Result<Outcome> {
    ensure!(job.size <= receivers::MAX_SIZE, "--size must be at most {}", receivers::MAX_SIZE);
    match role {
        Role::Server => receiver.run(job, tuning).await,
        Role::Client => sender::run(job, address, tuning).await,
    }
}
