//! One publisher and many subscribers, of fixed-size payloads or of loans.

use anyhow::Result;
use iceoryx2::prelude::*;
use verbstream_workloads::{Job, Outcome, Role, Workload, announce, fan_out};

use crate::{Payload, Publishing, RATE_BUFFER, Subscribing, slices};

pub(crate) async fn run(
    job: &Job,
    role: Role,
    address: &str,
    subscribers: usize,
    buffer: usize,
) -> Result<Outcome> {
    let node = NodeBuilder::new().create::<ipc::Service>()?;
    let name = ServiceName::new(address.trim_start_matches("shm://"))?;
    // The two kinds of payload have builders of different types.
    macro_rules! run {
        ($payload:ty, $buffer:expr, $tx:path, $rx:path $(, $longest:expr)?) => {{
            let builder = node.service_builder(&name).publish_subscribe::<$payload>().max_publishers(1).max_subscribers(subscribers);
            let service = builder.history_size(0).subscriber_max_buffer_size($buffer).enable_safe_overflow(false).open_or_create()?;
            if role == Role::Client {
                let subscribe = |_| Ok($rx(service.subscriber_builder().create()?));
                return fan_out::subscribe(job, &mut (0..subscribers).map(subscribe).collect::<Result<Vec<_>>>()?).await;
            }
            // First, since it waits only for subscribers that have found it.
            let publisher = service.publisher_builder()$(.initial_max_slice_len($longest))?;
            let mut tx = $tx(publisher.backpressure_strategy(BackpressureStrategy::RetryUntilDelivered).create()?);
            announce(address);
            while service.dynamic_config().number_of_subscribers() < subscribers {}
            let outcome = fan_out::publish(job, &mut tx).await;
            while service.dynamic_config().number_of_subscribers() > 0 {}
            outcome
        }};
    }
    match job.workload {
        Workload::HandOver => run!([u8], buffer, slices::Publishing, slices::Subscribing, job.size),
        _ => run!(Payload, RATE_BUFFER, Publishing, Subscribing),
    }
}
