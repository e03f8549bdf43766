//! Writers that wait for room, or are left unpolled, and calls that never wait (promises 2 and 3).

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::task::{JoinHandle, JoinSet, coop, yield_now};
use verbstream::{ErrorKind, RecvQueue, SendQueue, TrySendError, Wait};
use verbstream_tests::*;

conformance!(
    unpolled_sends_of_any_size_and_number_hold_up_no_other,
    unpolled_sends_do_not_keep_try_send_full,
    an_unpolled_large_send_loses_its_turn_and_starts_again,
    large_sends_that_one_task_polls_slowly_all_finish,
    a_send_is_polled_a_few_times_however_many_writers_wait,
    every_call_that_is_always_ready_gives_way,
    a_large_try_send_survives_a_request_for_its_context_during_shutdown,
    no_permit_gets_ahead_of_the_rest_of_a_large_try_send,
    a_large_try_send_that_races_with_permits_is_sent_or_refused,
);
// A link puts a large message together while nobody receives, so a second thread could finish it.
conformance!(one_thread: waiters_behind_a_large_try_send_are_refused_at_shutdown);

/// Gives the number of each message, after checking its bytes.
fn read_to_end(mut rx: RecvQueue) -> JoinHandle<Vec<u64>> {
    tokio::spawn(async move {
        let mut seen = Vec::new();
        while let Some(message) = rx.recv().await.unwrap() {
            assert!(*message == *patterned(number(&message), message.len()));
            seen.push(number(&message));
        }
        seen
    })
}

/// Sends until nothing more is taken, and gives the send that waits.
async fn fill(tx: &SendQueue) -> Parked<impl Future> {
    Parked::new(tx.send_batch(overfill())).await
}

async fn unpolled_sends_of_any_size_and_number_hold_up_no_other(transport: Transport) {
    let (tx, rx) = transport.one_way_with(narrow()).await;
    let _filler = fill(&tx).await;
    let (whole, large) = (patterned(1000, tx.max_reserve()), patterned(1001, MIB));
    let mut unpolled = Vec::new();
    // A grace for each ring of them would take longer than the test may.
    for message in [&whole, &large].repeat(20_000) {
        let mut send = Box::pin(tx.send(message));
        if coop::unconstrained(poll_once(&mut send)).await.is_none() {
            unpolled.push(send);
        }
    }
    let received = read_to_end(rx);
    tx.send(&numbered(2000)).await.unwrap();
    tx.send(&patterned(2001, MIB)).await.unwrap();
    tx.shutdown().await.unwrap();
    assert!(received.await.unwrap().ends_with(&[2000, 2001]));
}

async fn unpolled_sends_do_not_keep_try_send_full(transport: Transport) {
    let (tx, rx) = transport.one_way_with(narrow()).await;
    let (whole, large) = (patterned(1000, tx.max_reserve()), patterned(1001, 4 * MIB));
    let unpolled = Parked::part_way(tx.send(&large)).await;
    for _ in 0..32 {
        let mut send = Box::pin(tx.send(&whole));
        poll_once(&mut send).await;
        std::mem::forget(send);
    }
    let received = read_to_end(rx);
    for message in [patterned(2000, 8), patterned(2001, MIB)] {
        while let Err(error) = tx.try_send(&message) {
            assert!(matches!(error, TrySendError::Full), "{error}");
            yield_now().await;
        }
    }
    tx.shutdown().await.unwrap();
    assert!(received.await.unwrap().ends_with(&[2000, 2001]));
    assert_eq!(unpolled.woken().await.unwrap_err().kind(), ErrorKind::Closed);
}

async fn an_unpolled_large_send_loses_its_turn_and_starts_again(transport: Transport) {
    let (tx, rx) = transport.one_way_with(narrow()).await;
    let first = patterned(0, 3 * MIB);
    let unpolled = Parked::part_way(tx.send(&first)).await;
    let received = read_to_end(rx);
    tx.send(&patterned(1, MIB)).await.unwrap();
    unpolled.woken().await.unwrap();
    tx.shutdown().await.unwrap();
    assert_eq!(received.await.unwrap(), [1, 0]);
}

async fn large_sends_that_one_task_polls_slowly_all_finish(transport: Transport) {
    let (tx, rx) = transport.one_way_with(narrow().wait(Wait::Sleep)).await;
    let received = read_to_end(rx);
    let (first, second) = (patterned(0, 600 * KIB), patterned(1, 600 * KIB));
    let mut both = pin!(async { tokio::try_join!(tx.send(&first), tx.send(&second)) });
    // Each pause is longer than the grace, and neither send may take the other's turn for that.
    while poll_once(&mut both).await.transpose().unwrap().is_none() {
        tokio::time::sleep(Duration::from_millis(80)).await;
    }
    tx.shutdown().await.unwrap();
    assert_eq!(received.await.unwrap(), [0, 1]);
}

async fn a_send_is_polled_a_few_times_however_many_writers_wait(transport: Transport) {
    const WRITERS: usize = 2000;
    /// A woken writer that a stalled thread leaves unpolled for this long has all others woken.
    const GRACE: Duration = Duration::from_millis(50);
    let (tx, mut rx) =
        transport.one_way_with(narrow().abort_on_drop(false).wait(Wait::Sleep)).await;
    let (polls, mut writers) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
    let start = Instant::now();
    for tx in std::iter::repeat_n(tx, WRITERS) {
        let polls = polls.clone();
        writers.spawn(async move {
            let mut sends = pin!(async {
                tx.send(&[1; KIB]).await?;
                tx.send_batch([[2; 64]; 16]).await
            });
            poll_fn(|cx| {
                polls.fetch_add(1, Relaxed);
                sends.as_mut().poll(cx)
            })
            .await
        });
    }
    while rx.next_batch(64).await.unwrap().is_some() {
        yield_now().await;
    }
    assert!(writers.join_all().await.iter().all(Result::is_ok));
    assert_eq!(rx.stats().messages, 17 * WRITERS as u64);
    let (polls, graces) = (polls.load(Relaxed), start.elapsed().div_duration_f64(GRACE) as usize);
    assert!(polls < (8 + graces) * WRITERS, "{WRITERS} writers were polled {polls} times");
}

