//! The bytes of frames, where they lie: those about to be written, and those still to come.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use verbstream_pages::Memory;
use verbstream_proto::RemoteHead;

use crate::Result;

/// The ranges that follow a head, in order.
#[derive(Default)]
pub(super) struct Body {
    /// Without it, they are thrown away as they come.
    pub(super) memory: Option<Arc<Memory>>,
    pub(super) ranges: VecDeque<Range<usize>>,
}

impl Body {
    pub(super) fn len(&self) -> usize {
        self.ranges.iter().map(Range::len).sum()
    }

    /// Where its next bytes belong.
    pub(super) fn spaces(&mut self) -> impl Iterator<Item = IoSliceMut<'_>> {
        let Self { memory, ranges } = &*self;
        memory.iter().flat_map(move |memory| {
            ranges.iter().map(|range| {
                // SAFETY: each range is inside the memory: a buffer that an operation has, or a region to which
                // the program has no reference. The slices are only written, one after the other.
                IoSliceMut::new(unsafe {
                    slice::from_raw_parts_mut(memory.at(range.start).as_ptr(), range.len())
                })
            })
        })
    }

    /// Takes the start of `bytes`, and says how many.
    pub(super) fn fill(&mut self, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        for mut space in self.spaces() {
            let len = space.len().min(rest.len());
            if len == 0 {
                break;
            }
            space[..len].copy_from_slice(&rest[..len]);
            rest = &rest[len..];
        }
        self.advance(bytes.len())
    }

    /// Reports that `len` bytes have come, and says how many of them were its own.
    pub(super) fn advance(&mut self, len: usize) -> usize {
        let mut left = len;
        while let Some(range) = self.ranges.front_mut() {
            let taken = left.min(range.len());
            (range.start, left) = (range.start + taken, left - taken);
            if range.start < range.end {
                break;
            }
            self.ranges.pop_front();
        }
        len - left
    }
}

/// Whole frames, for one system call.
#[derive(Default)]
pub(super) struct Chunk {
    heads: Vec<u8>,
    /// Each frame's part of `heads`, and its body.
    frames: Vec<(Range<usize>, Body)>,
    pub(super) len: usize,
    pub(super) slices: usize,
}

impl Chunk {
    pub(super) fn push(&mut self, head: &RemoteHead, body: Body) {
        let start = self.heads.len();
        head.encode(&mut self.heads);
        self.len += self.heads.len() - start + body.len();
        self.slices += 1 + body.ranges.len();
        self.frames.push((start..self.heads.len(), body));
    }

    /// Offers `prefix` and the frames to `send`, and gives a copy of what that leaves.
    pub(super) fn write(
        &self,
        prefix: &[u8],
        send: impl FnOnce(&mut [IoSlice<'_>]) -> Result<usize>,
    ) -> Result<Vec<u8>> {
        let mut slices = Vec::with_capacity(1 + self.slices);
        slices.push(IoSlice::new(prefix));
        for (head, Body { memory, ranges }) in &self.frames {
            slices.push(IoSlice::new(&self.heads[head.clone()]));
            for (memory, range) in memory.iter().cycle().zip(ranges) {
                // SAFETY: the range is inside the memory. A region may be written meanwhile, but the slice is only
                // copied, once.
                slices.push(IoSlice::new(unsafe {
                    slice::from_raw_parts(memory.at(range.start).as_ptr(), range.len())
                }));
            }
        }
        let written = send(&mut slices.clone())?;
        let (mut left, mut rest) =
            (&mut slices[..], Vec::with_capacity(prefix.len() + self.len - written));
        IoSlice::advance_slices(&mut left, written);
        left.iter().for_each(|slice| rest.extend_from_slice(slice));
        Ok(rest)
    }
}
