//! Large messages that go through a pool (promises 1, 2, 4, 5 and 10).

use std::io::IoSlice;
use std::time::Duration;

use tokio::task::JoinSet;
use verbstream::{Config, ErrorKind, Loan, Message, SendQueue, TrySendError};
use verbstream_tests::*;

conformance!(
    without_a_pool_at_either_end_loans_are_copied_and_counted,
    writers_in_both_directions_share_their_pools,
    slices_make_one_message,
);
conformance!(
    pooled: loans_and_sends_keep_their_order_and_are_read_in_place,
    a_loan_waits_for_messages_in_flight_and_for_nothing_else,
    a_plain_send_waits_for_a_slow_receiver_before_the_pool_is_full,
    a_cancelled_or_forgotten_loan_sends_nothing_and_stalls_nothing,
    a_loan_of_another_connection_is_copied_and_leaves_no_trace,
    a_receiver_that_keeps_every_message_stalls_nobody,
    a_caller_may_gather_more_than_the_pool_holds,
    loans_outlive_their_killed_sender,
        a_waiting_loan_fails_with_its_connection,
    a_flushed_loan_survives_an_abort,
        a_send_that_takes_a_whole_budget_finishes,
    waiting_writers_take_turns_at_a_flat_cost,
);

const POOL: usize = MIB;
const QUARTER: usize = POOL / 4;

fn pooled() -> Config {
    // No keepalive can then cover for a lost wake-up.
    narrow()
        .loan_pool(POOL)
        .link_timeout(Duration::from_secs(300))
        .ack_timeout(Duration::from_millis(500))
}

async fn filled(tx: &SendQueue, n: u64, len: usize) -> Loan {
    let mut loan = tx.loan(len).await.unwrap();
    loan.copy_from_slice(&patterned(n, len));
    loan
}

async fn lend(tx: &SendQueue, n: u64, len: usize) {
    tx.send_loan(filled(tx, n, len).await).await.unwrap();
}

async fn fill_pool(tx: &SendQueue) {
    for n in 0..4 {
        lend(tx, n, QUARTER).await;
    }
    tx.flush().await.unwrap();
}

fn assert_intact(messages: &[Message], len: usize) {
    for (n, message) in (0..).zip(messages) {
        assert!(**message == *patterned(n, len), "message {n} is damaged");
    }
}

async fn loans_and_sends_keep_their_order_and_are_read_in_place(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(pooled()).await;
    let send = async {
        for (round, len) in (0..).zip([16 * KIB + 1, 100_003, POOL, QUARTER + 7]) {
            let mut loan = filled(&tx, 4 * round + 1, len.next_multiple_of(64 * KIB)).await;
            tx.send(&numbered(4 * round)).await.unwrap();
            loan.truncate(len);
            tx.send_loan(loan).await.unwrap();
            tx.send(&patterned(4 * round + 2, len.max(70_001))).await.unwrap();
            tx.send(&numbered(4 * round + 3)).await.unwrap();
        }
        tx.shutdown().await.unwrap();
    };
    tokio::join!(send, async {
        expect_numbers(&mut rx, 0..16).await;
        expect_end(&mut rx).await;
    });
    let (sent, received) = (tx.stats(), rx.stats());
    assert_eq!((sent.messages, sent.copied_loans, received.copied), (16, 0, 0));
    assert_eq!(sent.bytes, received.bytes);
}

async fn without_a_pool_at_either_end_loans_are_copied_and_counted(transport: Transport) {
    let untrusting = pooled().copy_payloads(true);
    for (client, server) in [(narrow(), pooled()), (pooled(), narrow()), (pooled(), untrusting)] {
        let (End { tx, .. }, End { mut rx, .. }) = transport.connect(client, server).await;
        tokio::join!(lend(&tx, 0, QUARTER), expect_numbers(&mut rx, 0..1));
        tx.send_loan(tx.loan(0).await.unwrap()).await.unwrap();
        assert_eq!((rx.recv().await.unwrap().unwrap().len(), tx.stats().copied_loans), (0, 2));
        let error = tx.loan(tx.max_message_size() + 1).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::MessageTooLarge);
    }
}

async fn a_loan_waits_for_messages_in_flight_and_for_nothing_else(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(pooled()).await;
    fill_pool(&tx).await;
    assert_eq!((rx.waiting().unwrap(), tx.stats().queued >= POOL as u64), (4, true));
    drop(poll_once(tx.loan(POOL + 1)).await.expect("no wait could make room for it"));
    let waiting = Parked::new(tx.loan(POOL)).await;
    rx.next_batch(4).await.unwrap().unwrap().release();
    let whole_pool = waiting.woken().await.unwrap();
    assert_eq!(number(&whole_pool), 0, "it should start with the pool's leftovers");
    tokio::join!(lend(&tx, 4, QUARTER), expect_numbers(&mut rx, 4..5));
    assert_eq!(tx.stats().copied_loans, 1);
}

