//! Loans to and from the peers of a queue.

use verbstream::SendQueue;
use verbstream_tests::*;

use crate::server::Server;

conformance!(pooled: peers_lend_to_a_queue_and_a_paused_one_backs_up);

const LEN: usize = 256 * KIB;

async fn lend(tx: &SendQueue, n: u64) {
    let mut loan = tx.loan(LEN).await.unwrap();
    loan.copy_from_slice(&patterned(n, LEN));
    tx.send_loan(loan).await.unwrap();
}

async fn peers_lend_to_a_queue_and_a_paused_one_backs_up(transport: Transport) {
    let config = narrow().loan_pool(2 * LEN).max_peers(2);
    let mut server = Server::start(transport, config.clone()).await;
    let join =
        async || End::from(transport.client(config.clone()).connect(&server.addr).await.unwrap());
    let (paused, paused_id) = (join().await, server.joined().await);
    let (mut busy, busy_id) = (join().await, server.joined().await);

    server.peers.pause(paused_id);
    let mut backed_up = Box::pin(async {
        for n in 100..106 {
            lend(&paused.tx, n).await;
        }
    });
    let reply_to = server.peers.sender(busy_id).unwrap();
    let exchange = async {
        for n in 0..5 {
            tokio::join!(lend(&busy.tx, n), expect_numbers(&mut server.rx, n..n + 1));
            tokio::join!(lend(&reply_to, n), expect_numbers(&mut busy.rx, n..n + 1));
        }
    };
    tokio::select! {
        () = &mut backed_up => panic!("a paused peer sent three times its pool"),
        () = exchange => {}
    }
    server.peers.resume(paused_id);
    tokio::join!(backed_up, expect_numbers(&mut server.rx, 100..106));
    let copied = [&busy.tx, &reply_to].map(|tx| tx.stats().copied_loans);
    assert_eq!(copied, [0, 0]);
}
