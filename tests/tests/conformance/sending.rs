//! The calls that copy a message in: `send`, `try_send`, `send_batch`, `send_some` and the sink.

use std::panic::resume_unwind;
use std::thread;

use bytes::Bytes;
use futures::{SinkExt, StreamExt, stream};
use verbstream::{ErrorKind, TrySendError};
use verbstream_tests::*;

conformance!(
    sends_leave_with_no_further_call,
    the_end_that_accepted_can_send_first,
    try_send_says_full_and_sends_nothing_then,
    try_send_works_from_a_thread_outside_the_runtime,
    send_batch_can_be_spawned_with_a_closures_iterator,
    an_empty_send_batch_sends_nothing,
    a_panicking_iterator_holds_up_no_other_writer,
    send_some_takes_what_fits_and_says_how_many,
    flush_puts_messages_in_the_peers_memory_unread,
    the_sink_sends_any_size_and_closing_it_ends_the_direction,
);

async fn sends_leave_with_no_further_call(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    // The later ones pile up behind the first, so something must post them.
    for n in 0..50 {
        tx.send(&numbered(n)).await.unwrap();
    }
    expect_numbers(&mut rx, 0..50).await;
}

async fn the_end_that_accepted_can_send_first(transport: Transport) {
    let (mut client, server) = transport.pair().await;
    server.tx.send(&numbered(0)).await.unwrap();
    expect_numbers(&mut client.rx, 0..1).await;
}

async fn try_send_says_full_and_sends_nothing_then(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let refused =
        overfill().map(|message| tx.try_send(&message)).enumerate().find(|r| r.1.is_err());
    let Some((sent @ 1.., Err(TrySendError::Full))) = refused else { panic!("{refused:?}") };
    expect_numbers(&mut rx, 0..sent as u64).await;
    tx.shutdown().await.unwrap();
    expect_end(&mut rx).await;
    let refused = tx.try_send(b"late");
    assert!(matches!(refused, Err(TrySendError::Failed(e)) if e.kind() == ErrorKind::Closed));
}

async fn try_send_works_from_a_thread_outside_the_runtime(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    thread::scope(|scope| {
        scope.spawn(|| (0..20).for_each(|n| tx.try_send(&numbered(n)).unwrap()));
    });
    expect_numbers(&mut rx, 0..20).await;
}

async fn send_batch_can_be_spawned_with_a_closures_iterator(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let sender = tokio::spawn(async move {
        let orders = Vec::from_iter((0..10).map(|n| (n, numbered(n))));
        tx.send_batch(orders.iter().map(|order| &order.1)).await
    });
    expect_numbers(&mut rx, 0..10).await;
    sender.await.unwrap().unwrap();
}

async fn an_empty_send_batch_sends_nothing(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    tx.send_batch(Vec::<Vec<u8>>::new()).await.unwrap();
    tx.shutdown().await.unwrap();
    expect_end(&mut rx).await;
}

async fn a_panicking_iterator_holds_up_no_other_writer(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let clone = tx.clone();
    let broken = (0..9).map(|n| if n < 3 { numbered(n) } else { resume_unwind(Box::new(())) });
    assert!(tokio::spawn(async move { clone.send_batch(broken).await }).await.is_err());
    queue(&tx, 99..100).await;
    let mut got = numbers(&rx.try_next_batch(64).unwrap());
    assert_eq!(got.pop(), Some(99));
    assert!([0, 1, 2].starts_with(&got), "{got:?}");
}

async fn send_some_takes_what_fits_and_says_how_many(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let messages = Vec::from_iter(overfill());
    let mut sent = 0;
    while sent < messages.len() {
        let taken = tx.send_some(&messages[sent..]).await.unwrap();
        assert!((1..messages.len()).contains(&taken), "{taken}");
        expect_numbers(&mut rx, sent as u64..(sent + taken) as u64).await;
        // This also gives back the last batch, which may hold the whole window.
        assert_eq!(rx.waiting().unwrap(), 0);
        sent += taken;
    }
    tx.shutdown().await.unwrap();
    expect_end(&mut rx).await;
}

async fn flush_puts_messages_in_the_peers_memory_unread(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    tx.flush().await.unwrap();
    for n in 0..40 {
        tx.send(&patterned(n, 3 * KIB)).await.unwrap();
    }
    tx.flush().await.unwrap();
    assert_eq!(rx.waiting().unwrap(), 40);
}

async fn the_sink_sends_any_size_and_closing_it_ends_the_direction(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let clone = tx.clone();
    let sender = tokio::spawn(async move {
        let mut sink = tx.into_sink();
        sink.send(Bytes::from(patterned(0, MIB))).await?;
        stream::iter(overfill().skip(1)).map(|message| Ok(message.into())).forward(sink).await
    });
    expect_numbers(&mut rx, 0..overfill().len() as u64).await;
    expect_end(&mut rx).await;
    sender.await.unwrap().unwrap();
    assert_eq!(clone.send(b"late").await.unwrap_err().kind(), ErrorKind::Closed);
}
