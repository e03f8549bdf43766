//! Blocks that are filled and committed without a pause.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;

use crate::context::Span;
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

    #[inline]
    pub(crate) fn into_parts(self) -> (&'a Context, Span) {
        let this = ManuallyDrop::new(self);
        (this.context, this.span)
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
    NonNull::slice_from_raw_parts(context.memory.block(span.start), span.blocks as usize * BLOCK)
}
