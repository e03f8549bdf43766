//! Operations that the peer's device refuses, and connections that end under an operation.

use std::thread;

use futures::future::join_all;
use tokio::runtime::Builder;
use verbstream::remote::{Access, Descriptor, Exposure, Region};
use verbstream::{Error, ErrorKind};
use verbstream_tests::*;

use crate::support::*;

lab_tests!(
    a_wrong_key_ends_the_connection,
    a_range_out_of_bounds_ends_the_connection,
    each_operation_needs_its_own_right,
    a_dropped_exposure_is_revoked_before_the_next_message,
    a_revoked_region_is_out_of_reach_when_it_comes_back,
    a_descriptor_is_useless_on_another_connection,
    a_refusal_fails_every_operation_behind_it_and_returns_the_buffers,
    a_killed_peer_fails_an_operation_that_waits,
    an_operation_that_gets_no_answer_fails,
    a_close_leaves_regions_and_buffers_readable,
);

/// Checks that `error` has ended both ends, and that the region is as it was.
async fn expect_refused(
    error: Error,
    mention: &str,
    (mut client, mut server): (Side, Side),
    exposure: Exposure,
) {
    assert_error(&error, ErrorKind::RemoteAccess, &[mention]);
    assert!(error.is_fatal());
    let later = [
        client.rx.recv().await.unwrap_err(),
        client.tx.send(b"").await.unwrap_err(),
        client.memory.fetch_add(exposure.descriptor(), 0, 1).await.unwrap_err(),
        client.memory.pool(1, 1).await.unwrap_err(),
        client.memory.expose(Region::new(1).unwrap(), Access::READ).await.unwrap_err(),
    ];
    assert!(later.iter().all(|later| later.to_string() == error.to_string()), "{later:?}");
    assert_error(&server.rx.recv().await.unwrap_err(), ErrorKind::RemoteAccess, &["not exposed"]);
    let region = exposure.revoke().await.unwrap();
    assert_eq!(*region, *patterned(0, region.len()));
}

async fn write(side: &Side, to: Descriptor, offset: u64) -> verbstream::Result<()> {
    side.memory.write(to, offset, side.buffer(b"intruder").await).await.map(drop)
}

async fn a_wrong_key_ends_the_connection() {
    let ends = pair().await;
    let exposure = ends.1.expose(64, Access::WRITE).await;
    let mut bytes = exposure.descriptor().to_bytes();
    bytes[4] ^= 1;
    let error = write(&ends.0, Descriptor::from_bytes(&bytes).unwrap(), 0).await.unwrap_err();
    expect_refused(error, "descriptor", ends, exposure).await;
}

async fn a_range_out_of_bounds_ends_the_connection() {
    // Just past the end, within the same page; and wrapping to just before the start.
    for offset in [57, u64::MAX] {
        let ends = pair().await;
        let exposure = ends.1.expose(64, Access::WRITE).await;
        let error = write(&ends.0, exposure.descriptor(), offset).await.unwrap_err();
        let operation = format!("write of 8 bytes at offset {offset}");
        assert_error(&error, ErrorKind::RemoteAccess, &[&operation]);
        expect_refused(error, "region's 64 bytes", ends, exposure).await;
    }
}

async fn each_operation_needs_its_own_right() {
    for (needed, given) in [
        (Access::READ, Access::WRITE | Access::ATOMIC),
        (Access::WRITE, Access::READ | Access::ATOMIC),
        (Access::ATOMIC, Access::READ | Access::WRITE),
    ] {
        let (client, server) = pair().await;
        let exposure = server.expose(64, given).await;
        let target = exposure.descriptor();
        let outcome = match needed {
            Access::READ => {
                client.memory.read(target, 0, client.buffer(&[0]).await).await.map(drop)
            }
            Access::WRITE => write(&client, target, 0).await,
            _ => client.memory.fetch_add(target, 0, 1).await.map(drop),
        };
        let mention = format!("Access::{needed:?}");
        expect_refused(outcome.unwrap_err(), &mention, (client, server), exposure).await;
    }
}

