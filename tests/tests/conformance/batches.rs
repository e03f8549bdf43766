//! The calls that lend a batch, and the pre-fetch buffer behind them.

use std::future::poll_fn;
use std::time::Duration;

use verbstream::{ErrorKind, TryRecvError};
use verbstream_tests::*;
use verbstream_verbs::LockBudget;

/// Longer than any test may run.
const FOR_EVER: Duration = Duration::from_secs(3600);

conformance!(
    a_burst_larger_than_n_is_delivered_through_the_silence_after_it,
    next_batch_gives_fewer_than_n_without_waiting_for_more,
    the_device_is_untouched_while_the_buffer_holds_n,
    a_message_ref_outlives_its_iterator_and_reads_in_place,
    try_next_batch_tells_empty_from_closed,
    poll_next_batch_wakes_a_hand_written_future,
    next_batch_exact_waits_for_all_n,
    next_batch_exact_gives_fewer_at_the_end,
    next_batch_exact_gathers_more_than_the_window_holds,
    next_batch_exact_past_the_spill_limit_fails_and_loses_nothing,
    next_batch_within_returns_as_soon_as_n_have_come,
    next_batch_within_gives_what_there_is_after_the_linger,
    next_batch_within_never_gives_an_empty_batch,
    next_batch_within_returns_early_at_the_spill_limit,
    everything_arrives_with_prefetch_off,
    stats_count_what_was_handed_over,
    capacity_is_the_queue_depth,
);

async fn a_burst_larger_than_n_is_delivered_through_the_silence_after_it(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    queue(&tx, 0..100).await;
    for start in (0..100).step_by(16) {
        let end = (start + 16).min(100);
        let batch = rx.next_batch(16).await.unwrap().unwrap();
        assert_eq!(numbers(&batch), Vec::from_iter(start..end));
        assert_eq!((batch.len() as u64, batch.backlog() as u64), (end - start, 100 - end));
    }
    Parked::new(rx.next_batch(16)).await;
}

async fn next_batch_gives_fewer_than_n_without_waiting_for_more(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    queue(&tx, 0..3).await;
    assert_eq!(numbers(&rx.next_batch(usize::MAX).await.unwrap().unwrap()), [0, 1, 2]);
}

async fn the_device_is_untouched_while_the_buffer_holds_n(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    queue(&tx, 0..64).await;
    // A driver may poll too, but it cannot run on this thread between these calls.
    rx.try_next_batch(8).unwrap();
    let before = rx.stats().polls;
    for _ in 0..56 {
        rx.try_next_batch(1).unwrap();
    }
    let polls = rx.stats().polls - before;
    assert!(polls < 8, "{polls} polls for 56 calls");
}

async fn a_message_ref_outlives_its_iterator_and_reads_in_place(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    tx.send(b"in place").await.unwrap();
    let batch = rx.next_batch(1).await.unwrap().unwrap();
    let payloads: Vec<&[u8]> = (&batch).into_iter().map(|message| message.payload()).collect();
    assert_eq!(payloads, [b"in place"]);
    for message in &batch {
        let copy = message;
        assert_eq!((&*message, copy.as_ref()), (payloads[0], payloads[0]));
    }
    assert_eq!(rx.stats().copied, 0);
}

async fn try_next_batch_tells_empty_from_closed(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    assert!(matches!(rx.try_next_batch(4), Err(TryRecvError::Empty)));
    queue(&tx, 0..2).await;
    tx.shutdown().await.unwrap();
    assert_eq!(numbers(&rx.try_next_batch(4).unwrap()), [0, 1]);
    assert!(matches!(rx.try_next_batch(4), Err(TryRecvError::Closed)));
}

async fn poll_next_batch_wakes_a_hand_written_future(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let next = poll_fn(|cx| rx.poll_next_batch(cx, 4).map_ok(|batch| numbers(&batch.unwrap())));
    let next = Parked::new(next).await;
    tx.send(&numbered(7)).await.unwrap();
    assert_eq!(next.woken().await.unwrap(), [7]);
}

async fn next_batch_exact_waits_for_all_n(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let mut exact = Parked::new(rx.next_batch_exact(4)).await;
    queue(&tx, 0..3).await;
    exact.assert_pending().await;
    queue(&tx, 3..6).await;
    assert_eq!(numbers(&exact.woken().await.unwrap().unwrap()), [0, 1, 2, 3]);
}

