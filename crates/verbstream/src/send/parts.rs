//! A large message as its sender holds it: in slices, which are read in order.

use std::io::IoSlice;

/// Shorter slices are gathered to this length, so that each does not cost a record or a system call.
const SHORTEST_RUN: usize = 4096;
/// Every run but the last is a multiple of this, so that a stream of them stays aligned.
const RUN_ALIGN: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Parts<'a> {
    pub(super) len: usize,
    /// The bytes that were sent already, and that `slices` lack.
    skipped: usize,
    slices: &'a [IoSlice<'a>],
}

impl<'a> Parts<'a> {
    /// A message of `len` bytes, of which `slices` are the end, or all.
    pub(super) fn new(len: usize, slices: &'a [IoSlice<'a>]) -> Self {
        Self { len, skipped: len.saturating_sub(total_len(slices)), slices }
    }
}

pub(super) fn total_len(slices: &[IoSlice<'_>]) -> usize {
    slices.iter().fold(0, |len, slice| slice.len().saturating_add(len))
}

/// A place in some [`Parts`].
#[derive(Default)]
pub(super) struct PartsReader {
    /// A slice, and the bytes in those before it.
    index: usize,
    before: usize,
    gathered: Vec<u8>,
}

impl PartsReader {
    /// Some of the message's bytes, from byte `at` on.
    pub(super) fn run<'a>(
        &'a mut self,
        Parts { len, skipped, slices }: Parts<'a>,
        at: usize,
    ) -> &'a [u8] {
        if at < skipped + self.before {
            (self.index, self.before) = (0, 0);
        }
        while at >= skipped + self.before + slices[self.index].len() {
            (self.index, self.before) = (self.index + 1, self.before + slices[self.index].len());
        }
        let run = &slices[self.index][at - skipped - self.before..];
        if at + run.len() == len {
            return run;
        }
        if run.len() >= SHORTEST_RUN {
            return &run[..run.len() / RUN_ALIGN * RUN_ALIGN];
        }
        self.gathered.clear();
        for slice in std::iter::once(run).chain(slices[self.index + 1..].iter().map(|it| &**it)) {
            self.gathered
                .extend_from_slice(&slice[..slice.len().min(SHORTEST_RUN - self.gathered.len())]);
            if self.gathered.len() == SHORTEST_RUN {
                break;
            }
        }
        &self.gathered
    }
}
