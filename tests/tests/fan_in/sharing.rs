//! One peer's flood or silence costs the others nothing.

use verbstream::{Config, TrySendError};
use verbstream_tests::*;

use crate::server::Server;

conformance!(
    a_flood_does_not_starve_a_quiet_peer,
    a_peer_that_never_reads_holds_up_no_other_reply,
    a_slow_receiver_slows_a_flood_in_bounded_memory,
);

async fn a_flood_does_not_starve_a_quiet_peer(transport: Transport) {
    for prefetch in [0, 1 << 20] {
        let mut server = Server::start(transport, narrow().prefetch(prefetch)).await;
        let ((_, flooder), (quiet_id, quiet)) = (server.join().await, server.join().await);
        let flood =
            tokio::spawn(async move { flooder.tx.send_batch(std::iter::repeat([0; 64])).await });
        while server.rx.stats().messages < 20_000 {
            server.rx.next_batch(64).await.unwrap();
        }
        quiet.tx.send(b"me too").await.unwrap();
        quiet.tx.flush().await.unwrap();
        let mut before_it = 0;
        while server.rx.recv().await.unwrap().unwrap().peer() != Some(quiet_id) {
            before_it += 1;
            // 4,096 between looks, and a window of 2,048 on each side of the look.
            assert!(before_it < 10_000, "the quiet peer is starved");
        }
        flood.abort();
    }
}

async fn a_peer_that_never_reads_holds_up_no_other_reply(transport: Transport) {
    let server = Server::start(transport, narrow()).await;
    let mut stalled = Vec::new();
    for _ in 0..3 {
        let (id, client) = server.join().await;
        let tx = server.peers.sender(id).unwrap();
        let mut flood = Parked::new(tx.send_batch(std::iter::repeat([0; KIB]))).await;
        flood.assert_pending().await;
        drop(flood);
        while !matches!(tx.try_send(&[0; KIB]), Err(TrySendError::Full)) {}
        stalled.push(client);
    }
    let (id, mut client) = server.join().await;
    let tx = server.peers.sender(id).unwrap();
    tokio::join!(tx.send_batch(overfill()), expect_numbers(&mut client.rx, 0..512)).0.unwrap();
}

async fn a_slow_receiver_slows_a_flood_in_bounded_memory(transport: Transport) {
    let mut server = Server::start(transport, Config::new().queue_depth(8)).await;
    let (_, client) = server.join().await;
    let messages = || (0..2048).map(|n| patterned(n, KIB));
    let mut flood = Parked::new(client.tx.send_batch(messages())).await;
    for _ in 0..200 {
        assert!(server.rx.waiting().unwrap() <= 128);
        flood.assert_pending().await;
    }
    tokio::join!(flood.woken(), expect_numbers(&mut server.rx, 0..2048)).0.unwrap();
}