async fn next_batch_exact_gives_fewer_at_the_end(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    queue(&tx, 0..2).await;
    let exact = Parked::new(rx.next_batch_exact(4)).await;
    tx.shutdown().await.unwrap();
    assert_eq!(numbers(&exact.woken().await.unwrap().unwrap()), [0, 1]);
    assert!(rx.next_batch_exact(4).await.unwrap().is_none());
}

async fn next_batch_exact_gathers_more_than_the_window_holds(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let sender = tokio::spawn(async move { tx.send_batch(overfill()).await });
    let batch = rx.next_batch_exact(overfill().len()).await.unwrap().unwrap();
    assert!((&batch).into_iter().map(|message| message.payload()).eq(overfill()));
    sender.await.unwrap().unwrap();
    assert!(rx.stats().copied > 0);
}

async fn next_batch_exact_past_the_spill_limit_fails_and_loses_nothing(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow().spill_limit(64 * KIB)).await;
    let sender = tokio::spawn(async move { tx.send_batch(overfill()).await });
    let error = rx.next_batch_exact(overfill().len()).await.unwrap_err();
    assert_error(&error, ErrorKind::Overflow, &["512", "fewer"]);
    assert!(!error.is_fatal());
    assert_eq!(rx.wait_for(overfill().len()).await.unwrap_err().kind(), ErrorKind::Overflow);
    expect_numbers(&mut rx, 0..overfill().len() as u64).await;
    sender.await.unwrap().unwrap();
}

async fn next_batch_within_returns_as_soon_as_n_have_come(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    queue(&tx, 0..2).await;
    let within = Parked::new(rx.next_batch_within(3, FOR_EVER)).await;
    queue(&tx, 2..5).await;
    assert_eq!(numbers(&within.woken().await.unwrap().unwrap()), [0, 1, 2]);
}

async fn next_batch_within_gives_what_there_is_after_the_linger(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    queue(&tx, 0..2).await;
    let batch = rx.next_batch_within(64, Duration::from_millis(5)).await.unwrap().unwrap();
    assert_eq!(numbers(&batch), [0, 1]);
}

async fn next_batch_within_never_gives_an_empty_batch(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let within = Parked::new(rx.next_batch_within(64, Duration::ZERO)).await;
    tx.send(&numbered(0)).await.unwrap();
    assert_eq!(numbers(&within.woken().await.unwrap().unwrap()), [0]);
}

async fn next_batch_within_returns_early_at_the_spill_limit(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow().spill_limit(64 * KIB)).await;
    let sender = tokio::spawn(async move { tx.send_batch(overfill()).await });
    let all = overfill().len() as u64;
    let early = numbers(&rx.next_batch_within(all as usize, FOR_EVER).await.unwrap().unwrap());
    let taken = early.len() as u64;
    assert!(taken < all);
    assert_eq!(early, Vec::from_iter(0..taken));
    expect_numbers(&mut rx, taken..all).await;
    sender.await.unwrap().unwrap();
}

async fn everything_arrives_with_prefetch_off(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow().prefetch(0)).await;
    let sender = tokio::spawn(async move { tx.send_batch(overfill()).await.map(|()| tx.finish()) });
    for n in 0..overfill().len() as u64 {
        assert_eq!(numbers(&rx.next_batch(1).await.unwrap().unwrap()), [n]);
    }
    sender.await.unwrap().unwrap();
    expect_end(&mut rx).await;
}

async fn stats_count_what_was_handed_over(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    queue(&tx, 0..10).await;
    rx.peek(10).await.unwrap();
    rx.next_batch(4).await.unwrap();
    rx.next_batch(3).await.unwrap();
    let stats = rx.stats();
    assert_eq!((stats.messages, stats.bytes, stats.batches), (7, 56, 2));
    assert!(stats.polls > 0);
}

async fn capacity_is_the_queue_depth(transport: Transport) {
    let (client, server) = transport.connect(usual(), usual().queue_depth(16)).await;
    let is_wide = transport == Transport::Rdma && LockBudget::now().spare() > 4 * MIB;
    assert_eq!((client.rx.capacity(), server.rx.capacity()), (if is_wide { 128 } else { 64 }, 16));
}
