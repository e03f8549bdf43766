//! Promise 1: messages arrive once, whole, and in the order that each task sent them.

use std::iter;

use tokio::task::JoinSet;
use verbstream_tests::*;

conformance!(
    empty_messages_are_messages,
    every_length_around_a_boundary_arrives_whole,
    each_tasks_messages_keep_their_order,
    an_old_payload_never_reads_as_a_message,
    the_largest_record_fits_at_every_wrap,
    copied_payloads_arrive_the_same,
);

async fn empty_messages_are_messages(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    tx.send(&[]).await.unwrap();
    tx.send_batch(iter::repeat_n([], 10_000)).await.unwrap();
    tx.reserve(0).await.unwrap().commit().unwrap();
    tx.shutdown().await.unwrap();
    let batch = rx.next_batch_exact(20_000).await.unwrap().unwrap();
    assert_eq!(batch.len(), 10_002);
    assert!((&batch).into_iter().all(|message| message.is_empty()));
}

async fn every_length_around_a_boundary_arrives_whole(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let edges = [4 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, tx.max_reserve()];
    let around = |edge: usize| [-64, -9, -8, -1, 0, 1, 8, 64].map(|d| edge.wrapping_add_signed(d));
    let lengths = (0..200).chain(edges.into_iter().flat_map(around));
    let messages = Vec::from_iter(lengths.map(|len| patterned(len as u64, len)));
    let sent = messages.clone();
    let sender = tokio::spawn(async move {
        for message in &sent {
            tx.send(message).await?;
        }
        tx.send_batch(&sent).await.map(|()| tx.finish())
    });
    for expected in messages.iter().chain(&messages) {
        let message = rx.recv().await.unwrap().unwrap();
        assert!(*message == **expected, "{} bytes came as {}", expected.len(), message.len());
    }
    sender.await.unwrap().unwrap();
    expect_end(&mut rx).await;
}

async fn each_tasks_messages_keep_their_order(transport: Transport) {
    const WRITERS: u64 = 6;
    const EACH: u64 = 2_000;
    let (tx, mut rx) = transport.one_way_with(narrow().abort_on_drop(false)).await;
    let mut writers = JoinSet::new();
    for writer in 0..WRITERS {
        let tx = if writer < 4 { tx.clone() } else { tx.with_own_context().unwrap() };
        let messages = (0..EACH).map(move |n| patterned(writer * EACH + n, 8 + n as usize % 200));
        writers.spawn(async move {
            if writer % 2 == 0 {
                return tx.send_batch(messages).await.unwrap();
            }
            for message in messages {
                tx.send(&message).await.unwrap();
            }
        });
    }
    drop(tx);
    let mut counts = [0; WRITERS as usize];
    while let Some(batch) = rx.next_batch(64).await.unwrap() {
        for message in &batch {
            let writer = number(&message) / EACH;
            let n = &mut counts[writer as usize];
            assert_eq!(*message, *patterned(writer * EACH + *n, 8 + *n as usize % 200));
            *n += 1;
        }
    }
    writers.join_all().await;
    assert_eq!(counts, [EACH; WRITERS as usize]);
}

async fn an_old_payload_never_reads_as_a_message(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    // Each lap puts headers where the last one had payload, and the reader looks at each in vain.
    for n in 0..150 {
        let message = match n % 3 {
            0 => vec![0xff; 5_000 + 64 * n],
            1 => patterned(n as u64, 3_000),
            _ => vec![1; 8],
        };
        tx.send(&message).await.unwrap();
        assert!(*rx.recv().await.unwrap().unwrap() == *message);
        assert_eq!(rx.waiting().unwrap(), 0);
    }
}

async fn the_largest_record_fits_at_every_wrap(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    for n in (0..80).step_by(2) {
        tx.send(&patterned(n, 8 + 200 * n as usize)).await.unwrap();
        expect_numbers(&mut rx, n..n + 1).await;
        let largest = patterned(n + 1, tx.max_reserve());
        let (sent, ()) = tokio::join!(tx.send(&largest), expect_numbers(&mut rx, n + 1..n + 2));
        sent.unwrap();
    }
}

async fn copied_payloads_arrive_the_same(transport: Transport) {
    for copy in [false, true] {
        let (tx, mut rx) = transport.one_way_with(narrow().copy_payloads(copy)).await;
        let all = overfill().len() as u64;
        // The sender stays open: one that closes may send beyond the window, which is copied anyway.
        let (sent, ()) = tokio::join!(tx.send_batch(overfill()), expect_numbers(&mut rx, 0..all));
        sent.unwrap();
        assert_eq!(rx.stats().copied, if copy { all } else { 0 });
    }
}
