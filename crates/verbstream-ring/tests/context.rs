//! Claims, commits and credit, in one thread.
#![cfg(not(verbstream_loom))]

use std::collections::VecDeque;
use std::sync::Arc;

use proptest::prelude::*;
use verbstream_ring::{BLOCK, ClaimError, Context, Memory, Reader, Reservation, Voided};

fn ring(blocks: usize) -> (Arc<Context>, Reader) {
    let (context, reader) = Context::on_heap(blocks);
    (Arc::new(context), reader)
}

/// Reads and releases the committed prefix.
fn take(reader: &mut Reader) -> Vec<u64> {
    let mut tags = Vec::new();
    while let Some(record) = reader.peek().unwrap() {
        reader.advance(&record);
        tags.extend(record.tag);
    }
    reader.release(reader.position());
    tags
}

fn send(context: &Context, blocks: usize, tag: u64) -> Result<(), ClaimError> {
    context.claim(blocks, 0).map(|claim| _ = claim.commit(blocks * BLOCK, tag))
}

#[test]
fn a_claim_of_nothing_or_of_more_than_half_is_refused() {
    let (context, _reader) = ring(8);
    assert_eq!(send(&context, 0, 0), Err(ClaimError::Size));
    assert_eq!(send(&context, 5, 0), Err(ClaimError::Size));
}

#[test]
fn blocks_kept_for_an_earlier_writer_are_not_claimed() {
    let (context, _reader) = ring(8);
    assert_eq!(context.claim(3, 6).err(), Some(ClaimError::Full));
    assert_eq!(context.claim(1, usize::MAX).err(), Some(ClaimError::Full));
    assert_eq!(context.claim_up_to(1, 4, 6).unwrap().bytes().len(), 2 * BLOCK);
}

#[test]
fn a_word_left_inside_larger_records_never_comes_back_to_life() {
    for laps in 0..40 {
        let (context, mut reader) = ring(8);
        (0..8).for_each(|tag| send(&context, 1, tag).unwrap());
        take(&mut reader);
        for _ in 0..2 * laps {
            send(&context, 4, 0).unwrap();
            take(&mut reader);
        }
        send(&context, 1, 77).unwrap();
        assert_eq!(take(&mut reader), [77], "after {laps} laps");
    }
}

#[test]
fn closing_voids_a_reservation_and_lets_later_records_pass() {
    let (context, mut reader) = ring(8);
    let open = Reservation::new(&context, 2, 0).unwrap();
    send(&context, 1, 5).unwrap();
    assert_eq!(take(&mut reader), []);
    assert_eq!(reader.committed_end(), 3);
    context.close();
    assert_eq!(take(&mut reader), [5]);
    assert!(reader.is_finished());
    assert_eq!(open.commit(1, 6), Err(Voided));
    assert_eq!(send(&context, 1, 7), Err(ClaimError::Closed));
}

#[test]
fn a_closed_context_settles_when_its_last_claim_does() {
    let (context, _reader) = ring(8);
    assert!(!context.is_settled());
    let claim = context.claim(2, 0).unwrap();
    context.close();
    assert!(!context.is_settled());
    claim.commit(1, 0);
    assert!(context.is_settled());
}

#[test]
fn an_edited_record_cannot_move_the_reader_past_an_open_claim() {
    let (context, mut reader) = ring(8);
    send(&context, 1, 0).unwrap();
    let _open = context.claim(2, 0).unwrap();
    let mut record = reader.peek().unwrap().unwrap();
    record.end += 2;
    reader.advance(&record);
    assert_eq!(reader.position(), 1);
}

#[test]
fn what_a_dead_writer_left_open_is_passed_over() {
    let (context, mut reader) = ring(8);
    std::mem::forget(context.claim(3, 0));
    send(&context, 1, 5).unwrap();
    assert!(reader.salvage());
    assert_eq!(take(&mut reader), [5]);
    assert!(!reader.salvage());
    assert_eq!(context.free(), 4, "the writer might live, so its blocks are never given away");
}

#[test]
fn a_dropped_part_lets_the_reader_pass_but_keeps_the_blocks_of_the_others() {
    let (context, mut reader) = ring(8);
    let (front, back) = Reservation::new(&context, 4, 0).unwrap().into_part(0..256).split_at(100);
    assert_eq!((front.len(), back.len()), (100, 156));
    send(&context, 4, 1).unwrap();
    drop(front);
    assert_eq!(take(&mut reader), [1]);
    assert_eq!(send(&context, 1, 2), Err(ClaimError::Full), "`back` may still be written");
    assert!(back.finish().is_err());
    assert_eq!(send(&context, 1, 2), Ok(()));
}

