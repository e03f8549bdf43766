//! Bad arguments name their cause and remedy, lose nothing, and leave the queue usable (promise 9).

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use std::time::Duration;
use verbstream::{ErrorKind, TryRecvError, TrySendError};
use verbstream_tests::*;

conformance!(
    asking_for_no_messages_is_an_error_that_loses_nothing,
    a_stream_of_empty_batches_fails_once_and_ends,
    a_message_above_the_limit_is_refused_by_every_call,
    the_peers_limit_applies_to_what_is_sent_to_it,
    send_batch_sends_what_precedes_a_message_above_the_limit,
    reserving_more_than_max_reserve_is_refused,
    a_setting_out_of_range_is_named,
);

async fn asking_for_no_messages_is_an_error_that_loses_nothing(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    queue(&tx, 0..3).await;
    let failed = |error| match error {
        TryRecvError::Failed(error) => error,
        other => panic!("{other:?}"),
    };
    let mut errors = vec![
        rx.next_batch(0).await.unwrap_err(),
        rx.next_batch_exact(0).await.unwrap_err(),
        rx.next_batch_within(0, Duration::ZERO).await.unwrap_err(),
        rx.peek(0).await.unwrap_err(),
        rx.wait_for(0).await.unwrap_err(),
        rx.watcher().wait_for(0).await.unwrap_err(),
        failed(rx.try_next_batch(0).unwrap_err()),
        failed(rx.try_peek(0).unwrap_err()),
    ];
    expect_numbers(&mut rx, 0..2).await;
    let shared = rx.into_shared();
    errors.push(shared.recv_many(&mut Vec::new(), 0).await.unwrap_err());
    assert_eq!(number(&shared.try_recv().unwrap()), 2);
    for error in errors {
        assert_error(&error, ErrorKind::InvalidInput, &["n is 0", "at least 1"]);
        assert!(!error.is_fatal());
    }
}

async fn a_stream_of_empty_batches_fails_once_and_ends(transport: Transport) {
    let (_tx, rx) = transport.one_way().await;
    let kinds = rx.into_batches(0).take(2).map(|batch| batch.unwrap_err().kind());
    assert_eq!(kinds.collect::<Vec<_>>().await, [ErrorKind::InvalidInput]);
}

async fn a_message_above_the_limit_is_refused_by_every_call(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let huge = Bytes::from(vec![0; 16 * MIB + 1]);
    let Err(TrySendError::Failed(tried)) = tx.try_send(&huge) else { panic!("it did not fail") };
    let errors = [
        tried,
        tx.send(&huge).await.unwrap_err(),
        tx.send_batch([&huge]).await.unwrap_err(),
        tx.send_some(&[&huge]).await.unwrap_err(),
        tx.clone().into_sink().send(huge.clone()).await.unwrap_err(),
    ];
    for error in errors {
        assert_error(&error, ErrorKind::MessageTooLarge, &["16777217"]);
        assert!(!error.is_fatal());
    }
    queue(&tx, 0..1).await;
    expect_numbers(&mut rx, 0..1).await;
}

async fn the_peers_limit_applies_to_what_is_sent_to_it(transport: Transport) {
    let (client, mut server) = transport.connect(usual(), usual().max_message_size(100)).await;
    let error = client.tx.send(&[0; 101]).await.unwrap_err();
    assert_error(&error, ErrorKind::MessageTooLarge, &["101", "100", "max_message_size"]);
    assert_eq!(client.tx.max_reserve(), 100);
    client.tx.send(&patterned(0, 100)).await.unwrap();
    expect_numbers(&mut server.rx, 0..1).await;
}

async fn send_batch_sends_what_precedes_a_message_above_the_limit(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(usual().max_message_size(100)).await;
    let messages = [patterned(0, 8), patterned(1, 100), patterned(2, 101), patterned(3, 8)];
    assert_eq!(tx.send_batch(messages).await.unwrap_err().kind(), ErrorKind::MessageTooLarge);
    tx.shutdown().await.unwrap();
    expect_numbers(&mut rx, 0..2).await;
    expect_end(&mut rx).await;
}

async fn reserving_more_than_max_reserve_is_refused(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    for len in [tx.max_reserve() + 1, usize::MAX] {
        for error in [tx.reserve(len).await.unwrap_err(), tx.reserve_owned(len).await.unwrap_err()]
        {
            assert_error(&error, ErrorKind::MessageTooLarge, &[&len.to_string()]);
        }
    }
    queue(&tx, 0..1).await;
    expect_numbers(&mut rx, 0..1).await;
}

async fn a_setting_out_of_range_is_named(transport: Transport) {
    let listener = transport.listen().await;
    let settings = [
        ("queue_depth", usual().queue_depth(0)),
        ("queue_depth", usual().queue_depth(usize::MAX)),
        ("max_message_size", usual().max_message_size(usize::MAX)),
    ];
    for (name, config) in settings {
        let error = transport
            .server(config.clone())
            .listen(transport.free_address().as_str())
            .await
            .unwrap_err();
        assert_error(&error, ErrorKind::InvalidInput, &[name]);
        let error = transport.client(config).connect(listener.local_addr()).await.unwrap_err();
        assert_error(&error, ErrorKind::InvalidInput, &[name]);
    }
}
