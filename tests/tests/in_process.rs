//! Queues that need no address: `Connection::pair` and a user's own source.

use std::io;
use std::sync::mpsc;
use std::task::{Context, Poll};

use verbstream::source::{CompletionSource, Drained, Prefetch, Signal};
use verbstream::{Config, Connection, RecvQueue};
use verbstream_tests::*;

#[test]
fn a_pair_is_connected_both_ways() {
    run(Flavor::CurrentThread, async {
        let mut ends = <[_; 2]>::from(Connection::pair().unwrap()).map(End::from);
        for (from, to) in [(0, 1), (1, 0)] {
            queue(&ends[from].tx, 0..3).await;
            ends[from].tx.shutdown().await.unwrap();
            expect_numbers(&mut ends[to].rx, 0..3).await;
            expect_end(&mut ends[to].rx).await;
        }
    });
}

#[test]
fn a_pair_follows_its_config() {
    run(Flavor::CurrentThread, async {
        let (one, _other) = Config::new().queue_depth(4).pair().unwrap();
        assert_eq!(End::from(one).rx.capacity(), 4);
    });
}

#[test]
fn a_pair_outside_a_runtime_is_an_error_and_not_a_panic() {
    let error = Connection::pair().unwrap_err();
    assert!(error.to_string().contains("runtime"), "{error}");
}

struct ChannelSource(mpsc::Receiver<io::Result<Vec<u8>>>, Signal);

impl CompletionSource for ChannelSource {
    type Item = Vec<u8>;

    fn drain(&mut self, buffer: &mut Prefetch<Vec<u8>>) -> io::Result<Drained> {
        while !buffer.is_full() {
            match self.0.try_recv() {
                Ok(message) => buffer.push(message?),
                Err(mpsc::TryRecvError::Empty) => return Ok(Drained::Empty),
                Err(mpsc::TryRecvError::Disconnected) => return Ok(Drained::Ended),
            }
        }
        Ok(Drained::More)
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.1.poll_notified(cx).map(Ok)
    }
}

fn channel() -> (mpsc::Sender<io::Result<Vec<u8>>>, Signal, RecvQueue) {
    let ((sender, receiver), signal) = (mpsc::channel(), Signal::new());
    (sender, signal.clone(), RecvQueue::from_source(ChannelSource(receiver, signal)))
}

#[test]
fn a_users_source_wakes_batches_and_ends() {
    run(Flavor::CurrentThread, async {
        let (sender, signal, mut rx) = channel();
        let next = Parked::new(rx.next_batch(3)).await;
        (0..5).for_each(|n| sender.send(Ok(patterned(n, 100))).unwrap());
        signal.notify();
        let batch = next.woken().await.unwrap().unwrap();
        assert_eq!((numbers(&batch), batch.backlog()), (vec![0, 1, 2], 2));
        drop(sender);
        expect_numbers(&mut rx, 3..5).await;
        expect_end(&mut rx).await;
        assert_eq!(rx.stats().bytes, 500);
    });
}

#[test]
fn a_users_source_fails_after_its_messages() {
    run(Flavor::CurrentThread, async {
        let (sender, _signal, mut rx) = channel();
        sender.send(Ok(patterned(0, 8))).unwrap();
        sender.send(Err(io::Error::other("the tape snapped"))).unwrap();
        expect_numbers(&mut rx, 0..1).await;
        let error = rx.recv().await.unwrap_err();
        assert!(error.is_fatal() && error.to_string().contains("the tape snapped"), "{error}");
    });
}

#[test]
fn a_users_source_takes_a_config_and_keeps_its_error() {
    run(Flavor::CurrentThread, async {
        let (sender, receiver) = mpsc::channel();
        let source = ChannelSource(receiver, Signal::new());
        let mut rx = Config::new().prefetch(0).from_source(source).unwrap();
        (0..5).for_each(|n| sender.send(Ok(patterned(n, 8))).unwrap());
        sender.send(Err(io::Error::from_raw_os_error(5))).unwrap();
        assert_eq!(rx.next_batch(2).await.unwrap().unwrap().backlog(), 0);
        expect_numbers(&mut rx, 2..5).await;
        let error = rx.recv().await.unwrap_err();
        assert_eq!(error.raw_os_error(), Some(5));
        assert!(std::error::Error::source(&error).unwrap().to_string().contains("os error 5"));
    });
}

#[test]
fn streams_and_the_sink_give_their_queues_back_with_nothing_lost() {
    use futures::{SinkExt, StreamExt};

    run(Flavor::CurrentThread, async {
        let (tx, rx) = Transport::Shm.one_way().await;
        let mut sink = tx.into_sink();
        sink.send(patterned(0, 8).into()).await.unwrap();
        queue(&sink.into_inner(), 1..10).await;
        let mut stream = rx.into_stream();
        for n in 0..2 {
            assert_eq!(number(&stream.next().await.unwrap().unwrap()), n);
        }
        let mut batches = stream.into_inner().into_batches(3);
        assert_eq!(batches.next().await.unwrap().unwrap().len(), 3);
        expect_numbers(&mut batches.into_inner(), 5..10).await;
    });
}
