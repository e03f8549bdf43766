//! Peers that vanish, or that allow less than our own ends do.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Builder;
use tokio::task::{spawn_blocking, yield_now};
use verbstream::ErrorKind;
use verbstream_tests::*;
use verbstream_verbs::{
    Capacity, CmChannel, CmEvent, CmId, CompletionQueue, ConnectParams, Memory, ProtectionDomain,
    QueuePair, WorkCompletion,
};

use crate::plain;

lab_tests!(a_peer_that_allows_no_reads_is_sent_none);
lab_tests!(iwarp: a_peer_that_vanishes_under_a_sender_is_lost);

/// Whether a send or the disconnect fails first is a race, hence the rounds.
async fn a_peer_that_vanishes_under_a_sender_is_lost() {
    for round in 1..=8 {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listen = plain().listen(Transport::Rdma.free_address());
        let listener = runtime.spawn(listen).await.unwrap().unwrap();
        let client = Transport::Rdma.client(plain()).connect(listener.local_addr()).await;
        let (client, _server) = (End::from(client.unwrap()), listener.accept().await.unwrap());
        client.tx.send_batch((0..round).map(numbered)).await.unwrap();
        // This blocks, so on one thread the next send finds the peer gone before the driver does.
        std::thread::spawn(move || drop(runtime)).join().unwrap();
        let outcome = client.tx.send(b"too late").await.and(client.tx.flush().await);
        assert_error(&outcome.unwrap_err(), ErrorKind::PeerLost, &[]);
    }
}

/// A client that agrees to no reads, with two receives posted.
fn connect_without_reads(to: SocketAddr) -> (QueuePair, CompletionQueue) {
    let channel = CmChannel::new().unwrap();
    let id = CmId::new(&channel).unwrap();
    let next_event = || loop {
        match channel.next_event().unwrap() {
            Some((_, event)) => break event,
            None => std::thread::yield_now(),
        }
    };
    id.resolve_addr(Some((lab::client_ip(), 0).into()), to, Duration::from_secs(2)).unwrap();
    assert!(matches!(next_event(), CmEvent::AddressResolved));
    id.resolve_route(Duration::from_secs(2)).unwrap();
    assert!(matches!(next_event(), CmEvent::RouteResolved));
    let device = id.device().unwrap();
    let domain = ProtectionDomain::new(&device).unwrap();
    let cq = CompletionQueue::new(&device, 4).unwrap();
    let mut qp = QueuePair::new(&id, &domain, &cq, &cq, Capacity::new(2, 2)).unwrap();
    let region = domain.register(Arc::new(Memory::new(16).unwrap())).unwrap();
    qp.post_receives(&mut region.into_buffers(2).unwrap()).unwrap();
    id.connect(&ConnectParams::new().initiator_depth(0).responder_resources(0)).unwrap();
    assert!(matches!(next_event(), CmEvent::Established { .. }));
    (qp, cq)
}

async fn a_peer_that_allows_no_reads_is_sent_none() {
    let listener = plain().listen(Transport::Rdma.free_address()).await.unwrap();
    let to = (lab::server_ip(), listener.local_addr().port().unwrap()).into();
    let client = spawn_blocking(move || connect_without_reads(to));
    let server = End::from(listener.accept().await.unwrap());
    let (mut qp, cq) = client.await.unwrap();
    for n in 0..2 {
        queue(&server.tx, n..n + 1).await;
        let mut completion = [WorkCompletion::default()];
        while cq.poll(&mut completion).unwrap() == 0 {
            yield_now().await;
        }
        assert_eq!(number(&qp.complete(&completion[0]).next().unwrap()), n);
    }
    server.tx.shutdown().await.unwrap();
}
