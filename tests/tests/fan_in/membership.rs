//! Joins, leaves, faults and the limit on peers.

use verbstream::{ErrorKind, PeerEvent, TryRecvError};
use verbstream_tests::*;

use crate::server::Server;

conformance!(
    a_peer_leaves_after_its_last_message_and_the_queue_goes_on,
    a_leave_and_a_death_are_reported_while_nobody_receives,
    a_dead_peers_messages_come_and_its_fault_is_only_an_event,
    a_peer_beyond_the_limit_is_refused_until_one_leaves,
    a_disconnected_peer_is_stopped_both_ways,
    a_peer_that_connected_before_the_queue_was_made_joins_it,
    dropping_the_queue_fails_every_peer_and_frees_the_address,
    a_kept_message_can_be_answered_after_its_peer_has_left,
);

async fn a_peer_leaves_after_its_last_message_and_the_queue_goes_on(transport: Transport) {
    let mut server = Server::start(transport, usual()).await;
    let (first, mut client) = server.join().await;
    queue(&client.tx, 0..10).await;
    client.tx.shutdown().await.unwrap();
    assert_eq!(server.rx.next_batch(64).await.unwrap().unwrap().len(), 10);
    assert!(server.peers.try_next_event().is_none());
    assert!(matches!(server.rx.try_recv(), Err(TryRecvError::Empty)));
    assert_eq!(server.went().await, (first, None));
    assert!(server.peers.sender(first).is_none());
    expect_end(&mut client.rx).await;

    let (second, client) = server.join().await;
    client.tx.send(b"next").await.unwrap();
    assert_eq!(server.rx.recv().await.unwrap().unwrap().peer(), Some(second));
    assert!(second > first);
    assert_eq!((server.peers.ids(), server.peers.count()), (vec![second], 1));
}

async fn a_leave_and_a_death_are_reported_while_nobody_receives(transport: Transport) {
    let server = Server::start(transport, usual().prefetch(0)).await;
    let (leaver, child) = server.join_child(0).await;
    child.finish().await;
    assert_eq!(server.went().await, (leaver, None));
    let (victim, child) = server.join_child(0).await;
    child.kill().await;
    assert_eq!(server.went().await, (victim, Some(ErrorKind::PeerLost)));
}

async fn a_dead_peers_messages_come_and_its_fault_is_only_an_event(transport: Transport) {
    let mut server = Server::start(transport, usual()).await;
    let (_, survivor) = server.join().await;
    let (victim, child) = server.join_child(1000).await;
    child.kill().await;
    expect_numbers(&mut server.rx, 0..1000).await;
    assert_eq!(server.rx.waiting().unwrap(), 0);
    assert_eq!(server.went().await, (victim, Some(ErrorKind::PeerLost)));
    queue(&survivor.tx, 0..1000).await;
    expect_numbers(&mut server.rx, 0..1000).await;
}

async fn a_peer_beyond_the_limit_is_refused_until_one_leaves(transport: Transport) {
    let mut server = Server::start(transport, usual().max_peers(2)).await;
    let (_stayer, (mut id, mut client)) = (server.join().await, server.join().await);
    assert_error(&server.connect().await.unwrap_err(), ErrorKind::ConnectionRefused, &["place"]);
    let Some(PeerEvent::Refused { error, .. }) = server.peers.next_event().await else {
        panic!("the refusal was not reported");
    };
    assert_error(&error, ErrorKind::Overflow, &["max_peers"]);
    for _ in 0..3 {
        client.tx.finish();
        drop(client);
        assert_eq!(server.went().await, (id, None));
        (id, client) = server.join().await;
        tokio::join!(
            async { client.tx.send_batch(overfill().take(64)).await.unwrap() },
            expect_numbers(&mut server.rx, 0..64)
        );
        server.rx.waiting().unwrap();
    }
}

async fn a_disconnected_peer_is_stopped_both_ways(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (id, mut client) = server.join().await;
    queue(&client.tx, 0..5).await;
    assert_eq!(server.rx.waiting().unwrap(), 5);
    server.peers.sender(id).unwrap().send(b"goodbye").await.unwrap();
    assert!(server.peers.disconnect(id) && !server.peers.disconnect(id));
    assert_eq!(client.rx.recv().await.unwrap().unwrap(), "goodbye");
    expect_numbers(&mut server.rx, 0..5).await;
    assert_eq!(server.rx.waiting().unwrap(), 0);
    assert_eq!(server.went().await, (id, None));
    expect_end(&mut client.rx).await;
    let error = client.tx.send_batch(overfill()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerClosed);
}

async fn a_peer_that_connected_before_the_queue_was_made_joins_it(transport: Transport) {
    let listener = transport.listen().await;
    let client = transport.client(usual()).connect(listener.local_addr()).await.unwrap();
    let End { rx: mut replies, tx } = client.into();
    queue(&tx, 0..100).await;
    let mut rx = listener.into_recv_queue();
    expect_numbers(&mut rx, 0..100).await;
    let next = Parked::new(rx.recv()).await;
    tx.send(b"more").await.unwrap();
    let message = next.woken().await.unwrap().unwrap();
    message.reply_to().unwrap().send(&message).await.unwrap();
    assert_eq!(replies.recv().await.unwrap().unwrap(), "more");
}

async fn dropping_the_queue_fails_every_peer_and_frees_the_address(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (_, mut client) = server.join().await;
    queue(&client.tx, 0..1).await;
    assert_eq!(server.rx.waiting().unwrap(), 1);
    let Server { rx, peers, addr, .. } = server;
    drop(rx);
    assert!(matches!(peers.next_event().await, Some(PeerEvent::Left { .. })));
    assert!(peers.next_event().await.is_none());
    assert_eq!(client.rx.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!(client.tx.shutdown().await.unwrap_err().kind(), ErrorKind::PeerClosed);
    let refused = transport.client(usual()).connect(addr).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
}

async fn a_kept_message_can_be_answered_after_its_peer_has_left(transport: Transport) {
    let mut server = Server::start(transport, usual()).await;
    let (id, mut client) = server.join().await;
    client.tx.send(b"question").await.unwrap();
    client.tx.shutdown().await.unwrap();
    let message = server.rx.recv().await.unwrap().unwrap();
    assert_eq!(server.went().await, (id, None));
    let answer = patterned(7, 300 * KIB);
    let send = async move { message.reply_to().unwrap().send(&answer).await.unwrap() };
    tokio::join!(send, expect_numbers(&mut client.rx, 7..8));
    expect_end(&mut client.rx).await;
}
