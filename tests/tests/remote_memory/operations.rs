//! Reads, writes and atomics that succeed.

use futures::future::{maybe_done, try_join_all};
use verbstream::ErrorKind;
use verbstream::remote::{Access, Descriptor, Region};
use verbstream_tests::*;

use crate::support::*;

every_way!(
    a_descriptor_from_a_message_reads_any_part_of_its_region,
    a_write_is_in_place_before_the_next_message,
    a_transfer_of_many_requests_is_whole,
    more_operations_than_the_queue_holds_complete_among_messages,
    the_accepting_end_reads_too,
);
every_way!(
    roce:
    immediate_data_follows_the_last_request_of_a_transfer,
    atomics_give_the_old_value,
    concurrent_fetch_adds_each_see_a_value_of_their_own,
    operations_start_in_the_order_of_their_first_polls,
);
lab_tests!(
    iwarp:
    atomics_and_immediate_data_are_unsupported_and_end_nothing,
);

async fn a_descriptor_from_a_message_reads_any_part_of_its_region(way: Way) {
    let (mut client, server) = way.pair().await;
    let mut exposure = server.expose(5000, Access::READ).await;
    exposure.write_at(4997, b"end").unwrap();
    server.tx.send(&exposure.descriptor().to_bytes()).await.unwrap();
    let from = Descriptor::from_bytes(&client.rx.recv().await.unwrap().unwrap()).unwrap();
    assert_eq!((from.len(), from.access()), (5000, Access::READ));

    let expected = [&patterned(0, 4997)[..], b"end"].concat();
    let pool = client.memory.pool(1, 5000).await.unwrap();
    for (offset, len) in [(0, 5000), (13, 100), (4999, 1), (0, 0)] {
        let mut buffer = pool.acquire().await;
        buffer.set_len(len).unwrap();
        let buffer = client.memory.read(from, offset as u64, buffer).await.unwrap();
        assert!(*buffer == expected[offset..offset + len], "{len} bytes at {offset}");
    }
}

async fn a_write_is_in_place_before_the_next_message(way: Way) {
    let (client, mut server) = way.pair().await;
    let exposure = server.expose(64, Access::WRITE).await;
    client.memory.write(exposure.descriptor(), 9, client.buffer(b"new").await).await.unwrap();
    client.tx.send(b"written").await.unwrap();
    assert_eq!(server.rx.recv().await.unwrap().unwrap(), b"written");

    let mut expected = patterned(0, 64);
    expected[9..12].copy_from_slice(b"new");
    assert_eq!(contents(&exposure), expected);
    assert_eq!(*exposure.revoke().await.unwrap(), *expected);
}

/// More requests than the send queue holds, and a short last one.
const LEN: usize = 8 * MIB + 300 * KIB + 1;

async fn a_transfer_of_many_requests_is_whole(way: Way) {
    let (client, server) = way.pair().await;
    let exposure = server.expose(LEN + 3, Access::READ | Access::WRITE).await;
    let (target, bytes) = (exposure.descriptor(), patterned(1, LEN));
    let mut buffer = client.memory.write(target, 3, client.buffer(&bytes).await).await.unwrap();
    assert!(contents(&exposure)[3..] == bytes);
    buffer.fill(0);
    assert!(*client.memory.read(target, 3, buffer).await.unwrap() == *bytes);
}

async fn immediate_data_follows_the_last_request_of_a_transfer(way: Way) {
    let (client, mut server) = way.pair().await;
    let exposure = server.expose(LEN + 3, Access::READ | Access::WRITE).await;
    let (target, bytes) = (exposure.descriptor(), patterned(1, LEN));
    let write = client.memory.write_with_immediate(target, 3, client.buffer(&bytes).await, 7);
    let arrival = async {
        assert_eq!(server.rx.recv().await.unwrap().unwrap().immediate(), Some(7));
        assert!(contents(&exposure)[3..] == bytes);
    };
    tokio::join!(write, arrival).0.unwrap();
    assert_eq!(server.rx.waiting().unwrap(), 0);
}

