//! What a card may do and a software device does not, through the shim.

use std::ptr::NonNull;
use std::time::Duration;

use futures::future::join_all;
use tokio::join;
use verbstream::remote::{Access, Region};
use verbstream::{Config, Error, ErrorKind, RecvQueue, Wait};
use verbstream_tests::*;

use crate::child::{Child, Role};
use crate::ends::*;
use crate::isolation::{configure, undo_with};
use crate::removal::strike_waiters;
use crate::shim::{self, Posts, Refusal};

faults!(
    each_message_wakes_a_sleeping_receiver: CurrentThread [connection, queue, plain, datagrams],
    each_message_wakes_one_on_another_thread: MultiThread [connection, queue],
    an_old_kernel_connects_unless_an_ack_timeout_is_set: CurrentThread [connection, queue, plain],
    an_old_kernel_registers_only_whole_pages: CurrentThread [connection],
    slots_that_only_a_poll_frees_never_run_out: MultiThread [connection, queue, plain, datagrams],
    sends_posted_in_part_fail_the_sender_after_whole_messages: CurrentThread [connection, plain, datagrams],
    receives_posted_in_part_fail_the_receiver: CurrentThread [connection, queue, plain, datagrams],
);
// The shim needs a handshake of three steps, a queue that can shrink, and events about addresses.
faults!(roce;
    a_queue_whose_shared_receives_failed_serves_new_peers: CurrentThread [queue],
    an_overrun_fails_the_receiver_and_a_listener_goes_on: MultiThread [connection, queue, plain, datagrams],
    a_fatal_event_fails_every_waiter: CurrentThread [connection, queue, plain, datagrams],
);

const REFUSALS: [Refusal; 3] = [Refusal::Named, Refusal::Silent, Refusal::Vague];

/// The fault that ends a stream, whose messages are checked unless some may be dropped.
async fn fault(kind: Kind, rx: &mut RecvQueue) -> Error {
    if kind != Kind::Datagrams {
        return outcome(rx, 0).await.1.expect("a fault");
    }
    loop {
        if let Err(error) = rx.next_batch(64).await {
            return error;
        }
    }
}

/// The fault of the far end, while the near end sends flat out.
async fn fault_under_load(kind: Kind, near: &End, far: &mut RecvQueue) -> Error {
    let sending = async {
        flood(&near.tx, 0).await;
        std::future::pending().await
    };
    let failing = async {
        tokio::select! {
            error = fault(kind, far) => error,
            never = sending => never,
        }
    };
    within(Duration::from_secs(2), "failing", failing).await
}

async fn each_message_wakes_a_sleeping_receiver(kind: Kind) {
    // No tick of the link comes in time to cover for a lost wake-up.
    let config = narrow().wait(Wait::Sleep).link_timeout(Duration::from_secs(3600));
    let Flow { mut near, mut far, .. } = kind.open(&config).await;
    for (from, to) in [(&near.tx, &mut far.rx), (&far.tx, &mut near.rx)] {
        for n in 0..8 {
            let receiving = Parked::new(expect_numbers(to, n..n + 1)).await;
            from.send(&numbered(n)).await.unwrap();
            soon("waking", receiving.woken()).await;
        }
    }
}

async fn each_message_wakes_one_on_another_thread(kind: Kind) {
    each_message_wakes_a_sleeping_receiver(kind).await;
}

async fn an_old_kernel_connects_unless_an_ack_timeout_is_set(kind: Kind) {
    shim::age_kernel();
    let mut server = kind.serve(&narrow(), lab::server_ip(), 0).await;
    server.assert_serves().await;
    let config = narrow().ack_timeout(Duration::from_millis(60));
    let error = kind.dial(&config, server.port).await.unwrap_err();
    assert_error(&error, ErrorKind::Unsupported, &["ack timeout"]);
}

/// Its protection against `fork` hides whole pages from a child, with whatever else is on them.
#[allow(unsafe_code)]
async fn an_old_kernel_registers_only_whole_pages(kind: Kind) {
    shim::age_kernel();
    let Flow { near, far: _far, .. } = kind.open(&narrow()).await;
    let memory = near.tx.remote_memory().unwrap();
    for (range, is_whole) in [(0..8 * KIB, true), (0..100, false), (8..4 * KIB + 8, false)] {
        let mut owner = Region::new(8 * KIB).unwrap();
        // SAFETY: a region's bytes do not move with it, and nothing else has them.
        let region = unsafe { Region::from_raw_parts(NonNull::from(&mut owner[range]), owner) };
        match memory.expose(region.unwrap(), Access::READ).await {
            Ok(_) => assert!(is_whole),
            Err(error) if is_whole => panic!("{error}"),
            Err(error) => assert_error(&error, ErrorKind::InvalidInput, &["whole pages", "fork"]),
        }
    }
    drop(memory.expose(Region::new(100).unwrap(), Access::READ).await.unwrap());
}

