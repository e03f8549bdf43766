//! Shared receive queues. Every region here outlives the use that a device makes of it.

use std::sync::Arc;
use std::time::Duration;

use verbstream_verbs::raw::{self, ReceiveRequest, SendRequest, SharedReceiveQueue};
use verbstream_verbs::*;

use crate::support::*;

/// Parents come first, so dropping it goes in the wrong order on purpose.
struct Server {
    listener: Endpoint,
    channel: CompletionChannel,
    cq: CompletionQueue,
    shared: SharedReceiveQueue,
    sink: MemoryRegion,
}

impl Server {
    /// With completion room for two queue pairs.
    fn new() -> Self {
        let listener = Endpoint::listening(SERVER);
        let device = listener.id.device().unwrap();
        let domain = ProtectionDomain::new(&device).unwrap();
        let channel = CompletionChannel::new(&device).unwrap();
        let cq = CompletionQueue::with_channel(&channel, 3 * DEPTH).unwrap();
        let shared = SharedReceiveQueue::new(&domain, &cq, DEPTH).unwrap();
        let sink = domain.register(Arc::new(Memory::new(64).unwrap())).unwrap();
        Self { listener, channel, cq, shared, sink }
    }

    /// Receive `n` takes one byte, at offset `n`.
    fn post(&mut self, count: usize) {
        let receives = (0..count).map(|n| ReceiveRequest::new(n as u64, &self.sink, n, 1));
        // SAFETY: a byte is read only after its completion.
        assert_eq!(unsafe { self.shared.post(receives) }.unwrap(), count);
    }

    fn accept(&self) -> (End<raw::QueuePair>, raw::QueuePair) {
        let route = Endpoint::routed(CLIENT, self.listener.id.local_addr().unwrap());
        let client = End::new(route, raw::QueuePair::new);
        client.cm.id.connect(&ConnectParams::new()).unwrap();
        let request = self.listener.next_request().0;
        let qp =
            raw::QueuePair::with_shared_receives(&request.id, &self.shared, &self.cq, capacity());
        request.id.accept(&ConnectParams::new()).unwrap();
        for end in [&client.cm, &request] {
            assert!(matches!(end.next_event(), CmEvent::Established { .. }));
        }
        (client, qp.unwrap())
    }

    /// The next receive's id, queue pair and byte.
    fn next(&self) -> (u64, u32, u8) {
        let done = next_completion(&self.cq, &self.channel);
        assert_eq!(done.byte_len(), 1, "{done:?}");
        // SAFETY: the device has finished with that byte.
        (done.id(), done.qp_num(), unsafe { *self.sink.memory().as_ptr().add(done.id() as usize) })
    }
}

fn send(client: &mut End<raw::QueuePair>, byte: u8) {
    // SAFETY: the request names no registered memory.
    unsafe { client.qp.sends.post([SendRequest::inline(0, &[byte]).signalled(true)]) }.unwrap();
}

#[test]
#[ignore = "needs a RoCE device"]
fn queue_pairs_share_receives_and_one_failing_leaves_them_posted() {
    let mut server = Server::new();
    server.post(3);
    let ((mut first, first_qp), (mut second, second_qp)) = (server.accept(), server.accept());
    send(&mut second, b'a');
    assert_eq!(server.next(), (0, second_qp.control.number(), b'a'));
    send(&mut first, b'b');
    assert_eq!(server.next(), (1, first_qp.control.number(), b'b'));

    let mut events = [&first_qp, &second_qp].map(|qp| qp.control.events().unwrap());
    first_qp.control.fail().unwrap();
    let event = next_device_event(&mut events[0]);
    assert_eq!((event, event.is_fatal()), (DeviceEvent::LastReceiveReached, false));
    assert_eq!(events[1].try_next(), None);
    first_qp.destroy().unwrap();
    send(&mut second, b'c');
    assert_eq!(server.next(), (2, second_qp.control.number(), b'c'));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_shared_queue_is_destroyed_after_its_last_queue_pair() {
    let count = || rdma("resource show srq").lines().count();
    let before = count();
    let server = Server::new();
    let (_client, qp) = server.accept();
    drop(server);
    assert_eq!(count(), before + 1);
    drop(qp);
    assert_eq!(count(), before);
}

#[test]
#[ignore = "needs a RoCE device"]
fn the_receiver_not_ready_timer_is_set_once_connected() {
    let server = Server::new();
    let (mut client, qp) = server.accept();
    let granted = qp.control.set_min_rnr_timer(Duration::from_micros(50)).unwrap();
    assert_eq!(granted, Duration::from_micros(60));
    send(&mut client, 0);
    assert_eq!(client.next_completion().status(), Status::RECEIVER_NOT_READY);
}

#[test]
#[ignore = "needs an RDMA device"]
fn misuse_of_a_shared_queue_is_refused() {
    let server = Server::new();
    let domain = ProtectionDomain::new(server.cq.device()).unwrap();
    let limits = domain.device().limits().unwrap();
    assert!(limits.max_shared_queues > 0);
    let refusal = |depth| SharedReceiveQueue::new(&domain, &server.cq, depth).unwrap_err().kind();
    assert_eq!(refusal(0), ErrorKind::InvalidInput);
    assert_eq!(refusal(limits.max_shared_queue_depth + 1), ErrorKind::InvalidInput);
    assert_eq!(refusal(2 * DEPTH + 1), ErrorKind::Exhausted);

    let elsewhere = Endpoint::unconnected();
    let qp =
        raw::QueuePair::with_shared_receives(&elsewhere.id, &server.shared, &server.cq, capacity());
    assert_eq!(qp.unwrap_err().kind(), ErrorKind::InvalidInput);

    let (_client, mut qp) = server.accept();
    // SAFETY: the request covers no bytes.
    let posted = unsafe { qp.receives.post([ReceiveRequest::new(0, &server.sink, 0, 0)]) };
    assert!(posted.unwrap_err().to_string().contains("SharedReceiveQueue"));
}
