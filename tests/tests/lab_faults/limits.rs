//! An unprivileged user's locked memory, and running out of descriptors.
#![allow(unsafe_code)]

use std::fs::File;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use verbstream::{Config, Error, ErrorKind};
use verbstream_tests::*;

use crate::child::{Child, Role};
use crate::ends::*;
use crate::shim;

faults!(
    a_large_limit_gives_wide_windows_until_half_is_used: CurrentThread [connection],
    a_larger_limit_gives_larger_packets: CurrentThread [queue],
    what_cannot_be_registered_after_all_is_made_smaller: CurrentThread [connection, queue],
    loans_are_copied_where_locked_memory_is_scarce: CurrentThread [connection],
    both_ends_fit_in_eight_mebibytes: CurrentThread [connection, queue, plain, datagrams],
    a_listener_short_of_locked_memory_names_what_is_enough: CurrentThread [connection, queue, plain],
    datagrams_short_of_locked_memory_name_what_is_enough: CurrentThread [datagrams],
    running_out_of_descriptors_does_not_end_a_listener: MultiThread [connection, queue, plain],
);

pub(crate) fn limit(resource: Resource, amount: usize) {
    setrlimit(resource, Rlimit { current: Some(amount as u64), ..getrlimit(resource) }).unwrap();
}

/// Call it before the runtime has a second thread: the kernel lets only threads that share their
/// credentials use one rdma_cm channel.
pub(crate) fn become_nobody_with(locked_memory: usize) {
    limit(Resource::Memlock, locked_memory);
    // SAFETY: it has no precondition. It takes every thread's capabilities.
    assert_eq!(unsafe { libc::seteuid(65534) }, 0);
}

/// The number after the last `word`, in an error about a limit of 64 KiB.
#[track_caller]
fn amount(error: &Error, word: &str) -> usize {
    assert_error(error, ErrorKind::LockedMemory, &["65536", "ulimit -l", word]);
    let text = error.to_string();
    text.rsplit(word).next().unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

async fn both_ends_fit_in_eight_mebibytes(kind: Kind) {
    become_nobody_with(8 * MIB);
    kind.serve(&Config::new(), lab::server_ip(), 0).await.assert_serves().await;
}

async fn a_large_limit_gives_wide_windows_until_half_is_used(_: Kind) {
    become_nobody_with(24 * MIB);
    let (first, second) = (Transport::Rdma.pair().await, Transport::Rdma.pair().await);
    let depths = [&first.0, &first.1, &second.0, &second.1].map(|end| end.rx.capacity());
    assert_eq!(depths, [128, 128, 64, 64]);
}

async fn a_larger_limit_gives_larger_packets(kind: Kind) {
    become_nobody_with(8 * MIB);
    for (mebibytes, packet) in [(8, 2 * KIB), (20, 4 * KIB), (64, 16 * KIB)] {
        limit(Resource::Memlock, mebibytes * MIB);
        let flow = kind.open(&narrow()).await;
        assert_eq!(flow.near.tx.max_reserve(), packet, "under {mebibytes} MiB");
        drop(flow);
        unlocked().await;
    }
}

faults!(roce; default_pools_leave_half_of_the_limit_free: CurrentThread [connection]);

async fn default_pools_leave_half_of_the_limit_free(_: Kind) {
    shim::impose("mlx5");
    become_nobody_with(64 * MIB);
    let config = Config::new().queue_depth(2).send_window(64 * KIB);
    let mut pairs = Vec::new();
    for _ in 0..4 {
        pairs.push(Transport::Rdma.one_way_with(config.clone()).await);
    }
    let mut copied = Vec::new();
    for (tx, rx) in &mut pairs {
        let mut loan = tx.loan(100 * KIB).await.unwrap();
        loan.copy_from_slice(&patterned(1, 100 * KIB));
        tokio::join!(tx.send_loan(loan), expect_numbers(rx, 1..2)).0.unwrap();
        copied.push(tx.stats().copied_loans);
    }
    // Each pool is 8 MiB, at both ends.
    assert_eq!(copied, [0, 1, 1, 1]);
    assert!(locked_bytes() <= 32 * MIB);
}

async fn what_cannot_be_registered_after_all_is_made_smaller(kind: Kind) {
    shim::limit_regions(2 * MIB);
    let Flow { near, mut far, .. } = kind.open(&Config::new()).await;
    let packet = if kind == Kind::Queue { KIB } else { 16 * KIB };
    assert_eq!((near.rx.capacity(), near.tx.max_reserve()), (64, packet));
    let large = patterned(0, MIB);
    tokio::join!(near.tx.send(&large), expect_numbers(&mut far.rx, 0..1)).0.unwrap();
}

async fn loans_are_copied_where_locked_memory_is_scarce(_: Kind) {
    become_nobody_with(8 * MIB);
    // By default no pool is tried. The first size never fits, and the second only for the sender.
    for pool in [None, Some(64 * MIB), Some(4 * MIB)] {
        let config = pool.into_iter().fold(Config::new(), Config::loan_pool);
        let (client, mut server) = Transport::Rdma.pair_with(config).await;
        let mut loan = client.tx.loan(MIB).await.unwrap();
        loan.copy_from_slice(&patterned(1, MIB));
        tokio::join!(client.tx.send_loan(loan), expect_numbers(&mut server.rx, 1..2)).0.unwrap();
        assert_eq!(client.tx.stats().copied_loans, 1, "{pool:?}");
        drop((client, server));
        unlocked().await;
    }
}

async fn a_listener_short_of_locked_memory_names_what_is_enough(kind: Kind) {
    let child = Child::start(Role::Knocking);
    become_nobody_with(64 * KIB);
    child.stopped().await;
    let mut server = kind.serve(&Config::new(), lab::server_ip(), PORT).await;
    child.resume();
    let error = server.accept().await.unwrap_err();
    assert!(!error.is_fatal());
    child.stopped().await;

    limit(Resource::Memlock, amount(&error, "needs "));
    child.resume();
    server.accept().await.unwrap();
}

async fn datagrams_short_of_locked_memory_name_what_is_enough(_: Kind) {
    let (config, group) =
        (Config::new().local_addr(lab::client_ip().into()), "rdma-ud://239.1.2.9:7009");
    become_nobody_with(64 * KIB);
    let receiver = amount(&config.bind(group).await.unwrap_err(), "register ");
    let sender = amount(&config.sender(group).await.unwrap_err(), "register ");
    limit(Resource::Memlock, receiver);
    drop(config.bind(group).await.unwrap());
    soon("letting go", unlocked()).await;
    limit(Resource::Memlock, sender);
    config.sender(group).await.unwrap();
}

/// One more descriptor is free at each attempt, so each call that takes one fails in its turn.
async fn running_out_of_descriptors_does_not_end_a_listener(kind: Kind) {
    let mut server = kind.serve(&narrow(), lab::server_ip(), PORT).await;
    let child = Child::start(Role::Knocking);
    child.stopped().await;
    limit(Resource::Nofile, 128);
    let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    let mut refusals = 0;
    let knocking = async {
        loop {
            child.resume();
            child.stopped().await;
            taken.pop().expect("the listener should have recovered");
        }
    };
    let accepting = async {
        while let Err(error) = server.accept().await {
            assert_error(&error, ErrorKind::Io, &["ulimit -n"]);
            assert!(!error.is_fatal());
            refusals += 1;
        }
    };
    tokio::select! {
        biased;
        () = accepting => assert!(refusals > 1),
        () = knocking => {}
    }
}
