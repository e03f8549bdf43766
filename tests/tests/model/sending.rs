//! A random step of a sender.

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use verbstream::{Permit, SendQueue, TrySendError};

use crate::direction::{Direction, briefly};
use crate::ledger::{Entry, Fate, Ledger};

const MAX_PERMITS: usize = 3;

/// What a call did.
enum Done {
    Sent(Vec<Entry>),
    Batch(u64),
    Reserved(Permit<'static>, Entry),
}

/// A handle, which makes one call at a time.
pub(crate) struct Writer {
    tx: SendQueue,
    lane: usize,
    /// The set polls the call only once its own waker has fired, so a lost wake-up hangs.
    call: FuturesUnordered<BoxFuture<'static, Done>>,
}

impl Writer {
    pub(crate) fn new(tx: SendQueue, ledger: &mut Ledger) -> Self {
        Self { tx, lane: ledger.open_lane(), call: FuturesUnordered::new() }
    }

    pub(crate) fn cancel(self) -> SendQueue {
        self.tx
    }
}

impl Direction {
    pub(crate) async fn send(&mut self) {
        let index = self.rng.usize(..self.writers.len());
        let is_idle = self.writers[index].call.is_empty();
        let step = self.rng.u8(..16);
        println!("send step {step}: writer {index}, idle {is_idle}");
        match step {
            0..3 if !self.permits.is_empty() => self.settle_permit(),
            3 if index == self.connections => {
                let tx = self.writers[self.rng.usize(..index)].tx.with_own_context().unwrap();
                self.writers[index] = Writer::new(tx, &mut self.ledger);
            }
            4..6 if is_idle => self.try_send(index),
            _ if is_idle => {
                self.start_call(index);
                self.poll_call(index).await;
            }
            0..7 => self.writers[index].call.clear(),
            7..10 if self.permits.is_empty() => self.finish_call(index).await,
            _ => self.poll_call(index).await,
        }
    }

    fn draft(&mut self, index: usize, least: usize, large: bool) -> Entry {
        let Writer { tx, lane, .. } = &self.writers[index];
        let whole = tx.max_reserve();
        let len = match self.rng.u8(..16) {
            0 => 0,
            1 => 64,
            2 | 3 if large => self.rng.usize(..=whole),
            4 if large => self.rng.usize(whole - 16..whole + 16),
            5 if large => self.rng.usize(whole..12 * whole),
            _ => self.rng.usize(..200),
        };
        self.ledger.draft(*lane, len.max(least))
    }

    fn drafts(&mut self, index: usize, least: usize) -> Vec<Entry> {
        let large = self.rng.bool();
        let count = self.rng.usize(1..if large { 8 } else { 200 });
        (0..count).map(|_| self.draft(index, least, large)).collect()
    }

    fn try_send(&mut self, index: usize) {
        let entry = self.draft(index, 0, true);
        match self.writers[index].tx.try_send(&entry.bytes()) {
            Ok(()) => self.ledger.add(entry, Fate::Sent),
            Err(TrySendError::Full) => {}
            Err(error) => panic!("{error}"),
        }
    }

    fn start_call(&mut self, index: usize) {
        let tx = self.writers[index].tx.clone();
        let call: BoxFuture<'static, Done> = match self.rng.u8(..10) {
            0 | 1 => {
                // With their ids, or it would not show where a prefix ends.
                let entries = self.drafts(index, 8);
                let first = entries[0].id;
                entries.iter().for_each(|entry| self.ledger.add(*entry, Fate::InBatch(first)));
                Box::pin(async move {
                    tx.send_batch(entries.iter().map(Entry::bytes)).await.unwrap();
                    Done::Batch(first)
                })
            }
            2 | 3 => {
                let entries = self.drafts(index, 0);
                Box::pin(async move {
                    let messages = Vec::from_iter(entries.iter().map(Entry::bytes));
                    let sent = tx.send_some(&messages).await.unwrap();
                    assert!(sent > 0);
                    Done::Sent(entries[..sent].to_vec())
                })
            }
            4 if self.permits.len() < MAX_PERMITS => {
                let mut entry = self.draft(index, 8, true);
                entry.len = entry.len.min(tx.max_reserve());
                Box::pin(async move {
                    Done::Reserved(tx.reserve_owned(entry.len).await.unwrap(), entry)
                })
            }
            5 => Box::pin(async move {
                tx.flush().await.unwrap();
                Done::Sent(Vec::new())
            }),
            _ => {
                let entry = self.draft(index, 0, true);
                Box::pin(async move {
                    tx.send(&entry.bytes()).await.unwrap();
                    Done::Sent(vec![entry])
                })
            }
        };
        self.writers[index].call.push(call);
    }

    async fn poll_call(&mut self, index: usize) {
        if let Some(done) = briefly(self.rng.u8(1..4), self.writers[index].call.next()).await {
            self.record(done.unwrap());
        }
    }

    /// With no permit open, receiving is all that a call can need.
    async fn finish_call(&mut self, index: usize) {
        loop {
            tokio::select! {
                biased;
                done = self.writers[index].call.next() => return self.record(done.unwrap()),
                batch = self.rx.next_batch(64) => for message in &batch.unwrap().unwrap() {
                    self.ledger.receive(&message);
                },
            }
        }
    }

    fn record(&mut self, done: Done) {
        match done {
            Done::Sent(entries) => {
                entries.iter().for_each(|sent| self.ledger.add(*sent, Fate::Sent))
            }
            Done::Batch(first) => self.ledger.finish_batch(first),
            Done::Reserved(permit, entry) => {
                self.ledger.add(entry, Fate::Reserved);
                self.permits.push((permit, entry));
            }
        }
    }

    fn settle_permit(&mut self) {
        let (mut permit, mut entry) =
            self.permits.swap_remove(self.rng.usize(..self.permits.len()));
        permit.copy_from_slice(&entry.bytes());
        if self.rng.bool() {
            entry.len = self.rng.usize(8..=entry.len);
            permit.truncate(entry.len);
        }
        let commit = self.rng.u8(..3) > 0;
        if self.rng.u8(..3) == 0 {
            let (front, back) = permit.split_at(self.rng.usize(..=entry.len));
            back.commit().unwrap();
            if commit {
                front.commit().unwrap();
            }
        } else if commit {
            permit.commit().unwrap();
        }
        self.ledger.settle(entry, commit);
    }
}
