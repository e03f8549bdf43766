//! Operations that the peer's device refuses, and connections that end under an operation.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use futures::future::join_all;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use verbstream::remote::{Access, Descriptor, Exposure, Region};
use verbstream::{Error, ErrorKind};
use verbstream_tests::*;

use crate::support::*;

every_way!(
    a_wrong_key_ends_the_connection,
    a_descriptor_that_overstates_its_range_ends_the_connection,
    a_descriptor_that_overstates_its_rights_ends_the_connection,
    a_dropped_exposure_is_revoked_before_the_next_message,
    a_revoked_region_is_out_of_reach_when_it_comes_back,
    a_descriptor_is_useless_on_another_connection,
    a_refusal_fails_every_operation_behind_it_and_returns_the_buffers,
    an_operation_that_gets_no_answer_fails,
    a_close_leaves_regions_and_buffers_readable,
);
lab_tests!(a_stalled_peer_delays_neither_a_write_nor_a_revocation,);
lab_tests!(
    iwarp:
    a_peer_that_leaves_during_a_transfer_is_lost,
);
lab_tests!(
    roce:
    a_killed_peer_fails_an_operation_that_waits,
);

/// Checks that `error` has ended both ends, and that the region is as it was.
async fn expect_refused(
    way: Way,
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
    let owners = server.rx.recv().await.unwrap_err();
    assert!(owners.is_fatal());
    // An iWARP device may tell the owner only of a disconnect.
    if !way.is_iwarp() {
        assert_error(&owners, ErrorKind::RemoteAccess, &["not exposed"]);
    }
    let region = exposure.revoke().await.unwrap();
    assert_eq!(*region, *patterned(0, region.len()));
}

async fn write(side: &Side, to: Descriptor, offset: u64) -> verbstream::Result<()> {
    side.memory.write(to, offset, side.buffer(b"intruder").await).await.map(drop)
}

/// The exposure's descriptor, with its encoding changed.
fn altered(exposure: &Exposure, change: impl FnOnce(&mut [u8])) -> Descriptor {
    let mut bytes = exposure.descriptor().to_bytes();
    change(&mut bytes);
    Descriptor::from_bytes(&bytes).unwrap()
}

fn with_wrong_key(exposure: &Exposure) -> Descriptor {
    altered(exposure, |bytes| bytes[4] ^= 1)
}

async fn a_wrong_key_ends_the_connection(way: Way) {
    let ends = way.pair().await;
    let exposure = ends.1.expose(64, Access::WRITE).await;
    let error = write(&ends.0, with_wrong_key(&exposure), 0).await.unwrap_err();
    expect_refused(way, error, "descriptor", ends, exposure).await;
}

async fn a_descriptor_that_overstates_its_range_ends_the_connection(way: Way) {
    let ends = way.pair().await;
    let exposure = ends.1.expose(64, Access::WRITE).await;
    // Just past the end, within the same page.
    let error = write(&ends.0, altered(&exposure, |bytes| bytes[16] += 1), 57).await.unwrap_err();
    expect_refused(way, error, "write of 8 bytes at offset 57", ends, exposure).await;
}

async fn a_descriptor_that_overstates_its_rights_ends_the_connection(way: Way) {
    let mut cases = vec![(Access::READ, Access::WRITE), (Access::WRITE, Access::READ)];
    if !way.is_iwarp() {
        cases.iter_mut().for_each(|(_, given)| *given = *given | Access::ATOMIC);
        cases.push((Access::ATOMIC, Access::READ | Access::WRITE));
    }
    for (needed, given) in cases {
        let (client, server) = way.pair().await;
        let exposure = server.expose(64, given).await;
        let target = altered(&exposure, |bytes| bytes[1] = u8::MAX);
        let outcome = match needed {
            Access::READ => {
                client.memory.read(target, 0, client.buffer(&[0]).await).await.map(drop)
            }
            Access::WRITE => write(&client, target, 0).await,
            _ => client.memory.fetch_add(target, 0, 1).await.map(drop),
        };
        expect_refused(way, outcome.unwrap_err(), "descriptor", (client, server), exposure).await;
    }
}

async fn a_dropped_exposure_is_revoked_before_the_next_message(way: Way) {
    let (mut client, server) = way.pair().await;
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
    expect_refused(way, outcome.unwrap_err(), "revoked", (client, server), kept).await;
}

async fn a_revoked_region_is_out_of_reach_when_it_comes_back(way: Way) {
    let ends = way.pair().await;
    let first = ends.1.expose(64, Access::WRITE).await;
    let stale = first.descriptor();
    let again = ends.1.memory.expose(first.revoke().await.unwrap(), Access::WRITE).await.unwrap();
    let error = write(&ends.0, stale, 0).await.unwrap_err();
    expect_refused(way, error, "revoked", ends, again).await;
}

