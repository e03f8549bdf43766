//! `rdma link delete`, which returns only once this process holds nothing of the device.

use std::net::Ipv4Addr;
use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use tokio::runtime::Runtime;
use verbstream::remote::{Access, Region};
use verbstream::{Config, Error, ErrorKind};
use verbstream_tests::*;

use crate::ends::*;
use crate::isolation::{configure, undo_with};

faults!(
    every_waiter_fails_and_held_handles_do_not_delay_it: MultiThread [connection, queue, plain, datagrams],
    busy_ends_fail_after_whole_messages_in_order: CurrentThread [connection, queue],
    a_wildcard_listener_lives_on: CurrentThread [connection, queue, plain],
    a_wildcard_listener_whose_peers_have_left_does_not_delay_it: CurrentThread [connection],
    handles_whose_runtime_is_gone_do_not_delay_it: CurrentThread [connection, queue],
);
// siw's library cannot make this many small queues on one device; see `docs/internals/lab.md`.
faults!(roce; a_listener_with_a_full_backlog_does_not_delay_it: MultiThread [connection]);
// On iWARP a flood ends a plain connection by itself.
faults!(roce; busy_plain_ends_fail_in_the_same_way: CurrentThread [plain]);

fn restore() -> String {
    let (device, driver) = (lab::server_device(), lab::driver());
    format!(
        "[ -e /sys/class/infiniband/{device} ] || rdma link add {device} type {driver} netdev lab1"
    )
}

async fn remove() {
    undo_with(&restore());
    let script = format!("rdma link delete {}", lab::server_device());
    within(Duration::from_secs(4), "the removal", configure(&script)).await;
}

/// Has `strike` break the far device under every kind of waiter, while every kind of handle is held.
/// Gives the flow with its far end failed.
pub(crate) async fn strike_waiters(kind: Kind, strike: impl Future<Output = ()>) -> Flow {
    let (mut unread, mut flow) = (kind.open(&narrow()).await, kind.open(&narrow()).await);
    queue(&unread.near.tx, 0..3).await;
    assert_eq!(unread.far.rx.wait_for(3).await.unwrap(), 3);
    let kept = unread.far.rx.recv().await.unwrap().unwrap();

    let End { rx, tx } = &mut flow.far;
    // iWARP has no immediate data, and no windows for a queue to expose memory through.
    let can_expose = kind == Kind::Connection || kind == Kind::Queue && !lab::is_iwarp();
    let memory = can_expose.then(|| tx.remote_memory().unwrap());
    let remote = OptionFuture::from(memory.as_ref().map(async |memory| {
        let exposure = memory.expose(Region::new(8).unwrap(), Access::WRITE).await.unwrap();
        (memory, exposure, memory.pool(1, 8).await.unwrap())
    }))
    .await;
    // Everything behind it waits.
    let permit = tx.reserve(8).await.unwrap();
    let sending = Parked::new(flood(tx, 0)).await;
    let flushing = Parked::new(tx.flush()).await;
    let immediate = remote.as_ref().filter(|_| !lab::is_iwarp());
    let writing = OptionFuture::from(immediate.map(async |(memory, exposure, pool)| {
        let buffer = pool.acquire().await;
        Parked::new(memory.write_with_immediate(exposure.descriptor(), 0, buffer, 1)).await
    }))
    .await;
    let receiving = Parked::new(outcome(rx, 0)).await;

    strike.await;
    soon("waking", async {
        assert_device_failed(&sending.woken().await);
        assert_device_failed(&flushing.woken().await.unwrap_err());
        assert_device_failed(&receiving.woken().await.1.expect("a fault"));
        if let Some(writing) = writing {
            assert_device_failed(&writing.woken().await.unwrap_err());
        }
        let (count, error) = outcome(&mut unread.far.rx, 1).await;
        assert_eq!((number(&kept), count), (0, 3));
        assert_device_failed(&error.expect("a fault"));
        if let Some((_, exposure, pool)) = remote {
            assert_eq!(*exposure.revoke().await.unwrap(), [0; 8]);
            pool.acquire().await;
        }
    })
    .await;
    drop(permit);
    flow
}

#[track_caller]
fn assert_device_failed(error: &Error) {
    // iWARP closes every connection as it tells of the removal, so either may be seen first.
    if !lab::is_iwarp() || error.kind() != ErrorKind::PeerLost {
        assert_error(error, ErrorKind::Device, &["removed"]);
    }
    assert!(error.is_fatal());
}

