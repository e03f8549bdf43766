//! The slots fill while the program is away from the queue.

use std::net::UdpSocket;
use std::ops::Range;
use std::time::Duration;

use tokio::time::sleep;
use verbstream::{Config, RecvQueue, Wait, Watcher};
use verbstream_tests::*;

use crate::support::*;

on_each_runtime!(
    before_the_first_call,
    while_a_batch_is_held,
    after_a_receive_was_dropped_or_left_unpolled,
    after_the_receiver_has_kept_up_for_long,
    once_slots_are_free_again_though_the_socket_is_full,
);

/// A queue whose socket holds a few dozen packets.
async fn bind(config: Config) -> (RecvQueue, Burst) {
    let rx = config.socket_buffer(20_000).bind(LOOPBACK).await.unwrap();
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(destinations(&rx)[0]).unwrap();
    let burst = Burst { socket, watcher: rx.watcher() };
    (rx, burst)
}

struct Burst {
    socket: UdpSocket,
    watcher: Watcher,
}

impl Burst {
    fn send(&self, numbers: Range<u64>) {
        numbers.for_each(|n| assert_eq!(self.socket.send(&patterned(n, 64)).unwrap(), 64));
    }

    /// Sends `numbers`, each once the last has left the socket, with no call that would read it.
    async fn send_unread(&self, numbers: Range<u64>) {
        for n in numbers {
            self.send(n..n + 1);
            self.mark().await;
        }
    }

    /// Sends a packet that is too long. It takes no slot, and the counts show when it has been read.
    fn mark(&self) -> impl Future<Output = ()> {
        let before = self.watcher.stats().drops.too_long;
        self.socket.send(&[0; 101]).unwrap();
        async move {
            while self.watcher.stats().drops.too_long == before {
                tokio::task::yield_now().await;
            }
        }
    }
}

fn small() -> Config {
    kernel().slot_size(100)
}

async fn before_the_first_call() {
    for wait in [Wait::Sleep, Wait::Adaptive, Wait::Busy] {
        let (mut rx, burst) = bind(small().wait(wait)).await;
        burst.send_unread(0..500).await;
        expect_numbers(&mut rx, 0..500).await;
    }
}

async fn while_a_batch_is_held() {
    let (mut rx, burst) = bind(small()).await;
    burst.send(0..3);
    let batch = rx.next_batch_exact(2).await.unwrap().unwrap();
    burst.send_unread(3..500).await;
    assert_eq!(numbers(&batch), [0, 1]);
    expect_numbers(&mut rx, 2..500).await;
}

async fn after_a_receive_was_dropped_or_left_unpolled() {
    let (mut rx, burst) = bind(small()).await;
    let receive = Parked::new(rx.next_batch(1)).await;
    burst.send_unread(0..250).await;
    drop(receive);
    burst.send_unread(250..500).await;
    expect_numbers(&mut rx, 0..500).await;
}

async fn keep_up(rx: &mut RecvQueue, burst: &Burst, numbers: Range<u64>) {
    for n in numbers {
        let receive = Parked::new(expect_numbers(rx, n..n + 1)).await;
        burst.send(n..n + 1);
        receive.woken().await;
    }
}

async fn after_the_receiver_has_kept_up_for_long() {
    for wait in [Wait::Sleep, Wait::Adaptive, Wait::Busy] {
        let (mut rx, burst) = bind(small().wait(wait)).await;
        keep_up(&mut rx, &burst, 0..100).await;
        burst.send_unread(100..500).await;
        expect_numbers(&mut rx, 100..500).await;
    }
}

async fn once_slots_are_free_again_though_the_socket_is_full() {
    let (mut rx, burst) = bind(small().slots(200)).await;
    burst.send_unread(0..199).await;
    burst.send(199..200);
    let marker = burst.mark();
    // A full socket drops what comes, and notifies nobody.
    while burst.watcher.waiting().unwrap() < 200 || burst.watcher.stats().drops.no_room == 0 {
        burst.send(200..300);
    }
    let batch = rx.next_batch_exact(200).await.unwrap().unwrap();
    // The driver comes to rest, so that no earlier wake-up can cover for this one.
    sleep(Duration::from_millis(20)).await;
    batch.release();
    marker.await;
}

#[tokio::test(start_paused = true)]
async fn a_receiver_that_keeps_up_reads_alone_and_an_idle_queue_sets_no_timer() {
    let (mut rx, burst) = bind(small().wait(Wait::Sleep)).await;
    let mut polls_for = async |numbers: Range<u64>| {
        let before = rx.stats().polls;
        for n in numbers {
            let mut receive = std::pin::pin!(rx.next_batch(1));
            assert!(futures::poll!(&mut receive).is_pending());
            burst.send(n..n + 1);
            // Tokio looks at its sockets meanwhile, and its clock stands still.
            tokio::task::yield_now().await;
            assert_eq!(number(&receive.await.unwrap().unwrap().get(0).unwrap()), n);
        }
        rx.stats().polls - before
    };
    polls_for(0..20).await;
    // One for each packet, and at most one more for the driver's last wake-up.
    assert!(polls_for(20..1020).await <= 1002);

    sleep(Duration::from_millis(20)).await;
    let polls = rx.stats().polls;
    sleep(Duration::from_secs(60)).await;
    assert_eq!(rx.stats().polls, polls);
}
