//! Who gets in, what they may send, and how long they may be silent.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use verbstream::{ErrorKind, PeerEvent};
use verbstream_tests::*;

conformance!(
    a_client_that_is_not_admitted_is_told_so_and_never_seen,
    an_end_may_take_less_than_it_sends,
    peer_timeout_finds_a_stopped_peer_and_spares_one_that_only_does_not_receive,
    a_client_that_retries_may_start_first,
);

async fn a_client_that_is_not_admitted_is_told_so_and_never_seen(transport: Transport) {
    let has_asked = AtomicBool::new(false);
    let config = narrow().admit(move |peer| {
        assert_ne!(peer.addr().is_some(), peer.cred().is_some());
        has_asked.swap(true, Relaxed)
    });
    let listener = transport.server(config).listen(transport.free_address()).await.unwrap();
    let (addr, mut rx) = (listener.local_addr(), listener.into_recv_queue());
    // A second try would be admitted.
    let client = transport.client(narrow()).retry_connect(Duration::from_secs(3600));
    assert_error(
        &client.connect(&addr).await.unwrap_err(),
        ErrorKind::PermissionDenied,
        &["admit"],
    );
    assert!(matches!(rx.peers().unwrap().next_event().await, Some(PeerEvent::Refused { .. })));
    let admitted = End::from(client.connect(&addr).await.unwrap());
    queue(&admitted.tx, 0..1).await;
    expect_numbers(&mut rx, 0..1).await;
    assert_eq!(rx.peers().unwrap().count(), 1);
}

async fn an_end_may_take_less_than_it_sends(transport: Transport) {
    let (mut client, mut server) =
        transport.connect(narrow(), narrow().max_receive_size(100)).await;
    assert_error(
        &client.tx.send(&[0; 101]).await.unwrap_err(),
        ErrorKind::MessageTooLarge,
        &["100"],
    );
    client.tx.send(&patterned(0, 100)).await.unwrap();
    expect_numbers(&mut server.rx, 0..1).await;
    let answer = patterned(1, 40 * KIB);
    tokio::join!(server.tx.send(&answer), expect_numbers(&mut client.rx, 1..2)).0.unwrap();
}

async fn peer_timeout_finds_a_stopped_peer_and_spares_one_that_only_does_not_receive(
    transport: Transport,
) {
    let limit = Duration::from_millis(if transport == Transport::Rdma { 1200 } else { 600 });
    let listener = transport
        .server(narrow().peer_timeout(limit))
        .listen(transport.free_address())
        .await
        .unwrap();
    let peer = Peer::start(&mut Peer::command(
        env!("CARGO_BIN_EXE_peer"),
        transport,
        &listener.local_addr(),
    ))
    .await;
    let mut server = End::from(listener.accept().await.unwrap());
    assert!(tokio::time::timeout(limit * 3 / 2, server.rx.recv()).await.is_err());
    peer.stop();
    assert_error(&server.rx.recv().await.unwrap_err(), ErrorKind::TimedOut, &["peer_timeout"]);
    assert_eq!(server.tx.closed().await.kind(), ErrorKind::TimedOut);
}

async fn a_client_that_retries_may_start_first(transport: Transport) {
    let addr = match transport {
        Transport::Shm => transport.free_address(),
        // An address of its own, and a port that the kernel gives to nobody.
        Transport::Rdma => transport.free_address().replace(":0", ":7399"),
        _ => format!(
            "tcp://127.{}.{}.{}:7399",
            fastrand::u8(1..),
            fastrand::u8(..),
            fastrand::u8(1..255)
        ),
    };
    let client = transport.client(narrow());
    let error =
        client.clone().retry_connect(Duration::from_millis(50)).connect(&addr).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    let mut connecting =
        std::pin::pin!(client.retry_connect(Duration::from_secs(3600)).connect(&addr));
    assert!(tokio::time::timeout(Duration::from_millis(100), &mut connecting).await.is_err());
    let listener = transport.server(narrow()).listen(&addr).await.unwrap();
    let (client, server) = tokio::join!(connecting, listener.accept());
    let (client, mut server) = (End::from(client.unwrap()), End::from(server.unwrap()));
    queue(&client.tx, 0..1).await;
    expect_numbers(&mut server.rx, 0..1).await;
}
