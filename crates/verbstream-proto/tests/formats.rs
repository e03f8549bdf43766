//! The bytes on the wire.

use proptest::prelude::*;
use verbstream_proto::*;

fn unpack(tag: u64, body: &[u8]) -> Result<Vec<Vec<u8>>, Violation> {
    let mut messages = Vec::new();
    for frame in Frames::new(tag, body) {
        match frame? {
            Frame::Messages { offset, len, count } => {
                messages
                    .extend((0..count).map(|index| body[offset + index * len..][..len].to_vec()));
            }
            Frame::Piece(_, data) => messages.push(body[data].to_vec()),
            Frame::Loan(_) | Frame::Sequence(_) => {}
        }
    }
    Ok(messages)
}

#[test]
fn a_hello_has_these_bytes_and_may_be_padded() {
    let hello = Hello::new(64, 16 << 20);
    let hello = Hello { pool_len: 1 << 20, moves: true, tag: 7, ..hello };
    let mut bytes =
        b"VBST\x02\0\x02\0\0\x01\x07\0\x40\0\0\0\0\0\0\x01\x40\x40\0\0\0\x01\0\0\x10\x27".to_vec();
    bytes.resize(HELLO_LEN, 0);
    assert_eq!(hello.encode()[..], bytes);
    bytes.resize(196, 0);
    assert_eq!(Hello::decode(&bytes), Ok(hello));
}

#[test]
fn a_hello_that_cannot_be_used_says_why() {
    let hello = Hello::new(1, 0);
    let edited = |at: usize, with: &[u8]| {
        let mut bytes = hello.encode();
        bytes[at..at + with.len()].copy_from_slice(with);
        Hello::decode(&bytes)
    };
    assert_eq!(edited(0, b"GET "), Err(HandshakeError::OtherProtocol));
    assert_eq!(Hello::decode(b"VBST"), Err(HandshakeError::OtherProtocol));
    assert_eq!(edited(4, &[1, 0, 1, 0]), Err(HandshakeError::OtherVersion(1)));
    assert_eq!(edited(4, &[3, 0, 3, 0]), Err(HandshakeError::OtherVersion(3)));
    assert_eq!(edited(12, &[0]), Err(HandshakeError::OutOfBounds));
    assert_eq!(edited(19, &[0xff]), Err(HandshakeError::OutOfBounds));
    assert_eq!(edited(21, &[0]), Err(HandshakeError::OutOfBounds));
    assert_eq!(edited(22, &[1]), Ok(hello), "a peer with larger slots gets packets of our size");
    for refusal in [Refusal::Incompatible, Refusal::OtherUser, Refusal::Resources] {
        assert_eq!(Hello::decode(&refusal.encode()), Err(HandshakeError::Refused(refusal)));
    }
}

