//! Claim, fill, commit: the `poll_` functions beneath every send call.

use std::io::IoSlice;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::runtime::Handle;
use tokio::task::coop;
use verbstream_cq::Spun;
use verbstream_proto::{
    PIECE_PREFIX, Packer, Piece, SLOT_PAYLOAD, copy_message, lone_message_tag, write_piece,
};
use verbstream_ring::{BLOCK, Claim, ClaimError, QUICK_BLOCKS, Rung};

use super::outbox::Lane;
use super::turns::{Kind, Turn, Turns};
use super::{Bell, Geometry, Outbox, Wire};
use crate::{Error, ErrorKind, Result, TrySendError};

/// A writer spends one unit of Tokio's budget for each of this many blocks, so it yields at least
/// every 8,192 small sends: about 100 µs. A yield costs a system call.
const BLOCKS_PER_BUDGET: u64 = QUICK_BLOCKS as u64;

/// What it takes to write to one context.
#[derive(Clone)]
pub(super) struct Writer {
    pub(super) lane: Arc<Lane>,
    /// Those of `lane`, one load nearer.
    pub(super) context: Arc<verbstream_ring::Context>,
    pub(super) turns: Arc<Turns>,
    pub(super) outbox: Arc<Outbox>,
    pub(super) wire: Arc<dyn Wire>,
    pub(super) bell: Bell,
    pub(super) geometry: Geometry,
    pub(super) runtime: Handle,
}

/// What one send keeps between polls. Dropping it cancels the send.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) turn: Option<Turn>,
    large: Option<Box<Large>>,
}

/// The future of `send`. Written by hand so that its usual case is inlined into the caller.
pub(super) struct Sending<'a, 'm> {
    pub(super) writer: &'a Writer,
    pub(super) message: &'m [u8],
    pub(super) progress: Option<Progress>,
}

impl Future for Sending<'_, '_> {
    type Output = Result<()>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { writer, message, progress } = self.get_mut();
        if progress.is_none()
            && let Some(sent) = writer.send_quickly(message)
        {
            return Poll::Ready(sent);
        }
        writer.poll_send(cx, progress.get_or_insert_default(), message)
    }
}

/// A large message that is partly sent.
struct Large {
    wire: Arc<dyn Wire>,
    context: usize,
    id: u32,
    total: usize,
    sent: usize,
}

impl Drop for Large {
    fn drop(&mut self) {
        if self.sent < self.total {
            self.wire.abort(self.context, self.id);
        }
    }
}

/// What one `send_batch` or `send_some` keeps between polls.
pub(super) struct Feed<I: Iterator> {
    messages: I,
    /// Taken from the iterator, and not sent yet.
    next: Option<I::Item>,
    pub(super) sent: usize,
    progress: Progress,
}

