//! A peer that is killed or stopped: in the handshake, in a message, and in the close.

use std::time::Duration;

use verbstream::{Config, ErrorKind, SendQueue};
use verbstream_tests::*;

use crate::child::{Child, Role};
use crate::ends::*;

faults!(
    a_listener_killed_in_the_handshake_refuses: CurrentThread [connection],
    a_listener_stopped_in_the_handshake_times_out: CurrentThread [connection, plain],
    a_peer_killed_in_a_message_delivers_no_part_of_it: CurrentThread [connection, queue],
    a_peer_stopped_in_a_message_is_only_slow: MultiThread [connection, queue],
    a_peer_killed_under_a_busy_sender_is_lost: CurrentThread [connection, queue],
    a_stopped_peer_answers_a_flush: CurrentThread [connection, queue],
    a_peer_killed_in_the_close_fails_it: CurrentThread [connection, queue],
    a_peer_stopped_in_the_close_times_out: MultiThread [connection, queue],
    a_close_that_nobody_awaits_has_the_same_deadline: CurrentThread [connection],
);
// An iWARP client's program has no part in the handshake after its request.
faults!(roce;
    a_client_killed_in_the_handshake_is_forgotten_at_once: CurrentThread [connection, queue, plain],
    a_client_stopped_in_the_handshake_is_forgotten_at_the_deadline: MultiThread [connection, queue],
);

const LIMIT: Duration = Duration::from_secs(2);

/// A server, and a child in `role` that has connected to it and stopped.
pub(crate) async fn with_child(kind: Kind, role: Role) -> (Server, SendQueue, Child) {
    let config = narrow().link_timeout(LIMIT).close_timeout(LIMIT);
    let mut server = kind.serve(&config, lab::server_ip(), PORT).await;
    let child = Child::start(role);
    let (tx, ()) = tokio::join!(server.accept(), child.stopped());
    (server, tx.unwrap(), child)
}

async fn a_client_killed_in_the_handshake_is_forgotten_at_once(kind: Kind) {
    let mut server = kind.serve(&narrow(), lab::server_ip(), PORT).await;
    let child = Child::start(Role::Connecting);
    child.stopped().await;
    assert_ne!(locked_bytes(), 0);
    child.kill();
    soon("letting go", unlocked()).await;
    server.assert_serves().await;
}

async fn a_client_stopped_in_the_handshake_is_forgotten_at_the_deadline(kind: Kind) {
    let mut server = kind.serve(&narrow().handshake_timeout(LIMIT), lab::server_ip(), PORT).await;
    let child = Child::start(Role::Connecting);
    child.stopped().await;
    assert_ne!(locked_bytes(), 0);
    within(LIMIT, "letting go", unlocked()).await;
    server.assert_serves().await;
}

async fn listening_child() -> Child {
    let child = Child::start(Role::Accepting);
    child.stopped().await;
    child.resume();
    child
}

async fn a_listener_killed_in_the_handshake_refuses(kind: Kind) {
    let child = listening_child().await;
    let connecting = tokio::spawn(async move { kind.dial(&narrow(), PORT).await });
    child.stopped().await;
    child.kill();
    let error = soon("connecting", connecting).await.unwrap().unwrap_err();
    assert_error(&error, ErrorKind::ConnectionRefused, &[]);
    assert_eq!(locked_bytes(), 0);
}

async fn a_listener_stopped_in_the_handshake_times_out(kind: Kind) {
    let (child, config) = (listening_child().await, narrow().handshake_timeout(LIMIT));
    let error = within(LIMIT, "connecting", kind.dial(&config, PORT)).await.unwrap_err();
    assert_error(&error, ErrorKind::TimedOut, &["handshake_timeout"]);
    child.stopped().await;
    // siw lets go of a request only once it has waited this long for the reply.
    let patience = Duration::from_secs(if lab::is_iwarp() { 10 } else { 0 });
    within(patience, "letting go", unlocked()).await;
}

async fn a_peer_killed_in_a_message_delivers_no_part_of_it(kind: Kind) {
    let (mut server, _tx, child) = with_child(kind, Role::Sending).await;
    child.kill();
    let (count, error) = soon("failing", outcome(server.rx(), 0)).await;
    assert_eq!(count, 3);
    assert_error(&error.expect("a fault"), ErrorKind::PeerLost, &[]);
    soon("letting go", unlocked()).await;
}

pub(crate) async fn a_peer_stopped_in_a_message_is_only_slow(kind: Kind) {
    let (mut server, tx, child) = with_child(kind, Role::Sending).await;
    let mut sending = Box::pin(tx.send_batch(overfill()));
    // Nothing may happen here, and only the passing of the link's timeout can show that.
    assert!(tokio::time::timeout(LIMIT * 5 / 4, &mut sending).await.is_err());
    child.resume();
    let (sent, received) = tokio::join!(sending, outcome(server.rx(), 0));
    sent.unwrap();
    assert!(matches!(received, (4, None)), "{received:?}");
}

/// The sender may hear of it from a post, a completion, the device or rdma_cm, whichever is first.
async fn a_peer_killed_under_a_busy_sender_is_lost(kind: Kind) {
    let mut server = kind.serve(&Config::new(), lab::server_ip(), PORT).await;
    for _ in 0..6 {
        let child = Child::start(Role::Receiving);
        let tx = server.accept().await.unwrap();
        tx.send_batch(overfill()).await.unwrap();
        child.kill_soon();
        let error = within(LIMIT, "failing", flood(&tx, 0)).await;
        assert_error(&error, ErrorKind::PeerLost, &[]);
    }
}

pub(crate) async fn a_stopped_peer_answers_a_flush(kind: Kind) {
    let (_server, tx, _child) = with_child(kind, Role::Idle).await;
    for n in 0..2 {
        tx.send(&numbered(n)).await.unwrap();
        within(LIMIT, "flushing", tx.flush()).await.unwrap();
    }
}

async fn a_peer_killed_in_the_close_fails_it(kind: Kind) {
    let (_server, tx, child) = with_child(kind, Role::Idle).await;
    // More than the peer's window, so that the end mark cannot leave.
    let mut sending = Box::pin(tx.send_batch(overfill()));
    assert!(poll_once(&mut sending).await.is_none());
    drop(sending);
    let closing = Parked::new(tx.shutdown()).await;
    child.kill();
    assert_error(&soon("closing", closing.woken()).await.unwrap_err(), ErrorKind::PeerLost, &[]);
    soon("letting go", unlocked()).await;
}

async fn a_peer_stopped_in_the_close_times_out(kind: Kind) {
    let (_server, tx, _child) = with_child(kind, Role::Idle).await;
    let error = within(LIMIT, "closing", tx.shutdown()).await.unwrap_err();
    assert_error(&error, ErrorKind::TimedOut, &["close_timeout"]);
    soon("letting go", unlocked()).await;
}

async fn a_close_that_nobody_awaits_has_the_same_deadline(kind: Kind) {
    let (server, tx, _child) = with_child(kind, Role::Idle).await;
    drop((server, tx));
    within(LIMIT, "letting go", unlocked()).await;
}
