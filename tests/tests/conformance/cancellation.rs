//! Promise 2: dropping or forgetting a future loses no message and delivers none in part.

use std::future::ready;
use std::mem;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::yield_now;
use verbstream::RecvQueue;
use verbstream_tests::*;

conformance!(
    a_receive_cancelled_at_every_await_point_loses_nothing,
    a_receive_cancelled_after_its_wake_up_loses_nothing,
    a_cancelled_gathering_call_keeps_what_it_gathered,
    rx_is_usable_in_the_other_arms_of_a_select,
    a_cancelled_send_delivers_nothing,
    a_cancelled_send_some_delivers_nothing,
    a_cancelled_send_batch_delivers_a_prefix_of_whole_messages,
    a_cancelled_shutdown_can_be_awaited_again,
    forgetting_a_batch_or_a_receive_loses_nothing,
);

/// Makes one of the receive calls, and gives the numbers that it took.
async fn receive(rx: &mut RecvQueue, call: usize) -> Vec<u64> {
    let batch = match call % 6 {
        0 => rx.next_batch(5).await,
        1 => rx.next_batch_exact(50).await,
        2 => rx.next_batch_within(50, Duration::from_millis(1)).await,
        3 => return Vec::from_iter(rx.recv().await.unwrap().map(|message| number(&message))),
        4 => rx.peek(5).await.map(|_| None),
        _ => rx.wait_for(50).await.map(|_| None),
    };
    batch.unwrap().as_ref().map(numbers).unwrap_or_default()
}

async fn a_receive_cancelled_at_every_await_point_loses_nothing(transport: Transport) {
    const COUNT: u64 = 600;
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let sender = tokio::spawn(async move {
        for n in 0..COUNT {
            tx.send(&patterned(n, if n % 100 == 99 { 200 * KIB } else { KIB })).await.unwrap();
            yield_now().await;
        }
        tx.finish();
    });
    let mut got = Vec::new();
    // 6 calls and 5 lifetimes are coprime, so each call is cut short after 0 to 4 polls.
    for round in 0.. {
        let mut call = Box::pin(receive(&mut rx, round));
        for _ in 0..round % 5 {
            if let Some(taken) = poll_once(&mut call).await {
                got.extend(taken);
                break;
            }
            yield_now().await;
        }
        drop(call);
        if sender.is_finished() {
            break;
        }
    }
    sender.await.unwrap();
    assert_eq!(got, Vec::from_iter(0..got.len() as u64));
    expect_numbers(&mut rx, got.len() as u64..COUNT).await;
    expect_end(&mut rx).await;
}

async fn a_receive_cancelled_after_its_wake_up_loses_nothing(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    for n in 0..6 {
        let call = Parked::new(receive(&mut rx, n as usize)).await;
        queue(&tx, n..n + 1).await;
        drop(call);
        expect_numbers(&mut rx, n..n + 1).await;
    }
}

async fn a_cancelled_gathering_call_keeps_what_it_gathered(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    tokio::select! {
        batch = rx.next_batch_exact(overfill().len() + 1) => panic!("{batch:?}"),
        sent = tx.send_batch(overfill()) => sent.unwrap(),
    }
    expect_numbers(&mut rx, 0..overfill().len() as u64).await;
}

async fn rx_is_usable_in_the_other_arms_of_a_select(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let (ask, mut asked) = mpsc::channel(1);
    let receiver = tokio::spawn(async move {
        let mut got = Vec::new();
        loop {
            tokio::select! {
                batch = rx.next_batch(4) => match batch.unwrap() {
                    Some(batch) => {
                        ready(()).await;
                        got.extend(numbers(&batch));
                    }
                    None => return got,
                },
                Some(()) = asked.recv() => got.extend(rx.try_recv().map(|m| number(&m))),
            }
        }
    });
    for n in 0..100 {
        tx.send(&numbered(n)).await.unwrap();
        ask.send(()).await.unwrap();
    }
    tx.shutdown().await.unwrap();
    assert_eq!(receiver.await.unwrap(), Vec::from_iter(0..100));
}

/// Expects `sent` messages and then the end, which shows that no other was sent.
async fn expect_only(tx: verbstream::SendQueue, mut rx: RecvQueue, sent: u64) {
    assert!(sent < overfill().len() as u64, "no call had to wait");
    expect_numbers(&mut rx, 0..sent).await;
    tx.shutdown().await.unwrap();
    expect_end(&mut rx).await;
}

async fn a_cancelled_send_delivers_nothing(transport: Transport) {
    let (tx, rx) = transport.one_way_with(narrow()).await;
    let mut sent = 0;
    for _ in overfill() {
        if let Some(done) = poll_once(tx.send(&patterned(sent, 4 * KIB))).await {
            done.unwrap();
            sent += 1;
        }
        yield_now().await;
    }
    expect_only(tx, rx, sent).await;
}

async fn a_cancelled_send_some_delivers_nothing(transport: Transport) {
    let (tx, rx) = transport.one_way_with(narrow()).await;
    let messages = Vec::from_iter(overfill());
    let mut sent = 0;
    for _ in 0..50 {
        sent += poll_once(tx.send_some(&messages[sent..])).await.map_or(0, Result::unwrap);
        yield_now().await;
    }
    expect_only(tx, rx, sent as u64).await;
}

async fn a_cancelled_send_batch_delivers_a_prefix_of_whole_messages(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    drop(Parked::new(tx.send_batch(overfill())).await);
    tx.finish();
    let batch = rx.next_batch_exact(overfill().len()).await.unwrap().unwrap();
    assert!(batch.len() < overfill().len());
    assert!((&batch).into_iter().map(|message| message.payload()).eq(overfill().take(batch.len())));
    expect_end(&mut rx).await;
}

async fn a_cancelled_shutdown_can_be_awaited_again(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    tx.send(&numbered(0)).await.unwrap();
    poll_once(tx.flush()).await.transpose().unwrap();
    poll_once(tx.shutdown()).await.transpose().unwrap();
    tx.shutdown().await.unwrap();
    expect_numbers(&mut rx, 0..1).await;
    expect_end(&mut rx).await;
}

async fn forgetting_a_batch_or_a_receive_loses_nothing(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    mem::forget(Parked::new(rx.next_batch(8)).await);
    queue(&tx, 0..2).await;
    mem::forget(rx.recv().await.unwrap());
    #[expect(clippy::forget_non_drop, reason = "this also checks that it has no destructor")]
    mem::forget(rx.next_batch(1).await.unwrap().unwrap());
    let all = overfill().len() as u64;
    let (sent, ()) = tokio::join!(tx.send_batch(overfill()), expect_numbers(&mut rx, 0..all));
    sent.unwrap();
}
