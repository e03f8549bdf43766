//! After a fault a queue gives what had arrived, then a clear error, and lets go of the device.

use std::thread;

use tokio::runtime::{Builder, Runtime};
use verbstream::{ErrorKind, RecvQueue};
use verbstream_tests::{Parked, assert_error};

use crate::card::{Arrival, Card};
use crate::frames::Packet;
use crate::support::{LOCAL, bind, expect, number, numbered, send};

on_test_device![
    a_post_that_fails_part_way,
    a_post_that_fails_and_blames_no_request,
    a_failed_post_wakes_a_watcher,
    an_overrun,
    a_dead_device,
    a_dead_device_is_seen_by_a_caller_who_never_waits,
    a_frame_longer_than_the_mtu_was,
    a_failed_poll,
    a_failed_arming,
    a_lost_runtime,
];

/// The error repeats, and the device and the port are free while the queue still exists.
async fn expect_failure(card: Card, rx: &mut RecvQueue, why: &str) {
    for _ in 0..2 {
        let error = rx.next_batch(1).await.unwrap_err();
        assert_error(&error, ErrorKind::Device, &[why, "bind again"]);
        assert!(error.is_fatal());
    }
    assert_eq!(card.inject(&numbered(0)), Arrival::Unmatched);
    std::net::UdpSocket::bind(LOCAL).unwrap();
    card.idle().await;
}

/// A queue whose driver does not run.
fn on_an_idle_runtime() -> (Runtime, RecvQueue) {
    let bind = || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let rx = runtime.block_on(bind(8));
        (runtime, rx)
    };
    thread::spawn(bind).join().unwrap()
}

async fn a_post_that_fails_part_way(card: Card) {
    // A driver would let go of the card before the posted slots were tried.
    let (runtime, mut rx) = on_an_idle_runtime();
    send(card, 0..8);
    card.refuse(c"ibv_post_recv", 2, libc::EINVAL);
    expect(&mut rx, 0..5).await;
    send(card, 8..10);
    assert_eq!(card.inject(&numbered(10)), Arrival::Lost);
    expect(&mut rx, 5..10).await;
    expect_failure(card, &mut rx, "cannot post").await;
    runtime.shutdown_background();
}

async fn a_post_that_fails_and_blames_no_request(card: Card) {
    let mut rx = bind(8).await;
    send(card, 0..4);
    assert_eq!(rx.waiting().unwrap(), 4);
    send(card, 4..6);
    card.refuse(c"doorbell", 0, libc::EIO);
    expect(&mut rx, 0..2).await;
    expect(&mut rx, 2..6).await;
    expect_failure(card, &mut rx, "cannot post").await;
}

async fn a_failed_post_wakes_a_watcher(card: Card) {
    let mut rx = bind(8).await;
    let watcher = rx.watcher();
    send(card, 0..1);
    let batch = rx.next_batch(1).await.unwrap().unwrap();
    let watch = Parked::new(watcher.wait_for(1)).await;
    card.refuse(c"ibv_post_recv", 0, libc::EINVAL);
    batch.release();
    assert_error(&watch.woken().await.unwrap_err(), ErrorKind::Device, &["cannot post"]);
}

/// The fault comes while the receiver sleeps, with packets in its buffer and more in the device.
async fn after_an_event(card: Card, fault: fn(Card), why: &str) {
    let mut rx = bind(256).await;
    send(card, 0..3);
    let receive = Parked::new(rx.next_batch_exact(200)).await;
    send(card, 3..150);
    fault(card);
    // The driver may have removed the rule by now.
    assert_ne!(card.inject(&numbered(150)), Arrival::Received);
    let batch = receive.woken().await.unwrap().unwrap();
    card.idle().await;
    assert!(batch.iter().map(number).eq(0..150));
    expect_failure(card, &mut rx, why).await;
}

async fn an_overrun(card: Card) {
    after_an_event(card, Card::overrun, "completion queue overran").await;
    let mut rx = bind(8).await;
    let receive = Parked::new(expect_failure(card, &mut rx, "overran")).await;
    card.overrun();
    receive.woken().await;
}

async fn a_dead_device(card: Card) {
    after_an_event(card, Card::die, "the device failed or was removed").await;
}

async fn a_dead_device_is_seen_by_a_caller_who_never_waits(card: Card) {
    let mut rx = bind(8).await;
    send(card, 0..3);
    card.die();
    let mut discarded = 0;
    while let Ok(more) = rx.discard() {
        discarded += more.messages;
    }
    assert_eq!(discarded, 3);
    expect_failure(card, &mut rx, "the device failed").await;
}

async fn a_frame_longer_than_the_mtu_was(card: Card) {
    let mut rx = bind(256).await;
    send(card, 0..3);
    assert_eq!(card.inject(&Packet::new(LOCAL, [0; 4000]).frame()), Arrival::Lost);
    expect(&mut rx, 0..3).await;
    expect_failure(card, &mut rx, "MTU").await;
    assert_eq!(rx.stats().drops.too_long, 1);
}

async fn a_failed_poll(card: Card) {
    let mut rx = bind(256).await;
    send(card, 0..100);
    card.refuse(c"ibv_poll_cq", 1, libc::EIO);
    expect(&mut rx, 0..100).await;
    expect_failure(card, &mut rx, "cannot poll").await;
}

async fn a_failed_arming(card: Card) {
    card.refuse(c"ibv_req_notify_cq", 0, libc::EIO);
    let mut rx = bind(8).await;
    expect_failure(card, &mut rx, "cannot arm").await;
}

async fn a_lost_runtime(card: Card) {
    let (runtime, mut rx) = on_an_idle_runtime();
    runtime.shutdown_background();
    send(card, 0..3);
    expect(&mut rx, 0..3).await;
    assert_error(&rx.recv().await.unwrap_err(), ErrorKind::Closed, &["runtime"]);
    card.idle().await;
}
