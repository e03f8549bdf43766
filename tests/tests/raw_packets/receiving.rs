//! The receive calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use futures::StreamExt;
use verbstream::{TryRecvError, Wait};
use verbstream_tests::Parked;

use crate::card::{Arrival, Card};
use crate::support::{ADDRESS, bind, expect, number, numbered, send, verbs};

on_test_device![
    a_batch_takes_what_was_asked_for_and_a_peek_takes_nothing,
    a_frame_wakes_a_receiver_and_a_watcher,
    a_batch_larger_than_the_slots_is_gathered,
    kept_packets_stay_whole_and_return_in_any_order,
    discard_clears_the_card_and_returns_under_traffic,
    streams_and_shared_handles_receive,
    no_wake_up_is_lost_to_a_sender_on_another_thread,
];

async fn a_batch_takes_what_was_asked_for_and_a_peek_takes_nothing(card: Card) {
    let mut rx = bind(256).await;
    assert!(matches!(rx.try_recv(), Err(TryRecvError::Empty)));
    send(card, 0..200);
    assert_eq!(rx.watcher().waiting().unwrap(), 200);
    assert!(rx.peek(3).await.unwrap().unwrap().iter().map(number).eq(0..3));
    let batch = rx.next_batch(150).await.unwrap().unwrap();
    assert_eq!(batch.backlog(), 50);
    assert!(batch.iter().map(number).eq(0..150));
    let batch = rx.next_batch_within(64, Duration::from_millis(1)).await.unwrap().unwrap();
    assert!(batch.iter().map(number).eq(150..200));
    let stats = rx.stats();
    assert_eq!((stats.messages, stats.bytes, stats.copied), (200, 800, 0));
}

async fn a_frame_wakes_a_receiver_and_a_watcher(card: Card) {
    let mut rx = verbs().wait(Wait::Sleep).bind(ADDRESS).await.unwrap();
    for round in 0..3 {
        let receive = Parked::new(expect(&mut rx, round..round + 1)).await;
        send(card, round..round + 1);
        receive.woken().await;
    }
    let watcher = rx.watcher();
    let mut watch = Parked::new(watcher.wait_for(2)).await;
    send(card, 0..1);
    watch.assert_pending().await;
    send(card, 1..2);
    assert_eq!(watch.woken().await.unwrap(), 2);
}

async fn a_batch_larger_than_the_slots_is_gathered(card: Card) {
    let mut rx = bind(8).await;
    let mut receive = Parked::new(expect(&mut rx, 0..40)).await;
    for first in [0, 8, 16, 24] {
        send(card, first..first + 8);
        receive.assert_pending().await;
    }
    send(card, 32..40);
    receive.woken().await;
}

async fn kept_packets_stay_whole_and_return_in_any_order(card: Card) {
    let mut rx = bind(8).await;
    send(card, 0..8);
    let batch = rx.next_batch_exact(8).await.unwrap().unwrap();
    let mut kept: Vec<_> = batch.iter().map(|packet| packet.to_message()).collect();
    batch.release();
    // Half of the slots are lent, and the rest were copied.
    for first in [8, 12] {
        send(card, first..first + 4);
        assert_eq!(card.inject(&numbered(99)), Arrival::Lost);
        expect(&mut rx, first..first + 4).await;
    }
    drop((kept.remove(2), kept.remove(0)));
    assert_eq!(rx.waiting().unwrap(), 0);
    send(card, 0..6);
    drop(rx);
    card.idle().await;
    assert!(kept.iter().map(number).eq([1, 3, 4, 5, 6, 7]));
}

async fn discard_clears_the_card_and_returns_under_traffic(card: Card) {
    let mut rx = bind(128).await;
    send(card, 0..10);
    assert_eq!(rx.waiting().unwrap(), 10);
    send(card, 10..128);
    let discarded = rx.discard().unwrap();
    assert_eq!((discarded.messages, discarded.bytes), (128, 512));
    send(card, 0..128);
    expect(&mut rx, 0..128).await;

    let stop = Arc::new(AtomicBool::new(false));
    let stopped = Arc::clone(&stop);
    let flood = thread::spawn(move || {
        while !stopped.load(Ordering::Relaxed) {
            card.inject(&numbered(0));
        }
    });
    rx.wait_for(64).await.unwrap();
    assert!(rx.discard().unwrap().messages >= 64);
    stop.store(true, Ordering::Relaxed);
    flood.join().unwrap();
}

async fn streams_and_shared_handles_receive(card: Card) {
    let mut batches = bind(8).await.into_batches(4);
    send(card, 0..6);
    assert!(batches.next().await.unwrap().unwrap().iter().map(number).eq(0..4));
    drop(batches);

    let mut stream = bind(8).await.into_stream();
    send(card, 7..8);
    assert_eq!(number(stream.next().await.unwrap().unwrap()), 7);
    drop(stream);

    let shared = bind(8).await.into_shared();
    let (other, mut many) = (shared.clone(), Vec::new());
    send(card, 0..3);
    assert_eq!(number(other.recv().await.unwrap().unwrap()), 0);
    shared.recv_many(&mut many, 8).await.unwrap();
    assert!(many.iter().map(number).eq(1..3));
}

async fn no_wake_up_is_lost_to_a_sender_on_another_thread(card: Card) {
    const PACKETS: u32 = 5000;
    for wait in [Wait::Sleep, Wait::Adaptive, Wait::Busy] {
        let mut rx = verbs().slots(64).wait(wait).bind(ADDRESS).await.unwrap();
        let sender = thread::spawn(move || {
            for frame in (0..PACKETS).map(numbered) {
                while card.inject(&frame) == Arrival::Lost {
                    thread::yield_now();
                }
            }
        });
        let mut next = 0;
        while next < PACKETS {
            for packet in &rx.next_batch(7).await.unwrap().unwrap() {
                assert_eq!(number(packet), next);
                next += 1;
            }
        }
        sender.join().unwrap();
    }
}
