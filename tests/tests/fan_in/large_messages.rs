//! Large messages share one budget.

use std::time::Duration;

use futures::future::join_all;
use verbstream::{Config, ErrorKind};
use verbstream_tests::*;

use crate::server::Server;

conformance!(
    large_messages_take_turns_within_one_budget,
    several_contexts_of_several_peers_all_finish,
    a_peer_that_stalls_in_a_large_message_loses_its_turn,
    a_shutdown_does_not_wait_for_the_budget,
);

const LEN: usize = 600 * KIB;

/// Room for one large message at a time.
fn tight() -> Config {
    narrow().spill_limit(MIB).max_message_size(MIB)
}

async fn large_messages_take_turns_within_one_budget(transport: Transport) {
    let mut server = Server::start(transport, tight()).await;
    let clients = [server.join().await, server.join().await, server.join().await];
    let message = patterned(9, LEN);
    let send = join_all(clients.iter().map(|(_, client)| client.tx.send(&message)));
    let receive = async {
        assert_eq!(server.rx.wait_for(2).await.unwrap_err().kind(), ErrorKind::Overflow);
        for _ in 0..3 {
            assert_eq!(server.rx.wait_for(1).await.unwrap(), 1);
            expect_numbers(&mut server.rx, 9..10).await;
        }
    };
    tokio::join!(send, receive).0.into_iter().for_each(Result::unwrap);
}

async fn several_contexts_of_several_peers_all_finish(transport: Transport) {
    let mut server = Server::start(transport, tight()).await;
    let mut senders = Vec::new();
    for _ in 0..2 {
        let tx = server.join().await.1.tx;
        senders.extend([tx.with_own_context().unwrap(), tx]);
    }
    let messages = vec![patterned(9, 500 * KIB); 2];
    let send = join_all(senders.iter().map(|tx| tx.send_batch(&messages)));
    let receive = async {
        for _ in 0..8 {
            expect_numbers(&mut server.rx, 9..10).await;
        }
    };
    tokio::join!(send, receive).0.into_iter().for_each(Result::unwrap);
}

async fn a_peer_that_stalls_in_a_large_message_loses_its_turn(transport: Transport) {
    let mut server = Server::start(transport, tight().link_timeout(Duration::from_secs(1))).await;
    let ((staller, slow), (_, other)) = (server.join().await, server.join().await);
    let message = patterned(9, LEN);
    // It is never polled again, and the small message shows that its first pieces have come.
    let mut stalled = Box::pin(slow.tx.send(&message));
    let side = slow.tx.with_own_context().unwrap();
    assert!(poll_once(&mut stalled).await.is_none());
    let small = async {
        slow.tx.flush().await.unwrap();
        side.send(&numbered(0)).await.unwrap();
    };
    tokio::join!(small, server.rx.wait_for(1)).1.unwrap();

    // The small message stays unread meanwhile, which must not excuse its peer.
    let (sent, batch) = tokio::join!(other.tx.send(&message), server.rx.next_batch_exact(2));
    assert_eq!(numbers(&batch.unwrap().unwrap()), [0, 9]);
    sent.unwrap();
    server.rx.waiting().unwrap();
    assert_eq!(server.went().await, (staller, Some(ErrorKind::TimedOut)));
}

async fn a_shutdown_does_not_wait_for_the_budget(transport: Transport) {
    let mut server = Server::start(transport, tight()).await;
    let ((_, first), (_, second)) = (server.join().await, server.join().await);
    let filling = patterned(0, MIB);
    tokio::join!(first.tx.send(&filling), server.rx.wait_for(1)).0.unwrap();
    second.tx.send(&patterned(1, 60 * KIB)).await.unwrap();
    second.tx.shutdown().await.unwrap();
    expect_numbers(&mut server.rx, 0..2).await;
}
