//! `rdma://` peers of another version or protocol, or with broken framing (promise 8). They are
//! made of bare verbs.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use verbstream::source::Notifier;
use verbstream::{Addr, Config, Connection, ErrorKind, PeerEvent, Result};
use verbstream_proto::{HELLO_LEN, HandshakeError, Hello, Refusal};
use verbstream_tests::*;
use verbstream_verbs::{
    Capacity, CmChannel, CmEvent, CmId, CompletionQueue, ConnectParams, Memory, ProtectionDomain,
    QueuePair, Signal,
};

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);
const HELLO: Hello = Hello::new(8, MIB);

/// A hello, and a beacon that nobody reads.
fn greeting() -> Vec<u8> {
    [&HELLO.encode()[..], &verbstream_proto::Beacon::default().encode()].concat()
}

fn hello_of_version_99() -> [u8; HELLO_LEN] {
    let mut hello = HELLO.encode();
    hello[4..8].copy_from_slice(&[99, 0, 99, 0]);
    hello
}

/// A data packet of one block, whose record claims `blocks` and a message of `len` bytes.
fn data(blocks: u64, len: usize) -> Vec<u8> {
    let record = blocks << 48 | verbstream_proto::lone_message_tag(len);
    [&[1, 0, 0, 0, 0, 0, 0, 0][..], &record.to_le_bytes(), &[0; 48]].concat()
}

async fn next_event(channel: &CmChannel) -> CmEvent {
    let notifier = Notifier::new(channel.as_fd().try_clone_to_owned().unwrap()).unwrap();
    loop {
        if let Some((_, event)) = channel.next_event().unwrap() {
            return event;
        }
        poll_fn(|cx| notifier.poll_notified(cx, || Ok(()))).await.unwrap();
    }
}

/// A queue pair with no protocol above it.
struct Impostor {
    qp: QueuePair,
    domain: ProtectionDomain,
}

impl Impostor {
    fn new(id: &CmId) -> Self {
        let device = id.device().unwrap();
        let domain = ProtectionDomain::new(&device).unwrap();
        let cq = CompletionQueue::new(&device, 32).unwrap();
        let qp = QueuePair::new(id, &domain, &cq, &cq, Capacity::new(16, 16)).unwrap();
        Self { qp, domain }
    }

    /// Connects to `listener` with `hello`, and gives the event that answers it.
    async fn connect(listener: &Addr, hello: &[u8]) -> (Self, CmEvent) {
        let to = SocketAddr::from((lab::server_ip(), listener.port().unwrap()));
        let channel = CmChannel::new().unwrap();
        let id = CmId::new(&channel).unwrap();
        id.resolve_addr(Some((lab::client_ip(), 0).into()), to, RESOLVE_TIMEOUT).unwrap();
        assert!(matches!(next_event(&channel).await, CmEvent::AddressResolved));
        id.resolve_route(RESOLVE_TIMEOUT).unwrap();
        assert!(matches!(next_event(&channel).await, CmEvent::RouteResolved));
        let impostor = Self::new(&id);
        // An iWARP listener refuses a peer that it cannot probe.
        id.connect(
            &ConnectParams::new().private_data(hello).initiator_depth(1).responder_resources(1),
        )
        .unwrap();
        (impostor, next_event(&channel).await)
    }

    /// Has a client connect to an impostor that accepts it with `hello`.
    async fn accept(hello: &[u8]) -> Result<Connection> {
        let channel = CmChannel::new().unwrap();
        let listener = CmId::new(&channel).unwrap();
        listener.bind((lab::server_ip(), 0).into()).unwrap();
        listener.listen(1).unwrap();
        let addr = format!("rdma://{}", listener.local_addr().unwrap());
        let answer = async {
            let CmEvent::ConnectRequest { id, .. } = next_event(&channel).await else {
                panic!("the first event is not a request");
            };
            let impostor = Self::new(&id);
            id.accept(&ConnectParams::new().private_data(hello)).unwrap();
            impostor
        };
        tokio::join!(Transport::Rdma.client(Config::new()).connect(addr.as_str()), answer).0
    }

