//! The adapter, with async-rdma at both ends.

use std::io;
use std::sync::Arc;

use async_rdma::{ConnectionType, LocalMrReadAccess, Rdma, RdmaBuilder};
use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use verbstream::{ErrorKind, RecvQueue};
use verbstream_async_rdma::RdmaSource;
use verbstream_tests::{Parked, expect_numbers, number, numbered, numbers, patterned};

use crate::support::{CLIENT_DEVICE, SERVER_DEVICE, builder, device_tests, registered, send_raw};

device_tests!(CurrentThread:
    a_connection_gains_batches_peek_and_a_stream,
    the_default_mode_delivers_a_long_message_in_pieces,
    a_cancelled_call_swallows_no_raw_message,
    raw_messages_are_padded_and_a_longer_one_is_an_error,
    too_great_a_depth_is_an_error_after_the_messages,
    the_wrong_mode_and_sizes_are_refused_with_the_remedy,
    dropping_the_queue_lets_go_of_the_connection,
    a_lost_runtime_wakes_the_queue_with_an_error,
);
device_tests!(MultiThread: pipelined_raw_messages_keep_their_order_past_a_full_backlog);

async fn pair(raw: bool) -> (Arc<Rdma>, Rdma) {
    let build = |builder: RdmaBuilder| {
        builder.set_conn_type(ConnectionType::RCIBV).set_raw(raw).build().unwrap()
    };
    let (mut near, mut far) = (build(builder(SERVER_DEVICE)), build(builder(CLIENT_DEVICE)));
    let (to_near, to_far) = (near.get_qp_endpoint(), far.get_qp_endpoint());
    tokio::try_join!(near.ibv_connect(to_far), far.ibv_connect(to_near)).unwrap();
    (near.into(), far)
}

fn raw_queue(rdma: &Arc<Rdma>, len: usize) -> RecvQueue {
    RecvQueue::from_source(RdmaSource::raw(rdma.clone(), len).unwrap())
}

async fn expect_failure(rx: &mut RecvQueue, words: &str) {
    for _ in 0..2 {
        let error = rx.recv().await.unwrap_err();
        assert!(error.kind() == ErrorKind::Io && error.to_string().contains(words), "{error}");
    }
}

async fn a_connection_gains_batches_peek_and_a_stream() {
    let (near, far) = pair(false).await;
    let mut rx = RecvQueue::from_source(RdmaSource::new(near.clone()).unwrap());
    for n in 0..5 {
        far.send(&registered(&far, &patterned(n, 100))).await.unwrap();
    }
    assert_eq!(rx.wait_for(5).await.unwrap(), 5);
    assert_eq!(numbers(&rx.peek(2).await.unwrap().unwrap()), [0, 1]);
    let batch = rx.next_batch(3).await.unwrap().unwrap();
    assert_eq!((numbers(&batch), batch.backlog()), (vec![0, 1, 2], 2));
    let mut stream = rx.into_stream();
    for n in 3..5 {
        assert_eq!(*stream.next().await.unwrap().unwrap(), *patterned(n, 100));
    }

    near.send(&registered(&near, b"reply")).await.unwrap();
    assert_eq!(*far.receive().await.unwrap().as_slice(), b"reply");
}

async fn the_default_mode_delivers_a_long_message_in_pieces() {
    let (near, far) = pair(false).await;
    let mut rx = RecvQueue::from_source(RdmaSource::new(near).unwrap());
    let message = patterned(1, 1200);
    far.send(&registered(&far, &message)).await.unwrap();
    for piece in message.chunks(512) {
        assert_eq!(*rx.recv().await.unwrap().unwrap(), *piece);
    }
}

async fn a_cancelled_call_swallows_no_raw_message() {
    let (near, far) = pair(true).await;
    let mut rx = raw_queue(&near, 8);
    for n in 0..20 {
        assert!(rx.next_batch(4).now_or_never().is_none());
        let next = Parked::new(rx.recv()).await;
        send_raw(&far, &numbered(n)).await;
        assert_eq!(number(&next.woken().await.unwrap().unwrap()), n);
    }
}

