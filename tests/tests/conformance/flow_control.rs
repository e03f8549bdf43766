//! Promise 4: a slow receiver slows the sender, and the two directions are independent.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::task::{coop, yield_now};
use verbstream::{SendQueue, TryRecvError, TrySendError};
use verbstream_tests::*;

conformance!(
    a_slow_receiver_slows_the_sender_in_bounded_memory,
    release_returns_credit_with_no_further_receive_call,
    both_ends_send_at_once,
    an_end_that_only_sends_gets_its_credit,
    a_blocked_direction_does_not_block_the_other,
    a_sender_that_never_yields_still_reaps_completions,
    small_sends_do_not_starve_a_large_one,
    ends_of_different_depths_agree,
    the_smallest_window_carries_every_size,
);

async fn stream(tx: &SendQueue) {
    tx.send_batch(overfill()).await.unwrap();
}

fn all() -> std::ops::Range<u64> {
    0..overfill().len() as u64
}

async fn a_slow_receiver_slows_the_sender_in_bounded_memory(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let taken = Arc::new(AtomicUsize::new(0));
    let seen = taken.clone();
    let sender = tokio::spawn(async move {
        for (sent, message) in overfill().enumerate() {
            let ahead = sent.saturating_sub(seen.load(Ordering::SeqCst)) * message.len();
            assert!(ahead <= 512 * KIB, "the sender is {ahead} bytes ahead");
            tx.send(&message).await.unwrap();
        }
        tx.finish();
    });
    for n in all() {
        taken.fetch_add(1, Ordering::SeqCst);
        expect_numbers(&mut rx, n..n + 1).await;
        // Counting drains the device, which must not make room by itself.
        rx.waiting().unwrap();
        tokio::task::yield_now().await;
    }
    sender.await.unwrap();
}

async fn release_returns_credit_with_no_further_receive_call(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let watcher = rx.watcher();
    let sender = tokio::spawn(async move { stream(&tx).await });
    let mut taken = 0;
    while taken < overfill().len() {
        watcher.wait_for(1).await.unwrap();
        let batch = rx.try_next_batch(usize::MAX).unwrap();
        taken += batch.len();
        batch.release();
    }
    sender.await.unwrap();
}

async fn both_ends_send_at_once(transport: Transport) {
    let (client, server) = transport.pair_with(narrow()).await;
    let exchange = |End { mut rx, tx }| async move {
        tokio::join!(stream(&tx), expect_numbers(&mut rx, all()));
        tx.shutdown().await.unwrap();
        expect_end(&mut rx).await;
    };
    tokio::try_join!(tokio::spawn(exchange(client)), tokio::spawn(exchange(server))).unwrap();
}

async fn an_end_that_only_sends_gets_its_credit(transport: Transport) {
    let (mut client, mut server) = transport.pair_with(narrow()).await;
    // Its credit must get past messages that it leaves unread.
    queue(&server.tx, 0..3).await;
    tokio::join!(stream(&client.tx), expect_numbers(&mut server.rx, all()));
    expect_numbers(&mut client.rx, 0..3).await;
}

async fn a_blocked_direction_does_not_block_the_other(transport: Transport) {
    let (mut client, mut server) = transport.pair_with(narrow()).await;
    let mut blocked = Parked::new(stream(&server.tx)).await;
    tokio::join!(stream(&client.tx), expect_numbers(&mut server.rx, all()));
    blocked.assert_pending().await;
    assert!(server.tx.stats().waits > 0);
    tokio::join!(blocked.woken(), expect_numbers(&mut client.rx, all()));
}

async fn a_sender_that_never_yields_still_reaps_completions(transport: Transport) {
    let (mut client, mut server) = transport.pair_with(narrow()).await;
    queue(&server.tx, 0..1).await;
    expect_numbers(&mut client.rx, 0..1).await;
    // There is no await from here on, so on one thread neither driver runs.
    let (mut sent, mut received) = (0, 0);
    while received < all().end {
        match client.tx.try_send(&patterned(sent, 4 * KIB)) {
            Ok(()) => sent += 1,
            Err(TrySendError::Full) => std::thread::yield_now(),
            Err(error) => panic!("{error}"),
        }
        if let Ok(message) = server.rx.try_recv() {
            assert_eq!(number(&message), received);
            received += 1;
        }
    }
}

async fn small_sends_do_not_starve_a_large_one(transport: Transport) {
    /// Many windows, since small sends may pass whenever this thread stalls beyond the grace.
    const MOST_SMALL_SENDS: usize = 4_000;
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let message = patterned(0, tx.max_reserve());
    let (mut large, mut small_sends) = (pin!(tx.send(&message)), 0);
    // Small sends always get the first try at the room that has come free.
    loop {
        while coop::unconstrained(poll_once(tx.send(&[0; KIB])))
            .await
            .transpose()
            .unwrap()
            .is_some()
        {
            small_sends += 1;
            assert!(small_sends < MOST_SMALL_SENDS, "the large send is starved");
        }
        if poll_once(&mut large).await.transpose().unwrap().is_some() {
            break;
        }
        assert!(matches!(rx.try_recv(), Ok(_) | Err(TryRecvError::Empty)));
        yield_now().await;
    }
    while rx.recv().await.unwrap().unwrap() != message {}
}

async fn ends_of_different_depths_agree(transport: Transport) {
    let (mut client, mut server) = transport.connect(narrow(), usual().queue_depth(100)).await;
    tokio::join!(stream(&client.tx), expect_numbers(&mut server.rx, all()));
    tokio::join!(stream(&server.tx), expect_numbers(&mut client.rx, all()));
}

async fn the_smallest_window_carries_every_size(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(usual().queue_depth(1)).await;
    let messages = (0..34).map(|n| patterned(n, 8 << (n / 2)));
    let (sent, ()) = tokio::join!(tx.send_batch(messages), expect_numbers(&mut rx, 0..34));
    sent.unwrap();
}
