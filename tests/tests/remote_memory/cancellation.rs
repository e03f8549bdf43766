//! Dropped and forgotten futures, and when memory is let go.
#![allow(unsafe_code)]

use std::mem;
use std::ptr::NonNull;

use tokio::sync::oneshot::{self, error::TryRecvError};
use verbstream::remote::{Access, Region};
use verbstream_tests::*;

use crate::support::*;

every_way!(
    a_forgotten_read_keeps_its_memory,
    a_cancelled_expose_lets_go_of_its_region,
    the_users_own_memory_is_written_from_and_let_go,
    the_users_own_memory_is_exposed_and_let_go,
    a_forgotten_exposure_stays_mapped,
);
lab_tests!(a_cancelled_read_leaves_its_buffer_alone_once_it_is_back,);
lab_tests!(
    roce:
    a_cancelled_read_keeps_its_buffer_until_the_device_has_finished,
    cancelled_operations_give_up_their_turns_and_deliver_nothing,
);

/// A vector as a region, and a channel that closes when the vector is dropped.
fn own(mut bytes: Vec<u8>) -> (Region, oneshot::Receiver<()>) {
    let (alive, freed) = oneshot::channel();
    // SAFETY: a vector's bytes do not move with it, and nothing else has them.
    let region = unsafe { Region::from_raw_parts(NonNull::from(&mut bytes[..]), (bytes, alive)) };
    (region.unwrap(), freed)
}

async fn a_cancelled_read_keeps_its_buffer_until_the_device_has_finished() {
    let (client, server) = Way::RDMA.pair().await;
    let exposure = server.expose(4 * MIB, Access::READ).await;
    let pool = client.memory.pool(1, 4 * MIB).await.unwrap();
    // A round trip, so that the read is posted as soon as it is polled.
    queue(&client.tx, 0..1).await;
    poll_once(client.memory.read(exposure.descriptor(), 0, pool.acquire().await)).await;
    let buffer = pool.acquire().await;
    assert_eq!(buffer[4 * MIB - 8..], patterned(0, 4 * MIB)[4 * MIB - 8..]);
}

async fn a_cancelled_read_leaves_its_buffer_alone_once_it_is_back() {
    let (client, server) = Way::RDMA.pair().await;
    let exposure = server.expose(MIB, Access::READ).await;
    let (from, pool) = (exposure.descriptor(), client.memory.pool(1, MIB).await.unwrap());
    let link = Netem::on("lab1", "rate 4mbit");
    tokio::select! {
        _ = client.memory.read(from, 0, pool.acquire().await) => panic!("the link is too fast"),
        () = link.has_passed(4 * KIB) => {}
    }
    let mut buffer = pool.acquire().await;
    buffer.fill(1);
    // Reads are answered in order, so the cancelled one is over after this.
    client.memory.read(from, 0, client.buffer(&[0]).await).await.unwrap();
    assert!(buffer.iter().all(|&byte| byte == 1));
}

async fn a_forgotten_read_keeps_its_memory(way: Way) {
    let (client, server) = way.pair().await;
    let exposure = server.expose(MIB, Access::READ).await;
    let (region, mut freed) = own(vec![0; MIB]);
    let buffer = client.memory.register(region, MIB).await.unwrap().remove(0);
    let mut read = Box::pin(client.memory.read(exposure.descriptor(), 0, buffer));
    mem::forget((poll_once(&mut read).await, read));
    let next = client.memory.read(exposure.descriptor(), 8, client.buffer(&[0; 8]).await);
    assert_eq!(*next.await.unwrap(), patterned(0, 16)[8..]);
    assert_eq!(freed.try_recv(), Err(TryRecvError::Empty));
}

async fn cancelled_operations_give_up_their_turns_and_deliver_nothing() {
    let (client, mut server, exposure) = without_credit().await;
    let (target, pool) = (exposure.descriptor(), client.memory.pool(1, 8).await.unwrap());
    for _ in 0..100 {
        let write = client.memory.write_with_immediate(target, 0, pool.try_acquire().unwrap(), 1);
        drop(Parked::new(write).await);
    }
    let buffer = client.memory.read(target, 0, pool.acquire().await).await.unwrap();
    assert_eq!(*buffer, *patterned(0, 8));
    client.tx.shutdown().await.unwrap();
    assert_eq!(server.rx.recv().await.unwrap().unwrap().immediate(), Some(0));
    expect_end(&mut server.rx).await;
}

async fn a_cancelled_expose_lets_go_of_its_region(way: Way) {
    let (client, mut server) = way.pair().await;
    for n in 0..10 {
        let (region, freed) = own(vec![0; 64]);
        drop(poll_once(client.memory.expose(region, Access::WRITE)).await);
        freed.await.unwrap_err();
        queue(&client.tx, n..n + 1).await;
        expect_numbers(&mut server.rx, n..n + 1).await;
    }
}

async fn the_users_own_memory_is_written_from_and_let_go(way: Way) {
    let (client, server) = way.pair().await;
    let exposure = server.expose(2500, Access::WRITE).await;
    let (region, mut freed) = own(patterned(1, 2500));
    let buffers = client.memory.register(region, 1000).await.unwrap();
    assert!(buffers.iter().map(|buffer| buffer.capacity()).eq([1000, 1000, 500]));
    for (buffer, offset) in buffers.into_iter().zip([0, 1000, 2000]) {
        assert_eq!(freed.try_recv(), Err(TryRecvError::Empty));
        client.memory.write(exposure.descriptor(), offset, buffer).await.unwrap();
    }
    assert_eq!(contents(&exposure), patterned(1, 2500));
    freed.await.unwrap_err();
}

async fn the_users_own_memory_is_exposed_and_let_go(way: Way) {
    let (client, server) = way.pair().await;
    let (region, mut freed) = own(b"0123456".to_vec());
    let exposure = server.memory.expose(region, Access::WRITE).await.unwrap();
    client.memory.write(exposure.descriptor(), 4, client.buffer(b"abc").await).await.unwrap();
    assert_eq!(contents(&exposure), b"0123abc");
    assert_eq!(freed.try_recv(), Err(TryRecvError::Empty));
    drop(exposure);
    freed.await.unwrap_err();
}

async fn a_forgotten_exposure_stays_mapped(way: Way) {
    let (client, server) = way.pair().await;
    let (region, mut freed) = own(vec![0; 8]);
    let exposure = server.memory.expose(region, Access::WRITE).await.unwrap();
    let target = exposure.descriptor();
    mem::forget(exposure);
    client.memory.write(target, 0, client.buffer(b"mapped").await).await.unwrap();
    assert_eq!(freed.try_recv(), Err(TryRecvError::Empty));
}
