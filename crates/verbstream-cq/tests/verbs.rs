//! `VerbsSource` on the two devices of the lab. Run with `lab/test -p verbstream-cq`.

#[path = "../examples/loopback/mod.rs"]
mod loopback;

use std::collections::VecDeque;
use std::io;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use verbstream_cq::{CompletionStream, ErrorKind, Options, VerbsSource, Wait};
use verbstream_verbs::raw::{self, SendRequest};
use verbstream_verbs::{
    Buffer, Capacity, CmId, CompletionChannel, CompletionQueue, Device, Memory, ProtectionDomain,
    QueuePair, Signal,
};

/// More than the source takes in one call to the device.
const DEPTH: u32 = 100;
const MESSAGE_LEN: usize = 8;
/// Far longer than any test takes under emulation.
const DEADLINE: Duration = Duration::from_secs(60);

type Constructor<Q> = fn(
    &CmId,
    &ProtectionDomain,
    &CompletionQueue,
    &CompletionQueue,
    Capacity,
) -> verbstream_verbs::Result<Q>;

struct End<Q> {
    qp: Q,
    stream: CompletionStream<VerbsSource>,
    queue: Arc<CompletionQueue>,
    domain: ProtectionDomain,
}

async fn connect<Q>(create: Constructor<Q>) -> (End<Q>, End<Q>) {
    let make_end = |id: &CmId| {
        let device = id.device()?;
        let domain = ProtectionDomain::new(&device)?;
        let channel = CompletionChannel::new(&device)?;
        let queue = Arc::new(CompletionQueue::with_channel(&channel, 2 * DEPTH)?);
        let qp = create(id, &domain, &queue, &queue, Capacity::new(DEPTH, DEPTH))?;
        let source = VerbsSource::new(Arc::clone(&queue), channel)?;
        let stream = CompletionStream::with_options(source, Options::new().wait(Wait::Sleep));
        Ok(End { qp, stream, queue, domain })
    };
    let ends = loopback::connect([192, 0, 2, 2].into(), [192, 0, 2, 1].into(), make_end);
    let (client, server) = ends.await.unwrap();
    assert_ne!(client.queue.device().name(), server.queue.device().name());
    (client, server)
}

/// The deadline is checked first, so that its wake-up cannot stand in for one that was lost.
async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        () = tokio::time::sleep(DEADLINE) => panic!("nothing came in time"),
        output = future => output,
    }
}

impl End<QueuePair> {
    fn buffers(&self, count: usize) -> VecDeque<Buffer> {
        let memory = Arc::new(Memory::new(count * MESSAGE_LEN).unwrap());
        self.domain.register(memory).unwrap().into_buffers(count).unwrap()
    }

    fn expect(&mut self, count: usize) {
        assert_eq!(self.qp.post_receives(&mut self.buffers(count)).unwrap(), count);
    }

    /// Sends messages that are filled with their numbers.
    fn send(&mut self, count: usize) {
        let mut buffers = self.buffers(count);
        (0..).zip(&mut buffers).for_each(|(number, buffer)| buffer.fill(number));
        assert_eq!(self.qp.post_sends(&mut buffers, Signal::Last).unwrap(), count);
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device"]
async fn a_burst_is_counted_peeked_and_handed_over_in_order() {
    let (mut client, mut server) = connect(QueuePair::new).await;
    server.expect(100);
    client.send(100);
    assert_eq!(in_time(server.stream.wait_for(100)).await.unwrap(), 100);
    assert_eq!(server.stream.try_peek(10).unwrap().len(), 10);

    let mut numbers = Vec::new();
    for (len, backlog) in [(40, 60), (40, 20), (20, 0)] {
        let batch = in_time(server.stream.next_batch(40)).await.unwrap().unwrap();
        assert_eq!((batch.len(), batch.backlog()), (len, backlog));
        for completion in &batch {
            numbers.extend(server.qp.complete(completion).map(|message| message[0]));
        }
    }
    assert_eq!(numbers, Vec::from_iter(0..100));
    assert_eq!(server.stream.stats().bytes, 100 * MESSAGE_LEN as u64);
}

#[tokio::test]
#[ignore = "needs an RDMA device"]
async fn every_completion_wakes_a_sleeping_task() {
    let (mut client, mut server) = connect(QueuePair::new).await;
    server.expect(50);
    for _ in 0..50 {
        // The send comes only after the receiver has found nothing and gone to sleep.
        let send = async { client.send(1) };
        let (received, ()) = tokio::join!(biased; in_time(server.stream.recv()), send);
        assert!(received.unwrap().unwrap().status().is_success());
    }
    assert!(server.stream.stats().sleeps >= 50);
}

#[tokio::test]
#[ignore = "needs an RDMA device"]
async fn failed_requests_are_items_and_not_the_streams_error() {
    let (_client, mut server) = connect(QueuePair::new).await;
    server.expect(3);
    server.qp.control().fail().unwrap();
    let batch = in_time(server.stream.next_batch_exact(3)).await.unwrap().unwrap();
    assert!(batch.iter().all(|completion| completion.status().is_flushed()));
    assert_eq!(server.stream.waiting().unwrap(), 0);
}

#[tokio::test]
#[ignore = "needs an RDMA device"]
#[allow(unsafe_code)]
async fn an_overrun_is_an_error_after_the_completions_that_fitted() {
    let (mut client, mut server) = connect(raw::QueuePair::new).await;
    let mut overrun = server.queue.events().unwrap();
    let sink = server.domain.register(Arc::new(Memory::new(1).unwrap())).unwrap();
    // The server keeps posting and never polls. Soft-RoCE gives its queue 255 entries.
    for id in 0..256 {
        // SAFETY: the requests cover no bytes.
        unsafe {
            server.qp.receives.post([raw::ReceiveRequest::new(id, &sink, 0, 0)]).unwrap();
            client.qp.sends.post([SendRequest::inline(id, &[]).signalled(true)]).unwrap();
        }
        let completion = in_time(client.stream.recv()).await.unwrap().unwrap();
        client.qp.sends.complete(&completion);
    }
    in_time(std::future::poll_fn(|cx| overrun.poll_next(cx))).await;

    for id in 0..255 {
        assert_eq!(in_time(server.stream.recv()).await.unwrap().unwrap().id(), id);
    }
    let error = in_time(server.stream.recv()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Source);
    assert!(error.to_string().contains("overran"), "{error}");
}

#[tokio::test]
#[ignore = "needs an RDMA device"]
async fn a_channel_that_the_queue_does_not_signal_is_refused() {
    let device = Device::open("rxe0").unwrap();
    let queue = CompletionQueue::new(&device, 1).unwrap();
    let error = VerbsSource::new(queue, CompletionChannel::new(&device).unwrap()).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_example_handles_send_completions_in_piles() {
    let example = std::env::current_exe().unwrap().with_file_name("../examples/send_completions");
    let output = Command::new(example).arg("192.0.2.1").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let printed = String::from_utf8(output.stdout).unwrap();
    let piles: Vec<usize> =
        printed.lines().map(|line| line.split(' ').nth(1).unwrap().parse().unwrap()).collect();
    assert_eq!(piles.iter().sum::<usize>(), 256);
    assert!(piles.iter().rev().skip(1).all(|&pile| pile >= 32), "{piles:?}");
}
