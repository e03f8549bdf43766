//! The rules of a link, with both ends on one thread and the clock paused.

use std::pin::pin;
use std::time::Duration;

use futures::{join, poll};
use tokio::task::yield_now;
use tokio::time::{Instant, advance, sleep, timeout};

use super::Proof;
use super::fake::{CHAINS_IN_FLIGHT, Network, Step};
use super::standby::{GRACE, SHARED_TURNS};
use crate::{Config, Connection, Error, ErrorKind, Wait};

const PROOFS: [Proof; 3] = [Proof::Completion, Proof::Beacon, Proof::Echo];
/// Below the first keepalive, which could cover for a lost wake-up.
const SOON: Duration = Duration::from_secs(1);

fn config(depth: usize) -> Config {
    Config::new().wait(Wait::Sleep).queue_depth(depth)
}

fn message(index: usize) -> Vec<u8> {
    vec![index as u8; [0, 1, 64, 1000, 16_384, 40_000, 7][index % 7]]
}

async fn exchange(connection: Connection, count: usize) {
    let (mut rx, tx) = connection.into_split();
    let sending = async {
        let other = tx.with_own_context().unwrap();
        other.send(b"apart").await.unwrap();
        other.flush().await.unwrap();
        for index in 0..count {
            tx.send(&message(index)).await.unwrap();
        }
        tx.shutdown().await.unwrap();
    };
    let receiving = async {
        assert_eq!(rx.recv().await.unwrap().unwrap(), b"apart");
        for index in 0..count {
            assert!(rx.recv().await.unwrap().unwrap() == message(index)[..], "message {index}");
        }
        assert!(rx.recv().await.unwrap().is_none());
    };
    join!(sending, receiving);
}

