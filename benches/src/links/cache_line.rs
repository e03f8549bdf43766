//! A counter each way, in a cache line of its own, as the limit of the latency.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use verbstream_workloads::{Job, Outcome, Role, RoundTrips, Workload};

use super::mapping::Mapping;
use super::rendezvous;

pub(crate) fn run(job: &Job, role: Role, address: &str) -> Result<Outcome> {
    ensure!(job.workload == Workload::PingPong, "a cache line can only play ping-pong");
    let [own, peers] = Mapping::exchange(&rendezvous::connect(role, address)?, 0)?;
    // Relaxed: the counter is the whole message.
    let send = |number| own.first_counter().store(number, Relaxed);
    let receive = |number| {
        while peers.first_counter().load(Relaxed) != number {
            std::hint::spin_loop();
        }
    };
    let numbers = 1..=job.warm_up() + job.count;
    if role == Role::Server {
        for number in numbers {
            receive(number);
            send(number);
        }
        return Ok(Outcome::default());
    }
    let mut round_trips = RoundTrips::new(job);
    for number in numbers {
        round_trips.begin();
        send(number);
        receive(number);
        round_trips.end();
    }
    Ok(round_trips.outcome())
}
