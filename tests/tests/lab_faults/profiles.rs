//! A short suite under the profile of each card, as a user who may lock 8 MiB.

use std::time::Duration;

use futures::future::join_all;
use tokio::join;
use verbstream::remote::{Access, Region};
use verbstream::{Config, ErrorKind, RecvQueue, Result, SendQueue, Wait};
use verbstream_tests::*;
use verbstream_verbs::Device;

use crate::child::{CROWD, Child, Role};
use crate::ends::*;
use crate::limits::become_nobody_with;
use crate::shim;

/// What a profile has beyond connections, reads and writes.
#[derive(Clone, Copy, PartialEq)]
enum Has {
    Windows,
    Atomics,
    Datagrams,
    Multicast,
}

macro_rules! profiles {
    ($device:ident: $($name:ident [$($has:ident),*]),+ $(,)?) => {$(
        mod $name {
            async fn suite(_: crate::ends::Kind) {
                super::suite(stringify!($name), &[$(super::Has::$has),*]).await;
            }
            profiles!(@on $device);
        }
    )+};
    (@on roce) => { faults!(roce; suite: CurrentThread [connection]); };
    (@on both) => { faults!(suite: CurrentThread [connection]); };
}

profiles!(roce:
    mlx5 [Windows, Atomics, Datagrams, Multicast],
    mlx5_shallow [Windows, Datagrams, Multicast],
    bnxt_re [Atomics, Datagrams],
    irdma [Datagrams, Multicast],
    irdma_windows [Windows, Datagrams, Multicast],
    irdma_false_windows [Datagrams, Multicast],
    mana [],
    hns [Atomics, Datagrams],
);
profiles!(both: irdma_iwarp [], cxgb4 [], erdma [Atomics], qedr [Atomics]);

faults!(roce;
    a_device_without_connections_says_so: CurrentThread [connection],
    a_full_queue_fits_with_the_rings_of_mlx5: CurrentThread [queue],
    a_full_queue_fits_with_the_rings_of_bnxt_re: CurrentThread [queue],
    a_full_queue_fits_without_shared_receives: CurrentThread [queue],
    many_peers_share_a_small_pool_of_reads: CurrentThread [queue],
    a_chain_of_256_receives_reaches_the_card: CurrentThread [connection],
    a_default_queue_takes_the_peers_that_its_device_has_room_for: CurrentThread [queue],
);
faults!(
    peers_without_shared_receives_borrow_and_return_slots: MultiThread [queue],
    as_root_the_windows_are_wide: MultiThread [connection, queue],
);

/// A client that locks little, since it shares the limit with its server here.
pub(crate) fn small() -> Config {
    Config::new().wait(Wait::Sleep).queue_depth(2).send_window(64 * KIB)
}

/// Lengths around the inline sizes, the packets of a queue and those of a connection.
async fn exchange_mixed(from: &SendQueue, to: &mut RecvQueue) {
    const LENS: [usize; 12] = [8, 16, 48, 80, 100, 240, 300, 1024, 2049, 4096, 16_384, 70_000];
    for (n, len) in (0..).zip(LENS) {
        let message = patterned(n, len);
        join!(from.send(&message), expect_numbers(to, n..n + 1)).0.unwrap();
    }
    let batch = (0..48).map(|n| patterned(n, LENS[n as usize % 10]));
    join!(from.send_batch(batch), expect_numbers(to, 0..48)).0.unwrap();
}

#[track_caller]
fn works_if<T>(is_there: bool, outcome: Result<T>, lack: &str) -> Option<T> {
    match outcome {
        Ok(_) if !is_there => panic!("it should have no {lack}"),
        Err(error) if is_there => panic!("{error}"),
        outcome => {
            outcome.inspect_err(|error| assert_error(error, ErrorKind::Unsupported, &[lack])).ok()
        }
    }
}

