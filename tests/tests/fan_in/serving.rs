//! What a server does to its peers: pause, abort, count, answer and stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use verbstream::{Config, ErrorKind, PeerId, TryRecvError};
use verbstream_tests::*;

use crate::server::Server;

conformance!(
    a_batch_is_answered_peer_by_peer_and_in_order,
    a_flush_and_a_shutdown_wait_for_the_replies_that_are_held,
    a_paused_peer_is_neither_given_nor_counted_and_loses_nothing,
    a_pause_takes_back_what_was_fetched_ahead,
    a_paused_peers_sends_back_up,
    an_aborted_peer_sees_an_error,
    a_peer_that_leaves_in_order_gets_the_end_mark,
    after_stop_accepting_the_queue_ends_with_its_last_peer,
    closed_waits_for_the_last_connection,
    closed_waits_for_a_peer_that_came_before_the_queue,
    each_peer_has_its_counts_and_its_identity,
    a_peer_that_does_not_read_its_replies_is_paused_and_gets_them_all,
    joins_and_leaves_are_heard_while_the_queue_is_full,
    a_pause_holds_while_another_thread_counts,
    an_exact_batch_is_short_once_no_peer_can_send,
    a_disconnect_first_sends_the_replies_that_wait,
    replies_that_a_disconnect_cuts_short_end_in_an_error,
    replies_that_wait_do_not_hide_a_panic,
);

