//! Filling a message in place, whole or in parts.

use std::{mem, thread};

use verbstream::ErrorKind;
use verbstream_tests::*;

conformance!(
    a_permit_is_filled_in_place_and_truncated,
    an_owned_permit_of_the_largest_size_moves_to_another_task,
    messages_behind_an_open_permit_wait_for_it,
    permits_committed_backwards_arrive_in_claim_order,
    a_dropped_permit_sends_nothing_and_frees_those_behind_it,
    dropped_permits_give_their_room_back,
    shutdown_voids_an_open_permit,
    shutdown_voids_a_forgotten_permit,
    a_permit_stays_writable_after_its_connection_is_gone,
    a_permit_never_shows_another_peers_bytes,
    a_split_message_leaves_when_its_last_part_is_done,
    threads_fill_the_parts_of_a_permit,
    a_dropped_part_voids_the_message_at_once,
);

async fn a_permit_is_filled_in_place_and_truncated(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let mut permit = tx.reserve(1_000).await.unwrap();
    assert_eq!(permit.len(), 1_000);
    permit[..5].copy_from_slice(b"short");
    permit.truncate(5);
    permit.commit().unwrap();
    tx.send(b"next").await.unwrap();
    assert_eq!(*rx.recv().await.unwrap().unwrap(), *b"short");
    assert_eq!(*rx.recv().await.unwrap().unwrap(), *b"next");
}

async fn an_owned_permit_of_the_largest_size_moves_to_another_task(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(usual().abort_on_drop(false)).await;
    let len = tx.max_reserve();
    let mut permit = tx.reserve_owned(len).await.unwrap();
    // The permit keeps the direction open by itself.
    drop(tx);
    let filler = tokio::spawn(async move {
        permit.copy_from_slice(&patterned(0, len));
        permit.commit()
    });
    filler.await.unwrap().unwrap();
    assert!(*rx.recv().await.unwrap().unwrap() == *patterned(0, len));
    expect_end(&mut rx).await;
}

async fn messages_behind_an_open_permit_wait_for_it(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let mut permit = tx.reserve(8).await.unwrap();
    tx.send(&numbered(1)).await.unwrap();
    let both = Parked::new(expect_numbers(&mut rx, 0..2)).await;
    permit.copy_from_slice(&numbered(0));
    permit.commit().unwrap();
    both.woken().await;
}

async fn permits_committed_backwards_arrive_in_claim_order(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let mut permits = Vec::new();
    for n in 0..10 {
        let mut permit = tx.reserve(100).await.unwrap();
        permit.copy_from_slice(&patterned(n, 100));
        permits.push(permit);
    }
    permits.into_iter().rev().for_each(|permit| permit.commit().unwrap());
    expect_numbers(&mut rx, 0..10).await;
}

async fn a_dropped_permit_sends_nothing_and_frees_those_behind_it(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let mut permit = tx.reserve(8).await.unwrap();
    permit.copy_from_slice(&numbered(99));
    tx.send(&numbered(0)).await.unwrap();
    let behind = Parked::new(expect_numbers(&mut rx, 0..1)).await;
    drop(permit);
    behind.woken().await;
}

async fn dropped_permits_give_their_room_back(transport: Transport) {
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let receiver = tokio::spawn(async move { expect_numbers(&mut rx, 0..1).await });
    for _ in overfill() {
        drop(tx.reserve(4 * KIB).await.unwrap());
    }
    tx.send(&numbered(0)).await.unwrap();
    receiver.await.unwrap();
}

async fn shutdown_voids_an_open_permit(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let mut permit = tx.reserve(KIB).await.unwrap();
    tx.send(&numbered(0)).await.unwrap();
    tx.shutdown().await.unwrap();
    permit.fill(0xff);
    assert_eq!(permit.commit().unwrap_err().kind(), ErrorKind::Closed);
    expect_numbers(&mut rx, 0..1).await;
    expect_end(&mut rx).await;
}

async fn shutdown_voids_a_forgotten_permit(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    mem::forget(tx.reserve(KIB).await.unwrap());
    tx.send(&numbered(0)).await.unwrap();
    tx.shutdown().await.unwrap();
    expect_numbers(&mut rx, 0..1).await;
    expect_end(&mut rx).await;
}

async fn a_permit_stays_writable_after_its_connection_is_gone(transport: Transport) {
    let (tx, rx) = transport.one_way().await;
    let mut permit = tx.reserve_owned(8 * KIB).await.unwrap();
    tx.shutdown().await.unwrap();
    drop((tx, rx));
    let _other = transport.pair().await;
    permit.fill(0xff);
    permit.commit().unwrap_err();
}

async fn a_permit_never_shows_another_peers_bytes(transport: Transport) {
    const SECRET: u8 = 0xa5;
    let (tx, mut rx) = transport.one_way_with(narrow()).await;
    let secret = vec![SECRET; MIB];
    let (sent, received) = tokio::join!(tx.send(&secret), rx.recv());
    sent.and(received).unwrap();
    tx.shutdown().await.unwrap();
    drop((tx, rx, secret));

    let (tx, _rx) = transport.one_way_with(narrow()).await;
    let permit = tx.reserve(tx.max_reserve()).await.unwrap();
    assert!(!permit.contains(&SECRET));
}

async fn a_split_message_leaves_when_its_last_part_is_done(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let (mut head, rest) = tx.reserve_owned(9).await.unwrap().split_at(3);
    let (mut middle, mut tail) = rest.split_at(4);
    let mut next = Parked::new(rx.recv()).await;
    tail.copy_from_slice(b"hi");
    tail.commit().unwrap();
    head.copy_from_slice(b"abc");
    head.commit().unwrap();
    next.assert_pending().await;
    middle.copy_from_slice(b"defg");
    middle.commit().unwrap();
    assert_eq!(*next.woken().await.unwrap().unwrap(), *b"abcdefghi");
}

async fn threads_fill_the_parts_of_a_permit(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    for n in 0..10 {
        let message = patterned(n, 4_000);
        let (left, right) = tx.reserve_owned(4_000).await.unwrap().split_at(2_000);
        let parts = [left.split_at(1_000), right.split_at(1_000)].map(<[_; 2]>::from);
        thread::scope(|scope| {
            for (mut part, bytes) in parts.into_iter().flatten().zip(message.chunks(1_000)) {
                scope.spawn(move || {
                    part.copy_from_slice(bytes);
                    part.commit().unwrap();
                });
            }
        });
        assert!(*rx.recv().await.unwrap().unwrap() == *message);
    }
}

async fn a_dropped_part_voids_the_message_at_once(transport: Transport) {
    let (tx, mut rx) = transport.one_way().await;
    let (dropped, mut kept) = tx.reserve_owned(KIB).await.unwrap().split_at(100);
    tx.send(&numbered(0)).await.unwrap();
    let behind = Parked::new(expect_numbers(&mut rx, 0..1)).await;
    drop(dropped);
    behind.woken().await;
    kept.fill(0xff);
    kept.commit().unwrap_err();
    tx.send(&numbered(1)).await.unwrap();
    expect_numbers(&mut rx, 1..2).await;
}
