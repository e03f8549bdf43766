//! The receive calls, on slots.

use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use verbstream::{Config, ErrorKind, TryRecvError, Wait, Watcher};
use verbstream_tests::*;

use crate::support::*;

lab_tests!(
    batches_peeks_and_totals_count_datagrams,
    a_sleeping_receiver_and_its_watcher_are_woken_in_every_mode,
    a_lingering_call_gives_what_has_come,
    waiting_for_more_than_the_slots_hold_moves_messages_to_the_heap,
    past_the_spill_limit_nothing_is_lost,
    discard_clears_the_device_and_frees_its_slots,
    kept_messages_borrow_half_the_slots_and_stall_nothing,
    streams_and_shared_queues_keep_the_source,
);

fn slots(count: usize) -> Config {
    Config::new().queue_depth(count)
}

async fn batches_peeks_and_totals_count_datagrams() {
    let (tx, mut rx) = pair(slots(16)).await;
    assert!(matches!(rx.try_next_batch(1), Err(TryRecvError::Empty)));
    deliver(&tx, &mut rx, 0..10).await;
    assert_eq!(numbers(&rx.peek(3).await.unwrap().unwrap()), [0, 1, 2]);
    let batch = rx.next_batch(4).await.unwrap().unwrap();
    assert_eq!((numbers(&batch), batch.backlog()), (vec![0, 1, 2, 3], 6));
    assert_eq!(numbers(&rx.try_peek(1).unwrap()), [4]);
    assert_eq!(numbers(&rx.next_batch_exact(5).await.unwrap().unwrap()), [4, 5, 6, 7, 8]);
    assert_eq!(numbers(&rx.try_next_batch(9).unwrap()), [9]);
    let stats = rx.stats();
    assert_eq!((stats.messages, stats.bytes, stats.batches, stats.copied), (10, 80, 3, 0));
    assert_eq!(rx.capacity(), 16);
}

async fn a_sleeping_receiver_and_its_watcher_are_woken_in_every_mode() {
    for wait in [Wait::Sleep, Wait::Adaptive, Wait::Busy] {
        let (tx, mut rx) = pair(slots(4).wait(wait)).await;
        let watcher = rx.watcher();
        for n in 0..5 {
            let receiving = Parked::new(rx.recv()).await;
            tx.send(&numbered(n)).await.unwrap();
            assert_eq!(number(&receiving.woken().await.unwrap().unwrap()), n);

            let watching = Parked::new(watcher.wait_for(2)).await;
            queue(&tx, 0..2).await;
            assert_eq!(watching.woken().await.unwrap(), 2);
            expect_numbers(&mut rx, 0..2).await;
        }
    }
}

async fn a_lingering_call_gives_what_has_come() {
    let (tx, mut rx) = pair(slots(8)).await;
    deliver(&tx, &mut rx, 0..3).await;
    let batch = rx.next_batch_within(5, Duration::from_millis(5)).await.unwrap().unwrap();
    assert_eq!(numbers(&batch), [0, 1, 2]);
}

/// Sends one at a time, and before each has the queue wait for more than it holds.
async fn trickle(tx: &verbstream::SendQueue, watcher: &Watcher, count: usize) {
    for n in 0..count {
        let arrived = Parked::new(watcher.wait_for(n + 1)).await;
        tx.send(&patterned(n as u64, KIB)).await.unwrap();
        assert_eq!(arrived.woken().await.unwrap(), n + 1);
    }
}

async fn waiting_for_more_than_the_slots_hold_moves_messages_to_the_heap() {
    // Room for one round on the heap, so each must give its share back.
    let (tx, mut rx) = pair(slots(4).spill_limit(32 * KIB)).await;
    let watcher = rx.watcher();
    for _ in 0..3 {
        let gathering = Parked::new(rx.next_batch_exact(20)).await;
        trickle(&tx, &watcher, 20).await;
        let batch = gathering.woken().await.unwrap().unwrap();
        assert_eq!(batch.len(), 20);
        for (n, message) in (0..).zip(&batch) {
            assert_eq!(message, patterned(n, KIB));
            assert_eq!(message.source().unwrap().ip(), lab::client_ip());
        }
    }
    assert!(rx.stats().copied >= 3 * 16);
}

async fn past_the_spill_limit_nothing_is_lost() {
    // Two messages fit the heap, and four the slots.
    let (tx, mut rx) = pair(slots(4).spill_limit(3 * KIB)).await;
    trickle(&tx, &rx.watcher(), 6).await;
    let error = rx.next_batch_exact(7).await.unwrap_err();
    assert_error(&error, ErrorKind::Overflow, &["spill_limit"]);
    assert!(!error.is_fatal());
    let batch = rx.next_batch_within(7, Duration::MAX).await.unwrap().unwrap();
    assert_eq!(numbers(&batch), [0, 1, 2, 3, 4, 5]);
    batch.release();
    deliver(&tx, &mut rx, 0..4).await;
}

async fn discard_clears_the_device_and_frees_its_slots() {
    let (tx, mut rx) = pair(slots(8).spill_limit(0)).await;
    for _ in 0..3 {
        deliver(&tx, &mut rx, 0..8).await;
        let discarded = rx.discard().unwrap();
        assert_eq!((discarded.messages, discarded.bytes), (8, 64));
    }
    // These stay in the device until `discard` looks.
    queue(&tx, 0..8).await;
    let mut discarded = 0;
    while discarded < 8 {
        discarded += rx.discard().unwrap().messages;
        tokio::task::yield_now().await;
    }
    queue(&tx, 8..9).await;
    expect_numbers(&mut rx, 8..9).await;
    assert_eq!(rx.stats().discarded, 32);
}

async fn kept_messages_borrow_half_the_slots_and_stall_nothing() {
    let (tx, mut rx) = pair(slots(8).spill_limit(0)).await;
    let mut kept = Vec::new();
    for _ in 0..2 {
        // The second time round, all eight slots must be back.
        kept.clear();
        assert_eq!(rx.waiting().unwrap(), 0);
        deliver(&tx, &mut rx, 0..8).await;
        rx.discard().unwrap();

        let mut lent = 0;
        for n in 0..30 {
            tx.send(&patterned(n, 100)).await.unwrap();
            let batch = rx.next_batch(1).await.unwrap().unwrap();
            let message = batch.iter().next().unwrap();
            let owned = Bytes::from(message.to_message().clone());
            lent += usize::from(owned.as_ptr() == message.as_ptr());
            kept.push(owned);
        }
        assert_eq!(lent, 4);
        rx.discard().unwrap();
    }
    drop((tx, rx));
    for (n, message) in (0..).zip(kept) {
        assert_eq!(message, patterned(n, 100));
    }
}

async fn streams_and_shared_queues_keep_the_source() {
    let (tx, mut rx) = pair(slots(8)).await;
    deliver(&tx, &mut rx, 0..3).await;
    let (shared, mut messages) = (rx.into_shared(), Vec::new());
    assert_eq!(shared.clone().recv_many(&mut messages, 8).await.unwrap(), 3);

    let (tx, rx) = pair(slots(8)).await;
    queue(&tx, 3..5).await;
    messages.extend(rx.into_stream().take(2).map(Result::unwrap).collect::<Vec<_>>().await);
    assert_eq!(messages.len(), 5);
    for (n, message) in (0..).zip(messages) {
        assert_eq!(
            (number(&message), message.source().unwrap().ip()),
            (n, lab::client_ip().into())
        );
    }
}
