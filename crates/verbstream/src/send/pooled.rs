//! Sending a large message through the pool: waiting for room, and naming it in a record.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::task::coop;
use verbstream_cq::Spun;
use verbstream_pages::Memory;
use verbstream_proto::{LOAN_FRAME_LEN, LOAN_TAG, LoanFrame, LoanStatus, SLOT_PAYLOAD};
use verbstream_ring::Claim;

use super::loan_pool::{
    LoanPool, LoanRoute, LoanStatuses, MAX_UNFETCHED, Outgoing, PoolMemory, PoolRange, PoolTicket,
    Taken,
};
use super::room::poll_budget;
use super::wait_list::RoomTicket;
use super::writer::Writer;
use crate::{Error, Result, TrySendError};

/// Up to this length a plain `send` is cheaper in pieces than through the pool. A guess.
const MOST_IN_PIECES: usize = 64 << 10;

/// What a large `send` keeps between polls, if it goes through the pool.
#[derive(Default)]
pub(super) struct PooledSend {
    wait: Option<PoolTicket>,
    /// Its room, and the bytes that were copied there.
    copy: Option<(PoolRange, usize)>,
}

/// Opens a pool when it is dropped, even if its task never ran.
struct PoolOpening(Arc<LoanPool>, Option<PoolMemory>);

impl Drop for PoolOpening {
    fn drop(&mut self) {
        self.0.open(self.1.take());
    }
}

impl Writer {
    /// Whether a plain send of `len` bytes should try the pool.
    pub(super) fn suits_pool(&self, len: usize) -> bool {
        len > MOST_IN_PIECES && len <= self.wire.loan_route().1
    }

    fn open_pool(&self) {
        if !self.outbox.loans.start_opening() {
            return;
        }
        let (route, len) = self.wire.loan_route();
        let (wire, opening) = (self.wire.clone(), PoolOpening(self.outbox.loans.clone(), None));
        let open = move || {
            let mut opening = opening;
            let shared = (route != LoanRoute::Copied).then(|| wire.open_pool(len));
            if let Some(Err(error)) = &shared {
                tracing::warn!("large messages will be copied: {error}");
            }
            opening.1 = shared.and_then(Result::ok).or_else(|| {
                let (memory, statuses) =
                    (Memory::new(opening.0.own_len).ok()?, LoanStatuses::on_heap());
                Some(PoolMemory { memory: Arc::new(memory), statuses, route: LoanRoute::Copied })
            });
        };
        if route.is_locked() { drop(self.runtime.spawn_blocking(open)) } else { open() }
    }

    /// Whether loans go where they lie. Over verbs the first waits for the peer to say.
    pub(super) async fn lends_in_place(&self) -> Result<bool> {
        let mut wait = None;
        poll_fn(|cx| self.poll_pool(cx, &mut wait, |_| self.outbox.loans.is_shared())).await
    }

    /// Waits for room for `len` bytes. Gives `None` if the messages in flight would not make any.
    pub(super) fn poll_range(
        &self,
        cx: &mut Context<'_>,
        wait: &mut Option<PoolTicket>,
        len: usize,
        is_paced: bool,
    ) -> Poll<Result<Option<PoolRange>>> {
        self.open_pool();
        self.poll_pool(cx, wait, |before| match self.outbox.loans.take(len, before, is_paced) {
            Taken::Range(range) => Some(Some(range)),
            Taken::Never => Some(None),
            Taken::Later => None,
        })
    }

    /// Runs `look` until it finds something: at once, while spinning, or after news of a loan.
    fn poll_pool<T>(
        &self,
        cx: &mut Context<'_>,
        wait: &mut Option<PoolTicket>,
        look: impl Fn(u64) -> Option<T>,
    ) -> Poll<Result<T>> {
        let before = wait.as_ref().map_or(u64::MAX, |ticket| ticket.before);
        let look = || match self.context.is_closed() {
            true => Some(Err(self.outbox.refusal())),
            false => look(before).map(Ok),
        };
        let found = match self.spin(cx, look) {
            Spun::Found(found) => Some(found),
            spun => {
                let ticket = wait.get_or_insert_with(|| PoolTicket::new(&self.outbox.loans));
                if matches!(spun, Spun::Yielded) {
                    return Poll::Pending;
                }
                ticket.sleep(cx.waker());
                self.wire.await_credit();
                look()
            }
        };
        let Some(found) = found else {
            self.outbox.count_wait();
            return Poll::Pending;
        };
        let found = if found.is_ok() { found } else { ready!(poll_budget(cx, found)) };
        *wait = None;
        Poll::Ready(found)
    }

