//! Loans that are written, over the fake fabric.

use std::pin::pin;

use futures::join;
use tokio::task::yield_now;
use tokio::time::timeout;
use verbstream_proto::{Control, LoanStatus};

use super::Proof;
use super::fake::{Network, Step};
use super::tests::{PROOFS, SOON, config};
use crate::{Connection, SendQueue};

const POOL: usize = 1 << 20;

/// Lends more than the pool holds, with small messages between. Gives how many loans were copied.
async fn exchange_loans(connection: Connection) -> u64 {
    const COUNT: usize = 24;
    let payload = |index: usize| vec![index as u8; [17_000, 9, 300_001, 1 << 19][index % 4]];
    let (mut rx, tx) = connection.into_split();
    let sending = async {
        for payload in (0..COUNT).map(payload) {
            let mut loan = tx.loan(payload.len()).await.unwrap();
            loan.copy_from_slice(&payload);
            tx.send_loan(loan).await.unwrap();
        }
        tx.shutdown().await.unwrap();
    };
    let receiving = async {
        for index in 0..COUNT {
            let batch = rx.next_batch(1).await.unwrap().unwrap();
            assert!(batch.get(0).unwrap() == payload(index), "message {index}");
        }
        assert!(rx.recv().await.unwrap().is_none());
    };
    join!(sending, receiving);
    tx.stats().copied_loans
}

#[tokio::test(start_paused = true)]
async fn loans_land_before_they_are_named_unless_the_receiver_refuses_a_pool() {
    for (seed, proof) in PROOFS.into_iter().cycle().take(24).enumerate() {
        let config = config([1, 2, 16][seed % 3]).loan_pool(POOL);
        let (network, [client, server]) = Network::connect(proof, &config);
        network.devices()[0].refuses_pool = true;
        network.run(seed as u64);
        let both = async { join!(exchange_loans(client), exchange_loans(server)) };
        let copied = timeout(SOON, both).await;
        assert_eq!(copied, Ok((6, 24)), "seed {seed} with {proof:?}");
    }
}

async fn lend(tx: &SendQueue, len: usize) {
    tx.send_loan(tx.loan(len).await.unwrap()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_lone_message_of_another_context_passes_a_stream_of_loans() {
    let config = config(16).loan_pool(8 * POOL);
    let (network, [mut client, mut server]) = Network::connect(Proof::Completion, &config);
    let (tx, rx) = (client.split().1, server.split().0);
    let other = tx.with_own_context().unwrap();
    network.run(0);
    lend(tx, POOL).await;
    rx.recv().await.unwrap();
    network.devices()[0].held = Some(Step::Acknowledge);
    lend(tx, 4 * POOL).await;
    // The link is the limit, so each completion lets one more write go.
    for completion in 0..40 {
        if completion == 30 {
            other.try_send(b"alive").unwrap();
        }
        network.allow_one(0, Step::Acknowledge);
        for _ in 0..4 {
            yield_now().await;
            network.settle();
        }
    }
    assert_eq!(rx.try_recv().unwrap(), b"alive");
}

#[tokio::test(start_paused = true)]
async fn a_loan_that_is_returned_before_it_is_written_is_not_lent_again() {
    let config = config(16).loan_pool(POOL);
    let (network, [mut client, _server]) = Network::connect(Proof::Completion, &config);
    let tx = client.split().1;
    network.run(0);
    let first = tx.loan(POOL / 2).await.unwrap();
    lend(tx, POOL / 2).await;
    tx.flush().await.unwrap();
    network.devices()[0].held = Some(Step::Transmit);
    let place = first.as_ptr();
    tx.send_loan(first).await.unwrap();
    let mut lie = Control::default();
    lie.loans[0] = Some((0, LoanStatus::Returned));
    network.forge(0, lie);
    let mut again = pin!(tx.loan(POOL / 2));
    assert!(timeout(SOON, &mut again).await.is_err(), "the device has yet to read it");
    network.devices()[0].held = None;
    assert_eq!(timeout(SOON, again).await.unwrap().unwrap().as_ptr(), place);
}