/// Fails unless a loop of `call` returns to the runtime.
async fn assert_gives_way<F: Future>(name: &str, mut call: impl FnMut() -> F) {
    yield_now().await;
    let calls = async {
        for _ in 0..200 {
            call().await;
        }
    };
    assert!(poll_once(calls).await.is_none(), "a loop of {name} never yields");
}

async fn every_call_that_is_always_ready_gives_way(transport: Transport) {
    // Over verbs, both ends must fit in 8 MiB of locked memory.
    let depth = if transport == Transport::Rdma { 128 } else { 1024 };
    let config = usual().queue_depth(depth).max_message_size(MIB);
    let (tx, _rx) = transport.one_way_with(config).await;
    let too_large = vec![0; 2 * MIB];
    assert_gives_way("batches", || tx.send_batch([[0; 64]; 64])).await;
    assert_gives_way("batches of empty messages", || tx.send_batch([[]; 64])).await;
    assert_gives_way("empty batches", || tx.send_batch([[0; 8]; 0])).await;
    assert_gives_way("`send_some`", || tx.send_some(&[[0; 8]; 2])).await;
    assert_gives_way("dropped permits", || tx.reserve(8)).await;
    assert_gives_way("refused permits", || tx.reserve(2 * MIB)).await;
    assert_gives_way("refused sends", || tx.send(&too_large)).await;
    assert_gives_way("flushes", || tx.flush()).await;
    tx.shutdown().await.unwrap();
    assert_gives_way("shutdowns", || tx.shutdown()).await;
    assert_gives_way("late sends", || tx.send(b"late")).await;
    assert_gives_way("late large sends", || tx.send(&too_large[..MIB])).await;
}

async fn a_large_try_send_survives_a_request_for_its_context_during_shutdown(transport: Transport) {
    let (tx, rx) = transport.one_way_with(narrow()).await;
    tx.with_own_context().unwrap().try_send(&patterned(7, 4 * MIB)).unwrap();
    poll_once(tx.shutdown()).await;
    assert_eq!(tx.with_own_context().unwrap_err().kind(), ErrorKind::Closed);
    let received = read_to_end(rx);
    tx.shutdown().await.unwrap();
    assert_eq!(received.await.unwrap(), [7]);
}

async fn no_permit_gets_ahead_of_the_rest_of_a_large_try_send(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    // Nothing passes an open permit, so no room comes free before the reservation is in line.
    let (blocker, mut sent) = (tx.reserve(8).await.unwrap(), 0);
    while tx.try_send(&patterned(sent, KIB)).is_ok() {
        sent += 1;
    }
    let filler = fill(&tx).await;
    let reserve = Parked::new(tx.reserve(tx.max_reserve())).await;
    drop((filler, blocker));
    // The window empties while the reservation, which was woken as first in line, is not polled.
    expect_numbers(&mut rx, 0..sent).await;
    assert_eq!(rx.waiting().unwrap(), 0);
    tx.flush().await.unwrap();
    let accepted = tx.try_send(&patterned(1000, MIB)).is_ok();
    let received = read_to_end(rx);
    let _permit = reserve.woken().await.unwrap();
    tx.shutdown().await.unwrap();
    assert_eq!(received.await.unwrap().contains(&1000), accepted);
}

async fn a_large_try_send_that_races_with_permits_is_sent_or_refused(transport: Transport) {
    for _ in 0..10 {
        transport.vacated().await;
        let (tx, rx) = transport.one_way_with(narrow()).await;
        let (large, start, stop) = (patterned(7, MIB), Barrier::new(2), AtomicBool::new(false));
        // It takes permits as fast as it can, and keeps the one that it has when it is stopped.
        let rival = || {
            start.wait();
            std::iter::repeat_with(|| tx.reserve(8).now_or_never()).find(|_| stop.load(Relaxed))
        };
        let (accepted, _permit) = std::thread::scope(|scope| {
            let rival = scope.spawn(rival);
            start.wait();
            let accepted = (0..100).any(|_| tx.try_send(&large).is_ok());
            stop.store(true, Relaxed);
            (accepted, rival.join().unwrap())
        });
        let received = read_to_end(rx);
        tx.shutdown().await.unwrap();
        assert_eq!(received.await.unwrap(), Vec::from_iter(accepted.then_some(7)));
    }
}

async fn waiters_behind_a_large_try_send_are_refused_at_shutdown(transport: Transport) {
    let (tx, _rx) = transport.one_way_with(narrow()).await;
    tx.try_send(&patterned(7, 16 * MIB)).unwrap();
    let (send, reserve) = (Parked::new(tx.send(b"late")).await, Parked::new(tx.reserve(8)).await);
    poll_once(tx.shutdown()).await;
    assert_eq!(send.woken().await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(reserve.woken().await.unwrap_err().kind(), ErrorKind::Closed);
    assert!(matches!(tx.try_send(b"late"), Err(TrySendError::Failed(_))));
}