#[tokio::test(start_paused = true)]
async fn messages_arrive_in_order_whatever_the_order_of_completions() {
    for (seed, proof) in PROOFS.into_iter().cycle().take(48).enumerate() {
        let (network, [client, server]) =
            Network::connect(proof, &config([1, 2, 16][seed / 3 % 3]));
        network.run(seed as u64);
        let both = async { join!(exchange(client, 100), exchange(server, 100)) };
        timeout(SOON, both).await.unwrap_or_else(|_| panic!("seed {seed} hangs with {proof:?}"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_few_messages_leave_at_once_and_those_behind_them_share_a_post() {
    let (network, [mut client, mut server]) = Network::connect(Proof::Completion, &config(8));
    network.settle();
    let before = network.devices()[0].posts;
    for sent in 1..=50 {
        client.split().1.try_send(b"x").unwrap();
        assert_eq!(network.devices()[0].posts, before + sent.min(CHAINS_IN_FLIGHT));
    }
    network.run(0);
    assert_eq!(timeout(SOON, server.split().0.wait_for(50)).await.unwrap().unwrap(), 50);
    assert_eq!(network.devices()[0].posts, before + CHAINS_IN_FLIGHT + 1);
}

/// Sends the numbers below `count`, or answers each, with a burst now and then.
async fn converse(connection: Connection, asks: bool, count: usize) {
    let (mut rx, tx) = connection.into_split();
    for round in 0..count {
        let burst = (0..if round % 23 == 0 { 3 } else { 1 }).map(|n| vec![n; round % 1100]);
        for is_sending in [asks, !asks] {
            for message in burst.clone() {
                if is_sending {
                    tx.send(&message).await.unwrap();
                } else {
                    assert!(rx.next_batch(1).await.unwrap().unwrap().get(0).unwrap() == message);
                }
            }
        }
    }
    tx.shutdown().await.unwrap();
    assert!(rx.next_batch(1).await.unwrap().is_none());
}

#[tokio::test(start_paused = true)]
async fn requests_and_replies_keep_their_order_and_their_credit() {
    for (seed, proof) in PROOFS.into_iter().cycle().take(12).enumerate() {
        let (network, [client, server]) =
            Network::connect(proof, &config([1, 2, 16][seed / 3 % 3]));
        network.run(seed as u64);
        let both = async { join!(converse(client, true, 1200), converse(server, false, 1200)) };
        timeout(SOON, both).await.unwrap_or_else(|_| panic!("seed {seed} hangs with {proof:?}"));
    }
}

#[tokio::test(start_paused = true)]
async fn lone_messages_that_have_arrived_take_the_short_way() {
    for (seed, proof) in PROOFS.into_iter().cycle().take(12).enumerate() {
        let (network, mut ends) = Network::connect(proof, &config([8, 16, 64][seed / 3 % 3]));
        for round in 0..2000 {
            let ([from, to], message) = (&mut ends, vec![round as u8; round % 200]);
            from.split().1.try_send(&message).unwrap();
            network.settle();
            let batch = timeout(SOON, to.split().0.next_batch(1)).await.unwrap();
            assert!(batch.unwrap().unwrap().get(0).unwrap() == message, "round {round}");
            network.settle();
            ends.swap(0, 1);
        }
        let short = network.devices()[0].lone_packets;
        assert!(short > 500, "{short} of 1,000 with {proof:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_flush_waits_for_arrival_and_not_only_for_completion() {
    for proof in PROOFS {
        let (network, [mut client, mut server]) = Network::connect(proof, &config(8));
        network.run(0);
        network.devices()[0].held = Some(Step::Deliver);
        let tx = client.split().1;
        tx.send(b"x").await.unwrap();
        let mut flush = pin!(tx.flush());
        assert!(timeout(SOON / 2, &mut flush).await.is_err(), "{proof:?}");
        network.devices()[0].held = None;
        timeout(SOON / 2, flush).await.unwrap().unwrap();
        assert_eq!(server.split().0.waiting().unwrap(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_receiver_that_does_not_read_stops_its_sender_within_the_window() {
    let (network, [mut client, _server]) = Network::connect(Proof::Completion, &config(4));
    network.run(0);
    let mut sent = 0;
    while timeout(SOON, client.split().1.send(&[0; 16_384])).await.is_ok() {
        sent += 1;
        assert!(sent <= 4 + crate::config::SEND_WINDOW / 16_384);
    }
    assert!(sent > 4);
}

#[tokio::test(start_paused = true)]
async fn what_arrived_before_a_fault_comes_before_it() {
    let (network, [mut client, mut server]) = Network::connect(Proof::Completion, &config(8));
    client.split().1.send(b"first").await.unwrap();
    network.settle();
    network.devices()[1].fail(Error::peer_lost("the test says so"));
    let (rx, tx) = server.split();
    assert_eq!(timeout(SOON, tx.closed()).await.unwrap().kind(), ErrorKind::PeerLost);
    assert_eq!(rx.recv().await.unwrap().unwrap(), b"first");
    assert_eq!(rx.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
}

#[tokio::test(start_paused = true)]
async fn an_idle_link_lives_and_a_dead_one_fails_within_the_timeout() {
    let limit = config(8).link_timeout;
    for proof in &PROOFS[..2] {
        let (network, [mut client, _server]) = Network::connect(*proof, &config(8));
        network.run(0);
        assert!(timeout(limit * 3, client.split().0.recv()).await.is_err(), "{proof:?}");
        network.devices().iter_mut().for_each(|device| device.held = Some(Step::Deliver));
        let outcome = timeout(limit + SOON / 10, client.split().0.recv()).await.unwrap();
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut, "{proof:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tick_does_not_cover_for_a_lost_wake_up() {
    let (network, [mut client, mut server]) = Network::connect(Proof::Completion, &config(8));
    network.run(0);
    let receiving = tokio::spawn(async move { server.split().0.recv().await });
    sleep(SOON).await;
    network.devices()[1].is_armed = false;
    client.split().1.send(b"unnoticed").await.unwrap();
    assert!(timeout(config(8).link_timeout / 2, receiving).await.is_err());
}

/// One message each way, in a tenth of a grace. With `sleeps`, each receiver sleeps until it comes.
async fn round_trip(network: &Network, ends: &mut [Connection; 2], sleeps: bool) {
    for _ in 0..2 {
        let [from, to] = ends;
        let mut receiving = Box::pin(to.split().0.recv());
        assert!(!sleeps || poll!(&mut receiving).is_pending());
        from.split().1.send(b"ping").await.unwrap();
        network.settle();
        yield_now().await;
        assert_eq!(receiving.await.unwrap().unwrap(), b"ping");
        ends.swap(0, 1);
    }
    advance(GRACE / 10).await;
}

/// The arms and the driver's turns at each end, in 200 round trips of a link that is warm.
async fn costs(network: &Network, ends: &mut [Connection; 2], sleeps: bool) -> [(usize, usize); 2] {
    for round in 0..2 * SHARED_TURNS + 200 {
        if round == 2 * SHARED_TURNS {
            network.devices().iter_mut().for_each(|it| (it.arms, it.driver_turns) = (0, 0));
        }
        round_trip(network, ends, sleeps).await;
    }
    network.devices().each_ref().map(|device| (device.arms, device.driver_turns))
}

#[tokio::test(start_paused = true)]
async fn nothing_is_armed_while_the_receiver_polls() {
    let (network, mut ends) = Network::connect(Proof::Completion, &Config::new());
    assert_eq!(costs(&network, &mut ends, false).await.map(|(arms, _)| arms), [0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_sleeping_receiver_is_woken_without_the_driver() {
    let (network, mut ends) = Network::connect(Proof::Completion, &config(64));
    for (arms, driver_turns) in costs(&network, &mut ends, true).await {
        // The driver looks once in each grace, which is ten round trips.
        assert!(arms >= 200 && driver_turns <= 21, "{arms} arms, {driver_turns} turns");
    }
}

#[tokio::test(start_paused = true)]
async fn the_driver_takes_over_at_once_for_a_sender_and_soon_for_the_peer() {
    let (network, mut ends) = Network::connect(Proof::Completion, &Config::new());
    costs(&network, &mut ends, false).await;
    network.run(0);
    let (tx, start) = (ends[0].split().1, Instant::now());
    tx.send(b"x").await.unwrap();
    tx.flush().await.unwrap();
    assert_eq!(start.elapsed(), Duration::ZERO);
    timeout(3 * GRACE, tx.shutdown()).await.unwrap().unwrap();

    // Then an idle link costs only the keepalive.
    sleep(4 * SOON + 3 * GRACE).await;
    network.devices()[1].driver_turns = 0;
    sleep(SOON).await;
    assert_eq!(network.devices()[1].driver_turns, 0);
}