async fn every_waiter_fails_and_held_handles_do_not_delay_it(kind: Kind) {
    let mut unused = kind.serve(&narrow(), lab::server_ip(), 0).await;
    let waiting = Parked::new(async {
        match &unused.listener {
            Some(listener) => listener.accept().await.unwrap_err(),
            None => unused.rx.as_mut().unwrap().recv().await.unwrap_err(),
        }
    })
    .await;
    let mut flow = strike_waiters(kind, remove()).await;
    soon("the listeners", async {
        assert_device_failed(&waiting.woken().await);
        assert_device_failed(&flow.far.rx.recv().await.unwrap_err());
        if let Some(listener) = &flow.listener {
            assert_device_failed(&listener.accept().await.unwrap_err());
        }
    })
    .await;
    configure(&restore()).await;
    kind.serve(&narrow(), lab::server_ip(), 0).await.assert_serves().await;
}

async fn busy_ends_fail_after_whole_messages_in_order(kind: Kind) {
    let limit = Duration::from_secs(3);
    let Flow { near, mut far, .. } = kind.open(&narrow().link_timeout(limit)).await;
    let sending = tokio::spawn(async move { flood(&near.tx, 0).await });
    expect_numbers(&mut far.rx, 0..100).await;
    let ((_, error), ()) = tokio::join!(outcome(&mut far.rx, 100), remove());
    // The kernel fails the queue pair as it tells of the removal, so either may be seen first.
    let error = error.expect("a fault");
    assert!(matches!(error.kind(), ErrorKind::Device | ErrorKind::PeerLost), "{error}");
    assert!(within(limit, "the peer", sending).await.unwrap().is_fatal());
}

async fn busy_plain_ends_fail_in_the_same_way(kind: Kind) {
    busy_ends_fail_after_whole_messages_in_order(kind).await;
}

async fn a_wildcard_listener_lives_on(kind: Kind) {
    let mut server = kind.serve(&narrow(), Ipv4Addr::UNSPECIFIED, 0).await;
    let _held = server.join().await;
    remove().await;
    assert_device_failed(&soon("the peer", outcome(server.rx(), 0)).await.1.expect("a fault"));
    configure(&restore()).await;
    server.assert_serves().await;
}

async fn a_wildcard_listener_whose_peers_have_left_does_not_delay_it(kind: Kind) {
    let mut server = kind.serve(&narrow(), Ipv4Addr::UNSPECIFIED, 0).await;
    server.assert_serves().await;
    server.rx = None;
    soon("closing", unlocked()).await;
    remove().await;
    configure(&restore()).await;
    server.assert_serves().await;
}

async fn a_listener_with_a_full_backlog_does_not_delay_it(kind: Kind) {
    const BACKLOG: usize = 128;
    let config = Config::new().queue_depth(1).handshake_timeout(Duration::from_secs(30));
    let server = kind.serve(&config, lab::server_ip(), 0).await;
    let listener = server.listener.unwrap();
    let dial = || kind.dial(&config, server.port);
    let mut near = Vec::new();
    for _ in 0..BACKLOG / 8 {
        near.extend(join_all((0..8).map(|_| dial())).await.into_iter().map(Result::unwrap));
    }
    // A further peer waits for a place, which only the passing of time can show.
    let (mut next, mut last) = (Box::pin(dial()), Box::pin(dial()));
    assert!(tokio::time::timeout(Duration::from_secs(1), &mut next).await.is_err());
    let _taken = listener.accept().await.unwrap();
    near.push(soon("the next peer", next).await.unwrap());
    assert!(tokio::time::timeout(Duration::from_secs(1), &mut last).await.is_err());

    remove().await;
    for _ in 0..BACKLOG {
        let mut far = End::from(listener.accept().await.unwrap());
        assert_device_failed(&far.rx.recv().await.unwrap_err());
    }
    assert_device_failed(&soon("the listener", listener.accept()).await.unwrap_err());
}

async fn handles_whose_runtime_is_gone_do_not_delay_it(kind: Kind) {
    let made = tokio::task::spawn_blocking(move || {
        Runtime::new().unwrap().block_on(async { kind.open(&narrow()).await })
    });
    let _held = made.await.unwrap();
    let mut running = kind.open(&narrow()).await;
    remove().await;
    assert_device_failed(&outcome(&mut running.far.rx, 0).await.1.expect("a fault"));
}
