//! Devices that the lab lacks, imitated by taking abilities away from those that it has.

use std::any::Any;
use std::sync::{Arc, mpsc};

use tokio::runtime::Builder;

use super::remote::RcRemote;
use crate::remote::{Access, Region, RemoteMemory, Span};
use crate::transport::rdma::one_sided::Abilities;
use crate::{Config, ErrorKind, Listener, RecvQueue, SendQueue};

struct End {
    memory: RemoteMemory,
    tx: SendQueue,
    rx: RecvQueue,
}

fn imitate(memory: &mut RemoteMemory, change: impl Fn(&mut Abilities)) {
    let mut remote = (&*memory.0.device as &dyn Any).downcast_ref::<RcRemote>().unwrap().clone();
    change(&mut remote.abilities);
    Arc::get_mut(&mut memory.0).unwrap().device = Arc::new(remote);
}

async fn pair(change: impl Fn(&mut Abilities)) -> [End; 2] {
    let listener = Listener::bind("rdma://192.0.2.2:0").await.unwrap();
    let client = Config::new().local_addr([192, 0, 2, 1].into()).connect(listener.local_addr());
    [client.await.unwrap(), listener.accept().await.unwrap()].map(|connection| {
        let (rx, tx) = connection.into_split();
        let mut memory = tx.remote_memory().unwrap();
        imitate(&mut memory, &change);
        End { memory, tx, rx }
    })
}

fn region() -> Region {
    let mut region = Region::new(8).unwrap();
    region.copy_from_slice(b"contents");
    region
}

#[tokio::test]
#[ignore = "needs an RDMA device"]
async fn without_windows_a_region_is_exposed_and_revoked() {
    let [mut client, server] = pair(|abilities| abilities.has_windows = false).await;
    let pool = client.memory.pool(1, 8).await.unwrap();
    let exposure = server.memory.expose(region(), Access::WRITE).await.unwrap();
    client.memory.write(exposure.descriptor(), 0, pool.acquire().await).await.unwrap();
    let mut region = exposure.revoke().await.unwrap();
    assert_eq!(*region, [0; 8]);

    region.fill(1);
    let exposure = server.memory.expose(region, Access::READ).await.unwrap();
    let descriptor = exposure.descriptor();
    let buffer = client.memory.read(descriptor, 0, pool.acquire().await).await.unwrap();
    assert_eq!(*buffer, [1; 8]);
    drop(exposure);
    server.tx.send(b"revoked").await.unwrap();
    client.rx.recv().await.unwrap();
    let error = client.memory.read(descriptor, 0, buffer).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::RemoteAccess);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_message_waits_for_a_revocation_that_is_slow() {
    let runtime = Builder::new_current_thread().max_blocking_threads(1).enable_all().build();
    runtime.unwrap().block_on(async {
        let [mut client, server] = pair(|abilities| abilities.has_windows = false).await;
        let revoked = server.memory.expose(region(), Access::READ).await.unwrap();
        let witness = client.memory.expose(region(), Access::WRITE).await.unwrap();
        let buffer = server.memory.pool(1, 8).await.unwrap().acquire().await;
        // Deregistering needs the one blocking thread, which this takes.
        let (gate, opened) = mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || opened.recv());

        drop(revoked);
        server.tx.send(b"revoked").await.unwrap();
        // Had the message been posted, it would arrive before this write.
        server.memory.write(witness.descriptor(), 0, buffer).await.unwrap();
        assert_eq!(client.rx.waiting().unwrap(), 0);
        drop(gate);
        assert_eq!(client.rx.recv().await.unwrap().unwrap(), b"revoked");
    });
}

