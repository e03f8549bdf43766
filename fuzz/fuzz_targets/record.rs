//! Any records and abort marks of one context, through the frame parser and the assembler.
#![no_main]

use verbstream_proto::{Assembler, Frame, Frames, Granules, Packer};

const LIMIT: usize = 1000;

/// What was parsed must come back the same from a record that it is packed into.
fn repack(messages: &[&[u8]]) {
    let mut body = vec![0; messages.iter().map(|message| 8 + message.len()).sum()];
    let mut packer = Packer::new(&mut body);
    assert!(packer.extend(&mut messages.iter(), usize::MAX).1.is_none());
    let (used, tag) = packer.finish();
    let body = &body[..used];
    let again = Frames::new(tag, body).flat_map(|frame| match frame.unwrap() {
        Frame::Messages { offset, len, count } => split(body, offset, len, count),
        other => panic!("messages turned into {other:?}"),
    });
    assert!(again.eq(messages.iter().copied()));
}

fn split(body: &[u8], offset: usize, len: usize, count: usize) -> impl Iterator<Item = &[u8]> {
    (0..count).map(move |index| &body[offset + index * len..][..len])
}

/// A record is a byte with its length, a tag of 5 bytes, and its body. A length of 255 is a mark.
fn read(mut rest: &[u8]) -> Option<()> {
    let mut assembler = Assembler::default();
    let mut pool = Granules::new(1 << 20);
    assembler.allocate_at_first(Some(16));
    loop {
        let &[len, a, b, c, d, e] = rest.split_off(..6)? else { return None };
        if len == 255 {
            assembler.abort(u32::from_le_bytes([a, b, c, d]));
            continue;
        }
        let (body, mut messages) = (rest.split_off(..usize::from(len))?, Vec::new());
        for frame in Frames::new(u64::from_le_bytes([a, b, c, d, e, 0, 0, 0]), body) {
            match frame.ok()? {
                Frame::Messages { offset, len, count } => {
                    assert!(count > 0 && offset + len * count <= body.len());
                    messages.extend(split(body, offset, len, count.min(64)));
                }
                Frame::Sequence(_) => {}
                Frame::Loan(loan) => {
                    let span = pool.take_named(loan.first, loan.len).ok()?;
                    assert!(pool.offset(span.start) + loan.len <= 1 << 20);
                    assert!(pool.gaps().all(|gap| gap.end <= span.start || span.end <= gap.start));
                }
                Frame::Piece(piece, data) => {
                    let whole = assembler.push(piece, &body[data], LIMIT).ok()?;
                    assert!(whole.is_none_or(|whole| whole.len() == piece.total));
                    assert!(assembler.held() <= LIMIT);
                }
            }
        }
        if !messages.is_empty() {
            repack(&messages);
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    read(bytes);
});
