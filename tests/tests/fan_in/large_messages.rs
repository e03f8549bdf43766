//! Large messages share one budget.

use std::time::Duration;

use futures::future::join_all;
use verbstream::{Config, ErrorKind, PeerId, SendQueue};
use verbstream_tests::*;

use crate::server::Server;

conformance!(
    large_messages_take_turns_within_one_budget,
    several_contexts_of_several_peers_all_finish,
    a_stalled_peer_that_holds_little_delays_nobody,
    a_stalled_peer_that_holds_the_budget_delays_only_large_messages_and_fails,
    a_slow_receiver_ends_no_uploader,
    a_shutdown_does_not_wait_for_the_budget,
);

const LEN: usize = 600 * KIB;

/// Room for one large message at a time.
fn tight() -> Config {
    narrow().spill_limit(MIB).max_message_size(MIB)
}

async fn large_messages_take_turns_within_one_budget(transport: Transport) {
    // A peer that must wait still spends the credit it has. Here the whole budget and that together
    // cannot finish a message, however unevenly the three advance.
    let mut server = Server::start(transport, tight().queue_depth(4).spill_limit(400 * KIB)).await;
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

/// Starts a large message and never polls it again. It returns once the first pieces have come.
async fn stall<'a>(
    server: &mut Server,
    (peer, tx): (PeerId, &'a SendQueue),
    message: &'a [u8],
) -> impl Sized + use<'a> {
    let (mut stalled, side) = (Box::pin(tx.send(message)), tx.with_own_context().unwrap());
    // Or a driver on another thread could take the whole message during that one poll.
    assert!(server.peers.pause(peer));
    assert_eq!(server.rx.waiting().unwrap(), 0);
    assert!(poll_once(&mut stalled).await.is_none());
    assert!(server.peers.resume(peer));
    let small = async {
        tx.flush().await.unwrap();
        side.send(&numbered(0)).await.unwrap();
    };
    tokio::join!(small, server.rx.wait_for(1)).1.unwrap();
    stalled
}

async fn a_stalled_peer_that_holds_little_delays_nobody(transport: Transport) {
    let mut server =
        Server::start(transport, tight().link_timeout(Duration::from_secs(3600))).await;
    let ((staller, slow), (_, other)) = (server.join().await, server.join().await);
    let message = patterned(9, MIB);
    let stalled = stall(&mut server, (staller, &slow.tx), &message).await;
    expect_numbers(&mut server.rx, 0..1).await;
    tokio::join!(other.tx.send(&message), expect_numbers(&mut server.rx, 9..10)).0.unwrap();
    assert_eq!(server.peers.count(), 2);
    drop(stalled);
}

async fn a_stalled_peer_that_holds_the_budget_delays_only_large_messages_and_fails(
    transport: Transport,
) {
    let config = tight().spill_limit(32 * KIB).link_timeout(Duration::from_secs(1));
    let mut server = Server::start(transport, config).await;
    let ((staller, mut slow), (_, other)) = (server.join().await, server.join().await);
    let message = patterned(9, LEN);
    let _stalled = stall(&mut server, (staller, &slow.tx), &message).await;
    expect_numbers(&mut server.rx, 0..1).await;
    queue(&other.tx, 1..3).await;
    expect_numbers(&mut server.rx, 1..3).await;
    assert_eq!(server.peers.count(), 2);

    tokio::join!(other.tx.send(&message), expect_numbers(&mut server.rx, 9..10)).0.unwrap();
    assert_eq!(server.went().await, (staller, Some(ErrorKind::TimedOut)));
    assert_eq!(slow.rx.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
}

async fn a_slow_receiver_ends_no_uploader(transport: Transport) {
    let limit = Duration::from_secs(1);
    let mut server =
        Server::start(transport, tight().spill_limit(32 * KIB).link_timeout(limit)).await;
    let clients = [server.join().await, server.join().await, server.join().await];
    let message = patterned(9, LEN);
    let send = join_all(clients.iter().map(|(_, client)| client.tx.send(&message)));
    let receive = async {
        for dawdles in [true, false, false] {
            expect_numbers(&mut server.rx, 9..10).await;
            if dawdles {
                tokio::time::sleep(limit * 5 / 2).await;
            }
        }
    };
    tokio::join!(send, receive).0.into_iter().for_each(Result::unwrap);
    assert_eq!(server.peers.count(), 3);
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

#[test]
fn an_upload_behind_its_peers_unread_messages_has_not_stalled() {
    run(Flavor::CurrentThread, async {
        let config = tight().spill_limit(KIB).prefetch(0).link_timeout(Duration::from_secs(1));
        let mut server = Server::start(Transport::Shm, config).await;
        let clients = [server.join().await.1, server.join().await.1];
        tokio::time::pause();
        for tx in clients.each_ref().map(|client| client.tx.clone()) {
            let mut upload = Box::pin(async move { tx.send(&vec![7; MIB]).await });
            assert!(poll_once(&mut upload).await.is_none());
            assert_eq!(server.rx.waiting().unwrap(), 0);
            tokio::spawn(upload);
        }
        let tx = clients[0].tx.clone();
        tokio::spawn(async move { tx.send_batch(std::iter::repeat([0; 8])).await });
        for _ in 0..100 {
            server.rx.next_batch(32).await.unwrap();
            tokio::time::sleep(Duration::from_millis(50)).await;
            assert!(poll_once(clients[0].tx.closed()).await.is_none(), "the uploader was ended");
        }
        let mut uploads = 0;
        while uploads < 2 {
            let batch = server.rx.next_batch(4096).await.unwrap().unwrap();
            uploads += batch.iter().filter(|message| message.len() == MIB).count();
        }
    });
}
