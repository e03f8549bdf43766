//! A peer that is killed.

use fastrand::Rng;
use tokio::process::Command;
use verbstream::{Connection, ErrorKind, Listener};
use verbstream_tests::*;

use crate::host::{Host, Shape};

in_both_shapes!(
    a_peer_killed_at_any_point_leaves_whole_messages_and_all_that_it_sent,
    what_was_committed_behind_a_dead_peers_permit_still_comes,
);

async fn start(addr: impl ToString, role: &[&str]) -> Peer {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shm-peer"));
    Peer::start(command.arg(addr.to_string()).args(role)).await
}

async fn a_peer_killed_at_any_point_leaves_whole_messages_and_all_that_it_sent(shape: Shape) {
    let mut host = Host::start(shape, narrow()).await;
    let count = tempfile::NamedTempFile::new().unwrap();
    for seed in 0..100 {
        let role = ["flood", &seed.to_string(), count.path().to_str().unwrap()];
        let peer = start(&host.addr, &role).await;
        let tx = host.admit().await;
        // It has room again after these, so it is writing when the signal comes.
        let mut next = Rng::with_seed(seed).u64(1..2000);
        expect_numbers(host.rx(), 0..next).await;
        let outcome = host.outcome(|message| {
            assert!(message == patterned(next, message.len()), "seed {seed}, message {next}");
            next += 1;
        });
        let error = tokio::join!(peer.kill(), outcome).1.unwrap_err();
        assert_error(&error, ErrorKind::PeerLost, &[]);
        let sent = number(&std::fs::read(count.path()).unwrap());
        assert!(next >= sent, "seed {seed}: {sent} were sent, and {next} came");
        assert_eq!(tx.send(b"late").await.unwrap_err().kind(), ErrorKind::PeerLost);
    }
    host.assert_unharmed().await;
}

async fn what_was_committed_behind_a_dead_peers_permit_still_comes(shape: Shape) {
    let mut host = Host::start(shape, narrow()).await;
    let peer = start(&host.addr, &["hold"]).await;
    let _tx = host.admit().await;
    assert_eq!(host.rx().waiting().unwrap(), 10);
    peer.kill().await;
    let mut seen = Vec::new();
    let error = host.outcome(|message| seen.push(number(message))).await.unwrap_err();
    assert_eq!((seen, error.kind()), (Vec::from_iter(0..20), ErrorKind::PeerLost));
    host.assert_unharmed().await;
}

#[test]
fn the_name_of_a_killed_listener_is_free_at_once() {
    run(Flavor::CurrentThread, async {
        let addr = Transport::Shm.free_address();
        let owner = start(&addr, &["listen"]).await;
        assert_error(&Listener::bind(&addr).await.unwrap_err(), ErrorKind::AddrInUse, &[&addr]);
        let mut old = End::from(Connection::connect(&addr).await.unwrap());
        owner.kill().await;
        let refused = Connection::connect(&addr).await.unwrap_err();
        assert_error(&refused, ErrorKind::ConnectionRefused, &[&addr]);

        let mut rx = Listener::bind(&addr).await.unwrap().into_recv_queue();
        let new = End::from(Connection::connect(&addr).await.unwrap());
        queue(&new.tx, 0..1).await;
        expect_numbers(&mut rx, 0..1).await;
        assert_eq!(old.rx.recv().await.unwrap_err().kind(), ErrorKind::PeerLost);
    });
}
