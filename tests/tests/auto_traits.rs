//! Promise 10, and what else the compiler knows of the public types.

use std::time::Duration;

use bytes::Bytes;
use futures::{Sink, Stream};
use verbstream::*;

fn send<T: Send>(_: T) {}
fn send_sync<T: Send + Sync>(_: T) {}
fn handle<T: Send + Sync + Unpin + std::fmt::Debug>() {}
fn shared<T: Clone + Send + Sync + 'static>() {}

/// Fails to compile unless `check` does, and never calls it.
fn compiles<A>(_check: impl Fn(A)) {}

#[test]
fn handles_batches_messages_and_permits_are_send_and_sync() {
    handle::<Listener>();
    handle::<Connection>();
    handle::<RecvQueue>();
    handle::<Batch<'_>>();
    handle::<MessageRef<'_>>();
    handle::<Message>();
    handle::<Permit<'_>>();
    handle::<PermitPart>();
    handle::<Loan>();
    shared::<Addr>();
    shared::<Config>();
    shared::<Error>();
    shared::<SendQueue>();
    shared::<verbstream::Peers>();
    shared::<verbstream::PeerEvent>();
    handle::<verbstream::ByteStream>();
    handle::<Messages<'_>>();
    handle::<Incoming>();
    shared::<PeerInfo>();
    shared::<Watcher>();
    compiles(|rx: RecvQueue| send_sync(rx.into_shared().clone()));
}

#[test]
fn a_batch_has_no_destructor() {
    const { assert!(!std::mem::needs_drop::<Batch<'_>>()) };
}

#[test]
fn receive_futures_are_send() {
    compiles(|mut rx: RecvQueue| {
        send(rx.next_batch(1));
        send(rx.next_batch_exact(1));
        send(rx.next_batch_within(1, Duration::ZERO));
        send(rx.peek(1));
        send(rx.recv());
        send(rx.wait_for(1));
        send(rx.watcher().wait_for(1));
        send(rx.peers().unwrap().next_event());
        let shared = rx.into_shared();
        send(shared.recv());
        send(shared.recv_many(&mut Vec::new(), 1));
    });
}

#[test]
fn send_futures_are_send() {
    compiles(|tx: SendQueue| {
        send(tx.send(b""));
        send(tx.send_batch([b""].iter().map(|message| &message[..])));
        send(tx.send_some(&[b""]));
        send(tx.reserve(1));
        send(tx.reserve_owned(1));
        send(tx.closed());
        send(tx.flush());
        send(tx.shutdown());
    });
}

#[test]
fn connection_futures_are_send() {
    compiles(|(listener, config): (Listener, Config)| {
        send(Listener::bind(""));
        send(Connection::connect(listener.local_addr()));
        send(config.listen(""));
        send(config.connect(""));
        send(RecvQueue::bind(""));
        send(SendQueue::connect(""));
        send(listener.accept());
    });
}

#[test]
fn a_batch_and_a_permit_can_be_held_over_an_await() {
    compiles(|(mut rx, tx): (RecvQueue, SendQueue)| {
        send(async move {
            while let Some(batch) = rx.next_batch(64).await? {
                let permit = tx.reserve(0).await?;
                for message in &batch {
                    tx.send(&message).await?;
                }
                tx.send_batch(&batch).await?;
                permit.commit()?;
            }
            tx.shutdown().await
        });
    });
}

#[test]
fn streams_and_the_sink_are_send_sync_and_unpin() {
    fn stream<T>(_: impl Stream<Item = Result<T>> + Send + Sync + Unpin + 'static) {}
    fn sink(_: impl Sink<Bytes, Error = Error> + Send + Sync + Unpin + 'static) {}
    compiles(|rx: RecvQueue| stream::<Message>(rx.into_stream()));
    compiles(|rx: RecvQueue| stream::<Vec<Message>>(rx.into_batches(1)));
    compiles(|tx: SendQueue| sink(tx.into_sink()));
}

/// A task keeps the room of its largest future for life, and a debug build copies it on the stack.
#[test]
fn the_futures_that_open_an_address_are_small() {
    let (config, addr) = (Config::new(), "shm://unused");
    let sizes = [
        size_of_val(&config.connect(addr)),
        size_of_val(&config.listen(addr)),
        size_of_val(&config.bind(addr)),
        size_of_val(&config.sender(addr)),
    ];
    assert!(sizes.iter().all(|&size| size <= 2048), "{sizes:?}");
}
