//! Ending a direction: `shutdown`, and dropping either half (promise 5).

use verbstream::{ErrorKind, TrySendError};
use verbstream_tests::*;

conformance!(
    shutdown_needs_no_receive_call_at_either_end,
    shutdown_ends_the_direction_for_every_clone,
    shutdown_leaves_the_other_direction_open,
    shutdown_fails_a_waiting_send,
    finish_delivers_everything_and_the_end_without_waiting,
    dropping_a_finished_end_delivers_everything_and_the_end,
    dropping_the_receiver_fails_the_peers_sends,
    dropping_the_receiver_leaves_its_sender_working,
    handles_that_outlive_their_runtime_fail_and_do_not_hang,
);

async fn shutdown_needs_no_receive_call_at_either_end(transport: Transport) {
    let (mut client, mut server) = transport.pair().await;
    for tx in [&client.tx, &server.tx] {
        tx.send_batch((0..100).map(numbered)).await.unwrap();
        tx.shutdown().await.unwrap();
    }
    for rx in [&mut client.rx, &mut server.rx] {
        expect_numbers(rx, 0..100).await;
        expect_end(rx).await;
    }
}

async fn shutdown_ends_the_direction_for_every_clone(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let clone = tx.clone();
    let (first, second) = tokio::join!(tx.shutdown(), clone.shutdown());
    first.and(second).unwrap();
    assert_error(&clone.send(b"late").await.unwrap_err(), ErrorKind::Closed, &["shut"]);
    assert_eq!(clone.send_batch([b"late"]).await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(clone.send_some(&[b"late"]).await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(clone.reserve(4).await.unwrap_err().kind(), ErrorKind::Closed);
    expect_end(&mut rx).await;
}

async fn shutdown_leaves_the_other_direction_open(transport: Transport) {
    let (mut client, mut server) = transport.pair_with(narrow()).await;
    client.tx.shutdown().await.unwrap();
    expect_end(&mut server.rx).await;
    let all = 0..overfill().len() as u64;
    let (sent, ()) =
        tokio::join!(server.tx.send_batch(overfill()), expect_numbers(&mut client.rx, all));
    sent.unwrap();
}

async fn shutdown_fails_a_waiting_send(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let waiting = Parked::new(tx.send_batch(overfill())).await;
    let clone = tx.clone();
    let shutdown = tokio::spawn(async move { clone.shutdown().await });
    assert_eq!(waiting.woken().await.unwrap_err().kind(), ErrorKind::Closed);
    let batch = rx.next_batch_exact(overfill().len()).await.unwrap().unwrap();
    assert_eq!(numbers(&batch), Vec::from_iter(0..batch.len() as u64));
    shutdown.await.unwrap().unwrap();
}

async fn finish_delivers_everything_and_the_end_without_waiting(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let clone = tx.clone();
    drop(tx);
    clone.send_batch((0..100).map(|n| patterned(n, KIB))).await.unwrap();
    clone.finish();
    expect_numbers(&mut rx, 0..100).await;
    expect_end(&mut rx).await;
}

async fn dropping_a_finished_end_delivers_everything_and_the_end(transport: Transport) {
    let (client, mut server) = transport.pair().await;
    client.tx.send_batch((0..100).map(|n| patterned(n, KIB))).await.unwrap();
    client.tx.finish();
    drop(client);
    expect_numbers(&mut server.rx, 0..100).await;
    expect_end(&mut server.rx).await;
}

async fn dropping_the_receiver_fails_the_peers_sends(transport: Transport) {
    let (client, server) = transport.pair_with(narrow()).await;
    let waiting = Parked::new(client.tx.send_batch(overfill())).await;
    drop(server.rx);
    let error = waiting.woken().await.unwrap_err();
    assert_error(&error, ErrorKind::PeerClosed, &["peer"]);
    assert!(error.is_fatal());
    let again = client.tx.try_send(b"again");
    assert!(matches!(again, Err(TrySendError::Failed(e)) if e.kind() == ErrorKind::PeerClosed));
}

async fn dropping_the_receiver_leaves_its_sender_working(transport: Transport) {
    let (mut client, server) = transport.pair_with(narrow()).await;
    queue(&client.tx, 0..10).await;
    drop(server.rx);
    let all = 0..overfill().len() as u64;
    let (sent, ()) =
        tokio::join!(server.tx.send_batch(overfill()), expect_numbers(&mut client.rx, all));
    sent.unwrap();
    server.tx.shutdown().await.unwrap();
    expect_end(&mut client.rx).await;
}

async fn handles_that_outlive_their_runtime_fail_and_do_not_hang(transport: Transport) {
    let on_a_brief_runtime = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(transport.pair())
    };
    let (mut client, _server) = tokio::task::spawn_blocking(on_a_brief_runtime).await.unwrap();
    assert_error(&client.rx.recv().await.unwrap_err(), ErrorKind::Closed, &["runtime"]);
    assert_error(&client.tx.send(b"late").await.unwrap_err(), ErrorKind::Closed, &["runtime"]);
}