async fn a_dropped_exposure_is_revoked_before_the_next_message() {
    let (mut client, server) = pair().await;
    let (kept, dropped) =
        (server.expose(64, Access::READ).await, server.expose(64, Access::WRITE).await);
    let (target, buffer) = (dropped.descriptor(), client.buffer(b"late").await);
    write(&client, target, 0).await.unwrap();

    // With the server's send queue full of long reads, the revocation has to wait for a slot.
    let source = client.expose(16 * MIB, Access::READ).await;
    let sink = server.memory.pool(1, 16 * MIB).await.unwrap().acquire().await;
    let mut reading = Box::pin(server.memory.read(source.descriptor(), 0, sink));
    poll_once(&mut reading).await;
    drop(dropped);
    server.tx.send(b"revoked").await.unwrap();
    client.rx.recv().await.unwrap();
    let outcome = client.memory.write(target, 0, buffer).await;
    drop(reading);
    expect_refused(outcome.unwrap_err(), "revoked", (client, server), kept).await;
}

async fn a_revoked_region_is_out_of_reach_when_it_comes_back() {
    let ends = pair().await;
    let first = ends.1.expose(64, Access::WRITE).await;
    let stale = first.descriptor();
    let again = ends.1.memory.expose(first.revoke().await.unwrap(), Access::WRITE).await.unwrap();
    let error = write(&ends.0, stale, 0).await.unwrap_err();
    expect_refused(error, "revoked", ends, again).await;
}

async fn a_descriptor_is_useless_on_another_connection() {
    let ((owner, server), (stranger, _served)) = (pair().await, pair().await);
    let exposure = server.expose(8, Access::WRITE).await;
    let error = write(&stranger, exposure.descriptor(), 0).await.unwrap_err();
    assert_error(&error, ErrorKind::RemoteAccess, &["this peer"]);
    assert_eq!(contents(&exposure), patterned(0, 8));
    write(&owner, exposure.descriptor(), 0).await.unwrap();
}

async fn a_refusal_fails_every_operation_behind_it_and_returns_the_buffers() {
    let (client, server) = pair().await;
    let exposure = server.expose(8, Access::READ).await;
    let pool = client.memory.pool(100, 8).await.unwrap();
    let reads = (0..100).map(|n| {
        let offset = if n == 0 { 8 } else { 0 };
        client.memory.read(exposure.descriptor(), offset, pool.try_acquire().unwrap())
    });
    for outcome in join_all(reads).await {
        assert_error(&outcome.unwrap_err(), ErrorKind::RemoteAccess, &["offset 8"]);
    }
    assert_eq!(join_all((0..100).map(|_| pool.acquire())).await.len(), 100);
}

async fn a_killed_peer_fails_an_operation_that_waits() {
    let listener = Transport::Rdma.listen().await;
    let mut command =
        Peer::command(env!("CARGO_BIN_EXE_peer"), Transport::Rdma, &listener.local_addr());
    let peer = Peer::start(&mut command).await;
    let server = Side::from(End::from(listener.accept().await.unwrap()));
    let (exposure, buffer) = (server.expose(8, Access::READ).await, server.buffer(&[]).await);
    let _permit = server.tx.reserve(8).await.unwrap();
    server.tx.send(b"ahead of the write").await.unwrap();
    let write =
        Parked::new(server.memory.write_with_immediate(exposure.descriptor(), 0, buffer, 1)).await;
    peer.kill().await;
    assert_eq!(write.woken().await.unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!(*exposure.revoke().await.unwrap(), *patterned(0, 8));
}

async fn an_operation_that_gets_no_answer_fails() {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = runtime.spawn(Transport::Rdma.listen()).await.unwrap();
    let client = Transport::Rdma.client(narrow()).connect(listener.local_addr()).await.unwrap();
    let client = Side::from(End::from(client));
    let server = Side::from(End::from(listener.accept().await.unwrap()));
    let (exposure, buffer) = (server.expose(8, Access::READ).await, client.buffer(&[0]).await);
    // This blocks, so on one thread the read is posted before the disconnect is noticed.
    thread::spawn(move || drop(runtime)).join().unwrap();
    let error = client.memory.read(exposure.descriptor(), 0, buffer).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
}

async fn a_close_leaves_regions_and_buffers_readable() {
    let (client, server) = pair().await;
    let (exposure, buffer) = (server.expose(8, Access::READ).await, client.buffer(b"kept").await);
    drop((client, server.tx, server.memory));
    let mut rx = server.rx;
    expect_end(&mut rx).await;
    assert_eq!((contents(&exposure), &buffer[..]), (patterned(0, 8), &b"kept"[..]));
    assert_eq!(*exposure.revoke().await.unwrap(), *patterned(0, 8));
}