async fn a_plain_send_waits_for_a_slow_receiver_before_the_pool_is_full(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow().loan_pool(2 * POOL)).await;
    let messages = Vec::from_iter((0..5).map(|n| patterned(n, QUARTER)));
    tx.send(&messages[0]).await.unwrap();
    messages[1..4].iter().for_each(|message| tx.try_send(message).unwrap());
    let fifth = Parked::new(tx.send(&messages[4])).await;
    tokio::join!(fifth.woken(), expect_numbers(&mut rx, 0..5)).0.unwrap();
    assert_eq!(rx.stats().copied, 0);
}

async fn a_cancelled_or_forgotten_loan_sends_nothing_and_stalls_nothing(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(pooled()).await;
    std::mem::forget(filled(&tx, 99, QUARTER).await);
    drop(tx.send_loan(filled(&tx, 99, 3 * QUARTER).await));
    // Nothing passes an open permit, so the context stays full.
    let (permit, mut small) = (tx.reserve(8).await.unwrap(), 0);
    while !matches!(tx.try_send(&numbered(small)), Err(TrySendError::Full)) {
        small += 1;
    }
    drop(Parked::new(tx.send_loan(filled(&tx, 99, 3 * QUARTER).await)).await);
    drop(permit);
    tokio::join!(lend(&tx, small, 3 * QUARTER), expect_numbers(&mut rx, 0..small + 1));
    assert_eq!(tx.stats().copied_loans, 0, "the pool has lost memory");
    tokio::join!(tx.shutdown(), expect_end(&mut rx)).0.unwrap();
}

async fn a_loan_of_another_connection_is_copied_and_leaves_no_trace(transport: Transport) {
    let (lender, _lenders_peer) = Transport::Shm.one_way_with(pooled()).await;
    let (tx, mut rx) = transport.one_way_with(pooled()).await;
    tx.send_loan(filled(&lender, 1, POOL).await).await.unwrap();
    expect_numbers(&mut rx, 1..2).await;
    let again = lender.loan(POOL).await.unwrap();
    assert!(*again == vec![0; POOL]);
    lender.send_loan(again).await.unwrap();
    assert_eq!([&tx, &lender].map(|tx| tx.stats().copied_loans), [1, 0]);
}

async fn a_receiver_that_keeps_every_message_stalls_nobody(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(pooled()).await;
    for _ in 0..2 {
        let (mut kept, mut in_place) = (Vec::new(), Vec::new());
        for n in 0..6 {
            lend(&tx, n, QUARTER).await;
            let batch = rx.next_batch(1).await.unwrap().unwrap();
            let borrowed = batch.get(0).unwrap();
            kept.push(borrowed.to_message());
            in_place.push(kept[n as usize].as_ptr() == borrowed.as_ptr());
        }
        assert_eq!(in_place, [true, true, false, false, false, false]);
        assert_intact(&kept, QUARTER);
    }
    assert_eq!(tx.stats().copied_loans, 0);
}

async fn a_caller_may_gather_more_than_the_pool_holds(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(pooled().spill_limit(2 * POOL)).await;
    let sender = tokio::spawn(async move {
        for n in 0..18 {
            lend(&tx, n, QUARTER).await;
        }
    });
    assert_eq!(numbers(&rx.next_batch_exact(6).await.unwrap().unwrap()), Vec::from_iter(0..6));
    assert_eq!(rx.next_batch_exact(12).await.unwrap_err().kind(), ErrorKind::Overflow);
    expect_numbers(&mut rx, 6..18).await;
    sender.await.unwrap();
}

async fn loans_outlive_their_killed_sender(transport: Transport) {
    let listener = transport.server(pooled()).listen(transport.free_address()).await.unwrap();
    let mut command = Peer::command(env!("CARGO_BIN_EXE_peer"), transport, &listener.local_addr());
    let (peer, accepted) = tokio::join!(Peer::start(command.arg("lend=3")), listener.accept());
    let End { mut rx, tx } = accepted.unwrap().into();
    let mut kept = vec![rx.next_batch(1).await.unwrap().unwrap().get(0).unwrap().to_message()];
    peer.kill().await;
    assert_eq!(tx.closed().await.kind(), ErrorKind::PeerLost);
    kept.extend(rx.next_batch_exact(9).await.unwrap().unwrap().iter().map(|it| it.to_message()));
    assert_eq!((rx.recv().await.unwrap_err().kind(), rx.stats().copied), (ErrorKind::PeerLost, 0));
    drop((rx, tx, listener));
    assert_eq!(kept.len(), 3);
    assert_intact(&kept, QUARTER);
}

