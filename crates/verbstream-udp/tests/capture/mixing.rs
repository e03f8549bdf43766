//! No payload is pieced from two packets, when identifiers recur and pieces are repeated or lost.

use std::net::SocketAddr;
use std::time::UNIX_EPOCH;

use verbstream_udp::capture::Writer;

use crate::support::{Outcome, RAW, ip, pcap, piece4, read, udp};

const LEN: usize = 88;

/// A sender of 12 packets. Packet `n` has `n` in every byte.
#[derive(Clone, Copy, Debug)]
struct Sender {
    identifiers: u8,
    has_checksums: bool,
    is_backwards: bool,
    piece_len: usize,
}

fn senders() -> impl Iterator<Item = Sender> {
    (0..36).map(|n| Sender {
        identifiers: [1, 4, 12][n % 3],
        has_checksums: n / 3 % 2 == 1,
        is_backwards: n / 6 % 2 == 1,
        piece_len: [24, 32, 48][n / 12],
    })
}

fn with_checksum(payload: &[u8]) -> Vec<u8> {
    let [from, to] =
        [(1, 7), (2, 9)].map(|(host, port)| SocketAddr::from(([10, 0, 0, host], port)));
    let mut writer = Writer::new(Vec::new()).unwrap();
    writer.write(payload, from, to, UNIX_EPOCH).unwrap();
    let file = writer.finish().unwrap();
    file[file.len() - 12 - payload.len()..file.len() - 4].to_vec()
}

impl Sender {
    fn cut(self, n: u8, whole: &[u8]) -> Vec<Vec<u8>> {
        let piece = |(index, data): (usize, &[u8])| {
            let at = index * self.piece_len;
            piece4((n % self.identifiers).into(), at, at + data.len() == whole.len(), data)
        };
        let pieces = whole.chunks(self.piece_len).enumerate().map(piece);
        if self.is_backwards { pieces.rev().collect() } else { pieces.collect() }
    }

    fn pieces(self, n: u8) -> Vec<Vec<u8>> {
        self.cut(n, &if self.has_checksums { with_checksum(&[n; LEN]) } else { udp(9, &[n; LEN]) })
    }

    /// Reads a capture that has what `mishap` makes of each packet's pieces.
    fn capture(self, mut mishap: impl FnMut(u8, Vec<Vec<u8>>) -> Vec<Vec<u8>>) -> Outcome {
        read(&pcap(RAW, &Vec::from_iter((0..12).flat_map(|n| mishap(n, self.pieces(n))))))
    }

    #[track_caller]
    fn expect(self, outcome: &Outcome, numbers: impl Iterator<Item = u8>, lost: usize) {
        let number = |payload: &Vec<u8>| Some(payload[0]).filter(|&n| *payload == [n; LEN]);
        let read = Vec::from_iter(outcome.payloads.iter().map(number));
        assert_eq!(read, Vec::from_iter(numbers.map(Some)), "{self:?}");
        assert_eq!(outcome.drops, [0, 0, lost as u64], "{self:?}");
    }
}

#[test]
fn copies_of_pieces_are_neither_mixed_in_nor_drops() {
    for sender in senders() {
        let twice =
            |_, pieces: Vec<Vec<u8>>| pieces.into_iter().flat_map(|p| [p.clone(), p]).collect();
        sender.expect(&sender.capture(twice), 0..12, 0);
        let in_two_sizes = |n, mut pieces: Vec<Vec<u8>>| {
            pieces.extend(Sender { piece_len: 40, ..sender }.pieces(n));
            pieces.sort_by_key(|piece| if sender.is_backwards { !piece[7] } else { piece[7] });
            pieces
        };
        sender.expect(&sender.capture(in_two_sizes), 0..12, 0);
    }
}

#[test]
fn a_packet_that_is_there_twice_comes_twice() {
    for sender in senders() {
        let outcome = sender.capture(|_, pieces| [pieces.clone(), pieces].concat());
        sender.expect(&outcome, (0..24).map(|n| n / 2), 0);
    }
}

