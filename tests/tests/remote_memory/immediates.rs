//! Writes with immediate data, which are messages too.

use futures::future::try_join_all;
use verbstream::remote::Access;
use verbstream::{Config, ErrorKind};
use verbstream_tests::*;

use crate::support::*;

every_way!(
    roce:
    immediate_data_arrives_as_an_empty_message_after_its_bytes,
    immediate_data_keeps_its_place_among_messages,
    many_more_than_the_window_arrive_in_order,
);
lab_tests!(
    roce:
    immediate_data_waits_for_credit,
    a_shutdown_refuses_immediate_data_but_not_writes,
    a_dropped_receiver_refuses_immediate_data,
);

async fn immediate_data_arrives_as_an_empty_message_after_its_bytes(way: Way) {
    for config in [narrow(), narrow().copy_payloads(true)] {
        let (client, mut server) = way.pair_with(config).await;
        let exposure = server.expose(3, Access::WRITE).await;
        let buffer = client.buffer(b"new").await;
        client
            .memory
            .write_with_immediate(exposure.descriptor(), 0, buffer, 0x0102_0304)
            .await
            .unwrap();
        let batch = server.rx.next_batch(8).await.unwrap().unwrap();
        let seen = batch.into_iter().map(|message| (message.len(), message.immediate()));
        assert_eq!(Vec::from_iter(seen), [(0, Some(0x0102_0304))]);
        assert_eq!(contents(&exposure), b"new");
    }
}

async fn immediate_data_keeps_its_place_among_messages(way: Way) {
    let (client, mut server) = way.pair().await;
    let exposure = server.expose(8, Access::WRITE).await;
    let mut buffer = client.buffer(&[]).await;
    let send = async {
        for round in 0..20 {
            // All but the first wait behind it in the send context.
            for n in 0..3 {
                client.tx.send(&patterned(n, 2 * KIB)).await.unwrap();
            }
            buffer = client
                .memory
                .write_with_immediate(exposure.descriptor(), 0, buffer, round)
                .await
                .unwrap();
        }
    };
    let receive = async {
        for round in 0..20 {
            for immediate in [None, None, None, Some(round)] {
                assert_eq!(server.rx.recv().await.unwrap().unwrap().immediate(), immediate);
            }
        }
    };
    tokio::join!(send, receive);
}

async fn immediate_data_waits_for_credit() {
    let (client, mut server, exposure) = without_credit().await;
    let buffer = client.buffer(b"waiting!").await;
    let write = client.memory.write_with_immediate(exposure.descriptor(), 0, buffer, 1);
    let mut write = Parked::new(write).await;
    // A window is bound through the same send queue, so the write would be done by now.
    let _exposure = client.expose(8, Access::READ).await;
    write.assert_pending().await;
    assert_eq!(contents(&exposure), patterned(0, 8));

    for immediate in 0..2 {
        assert_eq!(server.rx.recv().await.unwrap().unwrap().immediate(), Some(immediate));
    }
    write.woken().await.unwrap();
}

async fn many_more_than_the_window_arrive_in_order(way: Way) {
    let (client, mut server) = way.pair_with(Config::new().queue_depth(2)).await;
    let exposure = server.expose(8, Access::WRITE).await;
    let pool = client.memory.pool(100, 8).await.unwrap();
    let writes = (0..100).map(|n| {
        client.memory.write_with_immediate(exposure.descriptor(), 0, pool.try_acquire().unwrap(), n)
    });
    // This many fit only by moving to the heap.
    let (written, batch) = tokio::join!(try_join_all(writes), server.rx.next_batch_exact(100));
    written.unwrap();
    let batch = batch.unwrap().unwrap();
    assert!(batch.into_iter().map(|message| message.immediate()).eq((0..100).map(Some)));
    client.tx.shutdown().await.unwrap();
    expect_end(&mut server.rx).await;
}

async fn a_shutdown_refuses_immediate_data_but_not_writes() {
    let (client, mut server, exposure) = without_credit().await;
    let (target, buffer) = (exposure.descriptor(), client.buffer(&[]).await);
    let waiting = Parked::new(client.memory.write_with_immediate(target, 0, buffer, 1)).await;
    client.tx.shutdown().await.unwrap();
    for error in [waiting.woken().await.unwrap_err(), client.notify(target, 2).await.unwrap_err()] {
        assert_error(&error, ErrorKind::Closed, &["shut down"]);
    }
    client.memory.write(target, 0, client.buffer(b"the last").await).await.unwrap();
    assert_eq!(contents(&exposure), b"the last");
    assert_eq!(server.rx.recv().await.unwrap().unwrap().immediate(), Some(0));
    expect_end(&mut server.rx).await;
}

async fn a_dropped_receiver_refuses_immediate_data() {
    let (client, server) = Way::RDMA.pair().await;
    let exposure = server.expose(8, Access::WRITE).await;
    let (permit, buffer) = (client.tx.reserve(8).await.unwrap(), client.buffer(&[]).await);
    // The message waits behind the permit, and the write behind the message.
    client.tx.send(b"first").await.unwrap();
    let write =
        Parked::new(client.memory.write_with_immediate(exposure.descriptor(), 0, buffer, 1)).await;
    drop(server.rx);
    assert_error(&write.woken().await.unwrap_err(), ErrorKind::PeerClosed, &["dropped"]);
    drop(permit);
}