async fn pipelined_raw_messages_keep_their_order_past_a_full_backlog() {
    const BACKLOG: u64 = 1024;
    const ALL: u64 = BACKLOG + 64;
    let (near, far) = pair(true).await;
    let mut rx = raw_queue(&near, 64);
    let send = async |range: std::ops::Range<u64>| {
        for first in range.step_by(8) {
            let messages: Vec<_> = (first..first + 8).map(|n| patterned(n, 64)).collect();
            join_all(messages.iter().map(|message| send_raw(&far, message))).await;
        }
    };
    // Nobody calls the queue meanwhile. The last eight stay in the posted receives.
    send(0..BACKLOG + 8).await;
    tokio::join!(send(BACKLOG + 8..ALL), expect_numbers(&mut rx, 0..ALL));
}

async fn raw_messages_are_padded_and_a_longer_one_is_an_error() {
    let (near, far) = pair(true).await;
    let mut rx = raw_queue(&near, 8);
    send_raw(&far, b"short").await;
    far.send_raw(&registered(&far, b"far too long")).await.unwrap_err();
    assert_eq!(*rx.recv().await.unwrap().unwrap(), *b"short\0\0\0");
    expect_failure(&mut rx, "over 8 bytes").await;
}

async fn too_great_a_depth_is_an_error_after_the_messages() {
    let (near, far) = pair(true).await;
    let mut rx = RecvQueue::from_source(RdmaSource::raw_with_depth(near.clone(), 8, 512).unwrap());
    // A device may round the 10 receives up, so the sender goes on until it is left waiting.
    let send = async {
        for n in 0..512 {
            send_raw(&far, &numbered(n)).await;
        }
    };
    let receive = async {
        expect_numbers(&mut rx, 0..10).await;
        while rx.recv().await.is_ok() {}
        expect_failure(&mut rx, "set_qp_max_recv_wr").await;
    };
    tokio::select! {
        () = send => panic!("every message found a receive"),
        () = receive => {}
    }
}

async fn the_wrong_mode_and_sizes_are_refused_with_the_remedy() {
    let (near, far) = pair(true).await;
    for (len, depth) in [(0, 1), (usize::MAX, 1), (8, 0), (8, 513)] {
        let error = RdmaSource::raw_with_depth(near.clone(), len, depth).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
        assert!(error.to_string().contains("from 1 to"), "{error}");
    }
    let outside = near.clone();
    let error = std::thread::spawn(|| RdmaSource::raw(outside, 8)).join().unwrap().unwrap_err();
    assert!(error.to_string().contains("runtime"), "{error}");
    let mut rx = RecvQueue::from_source(RdmaSource::new(near.clone()).unwrap());
    expect_failure(&mut rx, "RdmaSource::raw").await;

    // None of them has left a receive behind.
    let mut rx = raw_queue(&near, 8);
    send_raw(&far, &numbered(0)).await;
    expect_numbers(&mut rx, 0..1).await;
}

async fn dropping_the_queue_lets_go_of_the_connection() {
    let (near, far) = pair(true).await;
    let mut rx = raw_queue(&near, 8);
    send_raw(&far, &numbered(0)).await;
    expect_numbers(&mut rx, 0..1).await;
    drop(rx);
    while Arc::strong_count(&near) > 1 {
        tokio::task::yield_now().await;
    }
}

async fn a_lost_runtime_wakes_the_queue_with_an_error() {
    let (near, _far) = pair(true).await;
    let other = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let mut rx = {
        let _entered = other.enter();
        raw_queue(&near, 8)
    };
    let waiting = Parked::new(async move { expect_failure(&mut rx, "runtime").await }).await;
    other.shutdown_background();
    waiting.woken().await;
}
