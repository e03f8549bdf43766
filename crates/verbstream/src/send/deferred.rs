//! A large message in `try_send`, which a task finishes.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use verbstream_proto::PIECE_PREFIX;
use verbstream_ring::ClaimError;

use super::turns::Kind;
use super::writer::{Progress, Writer};
use crate::{Result, TrySendError};

/// A large message that `try_send` has accepted.
struct Deferred {
    writer: Writer,
    progress: Progress,
}

impl Deferred {
    fn poll(&mut self, cx: &mut Context<'_>, message: &[u8]) -> Poll<Result<()>> {
        self.writer.poll_pieces(cx, &mut self.progress, message, false)
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        if self.writer.outbox.end_deferred(&self.writer.lane) {
            self.writer.wire.end();
        }
    }
}

impl Writer {
    /// A message above one record may not fit even an empty context, so a task sends a copy of it.
    pub(super) fn defer_large(&self, message: &[u8]) -> Result<(), TrySendError> {
        self.check_size(message.len())?;
        let blocks = self.piece_blocks();
        let pieces = message.len().div_ceil(self.geometry.max_body - PIECE_PREFIX);
        // A permit's blocks never return if a shutdown voids it, so behind one, all must fit now.
        let fits = |free| free >= (pieces + 1) * blocks || !self.context.has_reservation();
        self.try_room(|keep| match self.context.free().saturating_sub(keep) {
            _ if self.context.is_closed() => Err(ClaimError::Closed),
            free if free < blocks || !fits(free) => Err(ClaimError::Full),
            _ => Ok(()),
        })?;
        self.outbox.start_deferred(self.lane.index)?;
        let mut deferred = Deferred { writer: self.clone(), progress: Progress::default() };
        deferred.progress.turn =
            Some(self.turns.join(Kind::Deferred, blocks).ok_or(TrySendError::Full)?);
        // What fits now needs neither the copy nor the task.
        if let Poll::Ready(sent) = deferred.poll(&mut Context::from_waker(Waker::noop()), message) {
            return Ok(sent?);
        }
        let message = message.to_vec();
        // A failure is the direction's, which later calls report.
        self.runtime.spawn(poll_fn(move |cx| deferred.poll(cx, &message)));
        Ok(())
    }
}
