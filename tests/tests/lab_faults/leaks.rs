//! Objects, descriptors, threads and memory all come back.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::runtime::Runtime;
use verbstream::remote::{Access, Exposure, Region};
use verbstream::{Config, ErrorKind, Result, SendQueue};
use verbstream_tests::*;

use crate::census::Census;
use crate::ends::*;

faults!(
    ends_made_cancelled_and_dropped_leave_nothing: MultiThread [connection, queue, plain, datagrams],
    a_runtime_shut_down_under_open_ends_leaves_nothing: CurrentThread [connection, queue, plain, datagrams],
);

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(4);

/// Drops `future` at its `polls`th wait, unless it is ready by then.
async fn cancel_after<F: Future>(mut polls: usize, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    poll_fn(|cx| {
        polls -= 1;
        match future.as_mut().poll(cx) {
            Poll::Pending if polls > 0 => Poll::Pending,
            Poll::Pending => Poll::Ready(None),
            ready => ready.map(Some),
        }
    })
    .await
}

/// Makes the `n`th near end and drops it, each time in another state. Says if it was cancelled.
async fn visit(kind: Kind, config: &Config, port: u16, n: usize) -> bool {
    let polls = if n.is_multiple_of(3) { 1 + n / 3 % 14 } else { usize::MAX };
    let Some(near) = cancel_after(polls, kind.dial(config, port)).await else { return true };
    let near = near.unwrap();
    // The far end drops its side at once, so any of these may fail.
    match n % 4 {
        0 => {}
        1 => drop(near.tx.send(&numbered(0)).await),
        2 => drop(near.tx.shutdown().await),
        _ if kind.is_ours() => {
            if let Some(Err(error)) = cancel_after(1 + n / 4 % 3, expose(&near.tx)).await {
                assert!(error.is_fatal(), "{error}");
            }
        }
        _ => {}
    }
    false
}

async fn expose(tx: &SendQueue) -> Result<Exposure> {
    tx.remote_memory()?.expose(Region::new(KIB)?, Access::READ).await
}

/// Cancels an exposure at each of its waits, and drops a finished one, while the far end stays.
async fn expose_and_drop(kind: Kind, config: &Config) {
    let flow = kind.open(config).await;
    let mut cancelled = 0;
    while cancel_after(1 + cancelled, expose(&flow.near.tx)).await.transpose().unwrap().is_none() {
        cancelled += 1;
    }
}

/// There are 500 connections over the first three kinds. Soft-iWARP is slower to make them.
async fn ends_made_cancelled_and_dropped_leave_nothing(kind: Kind) {
    let count = if kind.is_ours() && !lab::is_iwarp() { 200 } else { 100 };
    let config = Config::new().queue_depth(2).max_peers(32).handshake_timeout(HANDSHAKE_TIMEOUT);
    let mut server = kind.serve(&config, lab::server_ip(), 0).await;
    let (port, before) = (server.port, Census::baseline());
    let serving = async {
        loop {
            match (&server.listener, &mut server.rx) {
                (Some(listener), _) => drop(listener.accept().await.unwrap()),
                (None, rx) => {
                    let rx = rx.as_mut().unwrap();
                    let events = rx.peers();
                    while events.as_ref().and_then(|peers| peers.try_next_event()).is_some() {}
                    rx.next_batch(64).await.unwrap();
                }
            }
        }
    };
    let visiting = async {
        let visits = stream::iter(0..count).map(|n| visit(kind, &config, port, n));
        let cancelled = visits.buffer_unordered(4).filter(|&was| async move { was }).count().await;
        assert!(cancelled > count / 10, "only {cancelled} were cancelled");
        if kind.is_ours() {
            expose_and_drop(kind, &config).await;
        }
        // The listener misses a cancellation that overtakes its request.
        before.assert_restored(HANDSHAKE_TIMEOUT).await;
    };
    tokio::select! {
        () = serving => {}
        () = visiting => {}
    }
}

async fn a_runtime_shut_down_under_open_ends_leaves_nothing(kind: Kind) {
    let before = Census::baseline();
    let made = tokio::task::spawn_blocking(move || {
        Runtime::new().unwrap().block_on(async {
            let (idle, busy) = (kind.open(&Config::new()).await, kind.open(&Config::new()).await);
            // Soft-iWARP has no windows, which a queue of many peers needs to expose memory.
            let owner = if lab::is_iwarp() { &idle.near } else { &idle.far };
            let exposure =
                if kind.is_ours() { Some(expose(&owner.tx).await.unwrap()) } else { None };
            let tx = busy.near.tx.clone();
            tokio::spawn(async move { flood(&tx, 0).await });
            busy.far.rx.watcher().wait_for(1).await.unwrap();
            (idle, busy, exposure)
        })
    });
    let mut held = made.await.unwrap();
    before.assert_devices_released().await;
    if let Some(listener) = &held.0.listener {
        assert_error(&listener.accept().await.unwrap_err(), ErrorKind::Closed, &["runtime"]);
    }
    // The first end to go may be a lost peer to the other.
    assert!(held.0.near.tx.send(b"late").await.unwrap_err().is_fatal());
    assert!(!matches!(held.0.far.rx.recv().await, Ok(Some(_))));
    drop(held);
    before.assert_restored(Duration::ZERO).await;
}
