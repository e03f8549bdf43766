//! Copying to and from memory that a peer may be writing, with no reference to it.
#![allow(unsafe_code)]

use std::sync::Arc;

use verbstream_pages::Memory;

use crate::{Error, ErrorKind, Result};

const WORD: usize = size_of::<u64>();

/// The only handle through which this process reads or writes the memory. An aligned word is
/// copied in one access, so a counter is never torn by the copy.
pub(super) struct Volatile(pub(super) Arc<Memory>);

impl Volatile {
    pub(super) fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (start, mut done) = (self.locate(offset, into.len())?, 0);
        while done < into.len() {
            let (at, rest) = (start.wrapping_add(done), &mut into[done..]);
            if let (true, Some(word)) = (at.cast::<u64>().is_aligned(), rest.first_chunk_mut()) {
                // SAFETY: it is aligned and in bounds, and this process writes only through `&mut`.
                *word = unsafe { at.cast::<u64>().read_volatile() }.to_ne_bytes();
                done += WORD;
            } else {
                // SAFETY: as above.
                rest[0] = unsafe { at.read_volatile() };
                done += 1;
            }
        }
        Ok(())
    }

    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (start, mut done) = (self.locate(offset, bytes.len())?, 0);
        while done < bytes.len() {
            let (at, rest) = (start.wrapping_add(done), &bytes[done..]);
            if let (true, Some(word)) = (at.cast::<u64>().is_aligned(), rest.first_chunk()) {
                // SAFETY: it is aligned and in bounds, and `self` is borrowed exclusively.
                unsafe { at.cast::<u64>().write_volatile(u64::from_ne_bytes(*word)) };
                done += WORD;
            } else {
                // SAFETY: as above.
                unsafe { at.write_volatile(rest[0]) };
                done += 1;
            }
        }
        Ok(())
    }

    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8> {
        let size = self.0.len();
        if offset > size || len > size - offset {
            let text = format!(
                "cannot copy {len} bytes at offset {offset}; stay within the region's {size} bytes"
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(self.0.as_ptr().wrapping_add(offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_is_copied_exactly() {
        let pattern: Vec<u8> = (1..=24).collect();
        for (offset, len) in (0..=WORD).flat_map(|offset| (0..=24).map(move |len| (offset, len))) {
            let mut memory = Volatile(Arc::new(Memory::new(32).unwrap()));
            memory.write(offset, &pattern[..len]).unwrap();
            let (mut all, mut part, mut expected) = ([9; 32], vec![0; len], [0; 32]);
            memory.read(0, &mut all).unwrap();
            memory.read(offset, &mut part).unwrap();
            expected[offset..offset + len].copy_from_slice(&pattern[..len]);
            assert_eq!((all, &part[..]), (expected, &pattern[..len]));
        }
    }

    #[test]
    fn a_copy_out_of_bounds_is_refused() {
        let mut memory = Volatile(Arc::new(Memory::new(32).unwrap()));
        for offset in [31, 33, usize::MAX] {
            assert_eq!(
                memory.read(offset, &mut [0; 2]).unwrap_err().kind(),
                ErrorKind::InvalidInput
            );
            assert_eq!(memory.write(offset, &[0; 2]).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }
}
