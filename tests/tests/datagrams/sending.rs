//! The send calls, with one datagram for each message.

use bytes::Bytes;
use futures::SinkExt;
use verbstream::{Config, ErrorKind, TrySendError};
use verbstream_tests::*;

use crate::support::*;

lab_tests!(
    each_message_of_a_batch_is_one_datagram_from_empty_to_the_mtu,
    every_call_refuses_a_message_above_the_limit,
    a_batch_shares_doorbells_and_outgrows_the_send_queue,
    permits_hold_back_their_own_context_only,
    a_sender_that_never_yields_or_is_never_heard_goes_on,
    shutdown_sends_the_rest_and_does_not_end_the_receiver,
    dropping_the_sender_sends_the_rest,
);

async fn each_message_of_a_batch_is_one_datagram_from_empty_to_the_mtu() {
    let (tx, mut rx) = pair(Config::new()).await;
    assert_eq!((tx.max_message_size(), tx.max_reserve()), (MTU, MTU));
    let lengths = [0, 0, 1, 63, 64, 64, 64, 65, 1000, 1000, MTU - 1, MTU, MTU, 0];
    let messages: Vec<_> = (0..).zip(lengths).map(|(n, len)| patterned(n, len)).collect();
    // Enough to go round the send context several times.
    for _ in 0..40 {
        tx.send_batch(&messages).await.unwrap();
        let batch = rx.next_batch_exact(messages.len()).await.unwrap().unwrap();
        assert!(batch.iter().eq(&messages));
    }
}

async fn every_call_refuses_a_message_above_the_limit() {
    for limit in [MTU, 100] {
        let config =
            if limit < MTU { Config::new().max_message_size(limit) } else { Config::new() };
        let (tx, mut rx) = pair(config).await;
        assert_eq!(tx.max_message_size(), limit);
        let large = patterned(9, limit + 1);
        let Err(TrySendError::Failed(tried)) = tx.try_send(&large) else { panic!("not refused") };
        let errors = [
            tried,
            tx.send(&large).await.unwrap_err(),
            tx.send_some(&[&large]).await.unwrap_err(),
            tx.send_batch([&numbered(0)[..], &large, &numbered(9)]).await.unwrap_err(),
            tx.clone().into_sink().send(large.into()).await.unwrap_err(),
        ];
        for error in errors {
            assert_error(&error, ErrorKind::MessageTooLarge, &[&limit.to_string(), "MTU"]);
            assert!(!error.is_fatal());
        }
        assert_eq!(tx.reserve(limit + 1).await.unwrap_err().kind(), ErrorKind::MessageTooLarge);
        tx.send(&patterned(1, limit)).await.unwrap();
        expect_numbers(&mut rx, 0..2).await;
    }
}

async fn a_batch_shares_doorbells_and_outgrows_the_send_queue() {
    let (tx, mut rx) = pair(Config::new()).await;
    tx.send_batch((0..500).map(|n| patterned(n, 200))).await.unwrap();
    expect_numbers(&mut rx, 0..500).await;
    assert!((4..=20).contains(&tx.stats().doorbells), "{:?}", tx.stats());
    assert_eq!(tx.send_some(&[numbered(0), numbered(1)]).await.unwrap(), 2);
    expect_numbers(&mut rx, 0..2).await;
}

async fn permits_hold_back_their_own_context_only() {
    let (tx, mut rx) = pair(Config::new()).await;
    let (dropped, mut permit) = (tx.reserve(MTU).await.unwrap(), tx.reserve(MTU).await.unwrap());
    tx.send(&numbered(2)).await.unwrap();
    let mut flushing = Parked::new(tx.flush()).await;
    let own = tx.with_own_context().unwrap();
    own.send(&patterned(0, KIB)).await.unwrap();
    expect_numbers(&mut rx, 0..1).await;

    drop(dropped);
    flushing.assert_pending().await;
    permit[..8].copy_from_slice(&numbered(1));
    permit.truncate(8);
    permit.commit().unwrap();
    flushing.woken().await.unwrap();
    expect_numbers(&mut rx, 1..3).await;

    // More than the context holds, so their blocks must come back with nothing sent.
    for _ in 0..200 {
        drop(tx.reserve(MTU).await.unwrap());
    }
    let _open = tx.reserve(8).await.unwrap();
    tx.send(&numbered(3)).await.unwrap();
    tx.shutdown().await.unwrap();
    expect_numbers(&mut rx, 3..4).await;
}

async fn a_sender_that_never_yields_or_is_never_heard_goes_on() {
    let (tx, mut rx) = pair(Config::new().queue_depth(4)).await;
    // Three times what the context holds, and no turn for the driver.
    for n in 0..200 {
        while let Err(error) = tx.try_send(&patterned(n, MTU)) {
            assert!(matches!(error, TrySendError::Full), "{error}");
            std::thread::yield_now();
        }
    }
    tx.flush().await.unwrap();
    expect_numbers(&mut rx, 0..4).await;
    drop(rx);
    tx.send_batch(overfill()).await.unwrap();
    tx.shutdown().await.unwrap();
}

async fn shutdown_sends_the_rest_and_does_not_end_the_receiver() {
    let (tx, mut rx) = pair(Config::new()).await;
    let mut sink = tx.clone().into_sink();
    for n in 0..300 {
        sink.feed(Bytes::from(patterned(n, 16))).await.unwrap();
    }
    sink.close().await.unwrap();
    tx.shutdown().await.unwrap();
    assert_error(&tx.send(b"late").await.unwrap_err(), ErrorKind::Closed, &["shut down"]);
    assert_eq!(tx.with_own_context().unwrap_err().kind(), ErrorKind::Closed);
    expect_numbers(&mut rx, 0..300).await;
    queue(&sender(lab::client_ip(), rx.local_addr().unwrap()).await, 0..1).await;
    expect_numbers(&mut rx, 0..1).await;
}

async fn dropping_the_sender_sends_the_rest() {
    let (tx, mut rx) = pair(Config::new()).await;
    tx.send_batch((0..400).map(numbered)).await.unwrap();
    drop(tx);
    expect_numbers(&mut rx, 0..400).await;
}
