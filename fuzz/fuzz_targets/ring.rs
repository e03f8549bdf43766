//! Any words in a shared ring, between any calls of its reader or of its writers. Neither is ever
//! given bytes outside the ring, and the reader never passes its credit.
#![no_main]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use verbstream_ring::{BLOCK, Context, Memory, Reader};

const BLOCKS: usize = 16;
const WORDS: usize = Memory::shared_len(BLOCKS) / 8;
/// Indices of words.
const CREDIT: usize = 0;
const END: usize = 16;
const COMMITS: usize = 32;

#[repr(align(64))]
struct Shared([AtomicU64; WORDS]);

impl Shared {
    fn new() -> (Arc<Self>, Memory) {
        let shared = Arc::new(Self([const { AtomicU64::new(0) }; WORDS]));
        // SAFETY: it is aligned and long enough, and only its atomics are touched from outside.
        let memory =
            unsafe { Memory::shared(NonNull::from(&shared.0).cast(), BLOCKS, shared.clone()) };
        (shared, memory)
    }

    fn assert_holds(&self, start: *const u8, len: usize) {
        let blocks = self.0[COMMITS + BLOCKS..].as_ptr_range();
        assert!(blocks.start.addr() <= start.addr() && start.addr() + len <= blocks.end.addr());
    }
}

fn read(shared: &Shared, reader: &mut Reader, call: u8, value: u8) {
    let before = reader.position();
    match call % 4 {
        0 => reader.release(value.into()),
        1 => {
            let has_more = reader.committed_end() > before;
            assert_eq!(reader.salvage(), has_more);
        }
        _ => {
            let Ok(Some(record)) = reader.peek() else { return };
            reader.advance(&record);
            let count = 1 + reader.advance_alike(&record, value.into());
            shared.assert_holds(record.bytes.as_ptr().cast(), count * record.bytes.len());
            assert_eq!((reader.position() - before) as usize * BLOCK, count * record.bytes.len());
            assert!(reader.position() > before);
        }
    }
    assert!((reader.released()..=reader.released() + BLOCKS as u64).contains(&reader.position()));
}

fn write(shared: &Shared, context: &Context, call: u8, value: u8) {
    let blocks = usize::from(value % 10);
    let claim = match call % 8 {
        0 if value == 255 => return context.close(),
        0 => {
            std::hint::black_box(context.is_settled());
            return;
        }
        1 => context.claim_quickly(blocks),
        _ => context.claim_up_to(blocks, usize::from(call >> 4), 0).ok(),
    };
    if let Some(mut claim) = claim {
        let bytes = claim.bytes();
        shared.assert_holds(bytes.as_ptr(), bytes.len());
        let used = bytes.len() >> (value >> 7);
        claim.commit(used, 0);
    }
    assert!(context.free() <= BLOCKS);
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let ((inbound, ours), (outbound, theirs)) = (Shared::new(), Shared::new());
    let (mut reader, context) = (Reader::new(ours), Context::new(theirs));
    for &[kind, a, b, c] in bytes.as_chunks().0 {
        let scribble = |index: usize, word| {
            [&inbound, &outbound].iter().for_each(|shared| shared.0[index].store(word, Relaxed));
        };
        match kind % 5 {
            0 => read(&inbound, &mut reader, a, b),
            1 => write(&outbound, &context, a, b),
            // Small numbers of either sign.
            2 => scribble([CREDIT, END][usize::from(a & 1)], i16::from_le_bytes([b, c]) as u64),
            // The lap and the state, then the blocks.
            _ => {
                let word = u64::from(b) << 56 | u64::from(c) << 42 | u64::from(a >> 7);
                scribble(COMMITS + usize::from(a) % BLOCKS, word);
            }
        }
    }
});
