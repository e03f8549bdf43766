//! Writers with a send context of their own.

use verbstream::ErrorKind;
use verbstream_tests::*;

conformance!(
    an_open_permit_holds_up_only_its_own_context,
    a_new_context_wakes_a_sleeping_receiver,
    shutdown_flushes_and_ends_every_context,
    a_context_keeps_the_direction_open,
    a_seventeenth_context_is_refused,
    a_dropped_context_can_be_had_again,
);

async fn an_open_permit_holds_up_only_its_own_context(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let own = tx.with_own_context().unwrap();
    let all = overfill().len() as u64;
    let mut permit = tx.reserve(8).await.unwrap();
    let (sent, ()) = tokio::join!(own.send_batch(overfill()), expect_numbers(&mut rx, 0..all));
    sent.unwrap();
    permit.copy_from_slice(&numbered(all));
    permit.commit().unwrap();
    expect_numbers(&mut rx, all..all + 1).await;
}

async fn a_new_context_wakes_a_sleeping_receiver(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let next = Parked::new(expect_numbers(&mut rx, 0..1)).await;
    let own = tx.with_own_context().unwrap();
    own.send(&numbered(0)).await.unwrap();
    next.woken().await;
}

async fn shutdown_flushes_and_ends_every_context(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let own = tx.with_own_context().unwrap();
    own.send_batch((0..100).map(numbered)).await.unwrap();
    tx.shutdown().await.unwrap();
    assert_eq!(own.send(b"late").await.unwrap_err().kind(), ErrorKind::Closed);
    expect_numbers(&mut rx, 0..100).await;
    expect_end(&mut rx).await;
}

async fn a_context_keeps_the_direction_open(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(usual().abort_on_drop(false)).await;
    let own = tx.with_own_context().unwrap();
    drop(tx);
    queue(&own, 0..1).await;
    expect_numbers(&mut rx, 0..1).await;
    let end = Parked::new(expect_end(&mut rx)).await;
    drop(own);
    end.woken().await;
}

async fn a_seventeenth_context_is_refused(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let own = Vec::from_iter((1..16).map(|_| tx.with_own_context().unwrap()));
    let error = tx.with_own_context().unwrap_err();
    assert_error(&error, ErrorKind::Overflow, &["16"]);
    assert!(!error.is_fatal());
    for (n, tx) in (0..).zip(own.iter().chain([&tx])) {
        tx.send(&numbered(n)).await.unwrap();
        expect_numbers(&mut rx, n..n + 1).await;
    }
}

async fn a_dropped_context_can_be_had_again(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    for n in 0..40 {
        tx.with_own_context().unwrap().send(&numbered(n)).await.unwrap();
        expect_numbers(&mut rx, n..n + 1).await;
    }
}
