//! Messages that go in pieces (promises 1 and 2).

use tokio::task::JoinSet;
use verbstream_tests::*;

conformance!(
    a_message_of_16_mib_arrives_whole,
    a_large_send_cancelled_half_way_delivers_nothing,
    a_cancelled_large_send_needs_no_credit_before_the_end,
    other_writers_send_between_the_pieces,
    large_messages_of_several_writers_do_not_mix,
    send_some_takes_a_large_message,
);

async fn a_message_of_16_mib_arrives_whole(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let sender = tokio::spawn(async move { tx.send(&patterned(3, 16 * MIB)).await });
    assert!(*rx.recv().await.unwrap().unwrap() == *patterned(3, 16 * MIB));
    sender.await.unwrap().unwrap();
}

async fn a_large_send_cancelled_half_way_delivers_nothing(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let large = vec![9; 16 * MIB];
    for (n, polls) in [(0, 1), (2, 4)] {
        let mut send = Box::pin(tx.send(&large));
        for _ in 0..polls {
            assert!(poll_once(&mut send).await.is_none());
            assert_eq!(rx.waiting().unwrap(), 0);
            tokio::task::yield_now().await;
        }
        drop(send);
        let after = [patterned(n, 8), patterned(n + 1, 300 * KIB)];
        let (sent, ()) = tokio::join!(tx.send_batch(&after), expect_numbers(&mut rx, n..n + 2));
        sent.unwrap();
    }
    tx.shutdown().await.unwrap();
    expect_end(&mut rx).await;
}

async fn a_cancelled_large_send_needs_no_credit_before_the_end(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    assert!(poll_once(tx.send(&vec![9; 16 * MIB])).await.is_none());
    let (closed, ()) = tokio::join!(tx.shutdown(), expect_end(&mut rx));
    closed.unwrap();
}

async fn other_writers_send_between_the_pieces(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let large = patterned(1, 4 * MIB);
    let mut unfinished = Box::pin(tx.send(&large));
    assert!(poll_once(&mut unfinished).await.is_none());
    let small = numbered(0);
    let (large_sent, small_sent, ()) =
        tokio::join!(unfinished, tx.send(&small), expect_numbers(&mut rx, 0..2));
    large_sent.and(small_sent).unwrap();
}

async fn large_messages_of_several_writers_do_not_mix(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow().abort_on_drop(false)).await;
    let mut writers = JoinSet::new();
    for (n, tx) in (0..).zip([tx.clone(), tx.with_own_context().unwrap(), tx]) {
        writers.spawn(async move { tx.send(&patterned(n, MIB)).await.unwrap() });
    }
    let mut seen = Vec::new();
    while let Some(message) = rx.recv().await.unwrap() {
        assert!(*message == *patterned(number(&message), MIB));
        seen.push(number(&message));
    }
    writers.join_all().await;
    seen.sort_unstable();
    assert_eq!(seen, [0, 1, 2]);
}

async fn send_some_takes_a_large_message(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let messages = [patterned(0, MIB)];
    let (taken, ()) = tokio::join!(tx.send_some(&messages), expect_numbers(&mut rx, 0..1));
    assert_eq!(taken.unwrap(), 1);
}
