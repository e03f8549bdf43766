//! A peer that makes a sound handshake, and then breaks the protocol.

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use fastrand::Rng;
use tokio::runtime::Handle;
use tokio::task::{spawn_blocking, yield_now};
use verbstream::{Config, ErrorKind, SendQueue, TrySendError};
use verbstream_proto::{Control, Gone, Piece, lone_message_tag, write_piece};
use verbstream_tests::*;

use crate::host::{Host, Shape};
use crate::rogue::*;

in_both_shapes!(
    a_false_length_is_an_error_after_the_sound_messages,
    false_credit_lets_no_writer_out_of_its_ring,
    a_false_end_position_loses_no_message,
    neither_memory_can_be_shrunk,
    a_copied_payload_cannot_be_rewritten,
    scribbling_during_traffic_ends_in_an_error,
    endless_control_messages_do_not_put_off_the_close_deadline,
    a_spoiled_ring_does_not_keep_the_driver_busy,
);

const LIMIT: usize = 32 * KIB;
const ANOTHER_FRAME: u64 = 1 << 23;
const ONE_MORE_MESSAGE: u64 = 1 << 24;

fn config() -> Config {
    narrow().max_message_size(LIMIT)
}

async fn meet(host: &mut Host) -> (Rogue, SendQueue) {
    (Rogue::connect(&host.addr).await, host.admit().await)
}

fn piece(rogue: &mut Rogue, total: usize, first: bool) {
    let mut body = [0; 64];
    let (_, tag) = write_piece(&mut body, Piece { id: 0, total, first }, &[0; 56]);
    rogue.commit(1, tag, &body);
}

async fn a_false_length_is_an_error_after_the_sound_messages(shape: Shape) {
    type Lie = fn(&mut Rogue);
    let lies: [(&str, Lie); 10] = [
        ("outside its ring", |rogue| rogue.commit(0, lone_message_tag(0), &[])),
        ("outside its ring", |rogue| rogue.commit(BLOCKS, lone_message_tag(8), &[])),
        ("end of its record", |rogue| rogue.commit(1, lone_message_tag(65), &[])),
        ("end of its record", |rogue| {
            rogue.commit(1, lone_message_tag(33) + ONE_MORE_MESSAGE, &[])
        }),
        ("impossible count", |rogue| rogue.commit(1, 8, &[])),
        ("above the size", |rogue| rogue.commit(1024, lone_message_tag(LIMIT + 1), &[])),
        ("above the size", |rogue| piece(rogue, u32::MAX as usize, true)),
        ("end of its message", |rogue| piece(rogue, 55, true)),
        ("without its beginning", |rogue| piece(rogue, 100, false)),
        ("never sent", |rogue| {
            let mut control = Control::default();
            control.end_ack = true;
            rogue.socket.write_all(&control.encode()).unwrap();
        }),
    ];
    for copy in [false, true] {
        let mut host = Host::start(shape, config().copy_payloads(copy)).await;
        for (mention, lie) in lies {
            let (mut rogue, tx) = meet(&mut host).await;
            (0..3).for_each(|n| rogue.send(n));
            lie(&mut rogue);
            let mut seen = Vec::new();
            let error = host.outcome(|message| seen.push(number(message))).await.unwrap_err();
            assert_error(&error, ErrorKind::Protocol, &[mention]);
            assert_eq!(seen, [0, 1, 2], "{mention}");
            assert_eq!(tx.send(b"late").await.unwrap_err().kind(), ErrorKind::Protocol);
        }
        host.assert_unharmed().await;
    }
}

async fn false_credit_lets_no_writer_out_of_its_ring(shape: Shape) {
    let mut host = Host::start(shape, config()).await;
    let (rogue, tx) = meet(&mut host).await;
    for credit in [u64::MAX, 1 << 63, u64::MAX - BLOCKS, 1] {
        put(&rogue.inbound, CREDIT, credit);
        // Several laps, or as much as the credit allows.
        let refused = (0..200).find_map(|_| tx.try_send(&[0xff; 3000]).err());
        assert_eq!(matches!(refused, Some(TrySendError::Full)), credit == 1, "{refused:?}");
    }
    let mut beyond = vec![1; RING_LEN as usize];
    rogue.inbound.read_exact_at(&mut beyond, CREDIT + RING_LEN).unwrap();
    assert!(beyond.iter().all(|&byte| byte == 0));

    let blocked = Parked::new(tx.send(&[0; 3000])).await;
    drop(rogue);
    assert_eq!(blocked.woken().await.unwrap_err().kind(), ErrorKind::PeerLost);
    assert_eq!(host.outcome(|_| panic!()).await.unwrap_err().kind(), ErrorKind::PeerLost);
    host.assert_unharmed().await;
}

async fn a_false_end_position_loses_no_message(shape: Shape) {
    let mut host = Host::start(shape, config()).await;
    for position in [1, 2, BLOCKS, u64::MAX] {
        let (mut rogue, _tx) = meet(&mut host).await;
        put(&rogue.outbound, END, position);
        (0..3).for_each(|n| rogue.send(n));
        let mut control = Control::default();
        control.end = Some(verbstream_proto::Ending::Finished);
        rogue.socket.write_all(&control.encode()).unwrap();
        drop(rogue);
        let mut seen = Vec::new();
        host.outcome(|message| seen.push(number(message))).await.unwrap();
        assert_eq!(seen, [0, 1, 2]);
    }
    host.assert_unharmed().await;
}

