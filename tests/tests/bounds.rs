//! What peers can make a process hold (promises 4 and 10). The formula is in `docs/guide/fan-in.md`.
//!
//! The clock is paused, so a sleep ends once every task waits.
#![cfg(target_env = "gnu")]
#![allow(unsafe_code)]

use std::io::IoSlice;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::time::{pause, resume, sleep};
use verbstream::{Addr, Config, Connection, RecvQueue, SendQueue};
use verbstream_tests::*;

const PEERS: usize = 4;
const EACH: usize = 40_000;

const LIMIT: usize = 2 * MIB;
/// The heap that the formula allows a peer beside its messages, and as much for its client.
const SMALL: usize = 128 * KIB;

static BODY: [u8; MIB] = [0; MIB];

/// Each test measures the whole process.
fn alone(test: impl Future<Output = ()> + Send + 'static) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    run(Flavor::CurrentThread, test);
}

fn on_both<F: Future<Output = ()> + Send + 'static>(test: impl Fn(Transport) -> F) {
    [Transport::Shm, Transport::Tcp].into_iter().for_each(|transport| alone(test(transport)));
}

fn tight() -> Config {
    usual().spill_limit(LIMIT).max_message_size(MIB).queue_depth(8).loan_pool(LIMIT)
}

async fn serve(transport: Transport) -> (Addr, RecvQueue) {
    let listener = tight().listen(transport.free_address()).await.unwrap();
    (listener.local_addr(), listener.into_recv_queue())
}

async fn join(config: Config, addr: &Addr) -> End {
    config.connect(addr).await.unwrap().into()
}

async fn settle() {
    pause();
    for _ in 0..100 {
        sleep(Duration::from_millis(10)).await;
    }
    resume();
}

#[track_caller]
fn assert_growth(before: usize, now: usize, bounds: std::ops::Range<usize>) {
    let grown = now.saturating_sub(before);
    assert!(bounds.contains(&grown), "{grown} bytes are outside {bounds:?}");
}
fn heap_bytes() -> usize {
    // SAFETY: it has no preconditions.
    let info = unsafe { libc::mallinfo2() };
    info.uordblks + info.hblkhd
}

#[test]
fn idle_peers_keep_little_of_the_heap_and_work_again() {
    alone(async {
        let listener = Transport::Shm.listen().await;
        let (addr, mut rx) = (listener.local_addr(), listener.into_recv_queue());
        let mut clients = Vec::new();
        for _ in 0..PEERS {
            clients.push(End::from(Connection::connect(&addr).await.unwrap()));
            rx.peers().unwrap().next_event().await.unwrap();
        }
        pause();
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
            sleep(Duration::from_secs(3)).await;
            assert!(kept_by_each() < 32 * KIB, "{} bytes", kept_by_each());
        }
    });
}

#[test]
fn writers_wait_for_a_client_that_does_not_read() {
    async fn write(tx: SendQueue, way: usize) -> verbstream::Result<()> {
        match way {
            0 => tx.send(&BODY).await,
            1 => tx.send_vectored(&[&b"head"[..], &BODY[4..]].map(IoSlice::new)).await,
            _ => tx.send_loan(tx.loan(MIB).await?).await,
        }
    }
    for (way, pool) in (0..3).flat_map(|way| [(way, 0), (way, LIMIT)]) {
        on_both(|transport| async move {
            let (addr, mut rx) = serve(transport).await;
            let client = join(tight().loan_pool(pool), &addr).await;
            client.tx.send(b"get").await.unwrap();
            let (request, before) = (rx.recv().await.unwrap().unwrap(), heap_bytes());
            (0..32)
                .for_each(|_| drop(tokio::spawn(write(request.reply_to().unwrap().clone(), way))));
            settle().await;
            // One that the client puts together, and two that are on their way.
            assert_growth(before, heap_bytes(), 0..3 * MIB + 2 * SMALL);
        });
    }
}