async fn a_paused_peer_is_neither_given_nor_counted_and_loses_nothing(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let ((id, paused), (_, other)) = (server.join().await, server.join().await);
    queue(&paused.tx, 0..10).await;
    assert_eq!(server.rx.wait_for(10).await.unwrap(), 10);
    assert!(server.peers.pause(id));
    assert_eq!(server.rx.watcher().waiting().unwrap(), 0);
    queue(&paused.tx, 10..20).await;
    paused.tx.finish();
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
    let mut server = Server::start(transport, usual()).await;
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

async fn a_peer_that_leaves_in_order_gets_the_end_mark(transport: Transport) {
    let server = Server::start(transport, narrow()).await;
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

async fn closed_waits_for_a_peer_that_came_before_the_queue(transport: Transport) {
    let listener = transport.server(narrow()).listen(transport.free_address()).await.unwrap();
    let (mut back, tx) =
        transport.client(narrow()).connect(listener.local_addr()).await.unwrap().into_split();
    let mut rx = listener.into_recv_queue();
    let peers = rx.peers().unwrap();
    tx.send(b"hello").await.unwrap();
    let request = rx.recv().await.unwrap().unwrap();
    peers.stop_accepting();
    tx.shutdown().await.unwrap();
    expect_end(&mut rx).await;
    let mut closed = Parked::new(peers.closed()).await;
    closed.assert_pending().await;
    drop(request);
    closed.woken().await;
    expect_end(&mut back).await;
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
    server.peers.abort(id);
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
    let pipelining =
        tokio::spawn(
            async move { tx.send_batch((0..500).map(numbered)).await.map(|()| tx.finish()) },
        );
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
    visitor.tx.finish();
    assert_eq!(server.went().await, (id, None));
}

async fn a_pause_holds_while_another_thread_counts(transport: Transport) {
    let mut server = Server::start(transport, usual()).await;
    let (id, client) = server.join().await;
    tokio::join!(queue(&client.tx, 0..4000), server.rx.wait_for(4000)).1.unwrap();
    let (watcher, done) = (server.rx.watcher(), Arc::new(AtomicBool::new(false)));
    let stop = done.clone();
    let counter = std::thread::spawn(move || {
        while !stop.load(Relaxed) && watcher.waiting().is_ok_and(|waiting| waiting <= 4000) {}
        stop.load(Relaxed)
    });
    for n in 0..4000 {
        expect_numbers(&mut server.rx, n..n + 1).await;
        server.peers.pause(id);
        (0..n % 200).for_each(|_| std::hint::spin_loop());
        assert!(matches!(server.rx.try_next_batch(1), Err(TryRecvError::Empty)), "after {n}");
        server.peers.resume(id);
    }
    done.store(true, Relaxed);
    assert!(counter.join().unwrap(), "a count was wrong");
}

async fn an_exact_batch_is_short_once_no_peer_can_send(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let ((_, first), (paused, second)) = (server.join().await, server.join().await);
    queue(&first.tx, 0..3).await;
    queue(&second.tx, 0..2).await;
    server.peers.pause(paused);
    server.peers.stop_accepting();
    first.tx.shutdown().await.unwrap();
    second.tx.shutdown().await.unwrap();
    let batch = Parked::new(server.rx.next_batch_exact(10)).await;
    server.peers.resume(paused);
    assert_eq!(batch.woken().await.unwrap().unwrap().len(), 5);
    expect_end(&mut server.rx).await;
}

/// A server with a client for which most of [`overfill`] waits as replies.
async fn owing_replies(transport: Transport, config: Config) -> (Server, PeerId, End) {
    let mut server = Server::start(transport, config).await;
    let (id, client) = server.join().await;
    queue(&client.tx, 0..1).await;
    let request = server.rx.recv().await.unwrap().unwrap();
    overfill().for_each(|answer| request.reply(&answer).unwrap());
    (server, id, client)
}

async fn a_disconnect_first_sends_the_replies_that_wait(transport: Transport) {
    let (server, id, mut client) = owing_replies(transport, narrow()).await;
    let _kept = server.peers.sender(id).unwrap();
    server.peers.disconnect(id);
    expect_numbers(&mut client.rx, 0..512).await;
    expect_end(&mut client.rx).await;
}

async fn replies_that_a_disconnect_cuts_short_end_in_an_error(transport: Transport) {
    let config = narrow().close_timeout(Duration::from_millis(100));
    let (server, id, mut client) = owing_replies(transport, config).await;
    let sender = server.peers.sender(id).unwrap();
    server.peers.disconnect(id);
    sender.closed().await;
    while let Ok(answer) = client.rx.recv().await {
        assert!(answer.is_some(), "the end mark hides that answers are missing");
    }
}

async fn replies_that_wait_do_not_hide_a_panic(transport: Transport) {
    let (server, _, mut client) = owing_replies(transport, narrow()).await;
    let failing = tokio::spawn(async move {
        let _server = server;
        std::panic::resume_unwind(Box::new(()))
    });
    failing.await.unwrap_err();
    expect_numbers(&mut client.rx, 0..512).await;
    assert_eq!(client.rx.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
}

#[test]
fn a_watcher_counts_nothing_once_the_queue_is_dropped() {
    run(Flavor::CurrentThread, async {
        let mut server = Server::start(Transport::Shm, narrow().prefetch(0)).await;
        let (_, client) = server.join().await;
        for n in 0..100 {
            client.tx.send(&numbered(n)).await.unwrap();
        }
        server.rx.wait_for(2).await.unwrap();
        expect_numbers(&mut server.rx, 0..1).await;
        let watcher = server.rx.watcher();
        drop(server);
        assert_eq!(watcher.waiting().unwrap_err().kind(), ErrorKind::Closed);
    });
}

async fn a_flush_and_a_shutdown_wait_for_the_replies_that_are_held(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (id, mut client) = server.join().await;
    queue(&client.tx, 0..1).await;
    let request = server.rx.recv().await.unwrap().unwrap();
    overfill().for_each(|answer| request.reply(&answer).unwrap());
    let tx = server.peers.sender(id).unwrap();
    let flush = Parked::new(tx.flush()).await;
    tx.finish();
    assert_eq!(request.reply(b"too late").unwrap_err().kind(), ErrorKind::Closed);
    expect_numbers(&mut client.rx, 0..512).await;
    expect_end(&mut client.rx).await;
    flush.woken().await.and(tx.shutdown().await).unwrap();
}

async fn a_batch_is_answered_peer_by_peer_and_in_order(transport: Transport) {
    const TOO_LARGE: u64 = 999;
    let mut server = Server::start(transport, narrow().max_message_size(MIB)).await;
    let mut clients = [server.join().await.1, server.join().await.1, server.join().await.1];
    for (client, requests) in clients.iter().zip([0..200, 200..400, TOO_LARGE..TOO_LARGE + 2]) {
        client.tx.send_batch(requests.map(numbered)).await.unwrap();
    }
    let batch = server.rx.next_batch_exact(402).await.unwrap().unwrap();
    let len = |n| match n {
        TOO_LARGE => 2 * MIB,
        n if n % 64 == 9 => 200 * KIB,
        n => 8 + n as usize * 5,
    };
    batch
        .reply_with(|request, answer| *answer = patterned(number(&request), len(number(&request))))
        .unwrap();
    expect_numbers(&mut clients[1].rx, 200..400).await;
    expect_numbers(&mut clients[0].rx, 0..200).await;
    assert_eq!(clients[2].rx.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
}
