//! Sends that are still under way when a flush, a shutdown or a discard comes (promises 1, 3, 5).

use std::sync::mpsc;
use std::time::Duration;

use verbstream::ErrorKind;
use verbstream_tests::*;

conformance!(
    the_end_mark_waits_for_a_claim_that_another_thread_is_filling,
    a_large_try_send_is_delivered_before_the_end_mark,
    a_flush_behind_a_permit_and_a_full_window_ends_with_the_commit,
    discard_clears_what_waits_behind_a_large_message,
);
// A link puts a large message together while nobody receives, so a second thread could finish it.
conformance!(one_thread:
    a_shutdown_behind_a_large_try_send_has_a_deadline,
    a_shutdown_fails_if_the_receiver_leaves_during_a_large_try_send,
);

async fn the_end_mark_waits_for_a_claim_that_another_thread_is_filling(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let ((claimed, is_claimed), (go_on, may_go_on)) =
        (tokio::sync::oneshot::channel(), mpsc::channel::<()>());
    let (clone, mut claimed) = (tx.clone(), Some(claimed));
    let writer = tokio::task::spawn_blocking(move || {
        futures::executor::block_on(clone.send_batch((0..2).map(move |n| {
            if let Some(claimed) = claimed.take_if(|_| n == 1) {
                claimed.send(()).unwrap();
                may_go_on.recv().unwrap();
            }
            numbered(n)
        })))
    });
    is_claimed.await.unwrap();
    let mut shutdown = Parked::new(tx.shutdown()).await;
    shutdown.assert_pending().await;
    go_on.send(()).unwrap();
    shutdown.woken().await.unwrap();
    writer.await.unwrap().unwrap();
    expect_numbers(&mut rx, 0..2).await;
    expect_end(&mut rx).await;
}

async fn a_large_try_send_is_delivered_before_the_end_mark(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    tx.try_send(&patterned(7, MIB)).unwrap();
    tx.finish();
    assert_eq!(rx.recv().await.unwrap().unwrap(), patterned(7, MIB));
    expect_end(&mut rx).await;
}

async fn a_shutdown_behind_a_large_try_send_has_a_deadline(transport: Transport) {
    // Only over shared memory does the rest wait for the peer's program.
    let is_stuck = transport == Transport::Shm;
    let limit = Duration::from_millis(if is_stuck { 1 } else { 10_000 });
    let (tx, _rx) = transport.one_way_with(narrow().close_timeout(limit)).await;
    tx.try_send(&patterned(7, 2 * MIB)).unwrap();
    match tx.shutdown().await {
        Ok(()) => assert!(!is_stuck),
        Err(error) if is_stuck => assert_error(&error, ErrorKind::TimedOut, &["close_timeout"]),
        Err(error) => panic!("{error}"),
    }
}

async fn a_shutdown_fails_if_the_receiver_leaves_during_a_large_try_send(transport: Transport) {
    let (tx, rx) = transport.one_way_with(narrow()).await;
    tx.try_send(&patterned(7, 16 * MIB)).unwrap();
    let shutdown = Parked::new(tx.shutdown()).await;
    drop(rx);
    assert_eq!(shutdown.woken().await.unwrap_err().kind(), ErrorKind::PeerClosed);
}

async fn a_flush_behind_a_permit_and_a_full_window_ends_with_the_commit(transport: Transport) {
    // No keepalive comes in time to cover for a lost wake-up.
    let config = usual().queue_depth(1).link_timeout(Duration::from_secs(3600));
    let (tx, mut rx) = transport.one_way_with(config).await;
    tx.send(&numbered(0)).await.unwrap();
    tx.flush().await.unwrap();
    let mut permit = tx.reserve(8).await.unwrap();
    permit.copy_from_slice(&numbered(1));
    tx.send(&numbered(2)).await.unwrap();
    let (flushed, committed) = tokio::join!(biased; tx.flush(), async { permit.commit() });
    flushed.and(committed).unwrap();
    expect_numbers(&mut rx, 0..3).await;
}

async fn discard_clears_what_waits_behind_a_large_message(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let send = async {
        tx.send(&patterned(0, 160 * KIB)).await.unwrap();
        queue(&tx, 1..4).await;
        tx.shutdown().await.unwrap();
    };
    let watcher = rx.watcher();
    tokio::join!(send, watcher.wait_for(1)).1.unwrap();
    assert_eq!(rx.discard().unwrap().messages, 4);
    expect_end(&mut rx).await;
}