/// `owner` exposes memory, which `user` writes, reads and adds to.
async fn use_memory(owner: &SendQueue, user: &SendQueue, may_expose: bool, has_atomics: bool) {
    let (theirs, ours) = (owner.remote_memory().unwrap(), user.remote_memory().unwrap());
    let expose = |access| theirs.expose(Region::new(8 * KIB).unwrap(), access);
    let Some(exposure) =
        works_if(may_expose, expose(Access::READ | Access::WRITE).await, "windows")
    else {
        return;
    };
    let (pool, target) = (ours.pool(4, 2 * KIB).await.unwrap(), exposure.descriptor());
    let round_trip = async |n: u64| {
        let (mut buffer, offset) = (pool.acquire().await, n * 2 * KIB as u64);
        buffer.copy_from_slice(&patterned(n, 2 * KIB));
        let mut buffer = ours.write(target, offset, buffer).await.unwrap();
        buffer.fill(0);
        assert!(*ours.read(target, offset, buffer).await.unwrap() == *patterned(n, 2 * KIB));
    };
    join_all((0..4).map(round_trip)).await;
    exposure.revoke().await.unwrap();
    if let Some(counter) = works_if(has_atomics, expose(Access::ATOMIC).await, "atomics") {
        for before in [0, 5] {
            assert_eq!(ours.fetch_add(counter.descriptor(), 0, 5).await.unwrap(), before);
        }
    }
}

async fn close(near: &mut End, far: &mut End) {
    near.tx.shutdown().await.unwrap();
    expect_end(&mut far.rx).await;
    far.tx.shutdown().await.unwrap();
    expect_end(&mut near.rx).await;
}

async fn suite(profile: &str, has: &[Has]) {
    shim::impose(profile);
    become_nobody_with(8 * MIB);
    // A profile can only take away from what the lab's device has.
    let has = |what| has.contains(&what) && !lab::is_iwarp();
    let config = Config::new().wait(Wait::Sleep);

    let Flow { mut near, mut far, .. } = Kind::Connection.open(&config).await;
    exchange_mixed(&near.tx, &mut far.rx).await;
    exchange_mixed(&far.tx, &mut near.rx).await;
    let large = patterned(7, MIB);
    join!(near.tx.send(&large), expect_numbers(&mut far.rx, 7..8)).0.unwrap();
    // A flush after a reply needs a request that carries nothing, as the keepalive does.
    far.tx.send(&numbered(8)).await.unwrap();
    join!(far.tx.flush(), expect_numbers(&mut near.rx, 8..9)).0.unwrap();
    use_memory(&far.tx, &near.tx, true, has(Has::Atomics)).await;
    use_memory(&near.tx, &far.tx, true, has(Has::Atomics)).await;
    close(&mut near, &mut far).await;
    drop((near, far));
    soon("letting go", unlocked()).await;

    let mut server = Kind::Queue.serve(&config, lab::server_ip(), 0).await;
    for _ in 0..2 {
        let mut near = Kind::Queue.dial(&small(), server.port).await.unwrap();
        let tx = server.accept().await.unwrap();
        exchange_mixed(&near.tx, server.rx()).await;
        exchange_mixed(&tx, &mut near.rx).await;
        use_memory(&tx, &near.tx, has(Has::Windows), has(Has::Atomics)).await;
        near.tx.shutdown().await.unwrap();
        assert!(matches!(outcome(server.rx(), 0).await, (0, None)));
    }
    drop(server);
    soon("letting go", unlocked()).await;

    let small = config.queue_depth(16);
    Kind::Plain.serve(&small, lab::server_ip(), 0).await.assert_serves().await;
    let bound = small.bind(format!("rdma-ud://{}:0", lab::server_ip())).await;
    if works_if(has(Has::Datagrams), bound, "datagrams").is_some() {
        let joined =
            small.clone().local_addr(lab::server_ip().into()).bind("rdma-ud://239.1.2.3:7000");
        works_if(has(Has::Multicast), joined.await, "multicast");
        Kind::Datagrams.serve(&small, lab::server_ip(), 0).await.assert_serves().await;
    }
}

async fn a_device_without_connections_says_so(kind: Kind) {
    shim::impose("efa");
    let server = kind.serve(&Config::new(), lab::server_ip(), 0).await;
    works_if(false, kind.dial(&Config::new(), server.port).await, "reliable connections");
    let abilities = Device::open(lab::server_device()).unwrap().abilities().unwrap();
    assert!(!abilities.has_connections && !abilities.has_datagrams);
}

