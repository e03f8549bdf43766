//! A fan-in queue frees what it kept for peers that were once busy.
#![cfg(target_env = "gnu")]
#![allow(unsafe_code)]

use std::time::Duration;

use verbstream::Connection;
use verbstream_tests::*;

const PEERS: usize = 4;
const EACH: usize = 40_000;

/// What the whole process has allocated, so this file has only one test.
fn heap_bytes() -> usize {
    // SAFETY: it has no preconditions.
    let info = unsafe { libc::mallinfo2() };
    info.uordblks + info.hblkhd
}

#[test]
fn idle_peers_keep_little_of_the_heap_and_work_again() {
    run(Flavor::CurrentThread, async {
        let listener = Transport::Shm.listen().await;
        let (addr, mut rx) = (listener.local_addr(), listener.into_recv_queue());
        let mut clients = Vec::new();
        for _ in 0..PEERS {
            clients.push(End::from(Connection::connect(&addr).await.unwrap()));
            rx.peers().unwrap().next_event().await.unwrap();
        }
        tokio::time::pause();
        let before = heap_bytes();
        let kept_by_each = || heap_bytes().saturating_sub(before) / PEERS;
        for _ in 0..2 {
            for client in &clients {
                client.tx.send_batch((0..EACH).map(|n| &b"ab"[..1 + n % 2])).await.unwrap();
            }
            let mut left = PEERS * EACH;
            while left > 0 {
                left -= rx.next_batch(256).await.unwrap().unwrap().len();
            }
            assert_eq!(rx.waiting().unwrap(), 0);
            assert!(kept_by_each() > 256 * KIB, "{} bytes", kept_by_each());
            tokio::time::sleep(Duration::from_secs(3)).await;
            assert!(kept_by_each() < 32 * KIB, "{} bytes", kept_by_each());
        }
    });
}
