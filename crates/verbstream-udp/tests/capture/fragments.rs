//! Reassembly, and its bounds.

use verbstream_udp::capture::Reader;

use crate::support::Order::Little;
use crate::support::{RAW, drain, pcap, piece4, piece6, read, udp};

/// A packet to port 9 of 16 times `byte`, in three pieces.
fn pieces(id: u16, byte: u8) -> [Vec<u8>; 3] {
    let whole = udp(9, &[byte; 16]);
    [0, 8, 16].map(|at| piece4(id, at, at == 16, &whole[at..at + 8]))
}

#[test]
fn interleaved_and_repeated_pieces_make_each_packet_once() {
    let ([a0, a1, a2], [b0, b1, b2]) = (pieces(1, 1), pieces(2, 2));
    let file = pcap(RAW, &[a2.clone(), b0, a0, b1.clone(), a2, b1, b2, a1]);
    read(&file).is(&[&[2; 16], &[1; 16]], [0; 3]);
}

#[test]
fn extension_headers_may_be_among_the_fragmented_bytes() {
    let whole = [vec![17, 0, 1, 4, 0, 0, 0, 0], udp(9, b"one")].concat();
    let file =
        pcap(RAW, &[piece6(1, 60, 8, true, &whole[8..]), piece6(1, 60, 0, false, &whole[..8])]);
    read(&file).is(&[b"one"], [0; 3]);
}

#[test]
fn pieces_that_disagree_are_never_mixed() {
    let ([_, old1, old2], [new0, new1, new2]) = (pieces(1, 1), pieces(1, 2));
    read(&pcap(RAW, &[old1, old2, new1, new0, new2])).is(&[&[2; 16]], [0, 0, 2]);
    // A piece past the end belongs to another packet, whichever comes first.
    let (beyond, [first, second, last]) = (piece4(1, 24, false, &[9; 8]), pieces(1, 1));
    let mut frames = [beyond, last, second, first];
    read(&pcap(RAW, &frames)).is(&[&[1; 16]], [0, 0, 1]);
    frames.swap(0, 1);
    read(&pcap(RAW, &frames)).is(&[], [0, 0, 4]);
}

#[test]
fn the_pieces_of_an_unfinished_packet_count_unless_its_port_is_unwanted() {
    let file = pcap(RAW, &[&pieces(1, 1)[..2], &pieces(2, 2)[2..]].concat());
    read(&file).is(&[], [0, 0, 3]);
    drain(Reader::new(&file[..]).map(|reader| reader.port_filter([10]))).is(&[], [0, 0, 1]);
}

/// Whether a packet is completed by a last piece that comes `seconds` later, after `others`.
fn survives(others: Vec<Vec<u8>>, seconds: u64) -> bool {
    let [first, second, last] = pieces(0, 0);
    let start = pcap(RAW, &[vec![first, second], others].concat());
    let outcome = read(&[start, Little.record((1 + seconds, 0), &last, 0)].concat());
    outcome.payloads.contains(&vec![0; 16])
}

#[test]
fn a_packet_waits_only_within_the_bounds() {
    assert_eq!([30, 31].map(|seconds| survives(Vec::new(), seconds)), [true, false]);
    let unfinished = |count| (1..=count).map(|id| piece4(id, 8, true, &[1])).collect();
    assert_eq!([255, 256].map(|count| survives(unfinished(count), 0)), [true, false]);
    let finished = |count| (1..=count).flat_map(|id| pieces(id, 1)).collect();
    assert_eq!([10_922, 10_923].map(|count| survives(finished(count), 0)), [true, false]);
}