async fn more_operations_than_the_queue_holds_complete_among_messages(way: Way) {
    const COUNT: usize = 200;
    let (client, mut server) = way.pair().await;
    let exposure = server.expose(COUNT * KIB, Access::READ | Access::WRITE).await;
    let (target, pool) = (exposure.descriptor(), client.memory.pool(50, KIB).await.unwrap());
    let original = patterned(0, COUNT * KIB);
    let tasks = original.chunks(KIB).zip(0..).map(|(expected, n)| {
        let (memory, pool, expected) = (client.memory.clone(), pool.clone(), expected.to_vec());
        tokio::spawn(async move {
            let offset = n * KIB as u64;
            let mut buffer = memory.read(target, offset, pool.acquire().await).await.unwrap();
            assert!(*buffer == *expected);
            buffer.copy_from_slice(&patterned(n, KIB));
            memory.write(target, offset, buffer).await.unwrap();
        })
    });
    let (done, sent, ()) = tokio::join!(
        try_join_all(tasks),
        client.tx.send_batch(overfill()),
        expect_numbers(&mut server.rx, 0..overfill().len() as u64),
    );
    done.unwrap();
    sent.unwrap();
    assert!(contents(&exposure).chunks(KIB).zip(0..).all(|(part, n)| part == patterned(n, KIB)));
}

async fn atomics_give_the_old_value(way: Way) {
    let (client, server) = way.pair().await;
    let mut exposure = server.expose(16, Access::ATOMIC).await;
    exposure.write_at(8, &40_u64.to_ne_bytes()).unwrap();
    let (memory, at) = (&client.memory, exposure.descriptor());
    assert_eq!(memory.fetch_add(at, 8, 2).await.unwrap(), 40);
    assert_eq!(memory.compare_and_swap(at, 8, 41, 1).await.unwrap(), 42);
    assert_eq!(memory.compare_and_swap(at, 8, 42, u64::MAX).await.unwrap(), 42);
    assert_eq!(memory.fetch_add(at, 8, 6).await.unwrap(), u64::MAX);
    assert_eq!(contents(&exposure), [0, 5].map(u64::to_ne_bytes).concat());
}

async fn concurrent_fetch_adds_each_see_a_value_of_their_own(way: Way) {
    let (client, server) = way.pair().await;
    let exposure = server.expose(8, Access::ATOMIC).await;
    let adds = (0..200).map(|_| client.memory.fetch_add(exposure.descriptor(), 0, 1));
    assert_eq!(try_join_all(adds).await.unwrap(), Vec::from_iter(0..200));
}

/// They outnumber both the send queue's slots and a task's budget.
async fn operations_start_in_the_order_of_their_first_polls(way: Way) {
    let (client, server) = way.pair().await;
    let exposure = server.expose(8, Access::ATOMIC).await;
    let mut adds = Vec::new();
    for _ in 0..200 {
        let mut add = Box::pin(maybe_done(client.memory.fetch_add(exposure.descriptor(), 0, 1)));
        poll_once(&mut add).await;
        adds.push(add);
    }
    for (position, mut add) in adds.into_iter().enumerate().rev() {
        (&mut add).await;
        assert_eq!(add.as_mut().take_output().unwrap().unwrap(), position as u64);
    }
}

async fn the_accepting_end_reads_too(way: Way) {
    let (client, server) = way.pair().await;
    let exposure = client.expose(64, Access::READ).await;
    let read = server.memory.read(exposure.descriptor(), 0, server.buffer(&[0; 64]).await);
    assert_eq!(*read.await.unwrap(), *patterned(0, 64));
}

async fn atomics_and_immediate_data_are_unsupported_and_end_nothing() {
    let (client, server) = Way::RDMA.pair().await;
    let exposure = server.expose(8, Access::WRITE).await;
    let (memory, at) = (&client.memory, exposure.descriptor());
    for error in [
        memory.expose(Region::new(8).unwrap(), Access::ATOMIC).await.unwrap_err(),
        memory.fetch_add(at, 0, 1).await.unwrap_err(),
        memory.compare_and_swap(at, 0, 0, 1).await.unwrap_err(),
        client.notify(at, 1).await.unwrap_err(),
    ] {
        assert_error(&error, ErrorKind::Unsupported, &[]);
        assert!(!error.is_fatal());
    }
    memory.write(at, 0, client.buffer(b"still up").await).await.unwrap();
}
