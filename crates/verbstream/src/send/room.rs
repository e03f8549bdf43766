//! Finding room in a context: at once, or in turn by spinning and then sleeping.

use std::task::{Context, Poll, ready};

use tokio::task::coop;
use verbstream_cq::Spun;
use verbstream_ring::{ClaimError, QUICK_BLOCKS};

use super::turns::{Kind, Turn};
use super::writer::Writer;
use crate::{Result, TrySendError};

/// A writer spends one unit of Tokio's budget for each of this many blocks, so it yields at least
/// every 8,192 small sends: about 100 µs. A yield costs a system call.
const BLOCKS_PER_BUDGET: u64 = QUICK_BLOCKS as u64;

impl Writer {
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

    pub(super) fn poll_in_turn<T>(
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
}