    fn send(&mut self, packet: &[u8]) {
        let region = self.domain.register(Arc::new(Memory::new(4 * KIB).unwrap())).unwrap();
        let mut buffers = region.into_buffers(1).unwrap();
        buffers[0].set_len(packet.len()).unwrap();
        buffers[0].copy_from_slice(packet);
        assert_eq!(self.qp.post_sends(&mut buffers, Signal::Each).unwrap(), 1);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_listener_of_another_version_is_named_with_its_version() {
    run(Flavor::CurrentThread, async {
        let error = Impostor::accept(&hello_of_version_99()).await.unwrap_err();
        assert_error(&error, ErrorKind::Incompatible, &["99", "upgrade"]);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_listener_of_another_protocol_is_incompatible() {
    run(Flavor::CurrentThread, async {
        let error = Impostor::accept(&[]).await.unwrap_err();
        assert_error(&error, ErrorKind::Incompatible, &["protocol", "address"]);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_listener_tells_foreign_clients_why_and_goes_on() {
    run(Flavor::CurrentThread, async {
        let listener = Transport::Rdma.listen().await;
        for hello in [&hello_of_version_99()[..], b"GET / HTTP/1.0", b""] {
            let (_impostor, answer) = Impostor::connect(&listener.local_addr(), hello).await;
            let CmEvent::Rejected { private_data, .. } = answer else { panic!("{answer:?}") };
            let refused = Err(HandshakeError::Refused(Refusal::Incompatible));
            assert_eq!(Hello::decode(&private_data), refused);
        }
        let client = Transport::Rdma.client(Config::new()).connect(listener.local_addr());
        let client = End::from(client.await.unwrap());
        queue(&client.tx, 0..1).await;
        expect_numbers(&mut End::from(listener.accept().await.unwrap()).rx, 0..1).await;
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_malformed_packet_fails_the_connection() {
    run(Flavor::CurrentThread, async {
        let listener = Transport::Rdma.listen().await;
        for packet in [vec![1], vec![0xff; 64], data(0, 8), data(2, 8), data(1, 49)] {
            let (mut impostor, answer) =
                Impostor::connect(&listener.local_addr(), &greeting()).await;
            assert!(matches!(answer, CmEvent::Established { .. }), "{answer:?}");
            impostor.send(&data(1, 48));
            let mut server = End::from(listener.accept().await.unwrap());
            assert_eq!(server.rx.recv().await.unwrap().unwrap().len(), 48);
            impostor.send(&packet);
            assert_error(&server.rx.recv().await.unwrap_err(), ErrorKind::Protocol, &[]);
        }
    });
}

/// On iWARP, a sender whose receive was taken cannot try again.
#[test]
#[ignore = "needs a RoCE device"]
fn a_peer_that_overspends_is_cut_off_and_its_queue_keeps_every_receive() {
    run(Flavor::CurrentThread, async {
        // Thirteen receives in all, of which a peer can have credit for two.
        let config = Config::new().max_peers(2).queue_depth(1);
        let listener = config.listen(Transport::Rdma.free_address()).await.unwrap();
        let (addr, mut rx) = (listener.local_addr(), listener.into_recv_queue());
        let peers = rx.peers().unwrap();
        let honest = End::from(Transport::Rdma.client(narrow()).connect(&addr).await.unwrap());
        assert!(matches!(peers.next_event().await, Some(PeerEvent::Joined { .. })));
        for _ in 0..15 {
            let (mut impostor, _) = Impostor::connect(&addr, &greeting()).await;
            assert!(matches!(peers.next_event().await, Some(PeerEvent::Joined { .. })));
            (0..16).for_each(|_| impostor.send(&data(1, 48)));
            queue(&honest.tx, 0..1).await;
            let error = loop {
                tokio::select! {
                    Some(PeerEvent::Failed { error, .. }) = peers.next_event() => break error,
                    batch = rx.next_batch(64) => assert!(batch.unwrap().is_some()),
                }
            };
            assert_error(&error, ErrorKind::Protocol, &["credit"]);
            rx.discard().unwrap();
            let send = honest.tx.send_batch(overfill().take(20));
            tokio::join!(send, expect_numbers(&mut rx, 0..20)).0.unwrap();
        }
    });
}
