//! The handles themselves: what they refuse, what they keep open, and where they may go.

use verbstream::ErrorKind;
use verbstream::remote::*;
use verbstream_tests::*;

use crate::support::*;

every_way!(
    bad_input_is_refused_and_ends_nothing,
    a_pool_lends_each_buffer_once_and_wakes_a_waiter,
    the_handle_keeps_its_direction_open,
);
every_way!(
    roce:
    an_unaligned_atomic_is_refused_and_ends_nothing,
);

#[test]
fn datagrams_have_no_remote_memory() {
    run(Flavor::CurrentThread, async {
        let error = verbstream::Config::new()
            .sender("udp://127.0.0.1:9")
            .await
            .unwrap()
            .remote_memory()
            .unwrap_err();
        assert_error(&error, ErrorKind::Unsupported, &["connection"]);
        assert!(!error.is_fatal());
    });
}

#[test]
fn a_region_has_at_least_one_byte() {
    for len in [0, usize::MAX] {
        assert_error(&Region::new(len).unwrap_err(), ErrorKind::InvalidInput, &["1 to"]);
    }
}

#[test]
fn handles_are_send_and_sync_and_futures_are_send() {
    fn handle<T: Send + Sync + Unpin + std::fmt::Debug + 'static>() {}
    fn shared<T: Clone>() {}
    fn send<T: Send>(_: T) {}
    fn compiles<A>(_check: impl Fn(A)) {}

    handle::<(RemoteMemory, Region, Exposure, Descriptor, Access, Buffer, BufferPool)>();
    handle::<(SharedRegion, SharedExposure, Span)>();
    shared::<(RemoteMemory, BufferPool, SharedRegion)>();
    compiles(|(memory, exposure, pool): (RemoteMemory, Exposure, BufferPool)| {
        let (target, region) = (exposure.descriptor(), || Region::new(1).unwrap());
        let buffer = || pool.try_acquire().unwrap();
        send((memory.expose(region(), Access::READ), exposure.revoke()));
        send((memory.pool(1, 1), memory.register(region(), 1), pool.acquire()));
        send((memory.read(target, 0, buffer()), memory.write(target, 0, buffer())));
        send(memory.write_with_immediate(target, 0, buffer(), 0));
        send((memory.compare_and_swap(target, 0, 0, 0), memory.fetch_add(target, 0, 0)));
    });
}

async fn bad_input_is_refused_and_ends_nothing(way: Way) {
    let (client, server) = way.pair().await;
    let exposure = server.expose(16, Access::READ).await;
    let (memory, target) = (&client.memory, exposure.descriptor());
    let region = |len| Region::new(len).unwrap();
    for (error, mention) in [
        (memory.pool(0, 8).await.unwrap_err(), "0 buffers"),
        (memory.pool(8, 0).await.unwrap_err(), "0 bytes"),
        (memory.pool(65_537, 1).await.unwrap_err(), "65536"),
        (memory.pool(2, usize::MAX).await.unwrap_err(), "cannot map"),
        (memory.register(region(8), 0).await.unwrap_err(), "0 bytes"),
        (memory.register(region(65_537), 1).await.unwrap_err(), "65536"),
        (
            memory.read(target, 0, server.buffer(&[0]).await).await.unwrap_err(),
            "another connection",
        ),
        (client.buffer(&[0]).await.set_len(2).unwrap_err(), "do not fit"),
        (exposure.read_at(9, &mut [0; 8]).unwrap_err(), "16 bytes"),
    ] {
        assert_error(&error, ErrorKind::InvalidInput, &[mention]);
        assert!(!error.is_fatal());
    }
    memory.read(target, 0, client.buffer(&[0]).await).await.unwrap();
}

async fn an_unaligned_atomic_is_refused_and_ends_nothing(way: Way) {
    let (client, server) = way.pair().await;
    let exposure = server.expose(16, Access::ATOMIC).await;
    let error = client.memory.fetch_add(exposure.descriptor(), 4, 1).await.unwrap_err();
    assert_error(&error, ErrorKind::InvalidInput, &["multiple of 8"]);
    assert!(!error.is_fatal());
    assert_eq!(client.memory.fetch_add(exposure.descriptor(), 0, 1).await.unwrap(), 0);
}

async fn a_pool_lends_each_buffer_once_and_wakes_a_waiter(way: Way) {
    let (client, _server) = way.pair().await;
    let pool = client.memory.pool(2, 8).await.unwrap();
    let (mut first, mut second) = (pool.acquire().await, pool.acquire().await);
    first.fill(1);
    second.fill(2);
    assert!(pool.try_acquire().is_none());

    let waiting = Parked::new(pool.acquire()).await;
    first.set_len(3).unwrap();
    drop(first);
    assert_eq!((&waiting.woken().await[..], &second[..]), (&[1; 8][..], &[2; 8][..]));
}

async fn the_handle_keeps_its_direction_open(way: Way) {
    let (Side { rx, tx, memory }, mut server) = way.pair().await;
    let exposure = server.expose(8, Access::WRITE).await;
    drop((rx, tx));
    let buffer = memory.pool(1, 8).await.unwrap().acquire().await;
    // The end mark would arrive before this write.
    memory.write(exposure.descriptor(), 0, buffer).await.unwrap();
    let end = Parked::new(server.rx.recv()).await;
    drop(memory);
    assert_eq!(end.woken().await.unwrap_err().kind(), verbstream::ErrorKind::PeerLost);
}
