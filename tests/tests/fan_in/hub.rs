//! What `rdma://` peers share on one device.

use std::time::Duration;

use verbstream::ErrorKind;
use verbstream::remote::{Access, Descriptor, Region};
use verbstream_tests::*;

use crate::server::Server;

#[test]
#[ignore = "needs an RDMA device"]
fn further_peers_lock_no_memory_in_the_server() {
    run(Flavor::CurrentThread, async {
        let server = Server::start(Transport::Rdma, usual()).await;
        let before = locked_bytes();
        let mut children = vec![server.join_child(1).await];
        let with_one = locked_bytes();
        assert!((4 * MIB..6 * MIB).contains(&(with_one - before)), "{before} to {with_one}");
        for _ in 0..5 {
            let (id, child) = server.join_child(1).await;
            let tx = server.peers.sender(id).unwrap().with_own_context().unwrap();
            tx.send(&[0; 10 * KIB]).await.unwrap();
            children.push((id, child));
        }
        assert_eq!(locked_bytes(), with_one);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_newcomer_borrows_what_idle_peers_had() {
    run(Flavor::CurrentThread, async {
        // A pool of 64 packets, of which two peers can take all.
        let config = narrow().link_timeout(Duration::from_secs(3600));
        let mut server = Server::start(Transport::Rdma, config).await;
        let mut clients = Vec::new();
        for _ in 0..3 {
            let (_, client) = server.join().await;
            // So few that no idle tick comes, which would free the slots of the earlier peers too.
            let send = client.tx.send_batch(overfill().take(128));
            tokio::join!(send, expect_numbers(&mut server.rx, 0..128)).0.unwrap();
            clients.push(client);
        }
        // One message fills a packet, and nothing moves to the heap for a receiver that only looks.
        let flood = clients[2].tx.send_batch(std::iter::repeat([0; 2 * KIB]));
        let mut flood = Parked::new(flood).await;
        while server.rx.waiting().unwrap() < 12 {
            flood.assert_pending().await;
        }
    });
}

#[test]
#[ignore = "needs a RoCE device"]
fn memory_exposed_to_one_peer_is_closed_to_another() {
    run(Flavor::CurrentThread, async {
        let mut server = Server::start(Transport::Rdma, usual()).await;
        let ((id, mut owner), (_, other)) = (server.join().await, server.join().await);
        let tx = server.peers.sender(id).unwrap();
        let mut region = Region::new(64).unwrap();
        region.fill(7);
        let exposure = tx.remote_memory().unwrap().expose(region, Access::READ).await.unwrap();
        tx.send(&exposure.descriptor().to_bytes()).await.unwrap();
        let descriptor = Descriptor::from_bytes(&owner.rx.recv().await.unwrap().unwrap()).unwrap();
        let read = async |client: &End| {
            let memory = client.tx.remote_memory().unwrap();
            let pool = memory.pool(1, 64).await.unwrap();
            memory.read(descriptor, 0, pool.acquire().await).await
        };
        assert_eq!(read(&other).await.unwrap_err().kind(), ErrorKind::RemoteAccess);
        assert_eq!(read(&owner).await.unwrap()[..], [7; 64]);
        queue(&owner.tx, 0..1).await;
        expect_numbers(&mut server.rx, 0..1).await;
    });
}

#[test]
#[ignore = "needs an iWARP device"]
fn without_windows_a_queue_exposes_nothing() {
    run(Flavor::CurrentThread, async {
        let server = Server::start(Transport::Rdma, usual()).await;
        let (id, _client) = server.join().await;
        let memory = server.peers.sender(id).unwrap().remote_memory().unwrap();
        let error = memory.expose(Region::new(64).unwrap(), Access::READ).await.unwrap_err();
        assert_error(&error, ErrorKind::Unsupported, &["windows"]);
    });
}