async fn a_descriptor_is_useless_on_another_connection(way: Way) {
    let ((owner, server), (stranger, _served)) = (way.pair().await, way.pair().await);
    let exposure = server.expose(8, Access::WRITE).await;
    let error = write(&stranger, exposure.descriptor(), 0).await.unwrap_err();
    assert_error(&error, ErrorKind::RemoteAccess, &["this peer"]);
    assert_eq!(contents(&exposure), patterned(0, 8));
    write(&owner, exposure.descriptor(), 0).await.unwrap();
}

async fn a_refusal_fails_every_operation_behind_it_and_returns_the_buffers(way: Way) {
    let (client, server) = way.pair().await;
    let exposure = server.expose(16, Access::WRITE).await;
    let pool = client.memory.pool(100, 8).await.unwrap();
    let writes = (0..100).map(|n| {
        let (to, offset) =
            if n == 0 { (with_wrong_key(&exposure), 8) } else { (exposure.descriptor(), 0) };
        client.memory.write(to, offset, pool.try_acquire().unwrap())
    });
    for outcome in join_all(writes).await {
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
    let (exposure, buffer) = (server.expose(8, Access::WRITE).await, server.buffer(&[]).await);
    let _permit = server.tx.reserve(8).await.unwrap();
    server.tx.send(b"ahead of the write").await.unwrap();
    let write =
        Parked::new(server.memory.write_with_immediate(exposure.descriptor(), 0, buffer, 1)).await;
    peer.kill().await;
    assert_eq!(write.woken().await.unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!(*exposure.revoke().await.unwrap(), *patterned(0, 8));
}

/// A client, and a server that is gone at once when its runtime is dropped.
async fn pair_apart(way: Way) -> (Side, Side, Runtime) {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = runtime.spawn(way.transport.listen()).await.unwrap();
    let client =
        way.transport.client(way.config(narrow())).connect(listener.local_addr()).await.unwrap();
    let client = Side::from(End::from(client));
    let server = Side::from(End::from(listener.accept().await.unwrap()));
    (client, server, runtime)
}

async fn an_operation_that_gets_no_answer_fails(way: Way) {
    let (client, server, runtime) = pair_apart(way).await;
    let (exposure, buffer) = (server.expose(8, Access::READ).await, client.buffer(&[0]).await);
    // This blocks, so on one thread the read is posted before the disconnect is noticed.
    thread::spawn(move || drop(runtime)).join().unwrap();
    let error = client.memory.read(exposure.descriptor(), 0, buffer).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
}

async fn a_stalled_peer_delays_neither_a_write_nor_a_revocation() {
    let (mut client, server, runtime) = pair_apart(Way::RDMA).await;
    let (theirs, ours) =
        (server.expose(8, Access::WRITE).await, client.expose(8, Access::READ).await);
    queue(&server.tx, 0..1).await;
    expect_numbers(&mut client.rx, 0..1).await;
    let (resume, resumed) = mpsc::channel::<()>();
    let (stalled, has_stalled) = oneshot::channel();
    runtime.spawn(async move { (stalled.send(()), resumed.recv()) });
    has_stalled.await.unwrap();
    write(&client, theirs.descriptor(), 0).await.unwrap();
    ours.revoke().await.unwrap();
    drop(resume);
    runtime.shutdown_background();
}

async fn a_peer_that_leaves_during_a_transfer_is_lost() {
    let (client, server, runtime) = pair_apart(Way::RDMA).await;
    let exposure = server.expose(4 * MIB, Access::WRITE).await;
    let buffer = client.buffer(&vec![1; 4 * MIB]).await;
    let _link = Netem::on("lab0", "rate 10mbit");
    let leave = async {
        let mut word = [0; 8];
        while word != [1; 8] {
            tokio::time::sleep(Duration::from_millis(10)).await;
            exposure.read_at(MIB, &mut word).unwrap();
        }
        runtime.shutdown_background();
    };
    let (written, ()) = tokio::join!(client.memory.write(exposure.descriptor(), 0, buffer), leave);
    assert_error(&written.unwrap_err(), ErrorKind::PeerLost, &[]);
}

async fn a_close_leaves_regions_and_buffers_readable(way: Way) {
    let (client, server) = way.pair().await;
    let (exposure, buffer) = (server.expose(8, Access::READ).await, client.buffer(b"kept").await);
    client.tx.finish();
    drop((client, server.tx, server.memory));
    let mut rx = server.rx;
    expect_end(&mut rx).await;
    assert_eq!((contents(&exposure), &buffer[..]), (patterned(0, 8), &b"kept"[..]));
    assert_eq!(*exposure.revoke().await.unwrap(), *patterned(0, 8));
}
