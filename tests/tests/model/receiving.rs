//! A random step of the receiver.

use std::time::Duration;

use verbstream::{Batch, TryRecvError};

use crate::direction::{Direction, briefly};
use crate::ledger::Ledger;

/// Waits for a call that `must` complete, and soon cancels any other.
async fn attempt<F: Future>(must: bool, call: F) -> Option<F::Output> {
    if must { Some(call.await) } else { briefly(2, call).await }
}

fn strike(ledger: &mut Ledger, batch: &Batch<'_>, n: usize) {
    assert!((1..=n).contains(&batch.len()) && batch.iter().count() == batch.len());
    assert!(batch.len() + batch.backlog() <= ledger.possible());
    batch.iter().for_each(|message| _ = ledger.receive(&message));
}

impl Direction {
    pub(crate) async fn receive(&mut self) {
        let Self { rx, ledger, rng, kept, .. } = self;
        let most = rng.choice([1, 8, 500]).unwrap();
        let (n, due, patient) = (rng.usize(1..=most), ledger.due(), rng.bool());
        let (one_must, all_must) = (patient && due > 0, patient && due >= n);
        let call = rng.u8(..16);
        println!("receive call {call}: n {n}, {due} due, patient {patient}");
        match call {
            0..3 => {
                if let Some(batch) = attempt(all_must, rx.next_batch_exact(n)).await {
                    let batch = batch.unwrap().unwrap();
                    assert_eq!(batch.len(), n);
                    strike(ledger, &batch, n);
                }
            }
            3 => {
                let call = rx.next_batch_within(n, Duration::from_micros(rng.u64(..200)));
                if let Some(batch) = attempt(one_must, call).await {
                    strike(ledger, &batch.unwrap().unwrap(), n);
                }
            }
            4 | 5 => {
                if let Some(message) = attempt(one_must, rx.recv()).await {
                    let message = message.unwrap().unwrap();
                    let entry = ledger.receive(&message);
                    kept.push((message, entry));
                }
            }
            6 => {
                if let Some(batch) = attempt(one_must, rx.peek(n)).await {
                    let seen = Vec::from_iter(batch.unwrap().unwrap().iter().map(|m| m.to_vec()));
                    let batch = rx.try_next_batch(seen.len()).unwrap();
                    assert!(batch.iter().map(|message| message.payload()).eq(&seen));
                    strike(ledger, &batch, n);
                }
            }
            7 | 8 => match rx.try_next_batch(n) {
                Ok(batch) => strike(ledger, &batch, n),
                Err(TryRecvError::Empty) => {}
                Err(error) => panic!("{error}"),
            },
            9 => {
                if let Some(waiting) = attempt(all_must, rx.wait_for(n)).await {
                    assert!((n..=ledger.possible()).contains(&waiting.unwrap()));
                }
            }
            10 => {
                // Gives the last batch back, which a watcher cannot do.
                rx.waiting().unwrap();
                if let Some(waiting) = attempt(all_must, rx.watcher().wait_for(n)).await {
                    assert!((n..=ledger.possible()).contains(&waiting.unwrap()));
                }
            }
            11 if due > 0 && due == ledger.possible() => {
                assert_eq!(rx.wait_for(due).await.unwrap(), due);
                let gone = rx.discard().unwrap();
                assert_eq!((gone.messages, gone.bytes), (due as u64, ledger.discard() as u64));
            }
            12 => assert!(rx.waiting().unwrap() <= ledger.possible()),
            _ => {
                if let Some(batch) = attempt(one_must, rx.next_batch(n)).await {
                    let batch = batch.unwrap().unwrap();
                    strike(ledger, &batch, n);
                    if rng.bool() {
                        batch.release();
                    }
                }
            }
        }
    }
}
