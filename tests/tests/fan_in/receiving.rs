//! The receive calls, with several peers behind them.

use std::collections::HashMap;

use futures::future::join_all;
use verbstream::{ErrorKind, Wait};
use verbstream_tests::*;

use crate::server::Server;

conformance!(
    each_peer_keeps_its_order_and_gets_its_own_replies,
    an_idle_peer_wakes_a_sleeping_receiver,
    a_watcher_counts_an_idle_peers_message_without_the_runtime,
    an_exact_batch_may_be_larger_than_every_window,
    gathering_stops_at_one_limit_for_all_peers,
    a_plain_connection_has_no_peers,
);

async fn each_peer_keeps_its_order_and_gets_its_own_replies(transport: Transport) {
    const EACH: u64 = 600;
    let message = |client: u64, n: u64| patterned(client * EACH + n, 8 + (n as usize * 37) % 3000);
    for wait in [Wait::Sleep, Wait::Adaptive, Wait::Busy] {
        let mut server = Server::start(transport, narrow().wait(wait)).await;
        let (mut next, mut clients) = (HashMap::new(), Vec::new());
        for client in 0..4 {
            let (id, End { mut rx, tx }) = server.join().await;
            next.insert(id, client * EACH);
            clients.push(tokio::spawn(async move {
                let send = async { tx.send_batch((0..EACH).map(|n| message(client, n))).await };
                let numbers = client * EACH..(client + 1) * EACH;
                tokio::join!(send, expect_numbers(&mut rx, numbers)).0.unwrap();
            }));
        }
        while server.rx.stats().messages < 4 * EACH {
            for message in &server.rx.next_batch(50).await.unwrap().unwrap() {
                let expected = next.get_mut(&message.peer().unwrap()).unwrap();
                assert_eq!(number(&message), *expected);
                *expected += 1;
                message.reply_to().unwrap().send(&message).await.unwrap();
            }
        }
        join_all(clients).await.into_iter().for_each(Result::unwrap);
    }
}

async fn an_idle_peer_wakes_a_sleeping_receiver(transport: Transport) {
    let mut server = Server::start(transport, usual().wait(Wait::Sleep)).await;
    let clients = [server.join().await, server.join().await, server.join().await];
    for (id, client) in clients.iter().cycle().take(30) {
        let next = Parked::new(server.rx.recv()).await;
        client.tx.send(b"wake").await.unwrap();
        assert_eq!(next.woken().await.unwrap().unwrap().peer(), Some(*id));
    }
}

async fn a_watcher_counts_an_idle_peers_message_without_the_runtime(transport: Transport) {
    let mut server = Server::start(transport, usual().wait(Wait::Sleep)).await;
    let (_other, (_, client)) = (server.join().await, server.join().await);
    let watcher = server.rx.watcher();
    drop(Parked::new(server.rx.recv()).await);
    client.tx.try_send(b"look").unwrap();
    // This never yields, so on one thread no other task can help.
    while watcher.waiting().unwrap() == 0 {
        std::thread::yield_now();
    }
    assert_eq!(server.rx.discard().unwrap().bytes, 4);
}

async fn an_exact_batch_may_be_larger_than_every_window(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let clients = [server.join().await, server.join().await];
    let messages = || (0..400).map(|n| patterned(n, KIB));
    let send = join_all(clients.iter().map(|(_, client)| client.tx.send_batch(messages())));
    let batch = tokio::join!(send, server.rx.next_batch_exact(800)).1.unwrap().unwrap();
    for (id, _) in &clients {
        let theirs = batch.iter().filter(|message| message.peer() == Some(*id));
        assert!(theirs.eq(messages()), "the messages of {id} differ");
    }
}

async fn gathering_stops_at_one_limit_for_all_peers(transport: Transport) {
    let mut server = Server::start(transport, narrow().spill_limit(MIB)).await;
    let mut senders = Vec::new();
    for _ in 0..3 {
        let tx = server.join().await.1.tx;
        senders.push(tokio::spawn(async move {
            tx.send_batch((0..600).map(|n| patterned(n, KIB))).await.unwrap();
            tx
        }));
    }
    let error = server.rx.next_batch_exact(1800).await.unwrap_err();
    assert_error(&error, ErrorKind::Overflow, &["spill_limit"]);
    while server.rx.stats().messages < 1800 {
        server.rx.next_batch(64).await.unwrap();
    }
}

async fn a_plain_connection_has_no_peers(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    tx.send(b"alone").await.unwrap();
    let message = rx.recv().await.unwrap().unwrap();
    assert!(message.peer().is_none() && message.reply_to().is_none() && rx.peers().is_none());
}
