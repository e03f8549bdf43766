//! Subscribers that are slow, stopped or dead.

use std::time::Duration;

use verbstream::{ErrorKind, Lag};
use verbstream_tests::*;

use crate::support::*;

conformance!(
    a_slow_subscriber_slows_the_publisher_and_loses_nothing,
    a_killed_subscriber_frees_the_publisher,
    a_kept_batch_neither_slows_anybody_nor_changes,
    a_stopped_subscriber_slows_nobody_who_may_skip,
    an_evicted_subscriber_keeps_its_batch_and_learns_why,
    a_disconnected_subscriber_that_has_read_all_delays_nobody,
);

async fn a_slow_subscriber_slows_the_publisher_and_loses_nothing(transport: Transport) {
    let feed = Feed::start(transport, narrow()).await;
    let (_, mut rx) = feed.subscribe().await;
    let publish = async {
        feed.flood(0..FLOOD).await;
        feed.tx.shutdown().await.unwrap();
    };
    let read = async {
        while feed.tx.stats().waits == 0 {
            tokio::task::yield_now().await;
        }
        assert!(feed.tx.stats().messages < FLOOD);
        read_all(&mut rx).await
    };
    let (numbers, error) = tokio::join!(publish, read).1;
    assert!(numbers == Vec::from_iter(0..FLOOD) && error.is_none());
}

async fn a_killed_subscriber_frees_the_publisher(transport: Transport) {
    let feed = Feed::start(transport, narrow()).await;
    let ((victim, id), (_, mut rx)) = (feed.spawn().await, feed.subscribe().await);
    let kill = async {
        while feed.tx.stats().waits == 0 {
            tokio::task::yield_now().await;
        }
        victim.kill().await;
    };
    tokio::join!(feed.flood(0..FLOOD), expect_numbers(&mut rx, 0..FLOOD), kill);
    assert_eq!(feed.ended(id).await.unwrap().kind(), ErrorKind::PeerLost);
}

async fn a_kept_batch_neither_slows_anybody_nor_changes(transport: Transport) {
    for len in [FLOOD_LEN, 200 * KIB] {
        let feed = Feed::start(transport, narrow().loan_pool(MIB).on_lag(Lag::Skip)).await;
        let ((_, mut keeper), (_, mut quick)) = (feed.subscribe().await, feed.subscribe().await);
        let (count, step) = if len == FLOOD_LEN { (FLOOD, 20) } else { (12, 1) };
        feed.tx.send(&patterned(0, len)).await.unwrap();
        let kept = keeper.next_batch(1).await.unwrap().unwrap();
        expect_numbers(&mut quick, 0..1).await;
        for first in (1..=count).step_by(step as usize) {
            feed.tx.send_batch((first..first + step).map(|n| patterned(n, len))).await.unwrap();
            expect_numbers(&mut quick, first..first + step).await;
        }
        assert!(*kept.get(0).unwrap() == *patterned(0, len));
        feed.tx.finish();
        let mut last = 0;
        while let Some(message) = keeper.recv().await.unwrap() {
            assert!(
                message.sequence().unwrap() > last
                    && message == patterned(message.sequence().unwrap(), len)
            );
            last = number(&message);
        }
        let stats = keeper.stats();
        assert_eq!(
            (last, stats.messages + stats.drops.lagged, quick.stats().drops.lagged),
            (count, count + 1, 0)
        );
        assert!(stats.drops.lagged > 0);
    }
}

async fn a_stopped_subscriber_slows_nobody_who_may_skip(transport: Transport) {
    let feed = Feed::start(
        transport,
        narrow().on_lag(Lag::Skip).close_timeout(Duration::from_millis(300)),
    )
    .await;
    let (stopped, id) = feed.spawn().await;
    stopped.stop();
    for round in 0..4 {
        feed.flood(round * FLOOD..(round + 1) * FLOOD).await;
        feed.tx.flush().await.unwrap();
    }
    feed.tx.shutdown().await.unwrap();
    assert_eq!(feed.ended(id).await.unwrap().kind(), ErrorKind::TimedOut);
    assert!(feed.peers.next_event().await.is_none());
}

async fn an_evicted_subscriber_keeps_its_batch_and_learns_why(transport: Transport) {
    let feed =
        Feed::start(transport, narrow().on_lag(Lag::Evict(Duration::from_millis(300)))).await;
    let (id, mut rx) = feed.subscribe().await;
    feed.flood(0..1).await;
    let kept = rx.next_batch(1).await.unwrap().unwrap();
    feed.flood(1..FLOOD).await;
    assert_error(&feed.ended(id).await.unwrap(), ErrorKind::TimedOut, &["on_lag"]);
    feed.flood(FLOOD..2 * FLOOD).await;
    assert!(*kept.get(0).unwrap() == *patterned(0, FLOOD_LEN));
    let (numbers, error) = read_all(&mut rx).await;
    assert!(numbers.iter().copied().eq(1..=numbers.len() as u64));
    assert!(error.unwrap().peer_reason().unwrap().contains("a window behind"));
}

async fn a_disconnected_subscriber_that_has_read_all_delays_nobody(transport: Transport) {
    let feed = Feed::start(transport, narrow().close_timeout(Duration::from_secs(3600))).await;
    let (id, mut rx) = feed.subscribe().await;
    assert!(feed.peers.disconnect(id));
    feed.flood(0..FLOOD).await;
    expect_end(&mut rx).await;
}
