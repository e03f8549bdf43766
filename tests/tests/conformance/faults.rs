//! A peer in another process, which exits, is stopped or is killed (promises 5 and 9).

use std::io;

use futures::StreamExt;
use verbstream::{Config, ErrorKind, TryRecvError, TrySendError};
use verbstream_tests::*;

conformance!(
    a_peer_that_shuts_down_and_exits_gives_the_end,
    what_a_killed_peer_sent_comes_before_an_error_that_repeats,
    a_killed_peer_is_an_error_for_every_waiter,
    a_stream_yields_a_fatal_error_once_and_ends,
    a_stopped_peer_is_not_a_dead_one,
);

/// A connection from a child process that has flushed `count` messages and never receives.
async fn from_child(transport: Transport, config: Config, count: u64) -> (Peer, End) {
    let listener =
        transport.server(config).listen(transport.free_address().as_str()).await.unwrap();
    let mut command = Peer::command(env!("CARGO_BIN_EXE_peer"), transport, &listener.local_addr());
    let (peer, accepted) =
        tokio::join!(Peer::start(command.arg(format!("send={count}"))), listener.accept());
    assert_eq!(peer.report, "ok");
    (peer, accepted.unwrap().into())
}

async fn a_peer_that_shuts_down_and_exits_gives_the_end(transport: Transport) {
    let (peer, End { mut rx, tx: _tx }) = from_child(transport, usual(), 100).await;
    peer.finish().await;
    expect_numbers(&mut rx, 0..100).await;
    expect_end(&mut rx).await;
}

async fn what_a_killed_peer_sent_comes_before_an_error_that_repeats(transport: Transport) {
    let (peer, End { mut rx, tx }) = from_child(transport, usual(), 100).await;
    peer.kill().await;
    let batch = rx.next_batch_exact(200).await.unwrap().unwrap();
    assert_eq!(numbers(&batch), Vec::from_iter(0..100));

    let error = rx.next_batch(1).await.unwrap_err();
    assert_error(&error, ErrorKind::PeerLost, &["peer"]);
    assert!(error.is_fatal());
    let Err(TryRecvError::Failed(tried)) = rx.try_recv() else { panic!("try_recv did not fail") };
    for again in [tried, rx.recv().await.unwrap_err(), rx.waiting().unwrap_err()] {
        assert_eq!(again.to_string(), error.to_string());
    }
    assert_eq!(tx.shutdown().await.unwrap_err().kind(), ErrorKind::PeerLost);
    assert!(matches!(tx.try_send(b"late"), Err(TrySendError::Failed(_))));

    let converted = io::Error::from(error.clone());
    assert_eq!(converted.to_string(), error.to_string());
    assert_eq!(converted.downcast::<verbstream::Error>().unwrap().kind(), ErrorKind::PeerLost);
}

async fn a_killed_peer_is_an_error_for_every_waiter(transport: Transport) {
    let (peer, End { mut rx, tx }) = from_child(transport, usual(), 0).await;
    let (watcher, own) = (rx.watcher(), tx.with_own_context().unwrap());
    let endless = || std::iter::repeat([0; KIB]);
    let receive = Parked::new(rx.next_batch(1)).await;
    let watch = Parked::new(watcher.wait_for(1)).await;
    let send = Parked::new(tx.send_batch(endless())).await;
    let own_send = Parked::new(own.send_batch(endless())).await;
    peer.kill().await;
    let errors = [
        receive.woken().await.unwrap_err(),
        watch.woken().await.unwrap_err(),
        send.woken().await.unwrap_err(),
        own_send.woken().await.unwrap_err(),
    ];
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::PeerLost; 4]);
}

async fn a_stream_yields_a_fatal_error_once_and_ends(transport: Transport) {
    let (peer, End { rx, tx: _tx }) = from_child(transport, usual(), 1).await;
    peer.kill().await;
    let items = rx.into_stream().map(|item| item.map(|m| number(&m)).map_err(|e| e.kind()));
    assert_eq!(items.collect::<Vec<_>>().await, [Ok(0), Err(ErrorKind::PeerLost)]);

    let (peer, End { rx, tx: _tx }) = from_child(transport, usual(), 1).await;
    peer.kill().await;
    let items = rx.into_batches(8).map(|item| item.map(|b| b.len()).map_err(|e| e.kind()));
    assert_eq!(items.collect::<Vec<_>>().await, [Ok(1), Err(ErrorKind::PeerLost)]);
}

async fn a_stopped_peer_is_not_a_dead_one(transport: Transport) {
    let timeout = std::time::Duration::from_secs(1);
    let (peer, End { mut rx, tx: _tx }) =
        from_child(transport, usual().link_timeout(timeout), 0).await;
    peer.stop();
    // Nothing may happen here, and only the passing of the link's timeout can show that.
    assert!(tokio::time::timeout(timeout * 3 / 2, rx.recv()).await.is_err());
    peer.resume();
    peer.finish().await;
    expect_end(&mut rx).await;
}
