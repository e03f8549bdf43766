//! Two plain ends, joined through rdma_cm.

use futures::StreamExt;
use verbstream::{Config, ErrorKind};
use verbstream_tests::Transport::Rdma;
use verbstream_tests::*;

use crate::plain;

lab_tests!(
    private_data_crosses_both_ways,
    batches_peek_and_streams_work_as_ever,
    a_disconnect_is_the_end_and_fails_only_later_sends,
    a_message_too_long_for_its_receive_is_named_at_both_ends,
    the_largest_message_crosses_whole,
    plain_peers_share_one_queue,
);
lab_tests!(roce: immediate_data_crosses, a_slow_receiver_with_few_receives_loses_nothing);
lab_tests!(iwarp: immediate_data_is_unsupported_and_ends_nothing);

/// Only RoCE repeats a send that finds no receive, so iWARP gets one for each of `messages`.
fn with_receives(few: usize, messages: usize) -> Config {
    plain().queue_depth(if lab::is_iwarp() { messages } else { few })
}

async fn private_data_crosses_both_ways() {
    let listener = plain().private_data("welcome").listen(Rdma.free_address()).await.unwrap();
    let connect =
        |data: &[u8]| Rdma.client(plain().private_data(data)).connect(listener.local_addr());
    assert_error(&connect(&[1; 57]).await.unwrap_err(), ErrorKind::InvalidInput, &["56"]);
    let (client, server) = (connect(b"knock").await.unwrap(), listener.accept().await.unwrap());
    assert!(
        client.private_data().starts_with(b"welcome")
            && server.private_data().starts_with(b"knock")
    );
}

async fn immediate_data_is_unsupported_and_ends_nothing() {
    let (tx, mut rx) = Rdma.one_way_with(plain()).await;
    assert_error(&tx.send_with_immediate(b"", 1).await.unwrap_err(), ErrorKind::Unsupported, &[]);
    queue(&tx, 0..1).await;
    expect_numbers(&mut rx, 0..1).await;
}

async fn immediate_data_crosses() {
    let (client, mut server) = Rdma.pair_with(plain()).await;
    client.tx.send_with_immediate(b"", 0).await.unwrap();
    client.tx.send(b"bare").await.unwrap();
    client.tx.send_with_immediate(&[9; 5000], 0x0102_0304).await.unwrap();
    let batch = server.rx.next_batch_exact(3).await.unwrap().unwrap();
    let seen: Vec<_> = batch.iter().map(|message| (message.len(), message.immediate())).collect();
    assert_eq!(seen, [(0, Some(0)), (4, None), (5000, Some(0x0102_0304))]);
}

async fn a_slow_receiver_with_few_receives_loses_nothing() {
    let (tx, mut rx) = Rdma.one_way_with(plain().queue_depth(4)).await;
    let send = Parked::new(tx.send_batch(overfill().take(200))).await;
    tokio::join!(send.woken(), expect_numbers(&mut rx, 0..200)).0.unwrap();
}

async fn batches_peek_and_streams_work_as_ever() {
    let (tx, mut rx) = Rdma.one_way_with(with_receives(16, 100)).await;
    queue(&tx, 0..10).await;
    assert_eq!(rx.wait_for(10).await.unwrap(), 10);
    assert_eq!(numbers(&rx.peek(3).await.unwrap().unwrap()), [0, 1, 2]);
    let batch = rx.next_batch(4).await.unwrap().unwrap();
    assert_eq!((batch.len(), batch.backlog()), (4, 6));
    let batch = tokio::join!(queue(&tx, 10..94), rx.next_batch_exact(90)).1.unwrap().unwrap();
    assert_eq!(numbers(&batch), Vec::from_iter(4..94));
    batch.release();
    queue(&tx, 94..100).await;
    drop(tx);
    let rest = rx.into_stream().map(|message| number(&message.unwrap()));
    assert_eq!(rest.collect::<Vec<_>>().await, Vec::from_iter(94..100));
}