#[test]
fn a_lost_piece_costs_only_its_own_packet() {
    for sender in senders() {
        let count = sender.pieces(0).len();
        for (victim, lost) in [0, 5].into_iter().flat_map(|n| (0..count).map(move |at| (n, at))) {
            // Pairs of one identifier then read just like those of a sender in the other direction.
            if count == 2
                && sender.identifiers == 1
                && (sender.is_backwards || (victim, lost) == (0, 0))
            {
                continue;
            }
            let outcome = sender.capture(|n, mut pieces| {
                (n == victim).then(|| pieces.remove(lost));
                pieces
            });
            sender.expect(&outcome, (0..12).filter(|&n| n != victim), count - 1);
        }
    }
}

#[test]
fn a_doubtful_packet_keeps_its_place_among_others() {
    let [head, tail] = [0, 16].map(|at| piece4(1, at, at == 16, &udp(9, &[1; 24])[at..][..16]));
    let others = vec![ip(9, b"other"); 100];
    let outcome = read(&pcap(RAW, &[vec![tail, head], others].concat()));
    assert_eq!((&outcome.payloads[0][..], outcome.payloads.len()), (&[1; 24][..], 101));
}

#[test]
fn the_head_of_one_packet_never_gets_the_tail_of_another() {
    // With one identifier and no checksum, nothing in the capture tells.
    let senders = senders().filter(|sender| sender.has_checksums || sender.identifiers > 1);
    for (sender, head) in senders.flat_map(|sender| [(sender, 0), (sender, 5)]) {
        let tail = head + sender.identifiers % 12 + sender.identifiers / 12;
        // Before any identifier has recurred, this is what a late fragment looks like.
        if (head, sender.identifiers, sender.has_checksums) == (0, 4, false) {
            continue;
        }
        let outcome = sender.capture(|n, pieces| match n {
            _ if n == head => pieces[..1].to_vec(),
            _ if n == tail => pieces[1..].to_vec(),
            _ => pieces,
        });
        sender.expect(
            &outcome,
            (0..12).filter(|&n| n != head && n != tail),
            sender.pieces(0).len(),
        );
    }
}

#[test]
fn packets_that_differ_in_one_piece_all_come() {
    for (sender, at) in senders().flat_map(|sender| [0, 40, LEN - 1].map(|at| (sender, at))) {
        let payloads = Vec::from_iter(
            (0..12).map(|n| std::array::from_fn::<_, LEN, _>(|i| n * u8::from(i == at))),
        );
        let outcome = sender.capture(|n, _| sender.cut(n, &udp(9, &payloads[usize::from(n)])));
        assert!(outcome.payloads == payloads && outcome.drops == [0; 3], "{sender:?} {at}");
    }
}

#[test]
fn a_capture_whose_checksums_are_all_wrong_is_read() {
    for sender in senders() {
        let outcome = sender.capture(|n, _| {
            let mut whole = with_checksum(&[n; LEN]);
            whole[6] ^= 1;
            sender.cut(n, &whole)
        });
        sender.expect(&outcome, 0..12, 0);
    }
}

#[test]
fn a_bad_checksum_is_dropped_unless_all_of_its_senders_are() {
    let sender = Sender { identifiers: 1, has_checksums: true, is_backwards: false, piece_len: 48 };
    let mixture = |n| vec![sender.pieces(n).remove(0), sender.pieces(n + 1).remove(1)];
    let (good, others) = (sender.pieces(9), vec![ip(9, b"other"); 100]);
    let without_checksum = Sender { has_checksums: false, ..sender }.pieces(9);
    for (frames, delivered, lost) in [
        (vec![mixture(0)], 0, 2),
        (vec![mixture(0), mixture(0)], 0, 4),
        (vec![mixture(0), others.clone(), good.clone()], 101, 2),
        (vec![mixture(0), without_checksum], 1, 2),
        (vec![mixture(0), mixture(2), good.clone()], 1, 4),
        (vec![mixture(0), mixture(2), good, others, mixture(4)], 101, 6),
    ] {
        let outcome = read(&pcap(RAW, &frames.concat()));
        assert_eq!((outcome.payloads.len(), outcome.drops), (delivered, [0, 0, lost]));
        assert!(outcome.payloads.iter().all(|payload| *payload == [9; LEN] || payload == b"other"));
    }
}
