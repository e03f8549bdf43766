//! A feed with two writers, while subscribers come, dawdle, keep batches and go.
//!
//! The model is what every reader must agree on: one message for each number, and each writer's in order.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use tokio::task::{JoinSet, yield_now};
use verbstream::{Lag, RecvQueue, SendQueue};
use verbstream_tests::*;

const WRITERS: u64 = 2;
const EACH: u64 = 150;

/// Which message has each number.
type Order = Arc<Mutex<HashMap<u64, u64>>>;

fn message(id: u64) -> Vec<u8> {
    let mut rng = Rng::with_seed(id);
    let most = [100, 100, 100, 3000, 40 * KIB, 200 * KIB][rng.usize(..6)];
    patterned(id, rng.usize(8..most))
}

pub(crate) async fn play(transport: Transport, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let lag = [Lag::Wait, Lag::Skip][rng.usize(..2)];
    let config = usual()
        .on_lag(lag)
        .queue_depth(1 << rng.u8(..7))
        .loan_pool(rng.usize(..3) * MIB)
        .copy_payloads(rng.u8(..4) == 0);
    let listener = transport.server(config).listen(transport.free_address()).await.unwrap();
    let (addr, tx, order) = (listener.local_addr(), listener.into_send_queue(), Order::default());
    let (mut writers, mut readers) = (JoinSet::new(), JoinSet::new());
    for reader in 0..6 {
        let config =
            transport.client(usual().queue_depth(1 << rng.u8(..7)).prefetch(1 << rng.u8(..12)));
        let (rx, accepted) =
            (config.connect(&addr).await.unwrap().into_split().0, tx.stats().messages);
        readers.spawn(read(rx, rng.fork(), lag, accepted, order.clone()));
        if reader < WRITERS {
            writers.spawn(write(tx.with_own_context().unwrap(), rng.fork(), reader));
        }
    }
    writers.join_all().await;
    tx.shutdown().await.unwrap();
    readers.join_all().await;
}

async fn write(tx: SendQueue, mut rng: Rng, writer: u64) {
    let mut ids = (0..EACH).map(|n| n * WRITERS + writer);
    while let Some(id) = ids.next() {
        let bytes = message(id);
        match rng.u8(..8) {
            0 => tx
                .send_batch([id].into_iter().chain(ids.by_ref().take(5)).map(message))
                .await
                .unwrap(),
            1 => {
                let mut loan = tx.loan(bytes.len()).await.unwrap();
                loan.copy_from_slice(&bytes);
                tx.send_loan(loan).await.unwrap();
            }
            2 if tx.try_send(&bytes).is_ok() => {}
            // If it is cancelled, it delivers nothing.
            3 if poll_once(tx.send(&bytes)).await.transpose().unwrap().is_some() => {}
            _ => tx.send(&bytes).await.unwrap(),
        }
        match rng.u8(..32) {
            0 => tx.flush().await.unwrap(),
            1..16 => yield_now().await,
            _ => {}
        }
    }
}

/// `accepted` messages were sent before its `connect` returned.
async fn read(mut rx: RecvQueue, mut rng: Rng, lag: Lag, accepted: u64, order: Order) {
    let (stays, mut next, mut last_ids) = (rng.u8(..4) > 0, None, [None; WRITERS as usize]);
    while stays || rng.u8(..16) > 0 {
        let n = rng.usize(1..20);
        let batch =
            if rng.u8(..8) == 0 { rx.next_batch_exact(n).await } else { rx.next_batch(n).await };
        let Some(batch) = batch.unwrap() else {
            let (stats, total) = (rx.stats(), WRITERS * EACH);
            assert!(next.is_none_or(|next| next == total));
            return assert!(
                (total - accepted..=total).contains(&(stats.messages + stats.drops.lagged))
            );
        };
        for _ in 0..if rng.u8(..8) == 0 { 200 } else { 0 } {
            yield_now().await;
        }
        for seen in &batch {
            let (sequence, id) = (seen.sequence().unwrap(), number(&seen));
            assert!(
                *seen == *message(id) && *order.lock().unwrap().entry(sequence).or_insert(id) == id
            );
            assert!(
                next.is_none_or(|next| sequence == next || (lag == Lag::Skip && sequence > next))
            );
            assert!(last_ids[(id % WRITERS) as usize].replace(id) < Some(id));
            next = Some(sequence + 1);
        }
    }
}
