//! UDP on loopback: one sender, and the receivers that this binary runs itself.

mod progress;
mod receivers;
mod sender;

use anyhow::{Result, ensure};
use verbstream_workloads::{Job, Outcome, Role};

pub(crate) use receivers::{ReceiverKind, socket_buffer};

use crate::links::options::LinkOptions;

pub(crate) async fn run(
    receiver: ReceiverKind,
    job: &Job,
    role: Role,
    address: &str,
    options: LinkOptions,
) -> Result<Outcome> {
    ensure!(job.size <= receivers::MAX_SIZE, "--size must be at most {}", receivers::MAX_SIZE);
    match role {
        Role::Server => receiver.run(job, options).await,
        Role::Client => sender::run(job, address, options).await,
    }
}
