//! Random messages, calls and pauses, with every byte and each peer's order checked.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use futures::TryStreamExt;
use verbstream::{Config, ErrorKind, PeerId, Peers, RecvQueue, SendQueue, TryRecvError, Watcher};
use verbstream_tests::*;

use crate::server::Server;

conformance!(random_calls_and_pauses_keep_every_byte_in_order);

const PEERS: usize = 6;
const BURSTS: usize = 24;

/// What each peer sends, and how much of it has come.
#[derive(Default)]
struct Model {
    seed: u64,
    sent: HashMap<PeerId, Vec<Vec<u8>>>,
    taken: HashMap<PeerId, usize>,
    /// The peers that the consumer itself has paused.
    paused: HashSet<PeerId>,
}

impl Model {
    fn see<M: AsRef<[u8]>>(&mut self, messages: impl Iterator<Item = (Option<PeerId>, M)>) {
        for (peer, message) in messages {
            let (peer, seed) = (peer.unwrap(), self.seed);
            let index = self.taken.entry(peer).or_default();
            assert!(!self.paused.contains(&peer), "seed {seed}: {peer:?} is paused");
            let is_right = self.sent[&peer][*index] == message.as_ref();
            assert!(is_right, "seed {seed}: message {index} of {peer:?} is wrong");
            *index += 1;
        }
    }

    fn left(&self) -> usize {
        self.sent.values().map(Vec::len).sum::<usize>() - self.taken.values().sum::<usize>()
    }

    /// Makes one call, and returns `false` at the end.
    async fn call(&mut self, rx: &mut RecvQueue, call: u32, n: usize) -> bool {
        let before = self.taken.clone();
        let batch = match call {
            0 => rx.peek(n).await,
            1 => rx.next_batch_exact(n).await,
            2 => rx.next_batch_within(n, Duration::from_micros(100)).await,
            3 => match rx.try_next_batch(n) {
                Err(TryRecvError::Empty | TryRecvError::Closed) => return true,
                batch => Ok(Some(batch.unwrap())),
            },
            4..7 => {
                let Some(message) = rx.recv().await.unwrap() else { return false };
                self.see([(message.peer(), message)].into_iter());
                return true;
            }
            _ => rx.next_batch(n).await,
        };
        let batch = match batch {
            Err(error) if call == 1 && error.kind() == ErrorKind::Overflow => return true,
            Ok(None) => return false,
            batch => batch.unwrap().unwrap(),
        };
        assert!((1..=n).contains(&batch.len()) && batch.iter().count() == batch.len());
        self.see(batch.iter().map(|message| (message.peer(), message)));
        assert!(batch.backlog() < 1 << 30, "seed {}: the backlog has wrapped", self.seed);
        if call == 0 {
            self.taken = before;
        }
        true
    }
}

fn burst(rng: &mut Rng) -> Vec<Vec<u8>> {
    let alike = rng.usize(1..200);
    let (count, lens) = match rng.u32(..8) {
        0 => (rng.usize(1..400), 0..1),
        1 => (1, 10 * KIB..200 * KIB),
        2 => (rng.usize(1..8), 0..20 * KIB),
        3 | 4 => (rng.usize(1..200), alike..alike + 1),
        5 => (rng.usize(1..200), 0..3),
        _ => (rng.usize(1..200), 0..150),
    };
    (0..count).map(|_| patterned(rng.u64(..), rng.usize(lens.clone()))).collect()
}

async fn send(tx: SendQueue, bursts: Vec<Vec<Vec<u8>>>, mut rng: Rng) -> verbstream::Result<()> {
    for burst in bursts {
        if rng.bool() {
            tx.send_batch(&burst).await?;
            continue;
        }
        for message in &burst {
            tx.send(message).await?;
        }
    }
    tx.shutdown().await
}

