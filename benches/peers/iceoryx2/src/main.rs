//! The benchmark's workloads over iceoryx2: one publish-subscribe service each way, polled in a loop.

mod feed;
mod slices;

use anyhow::{Result, ensure};
use clap::Parser;
use iceoryx2::port::SendError;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use verbstream_workloads::{Job, Role, Rx, Tx, Workload, announce};

/// A payload of fixed size is iceoryx2's fastest.
type Payload = [u8; 64];

/// Samples that a subscriber holds for the rate. A ping-pong needs one, which stays in the cache.
const RATE_BUFFER: usize = 1024;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    job: Job,
    /// Which end to run
    #[arg(long)]
    role: Role,
    /// A name that both ends share
    #[arg(long)]
    address: String,
    /// The samples that a subscriber holds, for loans
    #[arg(long, default_value_t = 2)]
    buffer: usize,
    /// Has the server publish to so many subscribers of the client
    #[arg(long)]
    subscribers: Option<usize>,
}

struct Publishing(Publisher<ipc::Service, Payload, ()>);

impl Tx for Publishing {
    type Error = SendError;

    async fn send(&mut self, message: &[u8]) -> Result<(), SendError> {
        let payload = Payload::try_from(message).expect("the size was checked at the start");
        self.0.loan_uninit()?.write_payload(payload).send().map(drop)
    }
}

struct Subscribing(Subscriber<ipc::Service, Payload, ()>);

impl Rx for Subscribing {
    async fn receive(&mut self, _: usize, mut read: impl FnMut(&[u8])) -> Result<()> {
        loop {
            if let Some(sample) = self.0.receive()? {
                read(sample.payload());
                return Ok(());
            }
        }
    }
}

fn main() -> Result<()> {
    let Arguments { job, role, address, buffer, subscribers } = Arguments::parse();
    job.begin()?;
    set_log_level(LogLevel::Error);
    if let Some(subscribers) = subscribers {
        return Ok(futures_executor::block_on(feed::run(
            &job,
            role,
            &address,
            subscribers,
            buffer,
        ))?
        .print()?);
    }
    if matches!(job.workload, Workload::Loans | Workload::HandOver) {
        return slices::run(&job, role, &address, buffer);
    }
    ensure!(job.size == size_of::<Payload>(), "this peer copies only 64-byte messages");

    let node = NodeBuilder::new().create::<ipc::Service>()?;
    let open = |direction: &str| -> Result<_> {
        let name = format!("{}/{direction}", address.trim_start_matches("shm://"));
        Ok(node
            .service_builder(&ServiceName::new(&name)?)
            .publish_subscribe::<Payload>()
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(if job.workload == Workload::PingPong {
                1
            } else {
                RATE_BUFFER
            })
            // Otherwise a full buffer loses its oldest sample.
            .enable_safe_overflow(false)
            .open_or_create()?)
    };
    let (outgoing, incoming) = match role {
        Role::Server => (open("down")?, open("up")?),
        Role::Client => (open("up")?, open("down")?),
    };
    let mut rx = Subscribing(incoming.subscriber_builder().create()?);
    let mut tx = Publishing(
        outgoing
            .publisher_builder()
            .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
            .create()?,
    );
    if role == Role::Server {
        announce(&address);
    }
    let outcome =
        futures_executor::block_on(verbstream_workloads::run(&job, role, &mut tx, &mut rx))?;
    Ok(outcome.print()?)
}
