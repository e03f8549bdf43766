//! How a peer's two directions end, and that neither end is told of a success that was none.

use std::time::Duration;

use verbstream::{ErrorKind, Message, PeerId};
use verbstream_tests::*;

use crate::server::Server;

conformance!(
    every_send_that_a_disconnected_peer_was_granted_is_delivered,
    a_disconnected_peer_is_answered_before_its_end_mark,
    a_disconnect_that_cuts_an_answer_short_is_no_end_mark,
    a_peer_that_has_finished_stays_until_our_direction_ends,
    a_shutdown_answers_the_willing_and_aborts_the_rest,
    a_queue_that_is_dropped_finishes_only_what_it_has_answered,
    a_peer_that_drops_its_sender_is_answered_and_has_failed,
    an_oversized_answer_names_its_cause_at_both_ends,
    a_paused_peer_can_shut_down_behind_a_large_message,
    a_watcher_counts_exactly_the_peers_that_are_not_paused,
);

/// A client that has asked and finished, and its request.
async fn finished_client(server: &mut Server) -> (PeerId, End, Message) {
    let (id, client) = server.join().await;
    client.tx.send(b"get").await.unwrap();
    client.tx.shutdown().await.unwrap();
    let request = server.rx.recv().await.unwrap().unwrap();
    assert_eq!(server.went().await, (id, None));
    (id, client, request)
}

/// Reads past every message to the error.
async fn fault_of(client: &mut End) -> verbstream::Error {
    loop {
        match client.rx.recv().await {
            Ok(message) => assert!(message.is_some(), "the end mark hides a loss"),
            Err(error) => return error,
        }
    }
}

async fn every_send_that_a_disconnected_peer_was_granted_is_delivered(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (id, client) = server.join().await;
    server.peers.pause(id);
    queue(&client.tx, 0..1).await;
    server.peers.disconnect(id);
    let mut sent = 1;
    let error = loop {
        match client.tx.send(&patterned(sent, KIB)).await {
            Ok(()) => sent += 1,
            Err(error) => break error,
        }
    };
    assert_error(&error, ErrorKind::PeerClosed, &["disconnected"]);
    server.peers.stop_accepting();
    expect_numbers(&mut server.rx, 0..sent).await;
    expect_end(&mut server.rx).await;
}

async fn a_disconnected_peer_is_answered_before_its_end_mark(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (id, mut client) = server.join().await;
    client.tx.send(b"transfer").await.unwrap();
    let request = server.rx.recv().await.unwrap().unwrap();
    server.peers.disconnect(id);
    assert_eq!(server.went().await, (id, None));
    request.reply(&numbered(0)).unwrap();
    drop(request);
    expect_numbers(&mut client.rx, 0..1).await;
    expect_end(&mut client.rx).await;
}

async fn a_disconnect_that_cuts_an_answer_short_is_no_end_mark(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (id, mut client, request) = finished_client(&mut server).await;
    let sender = request.reply_to().unwrap().clone();
    drop(request);
    let answering = Parked::new(sender.send_batch(overfill())).await;
    server.peers.disconnect(id);
    answering.woken().await.unwrap_err();
    assert_eq!(fault_of(&mut client).await.kind(), ErrorKind::PeerLost);
}

async fn a_peer_that_has_finished_stays_until_our_direction_ends(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (id, mut client, _request) = finished_client(&mut server).await;
    assert_eq!((server.peers.ids(), server.peers.count()), (vec![id], 1));
    assert!(server.peers.info(id).is_some() && server.peers.sender(id).is_some());
    assert!(server.peers.abort_with(id, "too slow"));
    assert_eq!(fault_of(&mut client).await.peer_reason(), Some("too slow"));

    let (id, mut client, request) = finished_client(&mut server).await;
    drop(request);
    expect_end(&mut client.rx).await;
    assert!(server.peers.count() == 0 && server.peers.info(id).is_none());
}

