//! What is particular to connections with no device.

use std::sync::mpsc;

use tokio::runtime::Builder;
use verbstream::remote::{Access, Region, Span};
use verbstream::{Connection, ErrorKind, Wait};
use verbstream_tests::*;

use crate::support::*;

#[test]
fn a_mapped_region_needs_nothing_of_its_owners_runtime() {
    let owners = Builder::new_current_thread().enable_all().build().unwrap();
    let (addresses, address) = mpsc::channel();
    let (descriptors, descriptor) = mpsc::channel();
    let client = std::thread::spawn(move || {
        run(Flavor::CurrentThread, async move {
            let addr: verbstream::Addr = address.recv().unwrap();
            let client = Side::from(End::from(Connection::connect(addr).await.unwrap()));
            let target = descriptor.recv().unwrap();
            let buffer =
                client.memory.write(target, 8, client.buffer(b"unaided!").await).await.unwrap();
            assert_eq!(
                *client.memory.read(target, 0, buffer).await.unwrap(),
                *patterned(0, 16)[..8].to_vec()
            );
        });
    });
    let (_server, exposure) = owners.block_on(async {
        let listener = Transport::Shm.listen().await;
        addresses.send(listener.local_addr()).unwrap();
        let server = Side::from(End::from(listener.accept().await.unwrap()));
        let exposure = server.expose(16, Access::READ | Access::WRITE).await;
        (server, exposure)
    });
    descriptors.send(exposure.descriptor()).unwrap();
    client.join().unwrap();
    assert_eq!(&contents(&exposure)[8..], b"unaided!");
}

/// The owner fills the region as soon as `revoke` returns, while the peer's transfer would go on for gigabytes.
#[test]
fn a_transfer_under_way_reaches_nothing_after_revoke() {
    let ways = [
        (Transport::Shm, false),
        (Transport::Shm, true),
        (Transport::Tcp, true),
        (Transport::Tls, true),
    ];
    for ((transport, is_served), is_write) in
        ways.into_iter().flat_map(|way| [(way, false), (way, true)])
    {
        run(Flavor::MultiThread, async move {
            let (client, server) = Way { transport, is_served }.pair().await;
            let region = Region::new(MIB).unwrap().into_shared();
            let exposure = server
                .memory
                .expose_shared(&region, 0..MIB, Access::READ | Access::WRITE)
                .await
                .unwrap();
            let (target, pool) = (exposure.descriptor(), client.memory.pool(1, MIB).await.unwrap());
            let mut buffer = pool.acquire().await;
            buffer.fill(1);
            let (memory, (began, has_begun)) =
                (client.memory.clone(), tokio::sync::oneshot::channel());
            let transfer = tokio::spawn(async move {
                let (spans, buffer) =
                    (vec![Span::new(0, 0, MIB); 2000], memory.write(target, 0, buffer).await?);
                began.send(()).unwrap();
                if is_write {
                    memory.write_spans(target, &spans, buffer).await
                } else {
                    memory.read_spans(target, &spans, buffer).await
                }
            });
            has_begun.await.unwrap();
            exposure.revoke().await.unwrap();
            region.write_at(0, &vec![2; MIB]).unwrap();
            assert_error(
                &transfer.await.unwrap().unwrap_err(),
                ErrorKind::RemoteAccess,
                &["revoked"],
            );
            let mut seen = vec![0; MIB];
            region.read_at(0, &mut seen).unwrap();
            assert!(seen == vec![2; MIB] && !pool.acquire().await.contains(&2));
        });
    }
}

#[test]
fn transfers_both_ways_and_large_messages_share_a_socket() {
    let ways = [Transport::Shm, Transport::Tcp, Transport::Tls]
        .map(|transport| (transport, Wait::Adaptive));
    for (transport, wait) in ways.into_iter().chain([(Transport::Tcp, Wait::Busy)]) {
        run(Flavor::MultiThread, async move {
            let (near, far) =
                Way { transport, is_served: true }.pair_with(usual().wait(wait)).await;
            let targets =
                (far.expose(4 * MIB, Access::READ).await, near.expose(4 * MIB, Access::READ).await);
            let work = |Side { mut rx, tx, memory }, target| {
                tokio::spawn(async move {
                    let (spans, message) =
                        (vec![Span::new(0, 0, 4 * MIB); 8], patterned(1, 3 * MIB));
                    let read = memory.read_spans(
                        target,
                        &spans,
                        memory.pool(1, 4 * MIB).await.unwrap().acquire().await,
                    );
                    let receive = async {
                        for _ in 0..8 {
                            assert!(rx.recv().await.unwrap().unwrap() == message);
                        }
                    };
                    let (read, sent, ()) =
                        tokio::join!(read, tx.send_batch([&message; 8]), receive);
                    assert!(*read.unwrap() == *patterned(0, 4 * MIB) && sent.is_ok());
                    (rx, tx)
                })
            };
            let ends = tokio::try_join!(
                work(near, targets.0.descriptor()),
                work(far, targets.1.descriptor())
            );
            ends.unwrap();
        });
    }
}

#[test]
fn the_reason_of_an_abort_passes_a_socket_full_of_answers() {
    for transport in [Transport::Shm, Transport::Tcp] {
        run(Flavor::CurrentThread, async move {
            let (mut client, server) = Way { transport, is_served: true }.pair().await;
            let exposure = server.expose(MIB, Access::READ).await;
            let (spans, buffer) =
                (vec![Span::new(0, 0, MIB); 1000], client.buffer(&vec![0; MIB]).await);
            let read = client.memory.read_spans(exposure.descriptor(), &spans, buffer);
            let abort = async {
                for _ in 0..8 {
                    tokio::task::yield_now().await;
                }
                server.tx.abort_with("the cache is closing");
            };
            assert!(tokio::join!(read, abort).0.is_err());
            assert_eq!(
                client.rx.recv().await.unwrap_err().peer_reason(),
                Some("the cache is closing")
            );
        });
    }
}
