//! loom models of the code that ships. Each passes as it stands, and fails when any one of the
//! orderings that it rests on is weakened.
//!
//! `RUSTFLAGS="--cfg verbstream_loom" cargo test -p verbstream-ring --lib`

use std::sync::Arc;

use loom::sync::Mutex;
use loom::thread::spawn;

use crate::sync::{Site, WEAKENED};
use crate::{
    Context, Cursor, Doorbell, Entry, LogReader, LogWriter, Reader, Reservation, Rung, Words,
    log_words,
};

fn check(model: fn(), rests_on: &[Site]) {
    loom::model(model);
    for &site in rests_on {
        WEAKENED.set(Some(site));
        let outcome = std::panic::catch_unwind(|| loom::model(model));
        WEAKENED.set(None);
        assert!(outcome.is_err(), "the model still passes with {site:?} weakened");
    }
}

fn ring(blocks: usize) -> (Arc<Context>, Reader) {
    let (context, reader) = Context::on_heap(blocks);
    (Arc::new(context), reader)
}

/// Returns whether there was room.
fn write(context: &Context, tag: u64) -> bool {
    let Ok(mut claim) = context.claim(1, 0) else { return false };
    claim.bytes()[0] = 1;
    claim.commit(1, tag);
    true
}

/// The tags of the committed prefix. Looking at a record tells loom that its block is read.
fn read(reader: &mut Reader) -> Vec<u64> {
    let mut tags = Vec::new();
    while let Some(record) = reader.peek().unwrap() {
        reader.advance(&record);
        tags.extend(record.tag);
    }
    tags
}

fn sorted(mut tags: Vec<u64>) -> Vec<u64> {
    tags.sort_unstable();
    tags
}

#[test]
fn a_commit_publishes_its_blocks_in_whatever_order_writers_finish() {
    fn model() {
        let (context, mut reader) = ring(4);
        let writers = [1, 2].map(|tag| {
            let context = context.clone();
            spawn(move || assert!(write(&context, tag)))
        });
        let mut tags = read(&mut reader);
        writers.into_iter().for_each(|writer| writer.join().unwrap());
        tags.extend(read(&mut reader));
        assert_eq!(sorted(tags), [1, 2]);
    }
    check(model, &[Site::Commit, Site::ReadCommit]);
}

#[test]
fn a_quick_write_publishes_its_block() {
    fn model() {
        let (context, mut reader) = ring(8);
        let writer = spawn(move || {
            (1..3).for_each(|tag| {
                assert!(context.write_quickly(1, tag, |bytes| bytes[0] = 1).is_some())
            });
        });
        let mut tags = read(&mut reader);
        writer.join().unwrap();
        tags.extend(read(&mut reader));
        assert_eq!(tags, [1, 2]);
    }
    check(model, &[Site::Commit, Site::ReadCommit]);
}

#[test]
fn free_memory_is_never_that_of_a_claim() {
    fn model() {
        let (context, mut reader) = ring(4);
        let other = context.clone();
        let writer = spawn(move || assert!(write(&other, 1)));
        let mut is_first_block_free = None;
        context.with_free_memory(|bytes| {
            if *is_first_block_free.get_or_insert(bytes.cast() == context.memory.block(0, false)) {
                context.memory.probe(0);
            }
        });
        writer.join().unwrap();
        assert_eq!(read(&mut reader), [1]);
    }
    check(model, &[]);
}

#[test]
fn credit_returns_blocks_only_after_they_were_read() {
    fn model() {
        let (context, mut reader) = ring(2);
        assert!(write(&context, 1) && write(&context, 2));
        let writer = spawn(move || write(&context, 3));
        assert_eq!(read(&mut reader), [1, 2]);
        reader.release(2);
        let wrote = writer.join().unwrap();
        assert_eq!(read(&mut reader), if wrote { vec![3] } else { vec![] });
    }
    check(model, &[Site::ReturnCredit, Site::ReadCredit]);
}

#[test]
fn blocks_that_are_given_back_pass_safely_to_the_next_writer() {
    fn model() {
        let (context, mut reader) = ring(4);
        let other = context.clone();
        let quitter = spawn(move || other.claim(1, 0).unwrap().bytes()[0] = 9);
        assert!(write(&context, 1));
        quitter.join().unwrap();
        assert_eq!(read(&mut reader), [1]);
    }
    check(model, &[Site::Trim]);
}

