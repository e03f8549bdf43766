//! The calls that give an owned `Message`: `recv`, the streams and the shared handle.

use std::future::poll_fn;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use tokio::task::JoinSet;
use verbstream::TryRecvError;
use verbstream_tests::*;

conformance!(
    recv_gives_each_message_and_then_the_end,
    try_recv_tells_empty_from_closed,
    poll_recv_wakes_a_hand_written_future,
    keeping_every_message_stalls_nothing,
    a_message_outlives_its_connection,
    into_stream_yields_each_message_and_ends,
    into_batches_yields_up_to_n_at_a_time,
    shared_consumers_get_each_message_once,
    a_shared_handle_counts_tries_and_takes_many,
    an_unpolled_shared_consumer_holds_up_no_other,
);

async fn recv_gives_each_message_and_then_the_end(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    tx.send_batch(["one", "two"]).await.unwrap();
    tx.shutdown().await.unwrap();
    assert_eq!(*rx.recv().await.unwrap().unwrap(), *b"one");
    assert_eq!(Bytes::from(rx.recv().await.unwrap().unwrap()), "two");
    expect_end(&mut rx).await;
    expect_end(&mut rx).await;
}

async fn try_recv_tells_empty_from_closed(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    assert!(matches!(rx.try_recv(), Err(TryRecvError::Empty)));
    queue(&tx, 0..1).await;
    tx.shutdown().await.unwrap();
    assert_eq!(number(&rx.try_recv().unwrap()), 0);
    assert!(matches!(rx.try_recv(), Err(TryRecvError::Closed)));
}

async fn poll_recv_wakes_a_hand_written_future(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let next = Parked::new(poll_fn(|cx| rx.poll_recv(cx))).await;
    tx.send(&numbered(7)).await.unwrap();
    assert_eq!(number(&next.woken().await.unwrap().unwrap()), 7);
}

async fn keeping_every_message_stalls_nothing(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let sender = tokio::spawn(async move { tx.send_batch(overfill()).await.map(|()| tx.finish()) });
    let mut kept = Vec::new();
    while let Some(message) = rx.recv().await.unwrap() {
        kept.push(message);
        if let Ok(batch) = rx.try_next_batch(2) {
            kept.extend((&batch).into_iter().map(|message| message.to_message()));
        }
    }
    sender.await.unwrap().unwrap();
    assert!(kept.iter().map(|message| &**message).eq(overfill()));
}

async fn a_message_outlives_its_connection(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    tx.send(&patterned(1, 8 * KIB)).await.unwrap();
    let message = rx.recv().await.unwrap().unwrap();
    tx.shutdown().await.unwrap();
    drop((tx, rx));
    // Had its memory been freed, this would probably reuse it.
    let (tx, mut rx) = transport.one_way().await;
    tx.send(&patterned(2, 8 * KIB)).await.unwrap();
    expect_numbers(&mut rx, 2..3).await;
    assert!(*message == *patterned(1, 8 * KIB));
}

async fn into_stream_yields_each_message_and_ends(transport: Transport) {
    let (tx, rx) = transport.one_way().await;
    let all = rx.into_stream().map_ok(|message| number(&message)).try_collect::<Vec<_>>();
    let all = Parked::new(all).await;
    queue(&tx, 0..100).await;
    tx.shutdown().await.unwrap();
    assert_eq!(all.woken().await.unwrap(), Vec::from_iter(0..100));
}

async fn into_batches_yields_up_to_n_at_a_time(transport: Transport) {
    let (tx, rx) = transport.one_way().await;
    queue(&tx, 0..5).await;
    tx.shutdown().await.unwrap();
    let batches =
        rx.into_batches(2).map(|batch| batch.unwrap().iter().map(|m| number(m)).collect());
    assert_eq!(batches.collect::<Vec<Vec<_>>>().await, [&[0, 1][..], &[2, 3], &[4]]);
}

async fn shared_consumers_get_each_message_once(transport: Transport) {
    let (tx, rx) = transport.one_way_with(narrow()).await;
    let shared = rx.into_shared();
    let mut consumers = JoinSet::new();
    for _ in 0..4 {
        let shared = shared.clone();
        consumers.spawn(async move {
            let mut got = Vec::new();
            while let Some(message) = shared.recv().await.unwrap() {
                got.push(number(&message));
            }
            assert!(got.is_sorted());
            got
        });
    }
    tx.send_batch(overfill()).await.unwrap();
    tx.shutdown().await.unwrap();
    let mut all = consumers.join_all().await.concat();
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(0..overfill().len() as u64));
}

async fn a_shared_handle_counts_tries_and_takes_many(transport: Transport) {
    let (tx, rx) = transport.one_way().await;
    let shared = rx.into_shared();
    assert!(matches!(shared.try_recv(), Err(TryRecvError::Empty)));
    queue(&tx, 0..6).await;
    tx.shutdown().await.unwrap();
    assert_eq!(shared.waiting().unwrap(), 6);
    let mut messages = vec![shared.try_recv().unwrap()];
    for expected in [3, 2, 0] {
        assert_eq!(shared.recv_many(&mut messages, 3).await.unwrap(), expected);
    }
    assert!(messages.iter().map(|message| number(message)).eq(0..6));
    assert!(matches!(shared.try_recv(), Err(TryRecvError::Closed)));
}

async fn an_unpolled_shared_consumer_holds_up_no_other(transport: Transport) {
    let (tx, rx) = transport.one_way().await;
    let shared = rx.into_shared();
    let _before = Parked::new(shared.recv()).await;
    let active = Parked::new(shared.recv()).await;
    let _after = Parked::new(shared.recv()).await;
    tx.send(&numbered(0)).await.unwrap();
    assert_eq!(number(&active.woken().await.unwrap().unwrap()), 0);
}
