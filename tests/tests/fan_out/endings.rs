//! How a feed ends, and how one subscriber does.

use std::time::Duration;

use verbstream::{ErrorKind, Lag};
use verbstream_tests::*;

use crate::support::*;

conformance!(
    only_a_finished_feed_gives_eof,
    a_disconnected_subscriber_gets_what_came_before_and_a_dropped_one_leaves,
    a_disconnect_keeps_the_messages_that_wait_for_room,
    a_disconnected_subscriber_that_skips_its_end_gets_no_eof,
    a_shutdown_needs_no_receive_call,
    a_publisher_whose_runtime_goes_is_an_error_for_all,
);

async fn only_a_finished_feed_gives_eof(transport: Transport) {
    for reason in [None, Some("the exchange has closed")] {
        let feed = Feed::start(transport, narrow()).await;
        let (_, mut rx) = feed.subscribe().await;
        feed.flood(0..5).await;
        feed.tx.flush().await.unwrap();
        reason.iter().for_each(|reason| feed.tx.abort_with(reason));
        let Feed { tx, peers, .. } = feed;
        drop(tx);
        let (numbers, error) = read_all(&mut rx).await;
        assert_eq!(
            (numbers, error.as_ref().unwrap().kind()),
            (Vec::from_iter(0..5), ErrorKind::PeerLost)
        );
        assert_eq!(error.unwrap().peer_reason(), reason);
        drop(rx);
        peers.closed().await;
    }
}

async fn a_disconnected_subscriber_gets_what_came_before_and_a_dropped_one_leaves(
    transport: Transport,
) {
    let feed = Feed::start(transport, narrow()).await;
    let ((first, mut unwanted), (second, leaver), (_, mut rx)) =
        (feed.subscribe().await, feed.subscribe().await, feed.subscribe().await);
    drop(leaver);
    assert!(feed.ended(second).await.is_none());
    feed.flood(0..50).await;
    assert!(feed.peers.disconnect(first));
    let ((), (), (numbers, error)) = tokio::join!(
        feed.flood(50..FLOOD),
        expect_numbers(&mut rx, 0..FLOOD),
        read_all(&mut unwanted)
    );
    assert!(
        numbers == Vec::from_iter(0..50) && error.is_none() && feed.ended(first).await.is_none()
    );
    feed.peers.shutdown(Duration::from_secs(30)).await;
    expect_end(&mut rx).await;
    feed.tx.send(b"to nobody").await.unwrap();
}

async fn a_disconnect_keeps_the_messages_that_wait_for_room(transport: Transport) {
    let feed = Feed::start(transport, narrow()).await;
    let (id, mut rx) = feed.subscribe().await;
    let sent = feed.fill().await;
    assert!(feed.peers.disconnect(id));
    let ((), (numbers, error)) = tokio::join!(feed.flood(sent..sent + FLOOD), read_all(&mut rx));
    assert_eq!((numbers.len() as u64, error.map(|error| error.to_string())), (sent, None));
}

async fn a_disconnected_subscriber_that_skips_its_end_gets_no_eof(transport: Transport) {
    let feed = Feed::start(transport, narrow().on_lag(Lag::Skip)).await;
    let (id, mut rx) = feed.subscribe().await;
    feed.flood(0..FLOOD).await;
    assert!(feed.peers.disconnect(id));
    feed.flood(FLOOD..2 * FLOOD).await;
    let (numbers, error) = read_all(&mut rx).await;
    assert!(error.is_some() || numbers.last() == Some(&(FLOOD - 1)), "{:?}", numbers.last());
}

async fn a_shutdown_needs_no_receive_call(transport: Transport) {
    let feed = Feed::start(transport, narrow()).await;
    let (_, mut rx) = feed.subscribe().await;
    let sent = feed.fill().await;
    feed.tx.shutdown().await.unwrap();
    let (numbers, error) = read_all(&mut rx).await;
    assert!(numbers == Vec::from_iter(0..sent) && error.is_none(), "{error:?}");
}

async fn a_publisher_whose_runtime_goes_is_an_error_for_all(transport: Transport) {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let feed = runtime.spawn(Feed::start(transport, narrow())).await.unwrap();
    let subscribers = [feed.subscribe().await.1, feed.subscribe().await.1];
    feed.flood(0..5).await;
    feed.tx.flush().await.unwrap();
    runtime.shutdown_background();
    for mut rx in subscribers {
        let (numbers, error) = read_all(&mut rx).await;
        assert_eq!((numbers, error.unwrap().kind()), (Vec::from_iter(0..5), ErrorKind::PeerLost));
    }
    assert_eq!(feed.tx.closed().await.kind(), ErrorKind::Closed);
}