async fn a_waiting_loan_fails_with_its_connection(transport: Transport) {
    let (tx, rx) = transport.one_way_with(pooled()).await;
    let mut held = filled(&tx, 9, QUARTER).await;
    lend(&tx, 0, 3 * QUARTER).await;
    let waiting = Parked::new(tx.loan(QUARTER)).await;
    tx.abort();
    assert_eq!(waiting.woken().await.unwrap_err().kind(), ErrorKind::Closed);
    drop(rx);
    held.fill(1);
    assert_eq!(tx.send_loan(held).await.unwrap_err().kind(), ErrorKind::Closed);
}

async fn a_flushed_loan_survives_an_abort(transport: Transport) {
    let (client, mut server) = transport.pair_with(pooled()).await;
    fill_pool(&client.tx).await;
    client.tx.abort();
    expect_numbers(&mut server.rx, 0..4).await;
    assert_eq!(server.rx.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
}

/// The loans are more than a device has memory windows for.
async fn writers_in_both_directions_share_their_pools(transport: Transport) {
    const EACH: u64 = 24;
    let (client, server) = transport.pair_with(pooled().abort_on_drop(false)).await;
    let mut tasks = JoinSet::new();
    for End { mut rx, tx } in [client, server] {
        for (writer, tx) in (0..).zip([tx.clone(), tx.with_own_context().unwrap(), tx]) {
            tasks.spawn(async move {
                for n in writer * EACH..(writer + 1) * EACH {
                    lend(&tx, n, 17 * KIB + n as usize).await;
                }
            });
        }
        tasks.spawn(async move {
            let mut next = [0, EACH, 2 * EACH];
            while let Some(message) = rx.recv().await.unwrap() {
                let n = &mut next[(number(&message) / EACH) as usize];
                assert!(*message == *patterned(*n, 17 * KIB + *n as usize), "message {n}");
                *n += 1;
            }
            assert_eq!(next, [EACH, 2 * EACH, 3 * EACH]);
        });
    }
    tasks.join_all().await;
}

async fn a_send_that_takes_a_whole_budget_finishes(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(pooled().loan_pool(2 * MIB)).await;
    tx.send_loan(tx.loan(QUARTER).await.unwrap()).await.unwrap();
    rx.next_batch(1).await.unwrap().unwrap().release();
    let sender = tokio::spawn(async move { tx.send(&patterned(0, 2 * MIB)).await.map(|()| tx) });
    let tx = sender.await.unwrap().unwrap();
    tx.shutdown().await.unwrap();
    assert!(
        transport == Transport::Shm || tx.stats().queued < MIB as u64,
        "the peer has its own copy"
    );
    expect_numbers(&mut rx, 0..1).await;
}

async fn slices_make_one_message(transport: Transport) {
    for config in [pooled(), narrow()] {
        let (tx, mut rx) = transport.one_way_with(config.max_message_size(QUARTER)).await;
        for len in [0, 9, tx.max_reserve(), tx.max_reserve() + 1, QUARTER] {
            let whole = patterned(5, len);
            let slices = [&whole[..len / 3], &[], &whole[len / 3..]].map(IoSlice::new);
            let (sent, received) = tokio::join!(tx.send_vectored(&slices), rx.recv());
            assert!(sent.is_ok() && *received.unwrap().unwrap() == *whole, "{len} bytes");
        }
        let whole = vec![0; QUARTER];
        let error =
            tx.send_vectored(&[IoSlice::new(&whole), IoSlice::new(b"!")]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::MessageTooLarge);
    }
}

async fn waiting_writers_take_turns_at_a_flat_cost(transport: Transport) {
    const WRITERS: u64 = 64;
    let ((tx, mut rx), mut writers) =
        (transport.one_way_with(pooled().wait(verbstream::Wait::Sleep)).await, Vec::new());
    fill_pool(&tx).await;
    for n in 4..4 + WRITERS {
        let (tx, mut polls) = (tx.clone(), 0);
        let mut lending = Box::pin(async move { lend(&tx, n, QUARTER).await });
        assert!(poll_once(&mut lending).await.is_none());
        writers.push(tokio::spawn(std::future::poll_fn(move |cx| {
            polls += 1;
            lending.as_mut().poll(cx).map(|()| polls)
        })));
    }
    let mut seen = Vec::new();
    while seen.len() < 4 + WRITERS as usize {
        seen.extend(numbers(&rx.next_batch(1).await.unwrap().unwrap()));
    }
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..4 + WRITERS));
    let polls: u64 = futures::future::try_join_all(writers).await.unwrap().into_iter().sum();
    assert!(polls < 12 * WRITERS, "{polls} polls");
}
