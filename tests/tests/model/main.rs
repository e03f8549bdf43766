//! Random calls, cancellations and drops, checked against a list of what was sent (promises 1 to 3).
//!
//! `MODEL_SEEDS=FIRST..END` picks the seeds: many for a long run, or one to repeat a failure. A seed
//! fixes the settings and the random numbers, but not which calls have to wait.

mod direction;
mod feed;
mod ledger;
mod receiving;
mod sending;

use std::ops::Range;
use std::time::Duration;
use std::{env, panic};

use fastrand::Rng;
use verbstream::{Config, TrySendError, Wait};
use verbstream_tests::*;

use crate::direction::Direction;

conformance!(a_large_try_send_behind_a_permit_does_not_hold_up_a_shutdown);

const STEPS: usize = 400;

#[test]
fn random_calls_match_the_model_over_shm() {
    check(Transport::Shm, 0..200, &usual());
}

#[test]
#[ignore = "needs an RDMA device"]
fn random_calls_match_the_model_over_rdma() {
    check(Transport::Rdma, 0..12, &usual());
}

#[test]
#[ignore = "needs an RDMA device"]
fn random_calls_match_the_model_over_a_bad_link() {
    let _link =
        ["lab0", "lab1"].map(|end| Netem::on(end, "rate 20mbit delay 2ms loss 1% reorder 5%"));
    // The link's timeout also sets how long RoCE takes to repeat a lost packet.
    let config = usual().link_timeout(Duration::from_secs(6));
    check(Transport::Rdma, 0..6, &config.close_timeout(Duration::from_secs(30)));
}

/// The rest of the message would wait for blocks that a voided permit never gives back.
async fn a_large_try_send_behind_a_permit_does_not_hold_up_a_shutdown(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let (front, _back) = tx.reserve_owned(8).await.unwrap().split_at(4);
    assert!(matches!(tx.try_send(&patterned(9, MIB)), Err(TrySendError::Full)));
    drop(front);
    assert!(matches!(tx.try_send(&patterned(9, MIB)), Err(TrySendError::Full)));
    let _permit = tx.reserve(8).await.unwrap();
    tx.try_send(&patterned(0, 2 * tx.max_reserve())).unwrap();
    tx.shutdown().await.unwrap();
    expect_numbers(&mut rx, 0..1).await;
    expect_end(&mut rx).await;
}

#[test]
fn random_subscribers_agree_on_a_feed() {
    for transport in [Transport::Shm, Transport::Tcp] {
        for_each_seed(0..60, |flavor, seed| run(flavor, feed::play(transport, seed)));
    }
}

fn check(transport: Transport, quick: Range<u64>, base: &Config) {
    for_each_seed(quick, |flavor, seed| run(flavor, play(transport, seed, base.clone())));
}

fn for_each_seed(quick: Range<u64>, play: impl Fn(Flavor, u64) + panic::RefUnwindSafe) {
    let seeds = env::var("MODEL_SEEDS").map_or(quick, |text| {
        let range = text.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
        range.filter(|range| !range.is_empty()).expect("write MODEL_SEEDS as in 0..10000")
    });
    for seed in seeds {
        let flavor = [Flavor::CurrentThread, Flavor::MultiThread][seed as usize % 2];
        let passed = panic::catch_unwind(|| play(flavor, seed)).is_ok();
        assert!(passed, "repeat this with MODEL_SEEDS={seed}..{}", seed + 1);
    }
}

fn vary(base: &Config, rng: &mut Rng) -> Config {
    base.clone()
        .queue_depth(rng.choice([1, 2, 8, 64]).unwrap())
        .prefetch(rng.choice([0, 5, 1 << 20]).unwrap())
        .wait(rng.choice([Wait::Sleep, Wait::Sleep, Wait::Adaptive, Wait::Busy]).unwrap())
        .copy_payloads(rng.u8(..4) == 0)
}

/// Both directions of a connection, or for every third seed, three clients of one queue.
async fn play(transport: Transport, seed: u64, base: Config) {
    println!("seed {seed}");
    let rng = &mut Rng::with_seed(seed);
    let config = |rng: &mut Rng| vary(&base, rng);
    let (mut directions, mut idle) = (Vec::new(), Vec::new());
    if seed % 3 == 2 {
        let listener = config(rng).listen(transport.free_address()).await.unwrap();
        let (addr, rx) = (listener.local_addr(), listener.into_recv_queue());
        let mut senders = Vec::new();
        for _ in 0..3 {
            let End { rx, tx } = transport.client(config(rng)).connect(&addr).await.unwrap().into();
            senders.push(tx);
            idle.push(rx);
        }
        directions.push(Direction::new(senders, rx, rng.fork()));
    } else {
        let (client, server) = transport.connect(config(rng), config(rng)).await;
        directions.push(Direction::new(vec![client.tx], server.rx, rng.fork()));
        directions.push(Direction::new(vec![server.tx], client.rx, rng.fork()));
    }
    for _ in 0..STEPS {
        let index = rng.usize(..directions.len());
        directions[index].step().await;
    }
    for direction in directions {
        direction.end().await;
    }
}