#[tokio::test]
#[ignore = "needs a RoCE device"]
async fn a_shared_domain_is_opened_only_by_a_window() {
    let [client, mut server] = pair(|abilities| abilities.domain_is_shared = true).await;
    let exposure = client.memory.expose(region(), Access::READ).await.unwrap();
    imitate(&mut server.memory, |it| (it.has_windows, it.is_iwarp) = (false, true));
    let buffer = server.memory.pool(1, 8).await.unwrap().acquire().await;
    for error in [
        server.memory.expose(region(), Access::READ).await.unwrap_err(),
        server.memory.read(exposure.descriptor(), 0, buffer).await.unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Unsupported);
    }
}

#[tokio::test]
#[ignore = "needs an RDMA device"]
async fn what_the_device_lacks_is_unsupported_and_ends_nothing() {
    let [mut client, server] = pair(|abilities| abilities.has_atomics = false).await;
    let exposure = server.memory.expose(region(), Access::READ | Access::WRITE).await.unwrap();
    let (target, pool) = (exposure.descriptor(), client.memory.pool(1, 8).await.unwrap());
    let mut errors = vec![
        server.memory.expose(region(), Access::ATOMIC).await.unwrap_err(),
        client.memory.fetch_add(target, 0, 1).await.unwrap_err(),
        client.memory.compare_and_swap(target, 0, 0, 1).await.unwrap_err(),
    ];
    imitate(&mut client.memory, |abilities| abilities.has_reads = false);
    errors.push(client.memory.read(target, 0, pool.acquire().await).await.unwrap_err());
    imitate(&mut client.memory, |abilities| abilities.is_iwarp = true);
    let write = client.memory.write_with_immediate(target, 0, pool.acquire().await, 1);
    errors.push(write.await.unwrap_err());
    for error in errors {
        assert_eq!((error.kind(), error.is_fatal()), (ErrorKind::Unsupported, false), "{error}");
    }
    client.memory.write(target, 0, pool.acquire().await).await.unwrap();
}

#[tokio::test]
#[ignore = "needs an RDMA device"]
async fn a_read_that_needs_a_landing_fills_the_buffer() {
    let [client, server] = pair(|abilities| abilities.is_iwarp = true).await;
    let exposure = server.memory.expose(region(), Access::READ).await.unwrap();
    let mut buffer = client.memory.pool(1, 8).await.unwrap().acquire().await;
    buffer.set_len(5).unwrap();
    let buffer = client.memory.read(exposure.descriptor(), 3, buffer).await.unwrap();
    assert_eq!(&buffer[..], b"tents");
}

#[tokio::test]
#[ignore = "needs a RoCE device"]
async fn a_region_that_no_window_holds_is_exposed_in_parts() {
    let [client, server] = pair(|it| (it.domain_is_shared, it.max_window_len) = (true, 4096)).await;
    let region = Region::new(5 * 4096).unwrap().into_shared();
    let exposure = server
        .memory
        .expose_shared(&region, 8..18_000, Access::READ | Access::WRITE | Access::ATOMIC)
        .await
        .unwrap();
    let target = crate::remote::Descriptor::from_bytes(&exposure.descriptor().to_bytes()).unwrap();
    let mut buffer = client.memory.pool(1, 9000).await.unwrap().acquire().await;
    let bytes = Vec::from_iter((0..9000).map(|n| (n % 251) as u8));
    buffer.copy_from_slice(&bytes);
    let mut buffer = client.memory.write(target, 4000, buffer).await.unwrap();
    let mut seen = vec![0; 9000];
    region.read_at(4008, &mut seen).unwrap();
    assert_eq!(seen, bytes);
    buffer.fill(0);
    let buffer = client
        .memory
        .read_spans(target, &[Span::new(8000, 4000, 5000), Span::new(4000, 0, 4000)], buffer)
        .await
        .unwrap();
    assert_eq!(*buffer, *bytes);
    assert_eq!(client.memory.fetch_add(target, 17_984, 1).await.unwrap(), 0);
    exposure.revoke().await.unwrap();
    assert_eq!(
        client.memory.read(target, 8192, buffer).await.unwrap_err().kind(),
        ErrorKind::RemoteAccess
    );
}
