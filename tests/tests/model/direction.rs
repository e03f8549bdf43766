//! Some senders and their receiver: one random step, and the ways to end.

use std::time::Duration;

use fastrand::Rng;
use futures::future::try_join_all;
use verbstream::{ErrorKind, Message, PeerEvent, Permit, RecvQueue, SendQueue};
use verbstream_tests::KIB;

use crate::ledger::{Entry, Ledger};
use crate::sending::Writer;

pub(crate) struct Direction {
    /// First one for each connection, and then one whose context changes.
    pub(crate) writers: Vec<Writer>,
    pub(crate) connections: usize,
    pub(crate) permits: Vec<(Permit<'static>, Entry)>,
    pub(crate) rx: RecvQueue,
    /// Owned messages, which must never change.
    pub(crate) kept: Vec<(Message, Entry)>,
    pub(crate) ledger: Ledger,
    pub(crate) rng: Rng,
    /// Of each ten steps, how many receive. Few fill the window, and many empty it.
    appetite: u8,
}

impl Direction {
    pub(crate) fn new(mut senders: Vec<SendQueue>, rx: RecvQueue, rng: Rng) -> Self {
        let (connections, mut ledger) = (senders.len(), Ledger::default());
        senders.push(senders[0].with_own_context().unwrap());
        let writers = senders.into_iter().map(|tx| Writer::new(tx, &mut ledger)).collect();
        let (permits, kept) = (Vec::new(), Vec::new());
        Self { writers, connections, permits, rx, kept, ledger, rng, appetite: 0 }
    }

    pub(crate) async fn step(&mut self) {
        if self.rng.u8(..30) == 0 {
            self.appetite = self.rng.u8(..8);
        }
        if self.rng.u8(..10) < self.appetite { self.receive().await } else { self.send().await }
    }

    pub(crate) async fn end(mut self) {
        let mut senders = Vec::from_iter(self.writers.drain(..).map(Writer::cancel));
        senders.truncate(self.connections);
        let permits = Vec::from_iter(self.permits.drain(..).map(|(permit, entry)| {
            self.ledger.settle(entry, false);
            permit
        }));
        let peers = self.rx.peers();
        let ending = self.rng.u8(..if peers.is_some() { 6 } else { 4 });
        println!("ending {ending}");
        match ending {
            0 => {
                let shutdown = try_join_all(senders.iter().map(SendQueue::shutdown));
                tokio::join!(shutdown, self.read_to_end(None)).0.unwrap();
                for permit in permits {
                    assert_eq!(permit.commit().unwrap_err().kind(), ErrorKind::Closed);
                }
                for tx in &senders {
                    assert_eq!(tx.send(b"late").await.unwrap_err().kind(), ErrorKind::Closed);
                }
            }
            1 => {
                drop((senders, permits));
                self.read_to_end(Some(ErrorKind::PeerLost)).await;
            }
            2 => {
                senders.iter().for_each(SendQueue::finish);
                drop((senders, permits));
                self.read_to_end(None).await;
            }
            4 | 5 => {
                let peers = peers.unwrap();
                while peers.count() < self.connections {
                    tokio::task::yield_now().await;
                }
                if ending == 4 {
                    assert!(peers.ids().into_iter().all(|peer| peers.disconnect(peer)));
                    self.read_to_end(None).await;
                } else {
                    // A message that is kept would keep its peer until the grace is over.
                    self.kept.clear();
                    tokio::join!(biased; peers.shutdown(Duration::MAX), self.read_to_end(None));
                }
                for tx in &senders {
                    assert_eq!(tx.send(b"late").await.unwrap_err().kind(), ErrorKind::PeerClosed);
                }
            }
            _ => {
                drop(self.rx);
                for tx in &senders {
                    let error = tx.send_batch(std::iter::repeat([0; KIB])).await.unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::PeerClosed, "{error}");
                }
            }
        }
        for (message, entry) in self.kept {
            assert!(*message == entry.bytes(), "{entry:x?} changed while it was kept");
        }
    }

    /// Each direction must end in `fault`, or else as finished.
    async fn read_to_end(&mut self, fault: Option<ErrorKind>) {
        let (peers, mut left) = (self.rx.peers(), 0);
        while left < self.connections {
            tokio::select! {
                biased;
                event = async { peers.as_ref().unwrap().next_event().await }, if peers.is_some() => {
                    match event {
                        Some(PeerEvent::Joined { .. }) => {}
                        Some(PeerEvent::Left { .. }) if fault.is_none() => left += 1,
                        Some(PeerEvent::Failed { error, .. }) if Some(error.kind()) == fault => left += 1,
                        other => panic!("{other:?}"),
                    }
                }
                batch = self.rx.next_batch(64) => match batch {
                    Ok(Some(batch)) => batch.iter().for_each(|message| _ = self.ledger.receive(&message)),
                    end => {
                        assert_eq!(end.err().map(|error| error.kind()), fault);
                        left = self.connections;
                    }
                },
            }
        }
        assert_eq!(self.ledger.due(), 0, "messages were lost");
    }
}

/// Polls `future` this many times, letting other tasks run in between, and then cancels it.
pub(crate) async fn briefly<F: Future>(polls: u8, future: F) -> Option<F::Output> {
    let mut future = std::pin::pin!(future);
    for _ in 0..polls {
        if let Some(output) = verbstream_tests::poll_once(&mut future).await {
            return Some(output);
        }
        tokio::task::yield_now().await;
    }
    None
}
