//! Blocks that are held for a long time, and perhaps filled by several threads.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::claim::span_bytes;
use crate::context::Span;
use crate::word::State;
use crate::{BLOCK, Claim, ClaimError, Context};

/// The context was closed, or another part was dropped, so nothing was committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Voided;

impl fmt::Display for Voided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the reservation was voided, so nothing was committed")
    }
}

impl std::error::Error for Voided {}

/// An owned claim, which [`Context::close`] can void. It derefs to its blocks.
#[derive(Debug)]
#[must_use = "dropping a reservation sends nothing"]
pub struct Reservation {
    context: Arc<Context>,
    span: Span,
    settled: bool,
    /// A part was dropped: the record is skipped already, and pinned while other parts live.
    /// Relaxed: the last part reads it after `Arc` has ordered it behind all the others.
    abandoned: AtomicBool,
}

impl Reservation {
    /// Like [`Context::claim`].
    pub fn new(context: &Arc<Context>, blocks: usize, keep: usize) -> Result<Self, ClaimError> {
        let (_, span) = context.claim(blocks, keep)?.into_parts();
        let this = Self {
            context: context.clone(),
            span,
            settled: false,
            abandoned: AtomicBool::new(false),
        };
        if context.hold(span) { Ok(this) } else { Err(ClaimError::Closed) }
    }

    /// Like [`Claim::commit`].
    pub fn commit(mut self, len: usize, tag: u64) -> Result<Range<u64>, Voided> {
        Ok(self.settle().ok_or(Voided)?.commit(len, tag))
    }

    /// Shares the reservation, as one part that covers `range` of its bytes.
    ///
    /// # Panics
    ///
    /// If `range` is outside them.
    pub fn into_part(self, range: Range<usize>) -> Part {
        assert!(range.start <= range.end && range.end <= self.span.blocks as usize * BLOCK);
        Part { whole: Some(Arc::new(self)), range }
    }

    /// Turns it back into a plain claim, unless it was voided.
    fn settle(&mut self) -> Option<Claim<'_>> {
        if std::mem::replace(&mut self.settled, true) {
            return None;
        }
        if *self.abandoned.get_mut() {
            self.context.edit_pins(|pins| pins.retain(|&pin| pin != self.span.start));
            return None;
        }
        let ours = self.context.replace_held(self.span, State::Empty);
        ours.then(|| Claim::new(&self.context, self.span))
    }

    /// Lets the reader pass, while the blocks stay out of use for the parts that remain.
    fn abandon(&self) {
        if !self.abandoned.swap(true, Relaxed) {
            self.context.edit_pins(|pins| pins.push(self.span.start));
            self.context.replace_held(self.span, State::Skipped);
        }
    }

    fn bytes(&self, range: Range<usize>) -> NonNull<[u8]> {
        // SAFETY: every range was checked against the span's length.
        let start = unsafe { span_bytes(&self.context, self.span).cast::<u8>().add(range.start) };
        NonNull::slice_from_raw_parts(start, range.len())
    }
}

impl Deref for Reservation {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the span is ours. Once voided it is never claimed again, nor read.
        unsafe { span_bytes(&self.context, self.span).as_ref() }
    }
}

impl DerefMut for Reservation {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { span_bytes(&self.context, self.span).as_mut() }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        drop(self.settle());
    }
}

/// Some of the bytes of a [`Reservation`]. Dropping a part voids the whole at once.
#[derive(Debug)]
#[must_use = "dropping a part voids its reservation"]
pub struct Part {
    /// `None` only while the part is being consumed.
    whole: Option<Arc<Reservation>>,
    range: Range<usize>,
}

impl Part {
    /// Divides the part before byte `mid`, or at its end if that comes first.
    pub fn split_at(mut self, mid: usize) -> (Self, Self) {
        let mid = self.range.start + mid.min(self.range.len());
        let back = Self { whole: self.whole.clone(), range: mid..self.range.end };
        self.range.end = mid;
        (self, back)
    }

    /// Marks the part as filled. The last one gets the reservation, to commit.
    pub fn finish(mut self) -> Result<Option<Reservation>, Voided> {
        let whole = self.whole.take().ok_or(Voided)?;
        if whole.abandoned.load(Relaxed) || whole.context.is_closed() {
            return Err(Voided);
        }
        // `Arc` orders the writes of every other part before the last one's commit.
        Ok(Arc::into_inner(whole))
    }

    fn bytes(&self) -> NonNull<[u8]> {
        let empty = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        self.whole.as_ref().map_or(empty, |whole| whole.bytes(self.range.clone()))
    }
}

impl Deref for Part {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: parts never overlap, and the blocks are held or pinned while any part lives.
        unsafe { self.bytes().as_ref() }
    }
}

impl DerefMut for Part {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { self.bytes().as_mut() }
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if let Some(whole) = &self.whole {
            whole.abandon();
        }
    }
}
