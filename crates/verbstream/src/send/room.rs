//! Finding room in a context: at once, or in turn by spinning and then sleeping.

use std::task::{Context, Poll, ready};

use tokio::task::coop;
use verbstream_cq::Spun;
use verbstream_ring::ClaimError;

use super::wait_list::{RoomTicket, Turn};
use super::writer::Writer;
use crate::{Result, TrySendError};

/// Spends one unit of Tokio's budget on a call that completes without finding room.
pub(super) fn poll_budget<T>(cx: &mut Context<'_>, outcome: T) -> Poll<T> {
    ready!(coop::poll_proceed(cx)).made_progress();
    Poll::Ready(outcome)
}

impl Writer {
    /// Runs `attempt`, with the blocks to keep free, and does not wait.
    pub(super) fn try_room<T>(
        &self,
        mut attempt: impl FnMut(usize) -> Result<T, ClaimError>,
    ) -> Result<T, TrySendError> {
        let claimed = attempt(self.waiters.held()).or_else(|_| {
            self.wire.reap();
            match (self.waiters.held() > 0).then(|| self.waiters.ask_to_pass()) {
                Some(Turn::Closed) => Err(ClaimError::Closed),
                _ => attempt(self.waiters.held()),
            }
        });
        claimed.map_err(|error| match error {
            ClaimError::Full => TrySendError::Full,
            _ => self.outbox.refusal().into(),
        })
    }

    /// Runs `attempt`, with the blocks to keep free, until it claims up to `blocks`.
    ///
    /// It spends one unit of Tokio's budget. The quick path spends none, but leads here once in
    /// every 64 blocks, so a writer yields at least every 8,192 small sends: about 100 µs.
    #[inline]
    pub(super) fn poll_room<T>(
        &self,
        cx: &mut Context<'_>,
        ticket: &mut Option<RoomTicket>,
        blocks: usize,
        mut attempt: impl FnMut(usize) -> Result<T, ClaimError>,
    ) -> Poll<Result<T>> {
        if ticket.is_some() {
            return self.poll_queued(cx, ticket, blocks, attempt);
        }
        // Before the claim, since a send that has committed must not be left pending.
        let budget = ready!(coop::poll_proceed(cx));
        let claimed = match attempt(self.waiters.held()) {
            Ok(claimed) => Ok(claimed),
            Err(_) => ready!(self.poll_queued(cx, ticket, blocks, attempt)),
        };
        budget.made_progress();
        Poll::Ready(claimed)
    }

    #[cold]
    fn poll_queued<T>(
        &self,
        cx: &mut Context<'_>,
        slot: &mut Option<RoomTicket>,
        blocks: usize,
        mut attempt: impl FnMut(usize) -> Result<T, ClaimError>,
    ) -> Poll<Result<T>> {
        let ticket = slot.get_or_insert_with(|| self.waiters.join());
        // A backlog keeps its ticket, so it spends its budget here.
        if ticket.is_backlogs() {
            ready!(poll_budget(cx, ()));
        }
        let claimed = ready!(self.poll_in_turn(cx, ticket, blocks, || attempt(0)));
        slot.take_if(|ticket| !ticket.is_backlogs());
        Poll::Ready(claimed)
    }

    fn poll_in_turn<T>(
        &self,
        cx: &mut Context<'_>,
        ticket: &RoomTicket,
        blocks: usize,
        mut attempt: impl FnMut() -> Result<T, ClaimError>,
    ) -> Poll<Result<T>> {
        let outcome = match ticket.poll(blocks, cx.waker()) {
            Turn::Closed => Some(Err(self.outbox.refusal())),
            Turn::Wait => None,
            Turn::Go => {
                let mut look = || match attempt() {
                    Ok(claimed) => Some(Ok(claimed)),
                    Err(ClaimError::Full) => None,
                    Err(_) => Some(Err(self.outbox.refusal())),
                };
                match self.spin(cx, &mut look) {
                    Spun::Found(outcome) => Some(outcome),
                    Spun::Yielded => return Poll::Pending,
                    Spun::Sleep => {
                        ticket.sleep(blocks, cx.waker());
                        self.wire.await_credit();
                        look()
                    }
                }
            }
        };
        if outcome.is_none() {
            self.outbox.count_wait();
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// Looks once, and then for as long as `Wait` allows unless another writer is spinning.
    fn spin<T>(&self, cx: &mut Context<'_>, mut look: impl FnMut() -> Option<T>) -> Spun<T> {
        let mut spinner = self.state.spinner.try_lock().ok();
        if let Some(outcome) = look() {
            spinner.iter_mut().for_each(|spinner| spinner.found_at_once());
            return Spun::Found(outcome);
        }
        let reap_and_look = || {
            self.wire.reap();
            look()
        };
        spinner.map_or(Spun::Sleep, |mut spinner| spinner.spin(cx, reap_and_look))
    }
}
