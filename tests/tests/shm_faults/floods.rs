//! A peer that fills its rings with what is no message.

use std::os::unix::fs::FileExt;

use verbstream::TryRecvError;
use verbstream_proto::{Piece, lone_message_tag, write_piece};
use verbstream_tests::*;

use crate::host::{Host, Shape};
use crate::rogue::*;

in_both_shapes!(
    one_call_reads_only_part_of_a_flood_and_the_rest_needs_no_wake_up,
    one_call_takes_in_one_record_of_empty_messages,
);

const ANOTHER_FRAME: u64 = 1 << 23;
/// The blocks in each ring of the default window.
const RING_BLOCKS: u64 = 16 * 1024;

fn write_ring(rogue: &Rogue, ring: u64, words: &[u64], payload: &[u8]) {
    let start = WORDS + ring * (256 + 72 * RING_BLOCKS + (32 << 10));
    let words = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    rogue.outbound.write_all_at(payload, start + 8 * RING_BLOCKS).unwrap();
    rogue.outbound.write_all_at(&words, start).unwrap();
}

/// A record that fills a ring with frames of this `header` and `body`, after the `first` header.
fn repeated(first: u64, header: u64, body: &[u8]) -> (Vec<u64>, Vec<u8>) {
    let frame = |header: u64| [&header.to_le_bytes(), body].concat();
    let count = 64 * RING_BLOCKS as usize / (8 + body.len()) - 2;
    let payload = [body, &frame(header | ANOTHER_FRAME).repeat(count), &frame(header)].concat();
    (vec![committed(RING_BLOCKS, first | ANOTHER_FRAME)], payload)
}

async fn one_call_reads_only_part_of_a_flood_and_the_rest_needs_no_wake_up(shape: Shape) {
    let mut body = [0; 8];
    let mut tag = |first| write_piece(&mut body, Piece { id: 0, total: 16 * MIB, first }, &[]).1;
    let (first, next) = (tag(true), tag(false));
    let floods = [
        ("skipped records", (vec![2 << 58 | 1 << 42; RING_BLOCKS as usize], Vec::new())),
        ("first pieces", repeated(first, first, &body)),
        ("empty pieces", repeated(first, next, &body)),
    ];
    for (case, (words, payload)) in floods {
        let mut host = Host::start(shape, narrow().queue_depth(64).spill_limit(512 * MIB)).await;
        let (rogue, _tx) = (Rogue::connect(&host.addr).await, host.admit().await);
        (0..15).for_each(|ring| write_ring(&rogue, ring, &words, &payload));
        write_ring(&rogue, 15, &[committed(1, lone_message_tag(8))], &numbered(7));
        put(&rogue.outbound, OPEN_CONTEXTS, 0xffff);
        rogue.wake_host();
        assert!(matches!(host.rx().try_recv(), Err(TryRecvError::Empty)), "{case}");
        expect_numbers(host.rx(), 7..8).await;
    }
}

async fn one_call_takes_in_one_record_of_empty_messages(shape: Shape) {
    let mut host = Host::start(shape, narrow().queue_depth(64).copy_payloads(true)).await;
    let (rogue, _tx) = (Rogue::connect(&host.addr).await, host.admit().await);
    let most = 4095 * lone_message_tag(0);
    let (words, payload) = repeated(most, most, &[]);
    (0..16).for_each(|ring| write_ring(&rogue, ring, &words, &payload));
    put(&rogue.outbound, OPEN_CONTEXTS, 0xffff);
    rogue.wake_host();
    assert_eq!(host.rx().recv().await.unwrap().unwrap(), "");
    let one_record = 4095 * 8 * RING_BLOCKS as usize;
    assert!(host.rx().waiting().unwrap() < one_record);
}