async fn neither_memory_can_be_shrunk(shape: Shape) {
    let mut host = Host::start(shape, config()).await;
    let (mut rogue, tx) = meet(&mut host).await;
    for memory in [&rogue.outbound, &rogue.inbound] {
        assert_eq!(memory.set_len(0).unwrap_err().kind(), std::io::ErrorKind::PermissionDenied);
    }
    // No seal forbids a hole, but its pages come back as zeros.
    for memory in [&rogue.outbound, &rogue.inbound] {
        use rustix::fs::{FallocateFlags as Flags, fallocate};
        fallocate(memory, Flags::PUNCH_HOLE | Flags::KEEP_SIZE, CREDIT, RING_LEN).unwrap();
    }
    tx.send(b"still there").await.unwrap();
    rogue.send(0);
    expect_numbers(host.rx(), 0..1).await;
}

async fn a_copied_payload_cannot_be_rewritten(shape: Shape) {
    let mut host = Host::start(shape, config().copy_payloads(true)).await;
    let (mut rogue, _tx) = meet(&mut host).await;
    rogue.send(0);
    let two = [numbered(1), numbered(2)];
    rogue.commit(1, lone_message_tag(8) + ONE_MORE_MESSAGE, two.as_flattened());
    let batch = host.rx().next_batch_exact(3).await.unwrap().unwrap();
    rogue.outbound.write_all_at(&[0xff; 128], PAYLOAD).unwrap();
    assert_eq!(numbers(&batch), [0, 1, 2]);
}

/// Commits records of chained frames, and meanwhile overwrites what both ends are using.
fn scribble(mut rogue: Rogue, mut rng: Rng) {
    let chain = [0, lone_message_tag(8) | ANOTHER_FRAME, 0, lone_message_tag(16)].map(numbered);
    for step in 0..400 {
        rogue.commit(1, lone_message_tag(8) | ANOTHER_FRAME, chain.as_flattened());
        let near = (step + rng.u64(..8)).saturating_sub(6);
        let offset = match rng.u8(..40) {
            0 => [0, 128, OPEN_CONTEXTS, CREDIT, END][rng.usize(..5)],
            1 => WORDS + rng.u64(..16) * RING_LEN,
            2..20 => WORDS + 8 * near,
            _ => PAYLOAD + 64 * near + 8 * rng.u64(..8),
        };
        let tag = lone_message_tag(rng.usize(..80)) ^ 1 << rng.u8(..26);
        let word = [rng.u64(..), rng.u64(..BLOCKS), tag, committed(rng.u64(..3), tag)];
        put([&rogue.outbound, &rogue.inbound][rng.usize(..2)], offset, word[rng.usize(..4)]);
    }
}

async fn scribbling_during_traffic_ends_in_an_error(shape: Shape) {
    let mut host = Host::start(shape, config().copy_payloads(true)).await;
    let (mut messages, mut violations) = (0, 0);
    for seed in 0..100 {
        let (rogue, tx) = meet(&mut host).await;
        let scribbler = spawn_blocking(move || scribble(rogue, Rng::with_seed(seed)));
        let outcome = host.outcome(|message| {
            assert!(std::hint::black_box(message.to_vec()).len() <= LIMIT);
            messages += 1;
        });
        let (received, sent) = tokio::join!(outcome, tx.send_batch(std::iter::repeat([0; 3000])));
        let kind = received.unwrap_err().kind();
        assert!(matches!(kind, ErrorKind::Protocol | ErrorKind::PeerLost), "seed {seed}: {kind:?}");
        assert!(sent.unwrap_err().is_fatal());
        violations += usize::from(kind == ErrorKind::Protocol);
        scribbler.await.unwrap();
    }
    assert!(messages > 0 && violations > 0, "the noise never reached the framing");
    host.assert_unharmed().await;
}

async fn endless_control_messages_do_not_put_off_the_close_deadline(shape: Shape) {
    let mut host = Host::start(shape, config().close_timeout(Duration::from_millis(100))).await;
    let (mut rogue, tx) = meet(&mut host).await;
    let chatter = Control::default().encode().repeat(1000);
    rogue.socket.write_all(&chatter).unwrap();
    let chatterer = spawn_blocking(move || while rogue.socket.write_all(&chatter).is_ok() {});
    assert_error(&tx.shutdown().await.unwrap_err(), ErrorKind::TimedOut, &["close_timeout"]);
    chatterer.await.unwrap();
    host.assert_unharmed().await;
}

/// The end mark waits for a record that looks unfinished, and the peer then lifts the deadline.
async fn a_spoiled_ring_does_not_keep_the_driver_busy(shape: Shape) {
    let mut host = Host::start(shape, config()).await;
    let (mut rogue, tx) = meet(&mut host).await;
    tx.send(b"spoiled").await.unwrap();
    put(&rogue.inbound, WORDS, 0);
    let shutdown = Parked::new(tx.shutdown()).await;
    let mut control = Control::default();
    control.gone = Some(Gone { read_all: false, packets: 0 });
    rogue.socket.write_all(&control.encode()).unwrap();
    assert_eq!(shutdown.woken().await.unwrap_err().kind(), ErrorKind::PeerClosed);
    yield_now().await;

    // The count is odd only while the runtime's one thread is parked.
    let metrics = Handle::current().metrics();
    let idle = spawn_blocking(move || {
        while metrics.worker_park_unpark_count(0).is_multiple_of(2) {
            std::thread::yield_now();
        }
    });
    idle.await.unwrap();
}