async fn slots_that_only_a_poll_frees_never_run_out(kind: Kind) {
    let config = with_receives(kind, Config::new());
    let Flow { mut near, mut far, .. } = kind.open(&config).await;
    // Replies go unsignalled.
    for n in 0..150 {
        near.tx.send(&numbered(n)).await.unwrap();
        expect_numbers(&mut far.rx, n..n + 1).await;
        far.tx.send(&numbered(n)).await.unwrap();
        expect_numbers(&mut near.rx, n..n + 1).await;
    }
    let len = if kind.is_ours() { 8 * KIB } else { 8 };
    for (from, to) in [(&near.tx, &mut far.rx), (&far.tx, &mut near.rx)] {
        let sending = from.send_batch((0..400).map(|n| patterned(n, len)));
        join!(sending, expect_numbers(to, 0..400)).0.unwrap();
    }
    if !kind.is_ours() {
        return assert_eq!(shim::most_slots(), 128);
    }
    let (ours, theirs) = (far.tx.remote_memory().unwrap(), near.tx.remote_memory().unwrap());
    let exposure = theirs.expose(Region::new(8).unwrap(), Access::WRITE).await.unwrap();
    let pool = ours.pool(100, 8).await.unwrap();
    let write = async |_| ours.write(exposure.descriptor(), 0, pool.acquire().await).await;
    let (written, sent, ()) = join!(
        join_all((0..100).map(write)),
        far.tx.send_batch(overfill()),
        expect_numbers(&mut near.rx, 0..512)
    );
    assert!(sent.is_ok() && written.iter().all(Result::is_ok));
    assert!(shim::most_slots() > 16);
}

async fn sends_posted_in_part_fail_the_sender_after_whole_messages(kind: Kind) {
    for how in REFUSALS {
        let Flow { near, mut far, .. } = kind.open(&with_receives(kind, narrow())).await;
        shim::refuse(lab::client_device(), Posts::Sends, how);
        let receiving = async {
            if kind != Kind::Datagrams {
                let (_, error) = outcome(&mut far.rx, 0).await;
                assert_eq!(error.map(|e| e.kind()), kind.is_ours().then_some(ErrorKind::PeerLost));
            }
        };
        let failing = async { join!(flood(&near.tx, 0), receiving).0 };
        let error = within(Duration::from_secs(2), "failing", failing).await;
        assert_error(&error, ErrorKind::Device, &["post"]);
        assert!(error.is_fatal());
    }
    soon("letting go", unlocked()).await;
}

async fn receives_posted_in_part_fail_the_receiver(kind: Kind) {
    for how in REFUSALS {
        let Flow { near, mut far, .. } = kind.open(&narrow()).await;
        shim::refuse(lab::server_device(), Posts::Receives, how);
        let error = if kind == Kind::Plain {
            // On iWARP a flood could use up the receives, and end the connection, before any is posted.
            queue(&near.tx, 0..4).await;
            soon("failing", fault(kind, &mut far.rx)).await
        } else {
            fault_under_load(kind, &near, &mut far.rx).await
        };
        assert_error(&error, ErrorKind::Device, &["post"]);
        assert!(error.is_fatal());
    }
    soon("letting go", unlocked()).await;
}

async fn a_queue_whose_shared_receives_failed_serves_new_peers(kind: Kind) {
    let mut server = kind.serve(&narrow(), lab::server_ip(), PORT).await;
    let (near, _tx) = server.join().await;
    // Its handshake keeps the shared queue from going.
    let child = Child::start(Role::Connecting);
    child.stopped().await;
    shim::refuse(lab::server_device(), Posts::Receives, Refusal::Named);
    fault_under_load(kind, &near, server.rx()).await;
    server.assert_serves().await;
}

async fn an_overrun_fails_the_receiver_and_a_listener_goes_on(kind: Kind) {
    let mut server = kind.serve(&narrow(), lab::server_ip(), 0).await;
    let (near, _tx) = server.join().await;
    if kind == Kind::Queue {
        // A newcomer may send one packet, which overruns nothing, so it earns a wider window first.
        let sending = near.tx.send_batch((0..32).map(|n| patterned(n, KIB)));
        join!(sending, expect_numbers(server.rx(), 0..32)).0.unwrap();
    }
    shim::overrun(lab::server_device());
    let error = fault_under_load(kind, &near, server.rx()).await;
    assert_error(&error, ErrorKind::Device, &["overran"]);
    if kind != Kind::Datagrams {
        server.assert_serves().await;
    }
}

async fn a_fatal_event_fails_every_waiter(kind: Kind) {
    let strike = async {
        shim::doom(lab::server_device());
        undo_with("ip address del 192.0.2.99/32 dev lab1");
        configure("ip address add 192.0.2.99/32 dev lab1").await;
    };
    drop(strike_waiters(kind, strike).await);
    soon("letting go", unlocked()).await;
}