    /// Sends the first `len` bytes of `range`, which is of this direction's shared pool.
    pub(super) fn poll_send_range(
        &self,
        cx: &mut Context<'_>,
        (room, wait): (&mut Option<RoomTicket>, &mut Option<PoolTicket>),
        range: &mut PoolRange,
        (len, uncopied): (usize, Option<&[u8]>),
    ) -> Poll<Result<()>> {
        let (blocks, loans) = (self.blocks_for(LOAN_FRAME_LEN), &self.outbox.loans);
        loop {
            let has_window = |_| (loans.unfetched(u64::MAX) < MAX_UNFETCHED).then_some(());
            if room.is_none() && (wait.is_some() || has_window(0).is_none()) {
                ready!(self.poll_pool(cx, wait, has_window))?;
            }
            let claim =
                ready!(self.poll_room(cx, room, blocks, |keep| self.context.claim(blocks, keep)))?;
            if self.commit_range(claim, range, (len, uncopied))? {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Gives `false` if another writer has taken the last memory window.
    fn commit_range(
        &self,
        mut claim: Claim<'_>,
        range: &mut PoolRange,
        (len, uncopied): (usize, Option<&[u8]>),
    ) -> Result<bool> {
        let pool = self.outbox.loans.memory().ok_or_else(Error::closed)?;
        let frame = LoanFrame { first: range.first(), len, ..LoanFrame::default() };
        if pool.route != LoanRoute::Fetched {
            pool.statuses.set(frame.first, LoanStatus::InFlight);
        }
        let mut loan = Outgoing { pool, offset: range.offset, frame, uncopied };
        let exposed = self.wire.expose_loan(&mut loan);
        if !matches!(exposed, Ok(false)) {
            // After a failure too, since a device or a socket may have it.
            range.hand_over(len);
        }
        if !matches!(exposed, Ok(true)) {
            drop(claim);
            self.abandoned();
            return exposed;
        }
        let headroom = self.geometry.headroom;
        claim.bytes()[headroom..][..LOAN_FRAME_LEN].copy_from_slice(&loan.frame.encode());
        self.wire.note_use();
        self.committed(claim.commit(headroom + LOAN_FRAME_LEN, LOAN_TAG), 1, len).map(|()| true)
    }

    /// Copies `message` to the pool, and sends it from there. Gives `false` if it must go in pieces.
    pub(super) fn poll_send_pooled(
        &self,
        cx: &mut Context<'_>,
        room: &mut Option<RoomTicket>,
        PooledSend { wait, copy }: &mut PooledSend,
        message: &[u8],
    ) -> Poll<Result<bool>> {
        let (range, copied) = match copy {
            Some(copy) => copy,
            None => match ready!(self.poll_range(cx, wait, message.len(), true))? {
                Some(range) => copy.insert((range, 0)),
                None => return Poll::Ready(Ok(false)),
            },
        };
        // As much as Tokio's budget allows, in one go.
        let mut end = *copied;
        while end < message.len() && poll_budget(cx, ()).is_ready() {
            end = message.len().min(end + SLOT_PAYLOAD);
        }
        // A socket may take much of it from where it lies.
        let is_streamed =
            self.outbox.loans.memory().is_some_and(|it| it.route == LoanRoute::Streamed);
        // Otherwise the claim would wait for budget, and the next poll would spend it all again.
        let goes_now = (*copied, end) == (0, message.len()) && coop::has_budget_remaining();
        let uncopied = (is_streamed && goes_now).then_some(message);
        if uncopied.is_none() {
            self.copy(&mut range.bytes_mut()[*copied..], &message[*copied..end]);
            *copied = end;
        }
        if end < message.len() {
            return Poll::Pending;
        }
        self.poll_send_range(cx, (room, wait), range, (message.len(), uncopied)).map_ok(|()| true)
    }

    /// Gives `false` if the pool cannot take `message` now.
    pub(super) fn try_send_pooled(&self, message: &[u8]) -> Result<bool, TrySendError> {
        self.open_pool();
        let Taken::Range(mut range) = self.outbox.loans.take(message.len(), u64::MAX, true) else {
            return Ok(false);
        };
        self.copy(range.bytes_mut(), message);
        let blocks = self.blocks_for(LOAN_FRAME_LEN);
        let claim = self.try_room(|keep| self.context.claim(blocks, keep))?;
        Ok(self.commit_range(claim, &mut range, (message.len(), None))?)
    }
}
