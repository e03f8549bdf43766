//! One region, and many peers.

use bytes::Bytes;
use futures::future::join_all;
use verbstream::remote::{Access, Descriptor, Region, SharedExposure, SharedRegion};
use verbstream::{ErrorKind, Peers, RecvQueue};
use verbstream_tests::*;

use crate::support::*;

every_way!(a_programs_own_bytes_are_read_and_never_written);
every_way!(roce: each_peer_of_a_queue_reaches_only_its_own_range, peers_count_together_until_one_is_revoked);

/// A fan-in queue, and clients of which each has the descriptor of a range of `region`.
async fn serve(
    way: Way,
    region: &SharedRegion,
    ranges: &[std::ops::Range<usize>],
    access: Access,
) -> ((RecvQueue, Peers), Vec<(Side, SharedExposure)>) {
    let listener = way.transport.listen().await;
    let (addr, mut rx) = (listener.local_addr(), listener.into_recv_queue());
    let (peers, mut clients) = (rx.peers().unwrap(), Vec::new());
    for range in ranges {
        let client = Side::from(End::from(
            way.transport.client(way.config(narrow())).connect(&addr).await.unwrap(),
        ));
        client.tx.send(b"").await.unwrap();
        let memory = peers
            .sender(rx.recv().await.unwrap().unwrap().peer().unwrap())
            .unwrap()
            .remote_memory()
            .unwrap();
        clients.push((client, memory.expose_shared(region, range.clone(), access).await.unwrap()));
    }
    ((rx, peers), clients)
}

async fn each_peer_of_a_queue_reaches_only_its_own_range(way: Way) {
    let (region, bytes) = (Region::new(20_000).unwrap().into_shared(), patterned(0, 20_000));
    region.write_at(0, &bytes).unwrap();
    let ranges = [5..100, 100..9000, 9000..20_000];
    let (_queue, clients) = serve(way, &region, &ranges, Access::READ | Access::WRITE).await;
    for ((client, exposure), range) in clients.iter().zip(ranges) {
        let read = client.memory.read(
            exposure.descriptor(),
            0,
            client.buffer(&vec![0; range.len()]).await,
        );
        assert!(*read.await.unwrap() == bytes[range]);
    }
    let mut longer = clients[0].1.descriptor().to_bytes();
    longer[16] += 1;
    for (client, target, offset) in
        [(0, Descriptor::from_bytes(&longer).unwrap(), 95), (1, clients[2].1.descriptor(), 0)]
    {
        let (client, _) = &clients[client];
        let error = client
            .memory
            .write(target, offset, client.buffer(&[!bytes[100]]).await)
            .await
            .unwrap_err();
        assert_error(&error, ErrorKind::RemoteAccess, &["refused"]);
    }
    let (client, exposure) = &clients[2];
    client.memory.write(exposure.descriptor(), 10_997, client.buffer(b"end").await).await.unwrap();
    let mut seen = vec![0; 20_000];
    region.read_at(0, &mut seen).unwrap();
    assert!(seen == [&bytes[..19_997], b"end"].concat());
}

async fn peers_count_together_until_one_is_revoked(way: Way) {
    let region = Region::new(8).unwrap().into_shared();
    let (_queue, mut clients) = serve(way, &region, &[0..8, 0..8, 0..8], Access::ATOMIC).await;
    let adds = clients
        .iter()
        .cycle()
        .take(150)
        .map(|(client, exposure)| client.memory.fetch_add(exposure.descriptor(), 0, 1));
    let mut seen = Vec::from_iter(join_all(adds).await.into_iter().map(Result::unwrap));
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..150));
    let (revoked, exposure) = clients.remove(0);
    let stale = exposure.descriptor();
    exposure.revoke().await.unwrap();
    assert_error(
        &revoked.memory.fetch_add(stale, 0, 1).await.unwrap_err(),
        ErrorKind::RemoteAccess,
        &["revoked"],
    );
    drop(region);
    assert_eq!(clients[0].0.memory.fetch_add(clients[0].1.descriptor(), 0, 1).await.unwrap(), 150);
}

async fn a_programs_own_bytes_are_read_and_never_written(way: Way) {
    let (client, server) = way.pair().await;
    let region = SharedRegion::from_bytes(Bytes::from_static(b"read-only pages")).unwrap();
    let backwards = std::ops::Range { start: 3, end: 2 };
    for error in [
        region.write_at(0, b"x").unwrap_err(),
        SharedRegion::from_bytes(Bytes::new()).unwrap_err(),
        server.memory.expose_shared(&region, 0..4, Access::READ | Access::WRITE).await.unwrap_err(),
        server.memory.expose_shared(&region, 0..16, Access::READ).await.unwrap_err(),
        server.memory.expose_shared(&region, backwards, Access::READ).await.unwrap_err(),
    ] {
        assert_error(&error, ErrorKind::InvalidInput, &[]);
    }
    let exposure = server.memory.expose_shared(&region, 5..15, Access::READ).await.unwrap();
    let buffer =
        client.memory.read(exposure.descriptor(), 5, client.buffer(&[0; 5]).await).await.unwrap();
    assert_eq!(&buffer[..], b"pages");
    let mut forged = exposure.descriptor().to_bytes();
    forged[1] = u8::MAX;
    let error =
        client.memory.write(Descriptor::from_bytes(&forged).unwrap(), 0, buffer).await.unwrap_err();
    assert_error(&error, ErrorKind::RemoteAccess, &["refused"]);
}
