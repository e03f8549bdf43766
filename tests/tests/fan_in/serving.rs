//! What a server does to its peers: pause, abort, count, answer and stop.

use verbstream::{Config, ErrorKind, TryRecvError};
use verbstream_tests::*;

use crate::server::Server;

conformance!(
    a_paused_peer_is_neither_given_nor_counted_and_loses_nothing,
    a_pause_takes_back_what_was_fetched_ahead,
    a_paused_peers_sends_back_up,
    an_aborted_peer_sees_an_error,
    abort_on_drop_spares_a_peer_that_leaves_in_order,
    after_stop_accepting_the_queue_ends_with_its_last_peer,
    closed_waits_for_the_last_connection,
    each_peer_has_its_counts_and_its_identity,
    a_peer_that_does_not_read_its_replies_is_paused_and_gets_them_all,
    joins_and_leaves_are_heard_while_the_queue_is_full,
);

async fn a_paused_peer_is_neither_given_nor_counted_and_loses_nothing(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let ((id, paused), (_, other)) = (server.join().await, server.join().await);
    queue(&paused.tx, 0..10).await;
    assert_eq!(server.rx.wait_for(10).await.unwrap(), 10);
    assert!(server.peers.pause(id));
    assert_eq!(server.rx.watcher().waiting().unwrap(), 0);
    queue(&paused.tx, 10..20).await;
    drop(paused);
    queue(&other.tx, 100..103).await;
    expect_numbers(&mut server.rx, 100..103).await;
    let next = Parked::new(server.rx.peek(1)).await;
    assert!(server.peers.resume(id));
    next.woken().await.unwrap();
    expect_numbers(&mut server.rx, 0..20).await;
    server.rx.waiting().unwrap();
    assert_eq!(server.went().await, (id, None));
    assert!(!server.peers.pause(id) && !server.peers.resume(id));
}

async fn a_pause_takes_back_what_was_fetched_ahead(transport: Transport) {
    let mut server = Server::start(transport, Config::new()).await;
    let (id, client) = server.join().await;
    tokio::join!(queue(&client.tx, 0..200), server.rx.wait_for(200)).1.unwrap();
    for n in 0..200 {
        match n % 3 {
            0 => expect_numbers(&mut server.rx, n..n + 1).await,
            1 => assert_eq!(number(&server.rx.recv().await.unwrap().unwrap()), n),
            _ => {
                server.rx.peek(5).await.unwrap();
                expect_numbers(&mut server.rx, n..n + 1).await;
            }
        }
        if n % 4 == 0 {
            server.peers.pause(id);
            assert!(matches!(server.rx.try_next_batch(1), Err(TryRecvError::Empty)), "after {n}");
            server.peers.resume(id);
            assert_eq!(server.rx.waiting().unwrap() as u64, 199 - n);
        }
    }
}

async fn a_paused_peers_sends_back_up(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (id, client) = server.join().await;
    server.peers.pause(id);
    let mut sending = Parked::new(client.tx.send_batch(overfill())).await;
    for _ in 0..50 {
        assert_eq!(server.rx.waiting().unwrap(), 0);
        sending.assert_pending().await;
    }
    server.peers.resume(id);
    tokio::join!(sending.woken(), expect_numbers(&mut server.rx, 0..512)).0.unwrap();
}

async fn an_aborted_peer_sees_an_error(transport: Transport) {
    let server = Server::start(transport, narrow()).await;
    let (id, mut client) = server.join().await;
    queue(&server.peers.sender(id).unwrap(), 0..3).await;
    assert!(server.peers.abort(id) && !server.peers.abort(id));
    expect_numbers(&mut client.rx, 0..3).await;
    assert_eq!(client.rx.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!(server.went().await, (id, None));
}

async fn abort_on_drop_spares_a_peer_that_leaves_in_order(transport: Transport) {
    let server = Server::start(transport, narrow().abort_on_drop(true)).await;
    let ((_, mut leaving), (_, mut staying)) = (server.join().await, server.join().await);
    leaving.tx.shutdown().await.unwrap();
    expect_end(&mut leaving.rx).await;
    drop(server);
    assert_eq!(staying.rx.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
}

async fn after_stop_accepting_the_queue_ends_with_its_last_peer(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    assert_eq!(server.rx.local_addr().as_ref(), Some(&server.addr));
    let client = server.connect().await.unwrap();
    server.peers.stop_accepting();
    assert!(server.connect().await.is_err());
    queue(&client.tx, 0..3).await;
    expect_numbers(&mut server.rx, 0..3).await;
    let end = Parked::new(server.rx.recv()).await;
    drop(client);
    assert!(end.woken().await.unwrap().is_none());

    let mut empty = Server::start(transport, narrow()).await;
    let end = Parked::new(empty.rx.recv()).await;
    empty.peers.stop_accepting();
    assert!(end.woken().await.unwrap().is_none());
}

async fn closed_waits_for_the_last_connection(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (id, mut client) = server.join().await;
    let tx = server.peers.sender(id).unwrap();
    let mut closed = Parked::new(server.peers.closed()).await;
    server.peers.stop_accepting();
    client.tx.shutdown().await.unwrap();
    expect_end(&mut server.rx).await;
    closed.assert_pending().await;
    tx.send_batch((0..3).map(numbered)).await.unwrap();
    drop(tx);
    closed.woken().await;
    expect_numbers(&mut client.rx, 0..3).await;
    expect_end(&mut client.rx).await;
}

async fn each_peer_has_its_counts_and_its_identity(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let ((id, client), (idle, _idle)) = (server.join().await, server.join().await);
    queue(&client.tx, 0..5).await;
    for message in &server.rx.next_batch_exact(5).await.unwrap().unwrap() {
        message.reply(b"abc").unwrap();
    }
    let counts = |id| server.peers.stats(id).map(|it| [it.messages, it.bytes, it.sent.bytes]);
    assert_eq!((counts(id), counts(idle)), (Some([5, 40, 15]), Some([0; 3])));
    let info = server.peers.info(id).unwrap();
    assert_eq!(info.cred().is_some(), info.addr().is_none());
    server.peers.disconnect(id);
    assert!(counts(id).is_none() && server.peers.info(id).is_none());
}

async fn a_peer_that_does_not_read_its_replies_is_paused_and_gets_them_all(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let ((id, End { tx, mut rx }), (_, mut other)) = (server.join().await, server.join().await);
    let peers = server.peers.clone();
    let echo = tokio::spawn(async move {
        while let Some(batch) = server.rx.next_batch(8).await.unwrap() {
            batch
                .iter()
                .for_each(|request| request.reply(&patterned(number(&request), 4 * KIB)).unwrap());
        }
    });
    let pipelining = tokio::spawn(async move { tx.send_batch((0..500).map(numbered)).await });
    while !peers.stats(id).unwrap().paused {
        tokio::task::yield_now().await;
    }
    queue(&other.tx, 7..8).await;
    expect_numbers(&mut other.rx, 7..8).await;
    peers.stop_accepting();
    drop(other);
    expect_numbers(&mut rx, 0..500).await;
    expect_end(&mut rx).await;
    pipelining.await.unwrap().unwrap();
    echo.await.unwrap();
}

async fn joins_and_leaves_are_heard_while_the_queue_is_full(transport: Transport) {
    let mut server = Server::start(transport, narrow().prefetch(4)).await;
    let (_, flooder) = server.join().await;
    queue(&flooder.tx, 0..100).await;
    server.rx.wait_for(100).await.unwrap();
    let (id, visitor) = server.join().await;
    drop(visitor);
    assert_eq!(server.went().await, (id, None));
}
