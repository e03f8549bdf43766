//! Replies that wait, and the budget that they count in.

use std::time::Duration;

use bytes::Bytes;
use verbstream::ErrorKind;
use verbstream_tests::*;

use crate::server::Server;

conformance!(
    bytes_that_wait_are_kept_and_not_copied,
    an_overdrawn_queue_gives_one_request_at_a_time_until_its_answers_are_read,
    a_peer_that_reads_nothing_while_the_budget_is_overdrawn_is_told_why_it_goes,
);

const LEN: usize = 300 * KIB;

/// Answers the next `count` requests with more than their client can take unread.
async fn answer(server: &mut Server, count: usize) -> Bytes {
    let (answer, batch) = (Bytes::from(patterned(7, LEN)), server.rx.next_batch_exact(count).await);
    batch.unwrap().unwrap().iter().for_each(|request| request.reply_bytes(answer.clone()).unwrap());
    answer
}

async fn read_answers(client: &mut End, count: usize) {
    for _ in 0..count {
        expect_numbers(&mut client.rx, 7..8).await;
    }
}

async fn bytes_that_wait_are_kept_and_not_copied(transport: Transport) {
    let mut server = Server::start(transport, narrow()).await;
    let (_, mut client) = server.join().await;
    queue(&client.tx, 0..8).await;
    let answer = answer(&mut server, 8).await;
    assert!(!answer.is_unique());
    read_answers(&mut client, 8).await;
    server.peers.sender(server.peers.ids()[0]).unwrap().flush().await.unwrap();
    assert!(answer.is_unique());
}

async fn an_overdrawn_queue_gives_one_request_at_a_time_until_its_answers_are_read(
    transport: Transport,
) {
    let mut server = Server::start(transport, narrow().spill_limit(LEN)).await;
    let ((id, mut greedy), (_, other)) = (server.join().await, server.join().await);
    queue(&greedy.tx, 0..8).await;
    answer(&mut server, 8).await;
    queue(&other.tx, 0..6).await;
    for n in 0..2 {
        assert_eq!(numbers(&server.rx.next_batch(64).await.unwrap().unwrap()), [n]);
    }
    read_answers(&mut greedy, 8).await;
    server.peers.sender(id).unwrap().flush().await.unwrap();
    assert_eq!(numbers(&server.rx.next_batch(64).await.unwrap().unwrap()), [2, 3, 4, 5]);
}

async fn a_peer_that_reads_nothing_while_the_budget_is_overdrawn_is_told_why_it_goes(
    transport: Transport,
) {
    let mut server =
        Server::start(transport, narrow().spill_limit(LEN).link_timeout(Duration::from_secs(1)))
            .await;
    let ((id, mut deaf), (_, other)) = (server.join().await, server.join().await);
    queue(&deaf.tx, 0..8).await;
    answer(&mut server, 8).await;
    assert!(server.rx.try_recv().is_err());
    assert_eq!(server.went().await, (id, Some(ErrorKind::TimedOut)));
    let error = loop {
        if let Err(error) = deaf.rx.recv().await {
            break error;
        }
    };
    assert!(error.peer_reason().unwrap().contains("read none"), "{error}");
    queue(&other.tx, 0..2).await;
    expect_numbers(&mut server.rx, 0..2).await;
}
