//! Looking without taking: `peek`, `waiting`, `wait_for` and `Watcher`. Also `discard`.

use std::pin::pin;
use std::task::{Context, Poll};
use std::{io, thread};

use bytes::Bytes;
use verbstream::source::{CompletionSource, Drained, Prefetch};
use verbstream::{ErrorKind, RecvQueue, TryRecvError};
use verbstream_tests::*;

conformance!(
    peeked_messages_stay_queued,
    peek_waits_for_one_message,
    try_peek_tells_empty_from_closed,
    waiting_counts_messages_and_takes_none,
    wait_for_wakes_at_n_and_takes_none,
    wait_for_gives_fewer_at_the_end,
    a_watcher_sees_messages_while_the_receiver_is_not_polling,
    a_watcher_sees_messages_while_the_receiver_holds_a_batch,
    a_watcher_that_drains_the_device_wakes_the_receiver,
    every_watcher_and_the_receiver_are_woken,
    a_watcher_fails_once_its_queue_is_dropped,
    discard_clears_the_buffer_and_the_device,
    discard_counts_exactly_under_continuing_traffic,
);

async fn peeked_messages_stay_queued(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    queue(&tx, 0..5).await;
    assert_eq!(numbers(&rx.peek(2).await.unwrap().unwrap()), [0, 1]);
    rx.peek(4).await.unwrap().unwrap().release();
    assert_eq!(numbers(&rx.next_batch(1).await.unwrap().unwrap()), [0]);
    assert_eq!(numbers(&rx.peek(9).await.unwrap().unwrap()), [1, 2, 3, 4]);
    expect_numbers(&mut rx, 1..5).await;
}

async fn peek_waits_for_one_message(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let peek = Parked::new(rx.peek(8)).await;
    tx.send(&numbered(0)).await.unwrap();
    assert_eq!(numbers(&peek.woken().await.unwrap().unwrap()), [0]);
}

async fn try_peek_tells_empty_from_closed(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    assert!(matches!(rx.try_peek(4), Err(TryRecvError::Empty)));
    queue(&tx, 0..2).await;
    tx.shutdown().await.unwrap();
    assert_eq!(numbers(&rx.try_peek(4).unwrap()), [0, 1]);
    expect_numbers(&mut rx, 0..2).await;
    assert!(matches!(rx.try_peek(4), Err(TryRecvError::Closed)));
    assert!(rx.peek(4).await.unwrap().is_none());
}

async fn waiting_counts_messages_and_takes_none(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    assert_eq!(rx.waiting().unwrap(), 0);
    queue(&tx, 0..300).await;
    assert_eq!(rx.waiting().unwrap(), 300);
    expect_numbers(&mut rx, 0..100).await;
    assert_eq!(rx.waiting().unwrap(), 200);
}

async fn wait_for_wakes_at_n_and_takes_none(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let mut three = Parked::new(rx.wait_for(3)).await;
    queue(&tx, 0..2).await;
    three.assert_pending().await;
    queue(&tx, 2..3).await;
    assert_eq!(three.woken().await.unwrap(), 3);
    expect_numbers(&mut rx, 0..3).await;
}

async fn wait_for_gives_fewer_at_the_end(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    queue(&tx, 0..2).await;
    let three = Parked::new(rx.wait_for(3)).await;
    tx.shutdown().await.unwrap();
    assert_eq!(three.woken().await.unwrap(), 2);
}

async fn a_watcher_sees_messages_while_the_receiver_is_not_polling(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let watcher = rx.watcher();
    let five = Parked::new(watcher.wait_for(5)).await;
    queue(&tx, 0..5).await;
    assert_eq!(five.woken().await.unwrap(), 5);
    queue(&tx, 5..7).await;
    let elsewhere = watcher.clone();
    assert_eq!(thread::spawn(move || elsewhere.waiting()).join().unwrap().unwrap(), 7);
    expect_numbers(&mut rx, 0..7).await;
    assert_eq!((watcher.waiting().unwrap(), watcher.stats().messages), (0, 7));
}

