//! The sending side, on a transmitter that completes only when it is told to.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::poll;
use verbstream_cq::Signal;
use verbstream_pages::Memory;

use super::{CONTEXT_LEN, Datagram, Transmitter, send_queue};
use crate::{Config, Error, ErrorKind, Result, SendQueue, TrySendError, lock};

const DEPTH: usize = 3;
const MTU: usize = 1024;

/// Like a card, it reads a datagram's bytes only as that leaves.
#[derive(Clone, Default)]
struct Card(Arc<Mutex<State>>, Signal);

#[derive(Default)]
struct State {
    contexts: Vec<Arc<Memory>>,
    /// The context, offset and length of each.
    queued: VecDeque<(usize, usize, usize)>,
    unreported: usize,
    fault: Option<Error>,
}

impl Card {
    fn with_queue(config: &Config) -> (Self, SendQueue) {
        let card = Self::default();
        (card.clone(), send_queue(card, MTU, config, None).unwrap())
    }

    /// Waits for the oldest datagram, and lets it leave.
    async fn next(&self) -> Vec<u8> {
        while lock(&self.0).queued.is_empty() {
            tokio::task::yield_now().await;
        }
        let mut state = lock(&self.0);
        let (context, offset, len) = state.queued.pop_front().unwrap();
        // SAFETY: the datagram is accepted, and not yet reported as completed.
        let bytes = unsafe {
            std::slice::from_raw_parts(state.contexts[context].as_ptr().add(offset), len).to_vec()
        };
        state.unreported += 1;
        self.1.notify();
        bytes
    }
}

// SAFETY: each context is a mapping of its own, and `next` reads a datagram before reporting it.
unsafe impl Transmitter for Card {
    fn open_context(&mut self, _: usize) -> Result<Arc<Memory>> {
        let memory = Arc::new(Memory::new(CONTEXT_LEN).unwrap());
        lock(&self.0).contexts.push(memory.clone());
        Ok(memory)
    }

    fn transmit<'a>(&mut self, datagrams: impl Iterator<Item = Datagram<'a>>) -> Result<usize> {
        let queued = &mut lock(&self.0).queued;
        let before = queued.len();
        let fitting = datagrams.take(DEPTH - before);
        queued.extend(fitting.map(|sent| (sent.context, sent.offset, sent.bytes.len())));
        Ok(queued.len() - before)
    }

    fn completed(&mut self) -> Result<usize> {
        let mut state = lock(&self.0);
        state.fault.clone().map_or(Ok(std::mem::take(&mut state.unreported)), Err)
    }

    fn arm(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.1.poll_notified(cx).map(Ok)
    }
}

/// The deadline is looked at first, so that its wake-up cannot cover for a lost one.
async fn in_time(test: impl Future<Output = ()>) {
    tokio::select! {
        biased;
        () = tokio::time::sleep(Duration::from_secs(20)) => panic!("the test hangs"),
        () = test => {}
    }
}

/// Runs of five messages have the same length, from 0 to the MTU.
fn message(n: usize) -> Vec<u8> {
    vec![n as u8; n / 5 * 97 % (MTU + 1)]
}

#[tokio::test]
async fn blocks_are_reused_only_after_their_last_datagram_has_left() {
    in_time(async {
        const COUNT: usize = 3000;
        let (card, tx) = Card::with_queue(&Config::new());
        let sending = tokio::spawn(async move { tx.send_batch((0..COUNT).map(message)).await });
        for n in 0..COUNT {
            assert!(card.next().await == message(n), "message {n} is damaged");
        }
        sending.await.unwrap().unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_full_context_does_not_starve_another() {
    in_time(async {
        let (card, tx) = Card::with_queue(&Config::new());
        let own = tx.with_own_context().unwrap();
        while tx.try_send(b"flood").is_ok() {}
        own.try_send(b"other").unwrap();
        let mut ahead = 0;
        while card.next().await == b"flood" {
            ahead += 1;
            // Keeps the first context full.
            let _ = tx.try_send(b"flood");
            assert!(ahead < 300, "only what was read ahead may go first");
        }
    })
    .await;
}

#[tokio::test]
async fn a_flush_waits_for_the_last_datagram_of_a_batch() {
    in_time(async {
        let (card, tx) = Card::with_queue(&Config::new());
        tx.send_batch(["a", "b", "cc", "dd", "ee"]).await.unwrap();
        let mut flush = pin!(tx.flush());
        for _ in 0..5 {
            assert!(poll!(pin!(tx.flush())).is_pending() && poll!(&mut flush).is_pending());
            card.next().await;
        }
        flush.await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_shutdown_whose_datagrams_never_leave_times_out() {
    in_time(async {
        let (card, tx) = Card::with_queue(&Config::new().close_timeout(Duration::from_millis(1)));
        tx.send(b"stuck").await.unwrap();
        let error = tx.shutdown().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert!(error.to_string().contains("none of the last datagrams"), "{error}");
        // The transmitter goes although the handle stays.
        while Arc::strong_count(&card.0) > 1 {
            tokio::task::yield_now().await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_failed_datagram_fails_every_call_from_then_on() {
    in_time(async {
        let (card, tx) = Card::with_queue(&Config::new());
        tx.send(b"doomed").await.unwrap();
        let mut flush = pin!(tx.flush());
        assert!(poll!(&mut flush).is_pending());
        lock(&card.0).fault = Some(Error::new(ErrorKind::Device, "broken"));
        card.1.notify();
        let flushed = flush.await.unwrap_err();
        let Err(TrySendError::Failed(tried)) = tx.try_send(b"late") else { panic!("not refused") };
        for error in [flushed, tried, tx.shutdown().await.unwrap_err()] {
            assert!(error.kind() == ErrorKind::Device && error.is_fatal(), "{error}");
        }
    })
    .await;
}