/// Pauses and resumes `ids` and counts, until `done`. It soon ends the first of them.
fn meddle(peers: &Peers, watcher: &Watcher, ids: &[PeerId], done: &AtomicBool, mut rng: Rng) {
    while !done.load(Relaxed) {
        let id = ids[rng.usize(..ids.len())];
        peers.pause(id);
        for _ in 0..rng.u32(..20) {
            assert!(watcher.waiting().unwrap_or(0) < 1 << 30, "the count has wrapped");
        }
        match rng.u32(..400) {
            0 => peers.abort(ids[0]),
            1 => peers.disconnect(ids[0]),
            _ => false,
        };
        peers.resume(id);
        thread::sleep(Duration::from_micros(rng.u64(..200)));
    }
}

async fn round(transport: Transport, config: Config, seed: u64) {
    let (mut rng, mut model) = (Rng::with_seed(seed), Model { seed, ..Model::default() });
    let server = Server::start(transport, config.link_timeout(Duration::from_secs(3600))).await;
    let (mut ids, mut senders) = (Vec::new(), Vec::new());
    for _ in 0..PEERS {
        let (id, client) = server.join().await;
        let bursts = Vec::from_iter((0..BURSTS).map(|_| burst(&mut rng)));
        model.sent.insert(id, bursts.concat());
        ids.push(id);
        senders.push((tokio::spawn(send(client.tx, bursts, rng.fork())), client.rx));
    }
    let Server { mut rx, peers, .. } = server;
    peers.stop_accepting();
    let done = Arc::new(AtomicBool::new(false));
    let (theirs, ours) = ids.split_at(PEERS / 2);
    let meddler = {
        let (peers, watcher, done) = (peers.clone(), rx.watcher(), done.clone());
        let (ids, rng) = (theirs.to_vec(), rng.fork());
        thread::spawn(move || meddle(&peers, &watcher, &ids, &done, rng))
    };

    let tail = if seed.is_multiple_of(2) { 0 } else { model.left() / 3 };
    let mut is_open = true;
    while is_open && (tail == 0 || model.left() > tail) {
        let (call, most) = (rng.u32(..12), [2, 2, 8, 100, 300][rng.usize(..5)]);
        let (n, id) = (rng.usize(1..most), ours[rng.usize(..ours.len())]);
        match rng.u32(..12) {
            0 => _ = (peers.pause(id), model.paused.insert(id)),
            1..3 => model.paused.drain().for_each(|id| _ = peers.resume(id)),
            _ => {}
        }
        // With nobody paused for good, a call must end by itself.
        is_open = match model.paused.is_empty() {
            true => model.call(&mut rx, call, n).await,
            false => poll_once(model.call(&mut rx, call, n)).await.unwrap_or(true),
        };
    }
    model.paused.drain().for_each(|id| _ = peers.resume(id));
    let (n, mut rest) = (rng.usize(1..100), Vec::new());
    match seed / 2 % 4 {
        0 => rest = rx.into_stream().try_collect().await.unwrap(),
        1 => rest = rx.into_batches(n).try_concat().await.unwrap(),
        2 => rest = rx.into_batches_within(n, Duration::ZERO).try_concat().await.unwrap(),
        _ => {
            let rx = rx.into_shared();
            while rx.recv_many(&mut rest, n).await.unwrap() > 0 {}
        }
    }
    model.see(rest.iter().map(|message| (message.peer(), message)));
    done.store(true, Relaxed);
    meddler.join().unwrap();
    for (id, (sender, _)) in ids.iter().zip(senders).skip(1) {
        sender.await.unwrap().unwrap();
        assert_eq!(model.taken[id], model.sent[id].len(), "seed {seed}");
    }
}

async fn random_calls_and_pauses_keep_every_byte_in_order(transport: Transport) {
    let configs = [
        usual(),
        narrow().prefetch(0),
        narrow().copy_payloads(true),
        narrow().spill_limit(64 * KIB).prefetch(100),
        usual().queue_depth(1),
    ];
    // A device is emulated, and far slower.
    let rounds = if matches!(transport, Transport::Shm) { 10 } else { 2 };
    for (seed, config) in (0..rounds).zip(configs.iter().cycle()) {
        round(transport, config.clone(), seed).await;
    }
}