async fn a_watcher_sees_messages_while_the_receiver_holds_a_batch(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let watcher = rx.watcher();
    queue(&tx, 0..2).await;
    let batch = rx.next_batch(2).await.unwrap().unwrap();
    queue(&tx, 2..5).await;
    assert_eq!(watcher.waiting().unwrap(), 3);
    assert_eq!(numbers(&batch), [0, 1]);
}

async fn a_watcher_that_drains_the_device_wakes_the_receiver(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    queue(&tx, 0..1).await;
    expect_numbers(&mut rx, 0..1).await;
    let watcher = rx.watcher();
    let mut next = pin!(Parked::new(rx.next_batch(8)).await.woken());
    // Nothing below yields, so a runtime of one thread cannot deliver the device's notification.
    tx.try_send(&numbered(1)).unwrap();
    while watcher.waiting().unwrap() == 0 {
        thread::yield_now();
    }
    let batch = loop {
        match poll_once(&mut next).await {
            Some(batch) => break batch.unwrap().unwrap(),
            None => thread::yield_now(),
        }
    };
    assert_eq!(numbers(&batch), [1]);
}

async fn every_watcher_and_the_receiver_are_woken(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let watcher = rx.watcher();
    let one = Parked::new(watcher.wait_for(1)).await;
    let next = Parked::new(rx.next_batch(8)).await;
    let two = Parked::new(watcher.wait_for(2)).await;
    queue(&tx, 0..2).await;
    assert_eq!((one.woken().await.unwrap(), two.woken().await.unwrap()), (2, 2));
    assert_eq!(numbers(&next.woken().await.unwrap().unwrap()), [0, 1]);
}

async fn a_watcher_fails_once_its_queue_is_dropped(transport: Transport) {
    let (_tx, rx) = transport.one_way().await;
    let watcher = rx.watcher();
    let one = Parked::new(watcher.wait_for(1)).await;
    drop(rx);
    assert_error(&one.woken().await.unwrap_err(), ErrorKind::Closed, &["dropped"]);
    assert_eq!(watcher.waiting().unwrap_err().kind(), ErrorKind::Closed);
}

async fn discard_clears_the_buffer_and_the_device(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    queue(&tx, 0..10).await;
    expect_numbers(&mut rx, 0..3).await;
    queue(&tx, 10..15).await;
    let discarded = rx.discard().unwrap();
    assert_eq!((discarded.messages, discarded.bytes), (12, 96));
    assert_eq!(rx.stats().discarded, 12);
    queue(&tx, 15..16).await;
    expect_numbers(&mut rx, 15..16).await;
}

async fn discard_counts_exactly_under_continuing_traffic(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let sender = tokio::spawn(async move { tx.send_batch((0..).map(numbered)).await });
    let mut next = 0;
    for _ in 0..20 {
        rx.wait_for(1).await.unwrap();
        next += rx.discard().unwrap().messages;
        expect_numbers(&mut rx, next..next + 1).await;
        next += 1;
    }
    drop(rx);
    sender.await.unwrap().unwrap_err();
}

/// Always has another message. No real sender can be relied on to stay ahead of a discard.
struct EndlessSource {
    message: Bytes,
    drains: usize,
}

impl CompletionSource for EndlessSource {
    type Item = Bytes;

    fn drain(&mut self, buffer: &mut Prefetch<Bytes>) -> io::Result<Drained> {
        self.drains += 1;
        assert!(self.drains < 100_000, "the drains do not stop");
        buffer.push(self.message.clone());
        Ok(Drained::More)
    }

    fn poll_notified(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn capacity(&self) -> usize {
        4
    }
}

#[test]
fn discard_returns_under_continuing_traffic() {
    // A pass of the discard takes up to 64 MiB, so large messages keep the count low.
    let source = EndlessSource { message: vec![0; MIB].into(), drains: 0 };
    let mut rx = RecvQueue::from_source(source);
    assert!(rx.discard().unwrap().messages > 0);
    assert_eq!(rx.try_recv().unwrap().len(), MIB);
}
