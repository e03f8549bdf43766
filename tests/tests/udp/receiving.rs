//! The receive calls.

use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use verbstream::{ErrorKind, TryRecvError, Wait};
use verbstream_tests::*;

use crate::support::*;

on_each_runtime!(
    a_packet_has_its_addresses_and_its_time_of_arrival,
    every_call_sees_the_same_queue,
    a_sleeping_receiver_and_a_watcher_are_woken,
    without_prefetch_the_rest_stays_in_the_kernel,
    a_busy_port_does_not_starve_another,
    discard_clears_the_kernel_behind_few_slots,
    discard_returns_under_continuing_traffic,
);

async fn a_packet_has_its_addresses_and_its_time_of_arrival() {
    for host in ["127.0.0.1", "[::1]"] {
        let mut rx = kernel().bind(format!("udp://{host}:0")).await.unwrap();
        let socket = UdpSocket::bind(format!("{host}:0")).unwrap();
        let (to, before) = (destinations(&rx)[0], SystemTime::now());
        socket.send_to(b"", to).unwrap();
        socket.send_to(b"tick", to).unwrap();
        for payload in ["", "tick"] {
            let packet = rx.recv().await.unwrap().unwrap();
            assert_eq!(packet, payload);
            assert_eq!(
                (packet.source(), packet.destination()),
                (socket.local_addr().ok(), Some(to))
            );
            assert!((before..=SystemTime::now()).contains(&packet.timestamp().unwrap()));
        }
    }
}

async fn every_call_sees_the_same_queue() {
    let (tx, mut rx) = pair(kernel()).await;
    assert!(matches!(rx.try_next_batch(1), Err(TryRecvError::Empty)));
    send(&tx, 0..20, 100).await;
    assert_eq!(rx.wait_for(20).await.unwrap(), 20);
    assert_eq!(numbers(&rx.peek(2).await.unwrap().unwrap()), [0, 1]);
    assert_eq!(numbers(&rx.try_peek(1).unwrap()), [0]);
    let batch = rx.next_batch(3).await.unwrap().unwrap();
    assert_eq!((numbers(&batch), batch.backlog()), (vec![0, 1, 2], 17));
    assert_eq!(numbers(&rx.try_next_batch(2).unwrap()), [3, 4]);
    assert_eq!(rx.try_recv().unwrap(), patterned(5, 100));
    assert_eq!(numbers(&rx.next_batch_exact(2).await.unwrap().unwrap()), [6, 7]);
    assert_eq!((rx.waiting().unwrap(), rx.watcher().waiting().unwrap()), (12, 12));
    let batch = rx.next_batch_within(64, Duration::from_millis(1)).await.unwrap().unwrap();
    assert_eq!(numbers(&batch), Vec::from_iter(8..20));
    assert_eq!((rx.stats().messages, rx.stats().bytes, rx.stats().drops.total()), (20, 2000, 0));

    send(&tx, 20..22, 100).await;
    let shared = rx.into_shared();
    assert_eq!(shared.recv().await.unwrap().unwrap(), patterned(20, 100));
    assert_eq!(shared.clone().recv().await.unwrap().unwrap(), patterned(21, 100));
    let (tx, rx) = pair(kernel()).await;
    send(&tx, 0..1, 100).await;
    assert_eq!(rx.into_stream().next().await.unwrap().unwrap(), patterned(0, 100));
}

async fn a_sleeping_receiver_and_a_watcher_are_woken() {
    for addr in [LOOPBACK, "udp://127.0.0.1:0,[::1]:0"] {
        for wait in [Wait::Sleep, Wait::Adaptive, Wait::Busy] {
            let mut rx = kernel().wait(wait).bind(addr).await.unwrap();
            let tx = sender(kernel(), *destinations(&rx).last().unwrap()).await;
            let watcher = rx.watcher();
            for n in (0..20).step_by(2) {
                let watching = Parked::new(watcher.wait_for(1)).await;
                send(&tx, n..n + 1, 8).await;
                assert_eq!(watching.woken().await.unwrap(), 1);
                let receiving = Parked::new(expect_numbers(&mut rx, n..n + 2)).await;
                send(&tx, n + 1..n + 2, 8).await;
                receiving.woken().await;
            }
        }
    }
}

async fn without_prefetch_the_rest_stays_in_the_kernel() {
    let (tx, mut rx) = pair(kernel().prefetch(0).udp_offload(false)).await;
    send(&tx, 0..20, 8).await;
    let batch = rx.next_batch_exact(7).await.unwrap().unwrap();
    assert_eq!((batch.len(), batch.backlog()), (7, 0));
    expect_numbers(&mut rx, 7..20).await;
}

async fn a_busy_port_does_not_starve_another() {
    let config = kernel().slots(2).udp_offload(false);
    let mut rx = config.bind("udp://127.0.0.1:0,127.0.0.1:0").await.unwrap();
    let [busy, quiet] = destinations(&rx)[..] else { panic!("not two destinations") };
    send(&sender(config.clone(), busy).await, 0..50, 8).await;
    send(&sender(config, quiet).await, 50..51, 8).await;
    let mut ahead = 0;
    while rx.next_batch(1).await.unwrap().unwrap().iter().all(|packet| number(&packet) < 50) {
        ahead += 1;
    }
    assert!(ahead <= 4, "{ahead} went first");
}

async fn discard_clears_the_kernel_behind_few_slots() {
    for offload in [true, false] {
        let (tx, mut rx) = pair(kernel().slots(2).slot_size(100).udp_offload(offload)).await;
        send(&tx, 0..200, 100).await;
        expect_numbers(&mut rx, 0..1).await;
        let discarded = rx.discard().unwrap();
        assert_eq!((discarded.messages, discarded.bytes), (199, 19_900));
        assert_eq!((rx.stats().discarded, rx.waiting().unwrap()), (199, 0));
        send(&tx, 200..203, 100).await;
        expect_numbers(&mut rx, 200..203).await;
    }
}

async fn discard_returns_under_continuing_traffic() {
    let mut rx = kernel().socket_buffer(4096).bind(LOOPBACK).await.unwrap();
    let (to, done) = (destinations(&rx)[0], Arc::new(AtomicBool::new(false)));
    let flood = std::thread::spawn({
        let (socket, done) = (UdpSocket::bind("127.0.0.1:0").unwrap(), done.clone());
        move || {
            (0..5_000_000).any(|_| socket.send_to(b"x", to).is_ok() && done.load(Ordering::SeqCst))
        }
    });
    for _ in 0..10 {
        rx.wait_for(1).await.unwrap();
        assert!(rx.discard().unwrap().messages > 0);
    }
    done.store(true, Ordering::SeqCst);
    assert!(flood.join().unwrap(), "the traffic stopped first");
}

#[test]
fn a_receiver_learns_that_its_runtime_is_gone() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut rx = runtime().block_on(kernel().bind(LOOPBACK)).unwrap();
    run(Flavor::CurrentThread, async move {
        assert_error(&rx.recv().await.unwrap_err(), ErrorKind::Closed, &["runtime"]);
    });
}
