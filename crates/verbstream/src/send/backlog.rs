//! Messages that were accepted by a call that cannot wait, and for which there was no room.
//!
//! One task for each context sends them, in order, and has the context to itself meanwhile. So nothing
//! that is sent after a `try_send` can pass its message.

use std::future::poll_fn;
use std::io::IoSlice;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use tokio::task::coop::unconstrained;
use verbstream_proto::PIECE_PREFIX;
use verbstream_ring::ClaimError;

use super::batch::BatchSend;
use super::large::Progress;
use super::outbox::Held;
use super::parts::Parts;
use super::wait_list::Turn;
use super::writer::Writer;
use crate::{Error, ErrorKind, Result, TrySendError, lock};

/// A message, and the `Bytes` that it lies in if that can be kept in place of a copy.
#[derive(Clone, Copy)]
pub(crate) struct Offered<'a>(pub(crate) &'a [u8], pub(crate) Option<&'a Bytes>);

/// A large message that is partly sent: its length, and the rest.
type Begun = (usize, Held);

impl Writer {
    /// Sends `message` now or later, behind those that are held already.
    #[inline]
    pub(super) fn send_or_hold(&self, message: Offered<'_>) -> Result<()> {
        if !self.state.is_holding.load(Relaxed) {
            match self.try_send(message, true) {
                Ok(()) => return Ok(()),
                Err(TrySendError::Failed(error)) => return Err(error),
                Err(TrySendError::Full) => {}
            }
        }
        self.hold(message)
    }

    #[cold]
    fn hold(&self, message: Offered<'_>) -> Result<()> {
        self.check_size(message.0.len())?;
        let held = self.keep(message, 0)?;
        let mut backlog = lock(&self.state.backlog);
        let is_first = self.outbox.start_backlog(self.state.index)?;
        backlog.push(held);
        self.note_holding();
        drop(backlog);
        if is_first {
            self.runtime.spawn(self.clone().send_backlog(Progress::default(), None));
        }
        Ok(())
    }

    /// Of a large message it sends what there is room for, and holds the rest. Unless it `may_overdraw`,
    /// a budget that is overdrawn holds no more.
    #[inline]
    pub(super) fn try_send(
        &self,
        message: Offered<'_>,
        may_overdraw: bool,
    ) -> Result<(), TrySendError> {
        match message.0.len() > self.geometry.max_whole {
            true => self.try_send_large(message, may_overdraw),
            false => self.try_send_whole(message.0),
        }
    }

    #[inline(never)]
    fn try_send_large(&self, message: Offered<'_>, may_overdraw: bool) -> Result<(), TrySendError> {
        let (len, slices) = (message.0.len(), [IoSlice::new(message.0)]);
        self.check_size(len)?;
        let blocks = self.blocks_for(PIECE_PREFIX + len.min(self.piece_len()));
        // A permit's blocks never return if a shutdown voids it, so behind one, all must fit now.
        let fits = |free| {
            free >= (len.div_ceil(self.piece_len()) + 1) * blocks || !self.context.has_reservation()
        };
        let mut progress = self.try_room(|keep| {
            let _backlog = lock(&self.state.backlog);
            let free = self.context.free();
            if keep > 0
                || free < blocks
                || !fits(free)
                || self.outbox.has_backlog_in(self.state.index)
            {
                return Err(if self.context.is_closed() {
                    ClaimError::Closed
                } else {
                    ClaimError::Full
                });
            }
            let ticket = self.waiters.try_seize().ok_or(ClaimError::Full)?;
            self.outbox.start_backlog(self.state.index).map_err(|_| ClaimError::Closed)?;
            Ok(Progress::with(Some(ticket), None))
        })?;
        let send = unconstrained(poll_fn(|cx| {
            self.poll_send_large(cx, &mut progress, Parts::new(len, &slices))
        }));
        let polled = pin!(send).poll(&mut Context::from_waker(Waker::noop()));
        let is_refused = || {
            self.context.has_reservation() || (!may_overdraw && self.outbox.account.is_overdrawn())
        };
        let outcome = match polled {
            Poll::Ready(sent) => sent.map_err(Into::into),
            Poll::Pending if is_refused() => Err(TrySendError::Full),
            Poll::Pending => match self.keep(message, progress.sent()) {
                Err(error) => Err(error.into()),
                Ok(rest) => {
                    self.note_holding();
                    self.runtime.spawn(self.clone().send_backlog(progress, Some((len, rest))));
                    return Ok(());
                }
            },
        };
        progress.cancel();
        if !self.end_backlog_if_empty(&mut progress) {
            self.runtime.spawn(self.clone().send_backlog(progress, None));
        }
        outcome
    }

    /// What must be held of a message whose first `sent` bytes have gone.
    fn keep(&self, Offered(message, owner): Offered<'_>, sent: usize) -> Result<Held> {
        let copy = || {
            let mut rest = Vec::new();
            rest.try_reserve_exact(message.len() - sent).ok()?;
            rest.extend_from_slice(&message[sent..]);
            Some(rest.into())
        };
        let Some(bytes) = owner.map(|owner| owner.slice(sent..)).or_else(copy) else {
            let text =
                "there is no memory for a copy of the message; use `send`, or raise `ulimit -v`";
            return Err(Error::new(ErrorKind::Io, text));
        };
        let cost = size_of::<Held>() + owner.map_or(bytes.len(), Bytes::len);
        Ok(Held { bytes, _charge: self.outbox.account.charge_backlog(cost) })
    }

    fn note_holding(&self) {
        let account = &self.outbox.account;
        if !self.state.is_holding.swap(true, Relaxed) || account.is_overdrawn() {
            account.lifecycle.announce();
        }
    }

    /// A failure is the direction's, which later calls report.
    async fn send_backlog(self, mut progress: Progress, begun: Option<Begun>) {
        if progress.ticket.is_none() {
            // Its pieces must not come between those of a send that is under way.
            let mut turn = self.waiters.join_large_first();
            poll_fn(|cx| {
                if turn.poll(cx.waker()) == Turn::Wait { Poll::Pending } else { Poll::Ready(()) }
            })
            .await;
            progress.ticket = Some(self.waiters.seize());
        }
        if let Some((len, rest)) = begun {
            let slices = [IoSlice::new(&rest.bytes)];
            let _ = poll_fn(|cx| self.poll_send_large(cx, &mut progress, Parts::new(len, &slices)))
                .await;
        }
        while !self.end_backlog_if_empty(&mut progress) {
            let mut batch =
                BatchSend::new(std::mem::take(&mut *lock(&self.state.backlog)).into_iter());
            batch.progress = progress;
            let _ = poll_fn(|cx| self.poll_send_batch(cx, &mut batch, false)).await;
            progress = batch.progress;
        }
    }

    fn end_backlog_if_empty(&self, progress: &mut Progress) -> bool {
        let backlog = lock(&self.state.backlog);
        if backlog.is_empty() {
            *progress = Progress::default();
            if self.outbox.end_backlog(&self.state) {
                self.wire.end();
            }
            if self.state.is_holding.swap(false, Relaxed) {
                self.outbox.account.lifecycle.announce();
            }
        }
        backlog.is_empty()
    }
}