#[test]
fn a_reader_that_arms_sees_the_commit_or_is_woken() {
    fn model() {
        let ((context, mut reader), bell) = (ring(2), Arc::new(Doorbell::default()));
        let writers_bell = bell.clone();
        let writer = spawn(move || {
            assert!(write(&context, 1));
            writers_bell.ring()
        });
        bell.arm();
        let seen = read(&mut reader);
        let rung = writer.join().unwrap();
        assert!(seen == [1] || rung == Rung::Wake, "the reader sleeps on a message");
    }
    check(model, &[Site::Arm, Site::Ring]);
}

/// Over verbs the reader is whichever writer the doorbell picks: it posts, arms, and looks again.
#[test]
fn posting_is_handed_over_between_writers_and_strands_nothing() {
    fn model() {
        let ((context, reader), bell) = (ring(4), Arc::new(Doorbell::default()));
        let poster = Arc::new(Mutex::new((reader, Vec::new())));
        bell.arm();
        let send = {
            let poster = poster.clone();
            move |tag| {
                assert!(write(&context, tag));
                if bell.ring() == Rung::Wake {
                    let (reader, posted) = &mut *poster.lock().unwrap();
                    posted.extend(read(reader));
                    bell.arm();
                    posted.extend(read(reader));
                }
            }
        };
        let other_send = send.clone();
        let other = spawn(move || other_send(1));
        send(2);
        other.join().unwrap();
        let posted = poster.lock().unwrap().1.clone();
        assert_eq!(sorted(posted), [1, 2], "a message was never posted");
    }
    check(model, &[Site::Arm, Site::Ring]);
}

#[test]
fn closing_leaves_no_reservation_in_the_readers_way() {
    fn model() {
        let (context, mut reader) = ring(4);
        let other = context.clone();
        let holder = spawn(move || Reservation::new(&other, 1, 0));
        context.close();
        // Leaked, since dropping it would clear the way by itself.
        std::mem::forget(holder.join().unwrap());
        assert_eq!(read(&mut reader), []);
        assert!(reader.is_finished(), "the reader waits for a permit after the close");
    }
    check(model, &[Site::Hold, Site::Close]);
}

/// The bytes that a log's entries name.
struct Payload(loom::cell::UnsafeCell<u64>);

// SAFETY: loom checks each access.
#[allow(unsafe_code)]
unsafe impl Sync for Payload {}

/// A log of two slots, a reader that may skip, and that reader's cursor.
fn log() -> (LogWriter, LogReader, Cursor, Arc<Payload>) {
    let words = |count| {
        Arc::new(Vec::from_iter((0..count).map(|_| crate::sync::AtomicU64::new(0)))) as Words
    };
    let (log, cursor) = (words(log_words(2)), Cursor(words(Cursor::WORDS)));
    (
        LogWriter::new(log.clone(), 2),
        LogReader::new(log, 2, cursor.clone(), true),
        cursor,
        Arc::new(Payload(0.into())),
    )
}

fn entry(sequence: u64) -> Entry {
    Entry { sequence, cost: 1, ..Entry::default() }
}

/// Takes an entry if there is one, reads the payload, and lets go.
fn follow(mut reader: LogReader, payload: &Payload) -> Vec<Entry> {
    let mut entries = Vec::new();
    reader.take(&mut entries, 1).unwrap();
    entries.iter().for_each(|_| payload.0.with(|_| ()));
    reader.release(reader.position());
    entries
}

#[test]
fn a_log_publishes_an_entry_with_its_bytes() {
    fn model() {
        let (mut writer, reader, _, payload) = log();
        let theirs = payload.clone();
        let follower = spawn(move || follow(reader, &theirs));
        payload.0.with_mut(|_| ());
        writer.append(entry(7));
        assert!(follower.join().unwrap().iter().all(|&seen| seen == entry(7)));
    }
    check(model, &[Site::Append, Site::ReadHead]);
}

#[test]
fn a_log_never_reuses_the_bytes_that_a_reader_has_claimed() {
    fn model() {
        let (mut writer, reader, cursor, payload) = log();
        writer.append(entry(7));
        let theirs = payload.clone();
        let follower = spawn(move || follow(reader, &theirs));
        writer.raise_floor(1);
        if !cursor.held().contains(&0) {
            payload.0.with_mut(|_| ());
        }
        follower.join().unwrap();
    }
    check(model, &[Site::RaiseFloor, Site::Claim, Site::LetGo, Site::ReadHeld]);
}

#[test]
fn a_reader_that_is_lapped_never_believes_the_new_entry() {
    fn model() {
        let (mut writer, reader, _, payload) = log();
        (7..9).for_each(|sequence| writer.append(entry(sequence)));
        let follower = spawn(move || follow(reader, &payload));
        writer.raise_floor(1);
        writer.append(entry(9));
        assert!(follower.join().unwrap().iter().all(|&seen| seen == entry(7)));
    }
    check(model, &[]);
}