#[test]
fn a_control_message_has_these_bytes() {
    let mut session = Session::default();
    session.end(verbstream_proto::Ending::Finished);
    session.abort(2, 7);
    session.drop_receiver(Gone { read_all: true, packets: 9 });
    assert_eq!(
        session.transmit().encode(),
        [2, 0b1_1101, 2, 0, 0, 0, 0, 0, 7, 0, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    );
    assert!(!session.has_news());
}

#[test]
fn equal_neighbours_share_a_header() {
    let mut body = [0; 64];
    let mut packer = Packer::new(&mut body);
    assert!(["ab", "cd", "e"].iter().all(|message| packer.push(message.as_bytes())));
    assert_eq!(packer.finish(), (13, 0x0280_0002));
    assert_eq!(&body[..13], b"abcd\x01\0\0\x01\0\0\0\0e");
}

#[test]
fn more_empty_messages_than_a_header_counts_still_arrive() {
    let mut body = [0; 64];
    let mut packer = Packer::new(&mut body);
    assert!((0..10_000).all(|_| packer.push(b"")));
    let (_, tag) = packer.finish();
    assert_eq!(unpack(tag, &body).unwrap().len(), 10_000);
}

#[test]
fn an_abort_mark_frees_its_message_whenever_it_comes_and_no_other() {
    let piece = |id, first| Piece { id, total: 6, first };
    for mark_at in 0..=6 {
        let (mut assembler, mut whole) = (Assembler::default(), Vec::new());
        let pieces = [
            (0, true, "abc"),
            (0, false, "def"),
            (1, true, "x"),
            (1, false, "y"),
            (2, true, "uvw"),
            (2, false, "xyz"),
        ];
        for (index, (id, first, data)) in pieces.into_iter().enumerate() {
            if index == mark_at {
                assembler.abort(1);
            }
            if index == 4 && mark_at <= 4 {
                assert_eq!(assembler.held(), 0, "with the mark before piece {mark_at}");
            }
            whole.extend(assembler.push(piece(id, first), data.as_bytes(), 6).unwrap());
        }
        assert_eq!(whole, ["abcdef", "uvwxyz"]);
    }
}

#[test]
fn pieces_that_do_not_add_up_are_violations() {
    let first = Piece { id: 0, total: 4, first: true };
    assert_eq!(Assembler::default().push(first, b"a", 3), Err(Violation::TOO_LARGE));
    assert!(Assembler::default().push(first, b"abcde", 9).is_err());
    assert!(Assembler::default().push(Piece { first: false, ..first }, b"a", 9).is_err());
}

proptest! {
    #[test]
    fn what_is_packed_into_packets_comes_out_the_same(
        records in prop::collection::vec(prop::collection::vec(prop::collection::vec(any::<u8>(), 0..4), 1..40), 1..5),
    ) {
        let (mut packet, mut packed) = (Vec::new(), Vec::new());
        for messages in records {
            let mut record = [0xaa; 128];
            let mut packer = Packer::new(&mut record[HEADROOM..]);
            let (taken, next) = packer.extend(&mut messages.iter(), 3);
            prop_assert_eq!(next, messages.get(taken));
            packed.extend_from_slice(&messages[..taken]);
            let (len, tag) = packer.finish();
            let record = &mut record[..(HEADROOM + len).next_multiple_of(64)];
            write_record_header(record, tag);
            packet.extend_from_slice(record);
        }
        packet[..8].copy_from_slice(&Link::new(Role::Active, 1, 1).send_data(5).unwrap().encode());
        let Ok(Arrival::Data(5, records)) = Link::new(Role::Passive, 1, 1).receive(&packet) else { panic!("not data") };
        let unpacked: Vec<_> = records.map(Result::unwrap).flat_map(|(tag, body)| unpack(tag, body).unwrap()).collect();
        prop_assert_eq!(unpacked, packed);
    }

    #[test]
    fn no_frame_of_arbitrary_bytes_reaches_outside_them(
        (len, flags, count) in (0..40u64, 0..8u64, 0..5u64),
        body in prop::collection::vec(prop_oneof![Just(0), 0..3u8, any::<u8>()], 0..96),
    ) {
        // `unpack` slices with what the frames say, so it panics if one is out of bounds.
        if let Ok(messages) = unpack(count << 24 | flags << 21 | len, &body) {
            prop_assert!(messages.concat().len() <= body.len());
        }
    }
}

#[test]
fn a_message_of_any_length_is_copied_whole_and_no_further() {
    let from: Vec<u8> = (1..=200).collect();
    for len in 0..from.len() {
        let mut to = [0; 200];
        copy_message(&mut to, &from[..len]);
        assert_eq!(to[..len], from[..len]);
        assert!(to[len..].iter().all(|&byte| byte == 0));
    }
}

#[test]
fn neighbouring_loans_share_a_report() {
    use verbstream_proto::{LoanReport, LoanStatus::*, Session};
    let (report, mut session) =
        (|first, end, status| LoanReport { first, end, status }, Session::default());
    (0..100).for_each(|loan| session.report_loan(report(8 * loan, 8 * loan + 8, Returned)));
    session.report_loan(report(800, 2048, Kept));
    let control = Control::decode(&session.transmit().encode()).unwrap();
    assert_eq!(control.loans, [Some(report(0, 800, Returned)), Some(report(800, 2048, Kept))]);
    assert!(!session.has_news());
}
