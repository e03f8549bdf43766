//! One peer's flood or silence costs the others nothing.

use std::collections::HashMap;

use verbstream::{PeerId, TrySendError};
use verbstream_tests::*;

use crate::server::Server;

conformance!(
    busy_peers_get_equal_shares,
    a_quiet_peer_waits_for_one_turn_of_each_busy_one,
    a_quiet_peer_does_not_wait_for_the_whole_of_a_long_batch,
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
    let mut server = Server::start(transport, usual().queue_depth(8)).await;
    let (_, client) = server.join().await;
    let messages = || (0..2048).map(|n| patterned(n, KIB));
    let mut flood = Parked::new(client.tx.send_batch(messages())).await;
    for _ in 0..200 {
        assert!(server.rx.waiting().unwrap() <= 128);
        flood.assert_pending().await;
    }
    tokio::join!(flood.woken(), expect_numbers(&mut server.rx, 0..2048)).0.unwrap();
}

/// Peers whose messages are all in the queue's hands, and differ in how they were packed.
async fn busy_peers(server: &mut Server, count: usize, each: usize) -> Vec<(PeerId, End)> {
    let mut peers = Vec::new();
    for index in 0..count {
        let (id, client) = server.join().await;
        let len = |n: usize| [8, 0, 1 + n % 20, 40][index % 4];
        let send = client.tx.send_batch((0..each).map(|n| vec![1; len(n)]));
        tokio::join!(send, server.rx.wait_for((index + 1) * each)).0.unwrap();
        peers.push((id, client));
    }
    peers
}

async fn busy_peers_get_equal_shares(transport: Transport) {
    let mut server = Server::start(transport, usual()).await;
    let _peers = busy_peers(&mut server, 4, 4000).await;
    let mut shares = HashMap::<_, usize>::new();
    for _ in 0..80 {
        for message in &server.rx.next_batch(100).await.unwrap().unwrap() {
            *shares.entry(message.peer()).or_default() += 1;
        }
    }
    assert!(shares.values().all(|share| (1900..=2100).contains(share)), "{shares:?}");
}

async fn a_quiet_peer_waits_for_one_turn_of_each_busy_one(transport: Transport) {
    let mut server = Server::start(transport, usual()).await;
    let (id, quiet) = server.join().await;
    let _peers = busy_peers(&mut server, 4, 4000).await;
    server.rx.next_batch(64).await.unwrap();
    queue(&quiet.tx, 0..1).await;
    let mut ahead = 0;
    while server.rx.recv().await.unwrap().unwrap().peer() != Some(id) {
        ahead += 1;
    }
    assert!(ahead <= 4096 + 4 * 128, "{ahead} messages came first");
}

async fn a_quiet_peer_does_not_wait_for_the_whole_of_a_long_batch(transport: Transport) {
    let mut server = Server::start(transport, usual()).await;
    let _peers = busy_peers(&mut server, 4, 4000).await;
    let (id, quiet) = server.join().await;
    server.rx.waiting().unwrap();
    queue(&quiet.tx, 0..1).await;
    let batch = server.rx.next_batch(16_000).await.unwrap().unwrap();
    let ahead = batch.iter().take_while(|message| message.peer() != Some(id)).count();
    assert!(ahead <= 4096 + 4 * 128, "{ahead} messages came first");
}

#[test]
fn shares_are_equal_when_little_is_fetched_ahead() {
    run(Flavor::CurrentThread, async {
        for prefetch in [0, 200] {
            let mut server = Server::start(Transport::Shm, narrow().prefetch(prefetch)).await;
            let ((_, packing), (id, single)) = (server.join().await, server.join().await);
            queue(&packing.tx, 0..2000).await;
            for n in 0..2000 {
                single.tx.send(&numbered(n)).await.unwrap();
            }
            let batch = server.rx.next_batch(2000).await.unwrap().unwrap();
            let share = batch.iter().filter(|message| message.peer() == Some(id)).count();
            assert!((900..=1100).contains(&share), "{share} of {}", batch.len());
        }
    });
}
