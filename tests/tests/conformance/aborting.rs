//! A stream that was cut short never looks whole (promise 5).

use verbstream::{ErrorKind, RecvQueue};
use verbstream_tests::*;

conformance!(
    abort_gives_what_was_flushed_and_then_an_error,
    abort_fails_every_waiter_of_its_own_end,
    a_sender_that_panics_gives_its_messages_and_then_an_error,
    a_panic_after_a_shutdown_or_beside_a_live_clone_is_a_clean_end,
    a_cancelled_sender_ends_its_direction_alone_and_in_an_error,
    without_abort_on_drop_a_drop_finishes_except_in_a_panic,
    a_reason_passes_a_full_window,
    a_connection_that_is_never_accepted_ends_in_an_error,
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

async fn a_cancelled_sender_ends_its_direction_alone_and_in_an_error(transport: Transport) {
    let (End { tx, rx: mut back }, mut server) = transport.pair().await;
    tx.send_batch((0..100).map(|n| patterned(n, KIB))).await.unwrap();
    tokio::spawn(async move { tx.closed().await }).abort();
    expect_numbers(&mut server.rx, 0..100).await;
    for _ in 0..2 {
        assert_error(
            &server.rx.recv().await.unwrap_err(),
            ErrorKind::PeerLost,
            &["`shutdown`", "`finish`"],
        );
    }
    queue(&server.tx, 0..10).await;
    server.tx.shutdown().await.unwrap();
    expect_numbers(&mut back, 0..10).await;
    expect_end(&mut back).await;
}

async fn without_abort_on_drop_a_drop_finishes_except_in_a_panic(transport: Transport) {
    for panics in [false, true] {
        let (tx, mut rx) = transport.one_way_with(usual().abort_on_drop(false)).await;
        let sender = tokio::spawn(async move {
            tx.send_batch((0..100).map(|n| patterned(n, KIB))).await.unwrap();
            panics.then(|| std::panic::resume_unwind(Box::new("half done")));
        });
        assert_eq!(sender.await.is_err(), panics);
        expect_numbers(&mut rx, 0..100).await;
        if panics { expect_lost(&mut rx).await } else { expect_end(&mut rx).await }
    }
}

async fn a_reason_passes_a_full_window(transport: Transport) {
    let long = "é".repeat(200);
    for (reason, seen) in
        [("", ""), ("disk\n\x1b[2Jfull", "disk\n\x1b[2Jfull"), (&long, &long[..254])]
    {
        let (mut client, mut server) = transport.pair_with(narrow()).await;
        let _full = Parked::new(client.tx.send_batch(overfill())).await;
        client.tx.abort_with(reason);
        assert_error(&client.rx.recv().await.unwrap_err(), ErrorKind::Closed, &["abort"]);
        let error = server.tx.closed().await;
        assert_eq!((error.kind(), error.peer_reason()), (ErrorKind::PeerLost, Some(seen)));
        assert!(!error.to_string().contains(char::is_control), "{error}");
        let error = loop {
            match server.rx.recv().await {
                Ok(message) => assert!(message.is_some()),
                Err(error) => break error,
            }
        };
        assert_eq!(error.peer_reason(), Some(seen));
    }
}

async fn a_connection_that_is_never_accepted_ends_in_an_error(transport: Transport) {
    let listener = transport
        .server(usual().abort_on_drop(false))
        .listen(transport.free_address())
        .await
        .unwrap();
    let mut client =
        End::from(transport.client(usual()).connect(listener.local_addr()).await.unwrap());
    queue(&client.tx, 0..1).await;
    drop(listener);
    expect_lost(&mut client.rx).await;
    client.tx.shutdown().await.unwrap_err();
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
