//! A stream that was cut short never looks whole (promise 5).

use verbstream::{ErrorKind, RecvQueue};
use verbstream_tests::usual;
use verbstream_tests::*;

conformance!(
    abort_gives_what_was_flushed_and_then_an_error,
    abort_fails_every_waiter_of_its_own_end,
    a_sender_that_panics_gives_its_messages_and_then_an_error,
    a_panic_after_a_shutdown_or_beside_a_live_clone_is_a_clean_end,
    abort_on_drop_leaves_the_end_mark_to_shutdown,
    closed_waits_until_no_send_can_succeed,
    the_sender_counts_its_messages_and_bytes,
);

async fn expect_lost(rx: &mut RecvQueue) {
    assert_eq!(rx.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
}

async fn abort_gives_what_was_flushed_and_then_an_error(transport: Transport) {
    let (client, mut server) = transport.pair().await;
    queue(&client.tx, 0..100).await;
    client.tx.abort();
    assert_eq!(server.tx.closed().await.kind(), ErrorKind::PeerLost);
    expect_numbers(&mut server.rx, 0..100).await;
    expect_lost(&mut server.rx).await;
}

async fn abort_fails_every_waiter_of_its_own_end(transport: Transport) {
    let (mut client, _server) = transport.pair_with(narrow()).await;
    let sending = Parked::new(client.tx.send_batch(overfill())).await;
    let receiving = Parked::new(client.rx.recv()).await;
    client.tx.abort();
    assert_error(&sending.woken().await.unwrap_err(), ErrorKind::Closed, &["abort"]);
    assert_error(&receiving.woken().await.unwrap_err(), ErrorKind::Closed, &["abort"]);
    assert_error(&client.tx.shutdown().await.unwrap_err(), ErrorKind::Closed, &["abort"]);
}

async fn a_sender_that_panics_gives_its_messages_and_then_an_error(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let sender = tokio::spawn(async move {
        tx.send_batch((0..100).map(|n| patterned(n, KIB))).await.unwrap();
        std::panic::resume_unwind(Box::new("half done"));
    });
    assert!(sender.await.unwrap_err().is_panic());
    expect_numbers(&mut rx, 0..100).await;
    expect_lost(&mut rx).await;
}

async fn a_panic_after_a_shutdown_or_beside_a_live_clone_is_a_clean_end(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    for (tx, shuts_down) in [(tx.clone(), false), (tx, true)] {
        let sender = tokio::spawn(async move {
            tx.send(&numbered(shuts_down.into())).await.unwrap();
            if shuts_down {
                tx.shutdown().await.unwrap();
            }
            std::panic::resume_unwind(Box::new("afterwards"));
        });
        assert!(sender.await.unwrap_err().is_panic());
    }
    expect_numbers(&mut rx, 0..2).await;
    expect_end(&mut rx).await;
}

async fn abort_on_drop_leaves_the_end_mark_to_shutdown(transport: Transport) {
    for shuts_down in [true, false] {
        let (End { tx, .. }, End { mut rx, .. }) =
            transport.connect(usual().abort_on_drop(true), usual()).await;
        tx.send_batch((0..100).map(|n| patterned(n, KIB))).await.unwrap();
        if shuts_down {
            tx.shutdown().await.unwrap();
        }
        drop(tx);
        expect_numbers(&mut rx, 0..100).await;
        if shuts_down { expect_end(&mut rx).await } else { expect_lost(&mut rx).await }
    }
}

async fn closed_waits_until_no_send_can_succeed(transport: Transport) {
    let (client, server) = transport.pair().await;
    let closed = Parked::new(client.tx.closed()).await;
    drop(server.rx);
    assert_eq!(closed.woken().await.kind(), ErrorKind::PeerClosed);

    let closed = Parked::new(server.tx.closed()).await;
    server.tx.shutdown().await.unwrap();
    assert_error(&closed.woken().await, ErrorKind::Closed, &["shut"]);
}

async fn the_sender_counts_its_messages_and_bytes(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let send = async {
        tx.send(&patterned(0, 10)).await.unwrap();
        tx.send_batch((1..4).map(|n| patterned(n, 10 * n as usize))).await.unwrap();
        tx.with_own_context().unwrap().send(&patterned(4, MIB)).await.unwrap();
    };
    let receive = async {
        for _ in 0..5 {
            rx.recv().await.unwrap().unwrap();
        }
    };
    tokio::join!(send, receive);
    assert_eq!((tx.stats().messages, tx.stats().bytes), (5, 70 + MIB as u64));
    let _blocked = Parked::new(tx.send_batch(overfill())).await;
    assert!(tx.stats().queued >= 64 * KIB as u64, "{:?}", tx.stats());
}
