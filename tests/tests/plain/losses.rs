//! What a plain end says when messages are slow, or do not arrive.

use verbstream::ErrorKind;
use verbstream_tests::Transport::Rdma;
use verbstream_tests::*;

use crate::plain;

lab_tests!(
    a_slow_link_damages_nothing,
    a_peer_that_fills_every_receive_and_leaves_ends_cleanly,
    receives_that_return_in_time_leave_a_clean_end,
);
lab_tests!(
    iwarp: a_message_that_finds_no_receive_is_an_error,
    receives_that_return_too_late_do_not_hide_a_loss,
);

async fn a_slow_link_damages_nothing() {
    let (tx, mut rx) = Rdma.one_way_with(plain()).await;
    let _link = Netem::on("lab0", "rate 10mbit");
    let messages = (0..100).map(|n| patterned(n, 16_000));
    tokio::join!(tx.send_batch(messages), expect_numbers(&mut rx, 0..100)).0.unwrap();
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

async fn a_message_that_finds_no_receive_is_an_error() {
    let (client, mut server) = Rdma.pair_with(plain().queue_depth(8)).await;
    client.tx.send_batch((0..40).map(numbered)).await.unwrap();
    lab::configure("while rdma resource show qp | grep -q RTS; do :; done");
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
