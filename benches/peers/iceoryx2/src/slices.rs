//! Large messages, as slices that are written and read in place.

use anyhow::Result;
use iceoryx2::port::SendError;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use verbstream_workloads::{Job, Role, Rx, Tx, announce};

pub(crate) struct Publishing(pub(crate) Publisher<ipc::Service, [u8], ()>);

impl Tx for Publishing {
    type Error = SendError;

    async fn send(&mut self, message: &[u8]) -> Result<(), SendError> {
        self.0.loan_slice_uninit(message.len())?.write_from_slice(message).send().map(drop)
    }

    async fn send_in_place(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        // SAFETY: shared memory starts zeroed. The safe call would write every byte first.
        #[allow(unsafe_code)]
        let mut sample = unsafe { self.0.loan_slice_uninit(len)?.assume_init() };
        fill(sample.payload_mut());
        Ok(sample.send().map(drop)?)
    }
}

pub(crate) struct Subscribing(pub(crate) Subscriber<ipc::Service, [u8], ()>);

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

pub(crate) fn run(job: &Job, role: Role, address: &str, buffer: usize) -> Result<()> {
    let node = NodeBuilder::new().create::<ipc::Service>()?;
    let open = |direction: &str| -> Result<_> {
        let name = format!("{}/{direction}", address.trim_start_matches("shm://"));
        Ok(node
            .service_builder(&ServiceName::new(&name)?)
            .publish_subscribe::<[u8]>()
            .payload_alignment(Alignment::new(64).expect("it is a power of two"))
            .max_publishers(1)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(buffer)
            .enable_safe_overflow(false)
            .open_or_create()?)
    };
    let (outgoing, incoming, longest) = match role {
        Role::Server => (open("down")?, open("up")?, 64),
        Role::Client => (open("up")?, open("down")?, job.size),
    };
    let mut rx = Subscribing(incoming.subscriber_builder().create()?);
    let publisher = outgoing.publisher_builder().initial_max_slice_len(longest);
    let mut tx = Publishing(
        publisher.backpressure_strategy(BackpressureStrategy::RetryUntilDelivered).create()?,
    );
    if role == Role::Server {
        announce(address);
    }
    Ok(futures_executor::block_on(verbstream_workloads::run(job, role, &mut tx, &mut rx))?
        .print()?)
}
