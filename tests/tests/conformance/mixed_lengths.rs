//! Any mix of lengths arrives whole through every way of sending and receiving (promise 1).

use std::time::Duration;

use futures::{SinkExt, StreamExt};
use verbstream::{Message, RecvQueue, SendQueue};
use verbstream_tests::*;

conformance!(
    every_call_gives_every_mix_in_order,
    a_watcher_and_the_totals_follow_each_single_message,
    lone_messages_lap_the_window,
    owned_messages_outlive_many_laps,
    batches_within_are_full_or_have_lingered,
    get_finds_each_message_of_a_batch,
);

/// Stretches of lengths that all differ, come in pairs, are alike, or are empty.
fn message(n: usize) -> Vec<u8> {
    let len = match n / 150 % 6 {
        0 => 16 + n * 37 % 97,
        1 => n / 2 * 37 % 197,
        2 => 64,
        3 => 0,
        4 => n % 3 * (n % 50),
        _ => {
            if n.is_multiple_of(50) {
                20 * KIB
            } else {
                n % 7
            }
        }
    };
    patterned(n as u64, len)
}

const COUNT: usize = 2700;

async fn send_all(tx: SendQueue) {
    let mut sink = tx.clone().into_sink();
    for (turn, chunk) in Vec::from_iter((0..COUNT).map(message)).chunks(190).enumerate() {
        match turn % 3 {
            0 => tx.send_batch(chunk).await.unwrap(),
            1 => {
                for message in chunk {
                    tx.send(message).await.unwrap();
                }
            }
            _ => {
                for message in chunk {
                    sink.feed(message.clone().into()).await.unwrap();
                }
                sink.flush().await.unwrap();
            }
        }
    }
    tx.finish();
}

/// Takes some messages, by a call that changes often.
async fn take(rx: &mut RecvQueue, turn: usize) -> Vec<Vec<u8>> {
    let copy = |batch: Option<verbstream::Batch<'_>>| {
        batch.map_or(Vec::new(), |batch| batch.iter().map(|message| message.to_vec()).collect())
    };
    match turn / 5 % 5 {
        0 => copy(rx.next_batch(1).await.unwrap()),
        1 => Vec::from_iter(rx.recv().await.unwrap().map(Vec::from)),
        2 => copy(rx.next_batch(1 + turn % 70).await.unwrap()),
        3 => {
            let peeked = copy(rx.peek(3).await.unwrap());
            assert_eq!(copy(rx.next_batch(peeked.len().max(1)).await.unwrap()), peeked);
            peeked
        }
        _ => copy(rx.next_batch_exact(2).await.unwrap()),
    }
}

async fn every_call_gives_every_mix_in_order(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow().queue_depth(16)).await;
    let (sender, mut next) = (tokio::spawn(send_all(tx)), 0);
    for turn in 0.. {
        let taken = take(&mut rx, turn).await;
        if taken.is_empty() {
            break;
        }
        for bytes in taken {
            assert!(bytes == message(next), "message {next} is wrong");
            next += 1;
        }
    }
    sender.await.unwrap();
    let bytes = (0..COUNT).map(|n| message(n).len() as u64).sum();
    assert_eq!((next, rx.stats().messages, rx.stats().bytes), (COUNT, COUNT as u64, bytes));
}

async fn a_watcher_and_the_totals_follow_each_single_message(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let (watcher, mut bytes) = (rx.watcher(), 0);
    tx.send_batch((0..300).map(message)).await.unwrap();
    assert_eq!(rx.wait_for(300).await.unwrap(), 300);
    for n in 0..300 {
        if n / 20 % 2 == 0 {
            assert_eq!(rx.next_batch(1).await.unwrap().unwrap().backlog(), 299 - n);
        } else {
            rx.recv().await.unwrap().unwrap();
        }
        bytes += message(n).len() as u64;
        assert_eq!((watcher.waiting().unwrap(), watcher.stats().bytes), (299 - n, bytes));
    }
}

async fn lone_messages_lap_the_window(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    for n in 0..300 {
        let sent = patterned(n, 8 + n as usize * 331 % 4000);
        tx.send(&sent).await.unwrap();
        let batch = rx.next_batch(64).await.unwrap().unwrap();
        assert_eq!((batch.len(), batch.backlog()), (1, 0));
        assert!(batch.get(0).unwrap() == sent, "message {n} is wrong");
        assert_eq!((rx.stats().messages, rx.stats().batches), (n + 1, n + 1));
    }
    tx.finish();
    assert!(rx.next_batch(1).await.unwrap().is_none());
}

async fn owned_messages_outlive_many_laps(transport: Transport) {
    let (tx, rx) = transport.one_way_with(narrow()).await;
    let kept = rx.into_stream().map(Result::unwrap).collect::<Vec<Message>>();
    let ((), kept) = tokio::join!(send_all(tx), kept);
    assert!(kept.into_iter().map(Vec::from).eq((0..COUNT).map(message)));
}

async fn batches_within_are_full_or_have_lingered(transport: Transport) {
    let (tx, rx) = transport.one_way().await;
    let mut patient = Box::pin(rx.into_batches_within(4, Duration::from_secs(3600)));
    queue(&tx, 0..3).await;
    let next = Parked::new(patient.next()).await;
    queue(&tx, 3..5).await;
    assert_eq!(next.woken().await.unwrap().unwrap().len(), 4);
    tx.finish();
    assert_eq!(number(&patient.next().await.unwrap().unwrap()[0]), 4);
    assert!(patient.next().await.is_none());

    let (tx, rx) = transport.one_way().await;
    let mut hasty = Box::pin(rx.into_batches_within(4, Duration::from_millis(5)));
    queue(&tx, 0..1).await;
    assert_eq!(hasty.next().await.unwrap().unwrap().len(), 1);
}

async fn get_finds_each_message_of_a_batch(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    tx.send_batch((0..500).map(message)).await.unwrap();
    rx.next_batch_exact(7).await.unwrap();
    let batch = rx.next_batch_exact(490).await.unwrap().unwrap();
    assert!((0..490).all(|index| batch.get(index).unwrap() == message(7 + index)));
    assert!(batch.get(490).is_none());
}
