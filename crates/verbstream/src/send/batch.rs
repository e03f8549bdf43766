//! Many messages from an iterator, packed into each claim.

use std::io::IoSlice;
use std::iter::Fuse;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};

use verbstream_proto::{Packer, SLOT_PAYLOAD};

use super::large::Progress;
use super::parts::Parts;
use super::room::poll_budget;
use super::writer::Writer;
use crate::Result;

/// What one `send_batch` or `send_some` keeps between polls.
pub(super) struct BatchSend<I: Iterator> {
    messages: Fuse<I>,
    /// Taken from the iterator, and not sent yet.
    next: Option<I::Item>,
    pub(super) sent: usize,
    pub(super) progress: Progress,
}

impl<I: Iterator> BatchSend<I> {
    pub(super) fn new(messages: I) -> Self {
        Self { messages: messages.fuse(), next: None, sent: 0, progress: Progress::default() }
    }
}

/// If a user's iterator panics, its claim is skipped, and what waited behind it must leave.
struct RingOnUnwind<'a>(&'a Writer);

impl Drop for RingOnUnwind<'_> {
    fn drop(&mut self) {
        self.0.abandoned();
    }
}

impl Writer {
    /// Packs as many of `messages` as fit now, up to the first large one, and says how many went.
    pub(super) fn try_send_some<'a>(&self, messages: impl Iterator<Item = &'a [u8]>) -> usize {
        // A batch that has sent one already never waits. A failure is left for the next call.
        let mut batch = BatchSend { sent: 1, ..BatchSend::new(messages) };
        let _ = self.poll_send_batch(&mut Context::from_waker(Waker::noop()), &mut batch, true);
        batch.sent - 1
    }

    /// Sends all of `batch`, or if `some` is set, one message and then as many as fit at once.
    #[inline]
    pub(super) fn poll_send_batch<I>(
        &self,
        cx: &mut Context<'_>,
        batch: &mut BatchSend<I>,
        some: bool,
    ) -> Poll<Result<()>>
    where
        I: Iterator<Item: AsRef<[u8]>>,
    {
        loop {
            if batch.next.is_none() {
                batch.next = batch.messages.next();
            }
            let Some(first) = batch.next.as_ref().map(AsRef::as_ref) else {
                // A call that has sent everything must not be left pending.
                return if batch.sent == 0 { poll_budget(cx, Ok(())) } else { Poll::Ready(Ok(())) };
            };
            let enough = some && batch.sent > 0;
            if first.len() > self.geometry.max_whole {
                if enough {
                    return Poll::Ready(Ok(()));
                }
                let slices = [IoSlice::new(first)];
                ready!(self.poll_send_large(
                    cx,
                    &mut batch.progress,
                    Parts::new(first.len(), &slices)
                ))?;
                batch.next = None;
                batch.sent += 1;
                continue;
            }
            // Guess that the rest are as long as those before. What is left over goes back.
            let left = batch.messages.size_hint().1.unwrap_or(usize::MAX).saturating_add(1);
            let mixed_len = self.state.mixed_len.load(Relaxed);
            let guess = mixed_len
                .max(first.len())
                .saturating_mul(left)
                .min(SLOT_PAYLOAD)
                .min(self.geometry.max_body);
            let (least, most) = (self.blocks_for(first.len()), self.blocks_for(guess));
            let attempt = |keep| self.context.claim_up_to(least, most, keep);
            let claim = if enough {
                let Ok(claim) = self.try_room(attempt) else { return Poll::Ready(Ok(())) };
                claim
            } else {
                ready!(self.poll_room(cx, &mut batch.progress.ticket, most, attempt))?
            };

            let guard = RingOnUnwind(self);
            // Declared after the guard, so that it is dropped first.
            let mut claim = claim;
            let mut packer = Packer::new(&mut claim.bytes()[self.geometry.headroom..]);
            let packed = usize::from(packer.push(first));
            let (more, next) = packer.extend(&mut batch.messages, self.geometry.max_whole);
            let (bytes, (len, tag)) = (packer.payload_len(), packer.finish());
            std::mem::forget(guard);
            self.committed(claim.commit(self.geometry.headroom + len, tag), packed + more, bytes)?;
            (batch.sent, batch.next) = (batch.sent + packed + more, next);
            let mean_len = if len == bytes { 0 } else { (len + len / 4) / (packed + more) };
            if mean_len != mixed_len {
                self.state.mixed_len.store(mean_len, Relaxed);
            }
            // A writer may have found no room while the guess was claimed.
            if self.waiters.held() > 0 && self.blocks_for(len) < most {
                self.waiters.wake();
            }
            if batch.next.is_none() {
                return Poll::Ready(Ok(()));
            }
        }
    }
}