async fn a_disconnect_is_the_end_and_fails_only_later_sends() {
    let (mut client, mut server) = Rdma.pair_with(plain()).await;
    let other = server.tx.clone();
    queue(&server.tx, 0..1).await;
    expect_numbers(&mut client.rx, 0..1).await;
    queue(&client.tx, 0..5).await;
    let flood = Parked::new(server.rx.wait_for(6)).await;
    drop(client);
    assert_eq!(flood.woken().await.unwrap(), 5);
    expect_numbers(&mut server.rx, 0..5).await;
    expect_end(&mut server.rx).await;
    server.tx.shutdown().await.unwrap();
    assert!(other.send(b"late").await.unwrap_err().is_fatal());
}

async fn a_message_too_long_for_its_receive_is_named_at_both_ends() {
    let (client, mut server) = Rdma.connect(plain(), plain().max_message_size(100)).await;
    assert_error(
        &server.tx.send(&[0; 101]).await.unwrap_err(),
        ErrorKind::MessageTooLarge,
        &["100"],
    );
    client.tx.send_batch([patterned(0, 100), patterned(1, 101)]).await.unwrap();
    // iWARP tells the sender only that the connection has ended.
    let kind = if lab::is_iwarp() { ErrorKind::PeerLost } else { ErrorKind::MessageTooLarge };
    assert_error(&client.tx.flush().await.unwrap_err(), kind, &["receive"]);
    expect_numbers(&mut server.rx, 0..1).await;
    assert_error(
        &server.rx.recv().await.unwrap_err(),
        ErrorKind::MessageTooLarge,
        &["max_message_size"],
    );
}

async fn the_largest_message_crosses_whole() {
    let (tx, mut rx) = Rdma.one_way_with(with_receives(2, 4).max_message_size(MIB)).await;
    assert_eq!(tx.max_message_size(), MIB - 64);
    let send = async {
        tx.send(&patterned(0, MIB - 64)).await.unwrap();
        tx.send_batch([patterned(1, MIB - 64), patterned(2, 8)]).await.unwrap();
        let last = patterned(3, MIB - 64);
        if lab::is_iwarp() { tx.send(&last).await } else { tx.send_with_immediate(&last, 1).await }
            .unwrap();
    };
    tokio::join!(send, expect_numbers(&mut rx, 0..4));
}

async fn plain_peers_share_one_queue() {
    let listener = with_receives(4, 20).listen(Rdma.free_address()).await.unwrap();
    let (addr, mut rx) = (listener.local_addr(), listener.into_recv_queue());
    let connect = || Rdma.client(plain()).connect(addr.clone());
    let mut clients = [End::from(connect().await.unwrap()), End::from(connect().await.unwrap())];
    for (client, first) in clients.iter().zip([0, 20]) {
        client.tx.send_batch((first..first + 20).map(numbered)).await.unwrap();
    }
    for message in &rx.next_batch_exact(40).await.unwrap().unwrap() {
        message.reply_to().unwrap().send(&message).await.unwrap();
    }
    expect_numbers(&mut clients[0].rx, 0..20).await;
    expect_numbers(&mut clients[1].rx, 20..40).await;
}

#[test]
fn plain_settings_are_refused_where_they_mean_nothing() {
    run(Flavor::CurrentThread, async {
        assert_error(&plain().pair().unwrap_err(), ErrorKind::Unsupported, &["rdma://"]);
        assert_error(
            &plain().listen("shm://plain").await.unwrap_err(),
            ErrorKind::Unsupported,
            &[],
        );
        let error = Config::new().private_data("x").connect("shm://plain").await.unwrap_err();
        assert_error(&error, ErrorKind::InvalidInput, &["plain"]);
        let (tx, _rx) = Transport::Shm.one_way().await;
        assert_error(
            &tx.send_with_immediate(b"", 1).await.unwrap_err(),
            ErrorKind::Unsupported,
            &["plain"],
        );
    });
}
