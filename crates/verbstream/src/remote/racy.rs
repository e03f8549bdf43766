//! Copying to and from memory that a peer or another thread may be writing, with no reference to it.
//!
//! An aligned word is copied in one access, so a counter is never torn by the copy. All are relaxed: a message
//! says when bytes are there, and orders them.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use verbstream_pages::Memory;

use crate::{Error, ErrorKind, Result};

pub(super) fn read(memory: &Memory, offset: usize, into: &mut [u8]) -> Result<()> {
    let (head, words, tail) = locate(memory, offset, into.len())?;
    let (into_head, rest) = into.split_at_mut(head.len());
    let (into_words, into_tail) = rest.as_chunks_mut();
    into_words
        .iter_mut()
        .zip(words)
        .for_each(|(into, word)| *into = word.load(Relaxed).to_ne_bytes());
    let bytes = into_head.iter_mut().chain(into_tail).zip(head.iter().chain(tail));
    bytes.for_each(|(into, byte)| *into = byte.load(Relaxed));
    Ok(())
}

pub(super) fn write(memory: &Memory, offset: usize, from: &[u8]) -> Result<()> {
    let (head, words, tail) = locate(memory, offset, from.len())?;
    let (from_head, rest) = from.split_at(head.len());
    let (from_words, from_tail) = rest.as_chunks();
    from_words
        .iter()
        .zip(words)
        .for_each(|(from, word)| word.store(u64::from_ne_bytes(*from), Relaxed));
    let bytes = from_head.iter().chain(from_tail).zip(head.iter().chain(tail));
    bytes.for_each(|(from, byte)| byte.store(*from, Relaxed));
    Ok(())
}

/// The word at `offset`, if it is inside and aligned.
pub(super) fn word(memory: &Memory, offset: usize) -> Option<&AtomicU64> {
    locate(memory, offset, size_of::<u64>()).ok()?.1.first()
}

/// A range, as its whole words and the bytes around them.
fn locate(
    memory: &Memory,
    offset: usize,
    len: usize,
) -> Result<(&[AtomicU8], &[AtomicU64], &[AtomicU8])> {
    let size = memory.len();
    if offset > size || len > size - offset {
        let text = format!(
            "cannot copy {len} bytes at offset {offset}; stay within the region's {size} bytes"
        );
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    let start = memory.at(offset).as_ptr();
    let head = start.align_offset(size_of::<u64>()).min(len);
    let (words, tail) = ((len - head) / size_of::<u64>(), (len - head) % size_of::<u64>());
    // SAFETY: the three are adjacent and inside the memory, and the words are aligned. It is initialised, and nobody
    // has a plain reference that these could write through.
    unsafe {
        use std::slice::from_raw_parts;
        let words = if words == 0 { &[] } else { from_raw_parts(start.add(head).cast(), words) };
        Ok((
            from_raw_parts(start.cast(), head),
            words,
            from_raw_parts(start.add(len - tail).cast(), tail),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_is_copied_exactly() {
        let pattern: Vec<u8> = (1..=24).collect();
        for (offset, len) in (0..=8).flat_map(|offset| (0..=24).map(move |len| (offset, len))) {
            let memory = Memory::new(32).unwrap();
            write(&memory, offset, &pattern[..len]).unwrap();
            let (mut all, mut part, mut expected) = ([9; 32], vec![0; len], [0; 32]);
            read(&memory, 0, &mut all).unwrap();
            read(&memory, offset, &mut part).unwrap();
            expected[offset..offset + len].copy_from_slice(&pattern[..len]);
            assert_eq!((all, &part[..]), (expected, &pattern[..len]));
        }
    }

    #[test]
    fn a_copy_out_of_bounds_is_refused() {
        let memory = Memory::new(32).unwrap();
        for offset in [31, 33, usize::MAX] {
            assert_eq!(
                read(&memory, offset, &mut [0; 2]).unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
            assert_eq!(
                write(&memory, offset, &[0; 2]).unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
        }
    }
}
