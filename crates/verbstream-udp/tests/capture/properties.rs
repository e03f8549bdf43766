//! Seeded properties. The targets in `fuzz/` search much further.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use verbstream_udp::frame::Frame;

use crate::support::Order::Big;
use crate::support::{RAW, gzip, ip, pcap, piece4, piece6, read, udp};

fn mutated(mut bytes: Vec<u8>, changes: &[(Index, u8)]) -> Vec<u8> {
    changes.iter().for_each(|(at, value)| *at.get_mut(&mut bytes) = *value);
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_changed_frame_never_gives_bytes_from_elsewhere(
        v6: bool,
        changes in vec(any::<(Index, u8)>(), 0..4),
    ) {
        let sound = if v6 { piece6(1, 17, 0, true, &udp(9, b"one")) } else { ip(9, b"one") };
        let frame = mutated(sound, &changes);
        match Frame::from_ip(&frame) {
            Frame::Udp(packet) => prop_assert!(frame[packet.offset..].starts_with(packet.payload)),
            _ => prop_assert!(!changes.is_empty()),
        }
    }

    #[test]
    fn pieces_of_any_size_in_any_order_make_the_packet(
        v6: bool,
        len in 2000..65_508_usize,
        units in 1..200_usize,
        swaps in vec(any::<(Index, Index)>(), 0..8),
    ) {
        let payload: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
        let whole = udp(9, &payload);
        let piece = |(index, data): (usize, &[u8])| {
            let at = index * units * 8;
            let last = at + data.len() == whole.len();
            if v6 { piece6(1, 17, at, last, data) } else { piece4(1, at, last, data) }
        };
        let mut frames: Vec<_> = whole.chunks(units * 8).enumerate().map(piece).collect();
        let count = frames.len();
        swaps.iter().for_each(|(one, other)| frames.swap(one.index(count), other.index(count)));
        read(&pcap(RAW, &frames)).is(&[&payload], [0; 3]);
    }

    #[test]
    fn any_pieces_give_only_bytes_that_came_for_that_place(
        pieces in vec((0..2_u16, 0..5_usize, 1..24_usize, any::<bool>(), 0..2_u8), 0..60),
    ) {
        let frames = Vec::from_iter(pieces.iter().map(|&(id, unit, len, last, version)| {
            let whole = udp(9, &Vec::from_iter((0..56).map(|at| 2 * at + version)));
            let len = if last { len } else { len.next_multiple_of(8) };
            let mut piece = piece4(id, 8 * unit, last, &whole[8 * unit..][..len]);
            piece.iter_mut().skip(25).take(usize::from(unit == 0)).for_each(|len| *len = 24);
            piece
        }));
        for payload in read(&pcap(RAW, &frames)).payloads {
            prop_assert!(payload.iter().map(|byte| byte / 2).eq(0..16));
        }
    }

    #[test]
    fn a_changed_file_reads_the_same_plain_and_in_gzip(
        classic: bool,
        changes in vec(any::<(Index, u8)>(), 1..6),
    ) {
        let whole = udp(9, b"two");
        let frames = [ip(9, b"one"), piece4(1, 0, false, &whole[..8]), piece4(1, 8, true, &whole[8..])];
        let clock = [(9, 2), (1, 2), (9, 1), (0, 3), (14, 2), (8, 2), (1, 8)];
        let packets = frames.each_ref().map(|frame| Big.packet(0, u64::MAX, frame)).concat();
        let blocks = [Big.section(), Big.interface(RAW, &clock), packets].concat();
        let file = mutated(if classic { pcap(RAW, &frames) } else { blocks }, &changes);
        prop_assert_eq!(format!("{:?}", read(&file)), format!("{:?}", read(&gzip(&file))));
    }
}