impl<I: Iterator> Feed<I> {
    pub(super) fn new(messages: I) -> Self {
        Self { messages, next: None, sent: 0, progress: Progress::default() }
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
    #[inline]
    pub(super) fn blocks_for(&self, body: usize) -> usize {
        (self.geometry.headroom + body).div_ceil(BLOCK).max(1)
    }

    /// The usual case of a small message: nobody waits, there is room, and no budget is due.
    #[inline(always)]
    fn send_quickly(&self, message: &[u8]) -> Option<Result<()>> {
        if message.len() > self.geometry.max_whole || self.turns.held() > 0 {
            return None;
        }
        let claim = self.context.claim_quickly(self.blocks_for(message.len()))?;
        Some(self.send_whole(claim, message))
    }

    pub(super) fn poll_send(
        &self,
        cx: &mut Context<'_>,
        progress: &mut Progress,
        message: &[u8],
    ) -> Poll<Result<()>> {
        if message.len() > self.geometry.max_whole {
            return self.poll_send_large(cx, progress, message);
        }
        let blocks = self.blocks_for(message.len());
        let claim = ready!(self.poll_room(cx, &mut progress.turn, blocks, |keep| {
            self.context.claim(blocks, keep)
        }))?;
        Poll::Ready(self.send_whole(claim, message))
    }

    pub(super) fn try_send(&self, message: &[u8]) -> Result<(), TrySendError> {
        if message.len() > self.geometry.max_whole {
            return self.defer_large(message);
        }
        let blocks = self.blocks_for(message.len());
        let claim = self.try_room(|keep| self.context.claim(blocks, keep))?;
        Ok(self.send_whole(claim, message)?)
    }

    pub(super) fn poll_send_immediate(
        &self,
        cx: &mut Context<'_>,
        turn: &mut Option<Turn>,
        message: &[u8],
        immediate: u32,
    ) -> Poll<Result<()>> {
        let (blocks, headroom) =
            (self.blocks_for(PIECE_PREFIX + message.len()), self.geometry.headroom);
        let mut claim =
            ready!(self.poll_room(cx, turn, blocks, |keep| self.context.claim(blocks, keep)))?;
        let piece = Piece { first: true, id: immediate, total: message.len() };
        let (len, tag) = write_piece(&mut claim.bytes()[headroom..], piece, message);
        Poll::Ready(self.committed(claim.commit(headroom + len, tag)))
    }

    /// Sends as much of `slices` as one record holds, as one message. Sends nothing for no bytes.
    pub(super) fn poll_write(
        &self,
        cx: &mut Context<'_>,
        turn: &mut Option<Turn>,
        slices: &[IoSlice<'_>],
    ) -> Poll<Result<usize>> {
        let Geometry { headroom, max_whole, .. } = self.geometry;
        let len = slices.iter().fold(0, |len, slice| max_whole.min(len + slice.len()));
        if len == 0 {
            return Poll::Ready(Ok(0));
        }
        let blocks = self.blocks_for(len);
        let mut claim =
            ready!(self.poll_room(cx, turn, blocks, |keep| self.context.claim(blocks, keep)))?;
        let mut room = &mut claim.bytes()[headroom..headroom + len];
        for slice in slices {
            let (filled, rest) = room.split_at_mut(slice.len().min(room.len()));
            copy_message(filled, &slice[..filled.len()]);
            room = rest;
        }
        Poll::Ready(
            self.committed(claim.commit(headroom + len, lone_message_tag(len))).map(|()| len),
        )
    }

    /// Sends all of `feed`, or if `some` is set, one message and then as many as fit at once.
    #[inline]
    pub(super) fn poll_feed<I>(
        &self,
        cx: &mut Context<'_>,
        feed: &mut Feed<I>,
        some: bool,
    ) -> Poll<Result<()>>
    where
        I: Iterator<Item: AsRef<[u8]>>,
    {
        loop {
            if feed.next.is_none() {
                feed.next = feed.messages.next();
            }
            let Some(first) = feed.next.as_ref().map(AsRef::as_ref) else {
                return Poll::Ready(Ok(()));
            };
            let enough = some && feed.sent > 0;
            if first.len() > self.geometry.max_whole {
                if enough {
                    return Poll::Ready(Ok(()));
                }
                ready!(self.poll_send_large(cx, &mut feed.progress, first))?;
                feed.next = None;
                feed.sent += 1;
                continue;
            }
            // Guess that the rest are as long as the first. What is left over goes back.
            let left = feed.messages.size_hint().1.unwrap_or(usize::MAX).saturating_add(1);
            let guess =
                first.len().saturating_mul(left).min(SLOT_PAYLOAD).min(self.geometry.max_body);
            let (least, most) = (self.blocks_for(first.len()), self.blocks_for(guess));
            let attempt = |keep| self.context.claim_up_to(least, most, keep);
            let claim = if enough {
                let Ok(claim) = self.try_room(attempt) else { return Poll::Ready(Ok(())) };
                claim
            } else {
                ready!(self.poll_room(cx, &mut feed.progress.turn, least, attempt))?
            };

            let guard = RingOnUnwind(self);
            // Declared after the guard, so that it is dropped first.
            let mut claim = claim;
            let mut packer = Packer::new(&mut claim.bytes()[self.geometry.headroom..]);
            let packed = usize::from(packer.push(first));
            let (more, next) = packer.extend(&mut feed.messages, self.geometry.max_whole);
            let (len, tag) = packer.finish();
            std::mem::forget(guard);
            self.committed(claim.commit(self.geometry.headroom + len, tag))?;
            (feed.sent, feed.next) = (feed.sent + packed + more, next);
            // A writer may have found no room while the guess was claimed.
            if self.turns.held() > 0 && self.blocks_for(len) < most {
                self.turns.wake_all();
            }
            if feed.next.is_none() {
                return Poll::Ready(Ok(()));
            }
        }
    }

    #[inline(always)]
    fn send_whole(&self, mut claim: Claim<'_>, message: &[u8]) -> Result<()> {
        let end = self.geometry.headroom + message.len();
        copy_message(&mut claim.bytes()[self.geometry.headroom..end], message);
        self.committed(claim.commit(end, lone_message_tag(message.len())))
    }

    pub(super) fn check_size(&self, len: usize) -> Result<()> {
        let limit = self.geometry.max_message;
        if len <= limit {
            return Ok(());
        }
        Err(Error::new(ErrorKind::MessageTooLarge, self.wire.too_large(len, limit)))
    }

    pub(super) fn piece_blocks(&self) -> usize {
        self.blocks_for(self.geometry.max_body)
    }

    #[inline(never)]
    fn poll_send_large(
        &self,
        cx: &mut Context<'_>,
        progress: &mut Progress,
        message: &[u8],
    ) -> Poll<Result<()>> {
        self.check_size(message.len())?;
        if progress.turn.is_none() {
            progress.turn = self.turns.join(Kind::Large, self.piece_blocks());
        }
        let sent = ready!(self.poll_pieces(cx, progress, message, true));
        *progress = Progress::default();
        Poll::Ready(sent)
    }

    pub(super) fn poll_pieces(
        &self,
        cx: &mut Context<'_>,
        progress: &mut Progress,
        message: &[u8],
        give_way: bool,
    ) -> Poll<Result<()>> {
        let Geometry { headroom, max_body, .. } = self.geometry;
        while let Some(turn) = &mut progress.turn {
            let sent = progress.large.as_ref().map_or(0, |large| large.sent);
            let data = &message[sent..message.len().min(sent + max_body - PIECE_PREFIX)];
            let blocks = self.blocks_for(PIECE_PREFIX + data.len());
            let budget = ready!(coop::poll_proceed(cx));
            let mut claim =
                ready!(self.poll_in_turn(cx, turn, |keep| self.context.claim(blocks, keep)))?;
            budget.made_progress();
            let large = progress.large.get_or_insert_with(|| {
                let id = self.lane.next_large_id.fetch_add(1, Relaxed);
                Box::new(Large {
                    wire: self.wire.clone(),
                    context: self.lane.index,
                    id,
                    total: message.len(),
                    sent,
                })
            });
            let piece = Piece { id: large.id, total: large.total, first: sent == 0 };
            let (len, tag) = write_piece(&mut claim.bytes()[headroom..], piece, data);
            large.sent += data.len();
            self.committed(claim.commit(headroom + len, tag))?;
            if large.sent == large.total {
                break;
            }
            if give_way {
                turn.go_to_back();
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Tells the transport of a commit.
    #[inline(always)]
    pub(super) fn committed(&self, positions: Range<u64>) -> Result<()> {
        match self.bell.ring() {
            Rung::Quiet if (positions.start ^ positions.end) & self.geometry.reap_mask == 0 => {
                Ok(())
            }
            rung => self.answer(rung, positions.end),
        }
    }

    #[inline(never)]
    fn answer(&self, rung: Rung, end: u64) -> Result<()> {
        match rung {
            Rung::Quiet => self.wire.reap(),
            Rung::Wake => self.wire.wake(),
            // The peer read it, and then dropped its receiver.
            Rung::Closed if self.context.is_released(end) => {}
            Rung::Closed => {
                self.outbox.peer_closed(false);
                return Err(self.outbox.refusal());
            }
        }
        Ok(())
    }

    /// Blocks were given up: records behind them may now leave, and writers may have room.
    pub(super) fn abandoned(&self) {
        if self.bell.ring() == Rung::Wake {
            self.wire.wake();
        }
        self.turns.wake_all();
    }

    pub(super) fn try_room<T>(
        &self,
        attempt: impl Fn(usize) -> Result<T, ClaimError>,
    ) -> Result<T, TrySendError> {
        let claimed = attempt(self.turns.held()).or_else(|_| {
            self.wire.reap();
            attempt(self.turns.held())
        });
        claimed.map_err(|error| {
            if error == ClaimError::Full {
                TrySendError::Full
            } else {
                self.outbox.refusal().into()
            }
        })
    }

    /// Runs `attempt`, with the blocks to keep free, until it claims its `need`.
    #[inline]
    pub(super) fn poll_room<T>(
        &self,
        cx: &mut Context<'_>,
        turn: &mut Option<Turn>,
        need: usize,
        attempt: impl Fn(usize) -> Result<T, ClaimError>,
    ) -> Poll<Result<T>> {
        if turn.is_none() {
            // Before the claim, since a send that has committed must not be left pending.
            let tail = self.context.tail();
            if tail % BLOCKS_PER_BUDGET + need as u64 >= BLOCKS_PER_BUDGET {
                ready!(coop::poll_proceed(cx)).made_progress();
            }
            if let Ok(claimed) = attempt(self.turns.held()) {
                return Poll::Ready(Ok(claimed));
            }
        }
        self.poll_queued(cx, turn, need, attempt)
    }

    #[cold]
    fn poll_queued<T>(
        &self,
        cx: &mut Context<'_>,
        slot: &mut Option<Turn>,
        need: usize,
        attempt: impl Fn(usize) -> Result<T, ClaimError>,
    ) -> Poll<Result<T>> {
        let Some(turn) = slot.take().or_else(|| self.turns.join(Kind::Record, need)) else {
            return Poll::Pending;
        };
        let Poll::Ready(claimed) = self.poll_in_turn(cx, &turn, attempt) else {
            *slot = Some(turn);
            return Poll::Pending;
        };
        turn.leave_served();
        Poll::Ready(claimed)
    }

    fn poll_in_turn<T>(
        &self,
        cx: &mut Context<'_>,
        turn: &Turn,
        attempt: impl Fn(usize) -> Result<T, ClaimError>,
    ) -> Poll<Result<T>> {
        let look = |keep| match attempt(keep) {
            Ok(claimed) => Some(Ok(claimed)),
            Err(ClaimError::Full) => None,
            Err(_) => Some(Err(self.outbox.refusal())),
        };
        let keep = turn.keep(None);
        let spinner = self.lane.spinner.try_lock().ok().filter(|_| keep == 0);
        if let Some(outcome) = look(keep) {
            spinner.into_iter().for_each(|mut spinner| spinner.found_at_once());
            return Poll::Ready(outcome);
        }
        let reap_and_look = || {
            self.wire.reap();
            look(keep)
        };
        // Only the first in line spins.
        match spinner.map_or(Spun::Sleep, |mut spinner| spinner.spin(cx, reap_and_look)) {
            Spun::Found(outcome) => return Poll::Ready(outcome),
            Spun::Yielded => return Poll::Pending,
            Spun::Sleep => {}
        }
        let keep = turn.keep(Some(cx.waker()));
        self.wire.await_credit();
        let outcome = look(keep).map_or(Poll::Pending, Poll::Ready);
        if outcome.is_pending() {
            self.outbox.count_wait();
        }
        outcome
    }

    pub(super) fn close(&self) {
        if self.outbox.close() {
            self.wire.end();
        }
    }
}
