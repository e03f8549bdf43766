//! What a plain end says when messages are slow, or do not arrive.

use std::time::Duration;

use verbstream::ErrorKind;
use verbstream_tests::Transport::Rdma;
use verbstream_tests::*;

use crate::plain;

lab_tests!(
    a_slow_link_damages_nothing,
    a_flush_returns_once_the_peer_has_the_messages,
    a_cut_link_fails_flush_and_shutdown,
    a_cut_link_fails_an_end_that_only_sent,
    a_flush_does_not_disturb_a_peer_that_is_sending,
    a_peer_that_fills_every_receive_and_leaves_ends_cleanly,
    receives_that_return_in_time_leave_a_clean_end,
);
lab_tests!(
    iwarp: a_message_that_finds_no_receive_is_an_error_at_both_ends,
    receives_that_return_too_late_do_not_hide_a_loss,
);

async fn a_slow_link_damages_nothing() {
    let (tx, mut rx) = Rdma.one_way_with(plain()).await;
    let _link = Netem::on("lab0", "rate 10mbit");
    let messages = (0..100).map(|n| patterned(n, 16_000));
    tokio::join!(tx.send_batch(messages), expect_numbers(&mut rx, 0..100)).0.unwrap();
}

async fn a_flush_returns_once_the_peer_has_the_messages() {
    let (tx, mut rx) = Rdma.one_way_with(plain().queue_depth(512)).await;
    let _link = Netem::on("lab0", "delay 50ms");
    // One message, and then more than the send queue holds.
    for range in [0..1, 1..300] {
        queue(&tx, range.clone()).await;
        assert_eq!(rx.waiting().unwrap() as u64, range.end);
    }
}

async fn a_cut_link_fails_flush_and_shutdown() {
    let (tx, _rx) = Rdma.one_way_with(plain().link_timeout(Duration::from_secs(2))).await;
    let _link = Netem::on("lab0", "loss 100%");
    tx.send(b"lost").await.unwrap();
    assert_error(&tx.flush().await.unwrap_err(), ErrorKind::PeerLost, &["link"]);
    assert_eq!(tx.shutdown().await.unwrap_err().kind(), ErrorKind::PeerLost);
}

async fn a_cut_link_fails_an_end_that_only_sent() {
    let (mut client, _server) = Rdma.pair_with(plain().link_timeout(Duration::from_secs(2))).await;
    let _link = Netem::on("lab0", "loss 100%");
    client.tx.send(b"lost").await.unwrap();
    assert_error(&client.rx.recv().await.unwrap_err(), ErrorKind::PeerLost, &["link"]);
}

/// Soft-iWARP ends a connection on which an empty read arrives while it is sending.
async fn a_flush_does_not_disturb_a_peer_that_is_sending() {
    const COUNT: u64 = 500;
    let (mut client, mut server) = Rdma.pair_with(plain().queue_depth(512)).await;
    let _link = Netem::on("lab1", "rate 40mbit");
    client.tx.send(&numbered(0)).await.unwrap();
    expect_numbers(&mut server.rx, 0..1).await;
    let stream = server.tx.send_batch((0..COUNT).map(|n| patterned(n, 16_000)));
    let interrupt = async {
        expect_numbers(&mut client.rx, 0..50).await;
        tokio::join!(queue(&client.tx, 1..2), expect_numbers(&mut client.rx, 50..COUNT));
    };
    tokio::join!(stream, interrupt).0.unwrap();
    assert_eq!(server.rx.waiting().unwrap(), 1);
}

async fn a_peer_that_fills_every_receive_and_leaves_ends_cleanly() {
    for depth in [1, 8] {
        let (tx, mut rx) = Rdma.one_way_with(plain().queue_depth(depth as usize)).await;
        queue(&tx, 0..depth).await;
        drop(tx);
        expect_numbers(&mut rx, 0..depth).await;
        expect_end(&mut rx).await;
    }
}

async fn receives_that_return_in_time_leave_a_clean_end() {
    let (tx, mut rx) = Rdma.one_way_with(plain().queue_depth(8)).await;
    for first in (0..40).step_by(8) {
        queue(&tx, first..first + 8).await;
        let batch = rx.next_batch(8).await.unwrap().unwrap();
        assert_eq!(numbers(&batch), Vec::from_iter(first..first + 8));
        batch.release();
    }
    drop(tx);
    expect_end(&mut rx).await;
}

async fn a_message_that_finds_no_receive_is_an_error_at_both_ends() {
    let (client, mut server) = Rdma.pair_with(plain().queue_depth(8)).await;
    client.tx.send_batch((0..40).map(numbered)).await.unwrap();
    assert_error(&client.tx.shutdown().await.unwrap_err(), ErrorKind::PeerLost, &["receive"]);
    // One receive is posted beyond the depth.
    expect_numbers(&mut server.rx, 0..9).await;
    assert_error(&server.rx.recv().await.unwrap_err(), ErrorKind::PeerLost, &["queue_depth"]);
}

async fn receives_that_return_too_late_do_not_hide_a_loss() {
    let (client, mut server) = Rdma.pair_with(plain().queue_depth(8)).await;
    queue(&client.tx, 0..8).await;
    let batch = server.rx.next_batch(8).await.unwrap().unwrap();
    // Nothing yields here, so on one thread the server has not heard of the end yet.
    poll_once(client.tx.send_batch((8..20).map(numbered))).await.unwrap().unwrap();
    lab::configure("while rdma resource show qp | grep -q RTS; do :; done");
    batch.release();
    expect_numbers(&mut server.rx, 8..9).await;
    assert_error(&server.rx.recv().await.unwrap_err(), ErrorKind::PeerLost, &["queue_depth"]);
}