async fn a_shutdown_answers_the_willing_and_aborts_the_rest(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (_, mut held, _request) = finished_client(&mut server).await;
    let (_, mut willing) = server.join().await;
    queue(&willing.tx, 0..10).await;
    let serve = async {
        while let Some(batch) = server.rx.next_batch(4).await.unwrap() {
            batch.reply_with(|request, answer| answer.extend(&*request)).unwrap();
        }
        expect_numbers(&mut willing.rx, 0..10).await;
        expect_end(&mut willing.rx).await;
        // The first call's grace cannot run out before the willing client is served.
        server.peers.shutdown(Duration::ZERO).await;
    };
    tokio::join!(server.peers.shutdown(Duration::MAX), serve);
    assert_eq!(server.peers.count(), 0);
    assert!(fault_of(&mut held).await.peer_reason().unwrap().contains("shutting down"));
    server.connect().await.unwrap_err();
}

async fn a_queue_that_is_dropped_finishes_only_what_it_has_answered(transport: Transport) {
    for (reads, answers) in [(false, false), (true, false), (true, true)] {
        let mut server = Server::start(transport, narrow()).await;
        let (_, mut client) = server.join().await;
        client.tx.send(&numbered(0)).await.unwrap();
        client.tx.shutdown().await.unwrap();
        assert_eq!(server.rx.waiting().unwrap(), 1);
        if reads {
            let batch = server.rx.next_batch(1).await.unwrap().unwrap();
            batch.iter().filter(|_| answers).for_each(|request| request.reply(&request).unwrap());
        }
        drop(server);
        expect_numbers(&mut client.rx, 0..answers.into()).await;
        assert_eq!(client.rx.recv().await.is_ok(), answers);
    }
}

async fn a_peer_that_drops_its_sender_is_answered_and_has_failed(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (id, End { mut rx, tx }) = server.join().await;
    tx.send(&numbered(0)).await.unwrap();
    drop(tx);
    let request = server.rx.recv().await.unwrap().unwrap();
    assert_eq!(server.went().await, (id, Some(ErrorKind::PeerLost)));
    request.reply(&request).unwrap();
    drop(request);
    expect_numbers(&mut rx, 0..1).await;
    assert_eq!(rx.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
}

async fn an_oversized_answer_names_its_cause_at_both_ends(transport: Transport) {
    let mut server = Server::start(transport, narrow().max_message_size(KIB)).await;
    let (id, mut client) = server.join().await;
    client.tx.send(b"get").await.unwrap();
    client.tx.shutdown().await.unwrap();
    let batch = server.rx.next_batch(1).await.unwrap().unwrap();
    batch.reply_with(|_, answer| answer.resize(KIB + 1, 0)).unwrap();
    batch.release();
    assert_eq!(server.went().await, (id, Some(ErrorKind::MessageTooLarge)));
    assert!(fault_of(&mut client).await.peer_reason().unwrap().contains("max_message_size"));
}

async fn a_paused_peer_can_shut_down_behind_a_large_message(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (id, client) = server.join().await;
    let large = patterned(0, 6 * MIB);
    tokio::try_join!(client.tx.send(&large), server.rx.wait_for(1)).unwrap();
    server.peers.pause(id);
    let mut sent = 1;
    while client.tx.try_send(&patterned(sent, KIB)).is_ok() {
        sent += 1;
    }
    client.tx.shutdown().await.unwrap();
    server.peers.resume(id);
    expect_numbers(&mut server.rx, 0..sent).await;
}

async fn a_watcher_counts_exactly_the_peers_that_are_not_paused(transport: Transport) {
    for paused in [0, 10] {
        let mut server = Server::start(transport, narrow()).await;
        let (watcher, clients) = (server.rx.watcher(), [server.join().await, server.join().await]);
        for (_, client) in &clients {
            queue(&client.tx, 0..10).await;
        }
        server.rx.wait_for(20).await.unwrap();
        let id = server.rx.peek(20).await.unwrap().unwrap().get(paused).unwrap().peer().unwrap();
        server.peers.pause(id);
        assert_eq!(watcher.waiting().unwrap(), 10);
        server.peers.resume(id);
        assert_eq!(watcher.waiting().unwrap(), 20);
    }
}
