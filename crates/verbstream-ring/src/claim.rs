//! Blocks that are filled and committed without a pause.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::context::{PREFETCH_BLOCKS, Span};
use crate::memory::prefetch_to_write;
use crate::sync::{Site, at};
use crate::word::{State, Word};
use crate::{BLOCK, Context};

/// Claimed blocks. Records behind them wait until they are committed or dropped.
#[derive(Debug)]
#[must_use = "dropping a claim sends nothing"]
pub struct Claim<'a> {
    context: &'a Context,
    span: Span,
}

impl<'a> Claim<'a> {
    #[inline]
    pub(crate) fn new(context: &'a Context, span: Span) -> Self {
        Self { context, span }
    }

    /// The position of its first block.
    #[inline]
    pub fn position(&self) -> u64 {
        self.span.start
    }

    /// The blocks. They hold whatever an earlier lap left there.
    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the span is ours until `self` is consumed, and the borrow ends before that.
        unsafe { span_bytes(self.context, self.span).as_mut() }
    }

    /// Commits the blocks that hold the first `len` bytes, at least one, with the low
    /// [`TAG_BITS`](crate::TAG_BITS) of `tag`. The rest go back. Returns the positions committed.
    #[inline(always)]
    pub fn commit(self, len: usize, tag: u64) -> Range<u64> {
        let (context, span) = self.into_parts();
        let used = (len.div_ceil(BLOCK) as u64).max(1).min(span.blocks);
        context.finish(span, used, tag);
        span.start..span.start + used
    }

    /// [`commit`](Self::commit) for a record that takes every block of the claim.
    #[inline(always)]
    pub fn commit_all(self, tag: u64) -> Range<u64> {
        let (context, span) = self.into_parts();
        context.finish(span, span.blocks, tag);
        span.start..span.start + span.blocks
    }

    #[inline]
    pub(crate) fn into_parts(self) -> (&'a Context, Span) {
        let this = ManuallyDrop::new(self);
        (this.context, this.span)
    }
}

impl Context {
    /// [Claims quickly](Self::claim_quickly) a record of `len` bytes, has `fill` write them, and
    /// commits it. Gives its positions, or `None` also if it takes more than two blocks.
    #[inline(always)]
    pub fn write_quickly(
        &self,
        len: usize,
        tag: u64,
        fill: impl FnOnce(&mut [u8]),
    ) -> Option<Range<u64>> {
        const AHEAD: usize = PREFETCH_BLOCKS as usize;
        if len > 2 * BLOCK {
            return None;
        }
        let blocks = 1 + u64::from(len > BLOCK);
        let (start, limit) = self.advance_quickly(blocks)?;
        let is_hot = self.memory.fits_hot(start + blocks, limit);
        let (claim, memory) = (Claim::new(self, Span { start, blocks, is_hot }), &self.memory);
        let (block, word) = (memory.block(start, is_hot), memory.word(start));
        let committed = Word::new(memory.lap(start), State::Committed, blocks, tag).placed(is_hot);
        if start + PREFETCH_BLOCKS + 2 <= limit {
            prefetch_to_write::<{ AHEAD * BLOCK }>(block.as_ptr());
            prefetch_to_write::<{ (AHEAD + 1) * BLOCK }>(block.as_ptr());
            prefetch_to_write::<{ AHEAD * size_of::<u64>() }>(std::ptr::from_ref(word).cast());
        }
        if blocks == 2 {
            // Cheaper than asking whether this lap clears the words inside claims.
            memory.word(start + 1).store(0, Relaxed);
        }
        memory.probe(start);
        // SAFETY: the claim is ours, and holds that many bytes.
        fill(unsafe { NonNull::slice_from_raw_parts(block, len).as_mut() });
        std::mem::forget(claim);
        // As in `publish`.
        word.store(committed.0, at(Site::Commit, Release));
        Some(start..start + blocks)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.context.finish(self.span, 0, 0);
    }
}

#[inline]
pub(crate) fn span_bytes(context: &Context, span: Span) -> NonNull<[u8]> {
    context.memory.probe(span.start);
    NonNull::slice_from_raw_parts(
        context.memory.block(span.start, span.is_hot),
        span.blocks as usize * BLOCK,
    )
}