proptest! {
    #[test]
    fn records_leave_in_claim_order_however_they_finish(
        steps in prop::collection::vec((0..4u8, 1..=8usize, any::<prop::sample::Index>()), 1..400),
    ) {
        let (context, mut reader) = ring(32);
        let (mut open, mut claimed) = (Vec::<(u64, Reservation)>::new(), VecDeque::new());
        for (tag, (action, blocks, pick)) in (0..).zip(steps) {
            match action {
                0 | 1 => if let Ok(mut reservation) = Reservation::new(&context, blocks, 0) {
                    reservation.fill(tag as u8);
                    open.push((tag, reservation));
                    claimed.push_back(tag);
                },
                _ if open.is_empty() => {}
                _ => {
                    let (tag, reservation) = open.swap_remove(pick.index(open.len()));
                    prop_assert!(reservation.iter().all(|&byte| byte == tag as u8), "claims overlap");
                    if action == 2 {
                        reservation.commit(blocks * BLOCK, tag).unwrap();
                    } else {
                        claimed.retain(|&other| other != tag);
                    }
                }
            }
            let ready = claimed.iter().take_while(|tag| open.iter().all(|other| other.0 != **tag)).count();
            prop_assert_eq!(take(&mut reader), claimed.drain(..ready).collect::<Vec<_>>());
        }
    }
}

#[test]
#[allow(unsafe_code)]
fn a_record_of_an_earlier_ring_in_the_same_memory_moves_no_reader() {
    let mut blocks = [0u8; 8 * BLOCK];
    let payload = std::ptr::NonNull::from(&mut blocks).cast();
    // SAFETY: `blocks` outlives both rings, and the first is dropped before the second is made.
    let ring = || Context::with_reader(unsafe { Memory::private(payload, 8, Arc::new(())) });
    let stale = {
        let (context, reader) = ring();
        send(&context, 2, 1).unwrap();
        reader.peek().unwrap().unwrap()
    };
    let (context, mut reader) = ring();
    let first = context.claim(2, 0).unwrap();
    send(&context, 2, 1).unwrap();
    let _rest = context.claim(4, 0).unwrap();
    reader.advance(&stale);
    reader.release(8);
    assert_eq!(
        context.claim(2, 0).err(),
        Some(ClaimError::Full),
        "an open claim was given out again"
    );

    first.commit(2 * BLOCK, 1);
    let own = reader.peek().unwrap().unwrap();
    reader.advance(&own);
    assert_eq!([stale, own].map(|record| reader.advance_alike(&record, 1)), [0, 1]);
}

proptest! {
    /// Each step writes a record of so many blocks, and then reads until at most so many are unread.
    #[test]
    #[expect(unsafe_code)]
    fn hot_records_are_never_written_over(steps in prop::collection::vec((1..200usize, 0..6usize), 1..300)) {
        const BLOCKS: usize = 2048;
        let bytes = Arc::new(Vec::from_iter((0..BLOCKS * BLOCK + Memory::hot_len(BLOCKS)).map(|_| std::sync::atomic::AtomicU8::new(0))));
        let start = std::ptr::NonNull::from(&bytes[..]).cast();
        // SAFETY: `bytes` has room for both parts, and nothing else uses it.
        let (context, mut reader) = Context::with_reader(unsafe { Memory::private(start, BLOCKS, bytes).with_hot_area() });
        let (mut unread, mut hot) = (0, 0);
        for (tag, &(blocks, lag)) in (0..).zip(&steps) {
            let mut claim = context.claim(blocks, 0).unwrap();
            claim.bytes().fill(tag as u8);
            claim.commit_all(tag);
            unread += 1;
            while unread > lag {
                let record = reader.peek().unwrap().unwrap();
                reader.advance(&record);
                if let Some(tag) = record.tag {
                    // SAFETY: it is not released yet.
                    let bytes = unsafe { record.bytes.as_ref() }; prop_assert!(bytes.iter().all(|&byte| byte == tag as u8));
                    hot += usize::from(record.bytes.addr().get() - start.addr().get() >= BLOCKS * BLOCK);
                    unread -= 1;
                }
                reader.release(record.end);
            }
        }
        prop_assert!(hot > 0 || unread == steps.len());
    }
}
