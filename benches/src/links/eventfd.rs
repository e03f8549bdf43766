//! An eventfd each way, awaited through Tokio, as the limit of a wake-up from sleep.

use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};
use rustix::event::{EventfdFlags, eventfd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use verbstream_workloads::{Job, Outcome, Role, RoundTrips, Workload};

use super::rendezvous;

pub(crate) async fn run(job: &Job, role: Role, address: &str) -> Result<Outcome> {
    ensure!(job.workload == Workload::PingPong, "an eventfd can only play ping-pong");
    let own = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let peers = rendezvous::exchange(&rendezvous::connect(role, address)?, &own)?;
    #[allow(unsafe_code)]
    // SAFETY: an `OwnedFd` stays open and the same for as long as the `AsyncFd` owns it.
    let own = unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) }?;
    let all = job.warm_up() + job.count;
    if role == Role::Server {
        for _ in 0..all {
            woken(&own).await?;
            wake(&peers)?;
        }
        return Ok(Outcome::default());
    }
    let mut round_trips = RoundTrips::new(job);
    for _ in 0..all {
        round_trips.begin();
        wake(&peers)?;
        woken(&own).await?;
        round_trips.end();
    }
    Ok(round_trips.outcome())
}

fn wake(eventfd: &OwnedFd) -> Result<()> {
    rustix::io::write(eventfd, &1u64.to_ne_bytes())?;
    Ok(())
}

/// Tokio's epoll is edge-triggered and each write is an edge, so the fastest use never reads.
async fn woken(eventfd: &AsyncFd<OwnedFd>) -> Result<()> {
    eventfd.readable().await?.clear_ready();
    Ok(())
}