#[test]
fn waiting_replies_take_the_limit_and_one_batch_and_one_for_each_peer() {
    const CLIENTS: usize = 12;
    const BATCH: usize = 16;
    const LEN: usize = 256 * KIB;
    on_both(|transport| async move {
        let ((addr, mut rx), before) = (serve(transport).await, heap_bytes());
        tokio::spawn(async move {
            while let Ok(Some(batch)) = rx.next_batch(BATCH).await {
                batch.reply_with(|_, reply| reply.extend(&BODY[..LEN])).unwrap();
            }
        });
        let mut clients = Vec::new();
        for _ in 0..CLIENTS {
            let client = join(narrow(), &addr).await;
            client.tx.send_batch(["get"; BATCH]).await.unwrap();
            clients.push(client);
            settle().await;
        }
        // Each client puts one answer together too.
        assert_growth(
            before,
            heap_bytes(),
            LIMIT..LIMIT + BATCH * LEN + CLIENTS * (2 * LEN + SMALL),
        );
        for client in &mut clients {
            for _ in 0..BATCH {
                assert_eq!(client.rx.recv().await.unwrap().unwrap().len(), LEN);
            }
        }
    });
}

#[test]
fn uploads_take_the_limit_and_one_message_whether_served_paused_or_not_accepted() {
    const CLIENTS: usize = 24;
    for state in ["served", "paused", "not accepted"] {
        on_both(|transport| async move {
            let listener = tight().listen(transport.free_address()).await.unwrap();
            let (addr, before) = (listener.local_addr(), heap_bytes());
            let mut queue = if state == "not accepted" {
                Err(listener)
            } else {
                Ok(listener.into_recv_queue())
            };
            for _ in 0..CLIENTS {
                let client = join(narrow(), &addr).await;
                if let (Ok(rx), "paused") = (&queue, state) {
                    let peers = rx.peers().unwrap();
                    peers.next_event().await.unwrap();
                    peers.pause(*peers.ids().last().unwrap());
                }
                tokio::spawn(async move { client.tx.send_batch(std::iter::repeat(&BODY)).await });
            }
            for _ in 0..8 {
                settle().await;
                queue.iter_mut().for_each(|rx| _ = rx.waiting().unwrap());
            }
            assert_growth(before, heap_bytes(), 0..LIMIT + MIB + CLIENTS * 3 * SMALL);
        });
    }
}

#[test]
fn clients_that_send_and_leave_share_one_limit_for_their_pools() {
    const CLIENTS: usize = 24;
    on_both(|transport| async move {
        let ((addr, _rx), before) = (serve(transport).await, status_bytes("VmRSS:"));
        for _ in 0..CLIENTS {
            let client = join(tight(), &addr).await;
            let upload = tokio::spawn(async move { client.tx.send_batch([&BODY; 2]).await });
            settle().await;
            upload.abort();
        }
        settle().await;
        assert_growth(before, status_bytes("VmRSS:"), 0..2 * LIMIT + MIB + CLIENTS * 4 * SMALL);
    });
}

#[test]
fn a_kept_message_holds_no_descriptor_and_no_pool_of_a_peer_that_has_gone() {
    const CLIENTS: usize = 16;
    const LEN: usize = 128 * KIB + 1;
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    on_both(|transport| async move {
        let ((addr, mut rx), mut kept, mut before) = (serve(transport).await, Vec::new(), (0, 0));
        for n in 0..=CLIENTS as u64 {
            let (client, message) = (join(tight(), &addr).await, patterned(n, LEN));
            let receive = async { (rx.recv().await, rx.recv().await) };
            let (sent, received) =
                tokio::join!(client.tx.send_batch([&message[..], &BODY]), receive);
            sent.unwrap();
            kept.push(received.0.unwrap().unwrap());
            drop(received.1);
            client.tx.abort();
            drop(client);
            assert!(rx.try_recv().is_err());
            settle().await;
            if n == 0 {
                before = (descriptors(), status_bytes("VmRSS:"));
            }
        }
        assert_eq!(descriptors(), before.0);
        assert_growth(before.1, status_bytes("VmRSS:"), 0..CLIENTS * 2 * LEN + LIMIT);
        assert!((0..).zip(&kept).all(|(n, message)| **message == *patterned(n, LEN)));
    });
}
