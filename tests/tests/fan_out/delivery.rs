//! Who gets what, and in which order.

use std::io::IoSlice;

use futures::StreamExt;
use futures::future::join_all;
use verbstream::{Config, ErrorKind, Transport as Kind};
use verbstream_tests::*;

use crate::support::*;

conformance!(
    every_way_to_send_reaches_every_subscriber_numbered,
    a_subscriber_gets_just_what_follows_its_connect,
    a_subscribers_own_sends_fail_and_it_still_receives,
    a_batch_larger_than_the_window_is_gathered,
);

const LENS: [usize; 9] = [0, 8, 100, 20_000, 70_000, 300_000, 0, 0, 64];

fn message(n: usize) -> Vec<u8> {
    patterned(n as u64, LENS[n % LENS.len()].max(8))[..LENS[n % LENS.len()]].to_vec()
}

async fn every_way_to_send_reaches_every_subscriber_numbered(transport: Transport) {
    const COUNT: usize = 5 * LENS.len();
    let feed = Feed::start(transport, usual()).await;
    let (mut batches, stream) = (feed.connect().await.rx, feed.connect().await.rx.into_stream());
    let publish = async {
        let (tx, len) = (&feed.tx, LENS.len());
        tx.send_batch((0..len).map(message)).await.unwrap();
        for (n, message) in (len..COUNT).map(|n| (n, message(n))) {
            match n / len {
                1 => tx.send(&message).await.unwrap(),
                2 => tx
                    .send_vectored(
                        &[&message[..message.len() / 2], &message[message.len() / 2..]]
                            .map(IoSlice::new),
                    )
                    .await
                    .unwrap(),
                3 if message.len() <= tx.max_reserve() => {
                    let mut permit = tx.reserve(message.len()).await.unwrap();
                    permit.copy_from_slice(&message);
                    permit.commit().unwrap();
                }
                _ => {
                    let mut loan = tx.loan(message.len()).await.unwrap();
                    loan.copy_from_slice(&message);
                    tx.send_loan(loan).await.unwrap();
                }
            }
        }
        tx.flush().await.unwrap();
        tx.shutdown().await.unwrap();
    };
    let read = async {
        let mut seen = Vec::new();
        while let Some(batch) = batches.next_batch(4).await.unwrap() {
            seen.extend(batch.iter().map(|message| (message.sequence(), message.to_vec())));
        }
        seen
    };
    let owned = stream
        .map(|message| message.map(|it| (it.sequence(), it.to_vec())).unwrap())
        .collect::<Vec<_>>();
    let ((), read, owned) = tokio::join!(publish, read, owned);
    let expected = Vec::from_iter((0..COUNT).map(|n| (Some(n as u64), message(n))));
    assert!(read == expected && owned == expected);
}

async fn a_subscriber_gets_just_what_follows_its_connect(transport: Transport) {
    let feed = Feed::start(transport, narrow()).await;
    feed.flood(0..FLOOD).await;
    let mut subscribers = Vec::new();
    for n in FLOOD..FLOOD + 3 {
        subscribers.push(feed.connect().await.rx);
        feed.flood(n..n + 1).await;
    }
    feed.tx.shutdown().await.unwrap();
    for (mut rx, first) in subscribers.into_iter().zip(FLOOD..) {
        let (numbers, error) = read_all(&mut rx).await;
        assert_eq!(
            (numbers, error.is_none(), rx.stats().drops.lagged),
            (Vec::from_iter(first..FLOOD + 3), true, 0)
        );
    }
}

async fn a_subscribers_own_sends_fail_and_it_still_receives(transport: Transport) {
    let feed = Feed::start(transport, narrow()).await;
    let End { mut rx, tx } = feed.connect().await;
    assert_eq!(tx.send(b"unheard").await.unwrap_err().kind(), ErrorKind::PeerClosed);
    assert!(tx.peers().is_none());
    queue(&feed.tx, 0..3).await;
    expect_numbers(&mut rx, 0..3).await;
    assert!(feed.peers.sender(feed.peers.ids()[0]).is_none());
}

async fn a_batch_larger_than_the_window_is_gathered(transport: Transport) {
    let feed = Feed::start(transport, narrow()).await;
    let mut rx = feed.connect().await.rx;
    let ((), batch) = tokio::join!(feed.flood(0..FLOOD), rx.next_batch_exact(FLOOD as usize));
    assert!(
        batch
            .unwrap()
            .unwrap()
            .iter()
            .map(|it| (it.sequence(), number(&it)))
            .eq((0..FLOOD).map(|n| (Some(n), n)))
    );
}

async fn one_feed_serves(config: Config, host: &str, kinds: &[Kind]) {
    let listener = narrow().listen(format!("auto://{host}:0")).await.unwrap();
    // The first connects before the listener becomes a feed.
    let mut subscribers =
        vec![config.clone().transports([kinds[0]]).connect(listener.local_addr()).await.unwrap()];
    let (addr, tx) = (listener.local_addr(), listener.into_send_queue());
    for &kind in kinds {
        subscribers.push(config.clone().transports([kind]).connect(&addr).await.unwrap());
    }
    subscribers
        .push(config.transports([Kind::Shm]).copy_payloads(true).connect(&addr).await.unwrap());
    let publish = async {
        tx.send_batch((0..FLOOD).map(|n| patterned(n, FLOOD_LEN))).await.unwrap();
        tx.shutdown().await.unwrap();
    };
    for (numbers, error) in
        tokio::join!(publish, join_all(subscribers.iter_mut().map(|it| read_all(it.split().0)))).1
    {
        assert!(numbers == Vec::from_iter(0..FLOOD) && error.is_none(), "{error:?}");
    }
}

#[test]
fn one_feed_serves_shared_memory_and_tcp() {
    run(Flavor::MultiThread, one_feed_serves(usual(), "127.0.0.1", &[Kind::Shm, Kind::Tcp]));
}

#[test]
#[ignore = "needs a RoCE device"]
fn one_feed_serves_all_three_transports() {
    run(
        Flavor::MultiThread,
        one_feed_serves(
            Transport::Rdma.client(usual()),
            "192.0.2.2",
            &[Kind::Shm, Kind::Rdma, Kind::Tcp],
        ),
    );
}