async fn a_chain_of_256_receives_reaches_the_card(kind: Kind) {
    shim::impose("mana");
    kind.serve(&Config::new().queue_depth(248), lab::server_ip(), 0).await.assert_serves().await;
}

async fn a_default_queue_takes_the_peers_that_its_device_has_room_for(kind: Kind) {
    shim::impose("mana");
    let server = kind.serve(&small(), lab::server_ip(), 0).await;
    let mut ends = Vec::new();
    let error = loop {
        match kind.dial(&small(), server.port).await {
            Ok(end) => ends.push(end),
            Err(error) => break error,
        }
    };
    assert!((32..64).contains(&ends.len()), "peer {} was refused: {error}", ends.len());
    assert_error(&error, ErrorKind::ConnectionRefused, &[]);
}

async fn takes_a_crowd(profile: &str, kind: Kind, peers: u64) {
    let child = Child::start(Role::Crowd);
    shim::impose(profile);
    become_nobody_with(8 * MIB);
    child.stopped().await;
    let config = Config::new().wait(Wait::Sleep).link_timeout(Duration::from_secs(600));
    let mut server = kind.serve(&config, lab::server_ip(), PORT).await;
    child.resume();
    for n in 0..peers {
        server.accept().await.unwrap_or_else(|error| panic!("peer {n} was refused: {error}"));
    }
    assert!(server.rx().wait_for(peers as usize).await.unwrap() >= peers as usize);
}

async fn a_full_queue_fits_with_the_rings_of_mlx5(kind: Kind) {
    takes_a_crowd("mlx5", kind, CROWD).await;
}

async fn a_full_queue_fits_with_the_rings_of_bnxt_re(kind: Kind) {
    takes_a_crowd("bnxt_re", kind, CROWD).await;
}

async fn a_full_queue_fits_without_shared_receives(kind: Kind) {
    takes_a_crowd("irdma", kind, CROWD).await;
}

async fn many_peers_share_a_small_pool_of_reads(kind: Kind) {
    takes_a_crowd("cxgb4", kind, 24).await;
}

async fn peers_without_shared_receives_borrow_and_return_slots(kind: Kind) {
    shim::impose("erdma");
    // A pool of eight slots, which each peer in turn needs half of.
    let config = narrow().max_peers(4).link_timeout(Duration::from_secs(5));
    let mut server = kind.serve(&config, lab::server_ip(), 0).await;
    let mut ends = Vec::new();
    for round in 0..8 {
        ends.push(server.join().await.0);
        for end in &ends {
            let sending = end.tx.send_batch((0..24).map(|n| patterned(n, 9 * KIB)));
            join!(sending, expect_numbers(server.rx(), 0..24)).0.unwrap();
        }
        if round >= 2 {
            ends.remove(round % 2).tx.abort();
            assert!(outcome(server.rx(), 0).await.1.is_some());
        }
    }
}

/// The lab's limit is 8 MiB, and does not bind root.
async fn as_root_the_windows_are_wide(kind: Kind) {
    let config = Config::new().max_peers(if kind == Kind::Queue { 100 } else { 1 });
    let Flow { mut near, mut far, .. } =
        kind.open(&config.relaxed_ordering(true).huge_pages(true)).await;
    assert!(locked_bytes() > 8 * MIB);
    assert_eq!((near.rx.capacity(), near.tx.max_reserve()), (128, 16 * KIB));
    // Permits for 1 MiB would wait for ever in a narrower context.
    drop(join_all((0..64).map(|_| near.tx.reserve(16 * KIB))).await);
    for (from, to) in [(&near.tx, &mut far.rx), (&far.tx, &mut near.rx)] {
        exchange_mixed(from, to).await;
        let sending = from.send_batch((0..400).map(|n| patterned(n, 15 * KIB)));
        join!(sending, expect_numbers(to, 0..400)).0.unwrap();
    }
}
