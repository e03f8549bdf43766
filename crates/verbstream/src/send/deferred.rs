//! A large message in `try_send`. It may not fit even an empty context, so a task sends the rest.

use std::future::poll_fn;
use std::task::ready;

use tokio::task::coop;
use verbstream_proto::PIECE_PREFIX;
use verbstream_ring::ClaimError;

use super::large::Pieces;
use super::wait_list::RoomTicket;
use super::writer::Writer;
use crate::{Error, ErrorKind, Result, TrySendError};

/// A large message that has its context to itself, and keeps it open through a shutdown.
struct Deferred {
    writer: Writer,
    pieces: Pieces,
    ticket: RoomTicket,
    /// `try_send` has returned `Ok`, so the message must arrive or the direction fail.
    accepted: bool,
}

impl Deferred {
    /// Sends the pieces that there is room for.
    fn start(&mut self, message: &[u8]) -> Result<()> {
        let Self { writer, pieces, .. } = self;
        while pieces.left() > 0 {
            match writer.context.claim(writer.piece_blocks(pieces.left()), 0) {
                Ok(claim) => writer.send_piece(claim, pieces, &message[pieces.sent..])?,
                Err(ClaimError::Full) => break,
                Err(_) => return Err(writer.outbox.refusal()),
            }
        }
        Ok(())
    }

    async fn finish(mut self, rest: Vec<u8>) -> Result<()> {
        let Self { writer, pieces, ticket, .. } = &mut self;
        while pieces.left() > 0 {
            coop::consume_budget().await;
            let (blocks, rest) =
                (writer.piece_blocks(pieces.left()), &rest[rest.len() - pieces.left()..]);
            poll_fn(|cx| {
                let attempt = || writer.context.claim(blocks, 0);
                let claimed = ready!(writer.poll_in_turn(cx, ticket, blocks, attempt));
                claimed.and_then(|claim| writer.send_piece(claim, pieces, rest)).into()
            })
            .await?;
        }
        Ok(())
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        let Writer { outbox, state, wire, .. } = &self.writer;
        // Unless the direction has failed already, the task was dropped with its runtime.
        if self.accepted && self.pieces.left() > 0 {
            outbox.fail(Error::runtime_gone());
        }
        if outbox.end_deferred(state) {
            wire.end();
        }
    }
}

impl Writer {
    pub(super) fn try_send_large(&self, message: &[u8]) -> Result<(), TrySendError> {
        self.check_size(message.len())?;
        if self.suits_pool(message.len()) && self.try_send_pooled(message)? {
            return Ok(());
        }
        let blocks = self.piece_blocks(message.len());
        let pieces = message.len().div_ceil(self.geometry.max_body - PIECE_PREFIX);
        // A permit's blocks never return if a shutdown voids it, so behind one, all must fit now.
        let fits = |free| free >= (pieces + 1) * blocks || !self.context.has_reservation();
        let ticket = self.try_room(|keep| match self.context.free().saturating_sub(keep) {
            _ if self.context.is_closed() => Err(ClaimError::Closed),
            free if keep > 0 || free < blocks || !fits(free) => Err(ClaimError::Full),
            _ => self.waiters.defer().ok_or(ClaimError::Full),
        })?;
        self.outbox.start_deferred(self.state.index)?;
        let pieces = self.start_pieces(message.len());
        let mut deferred = Deferred { writer: self.clone(), pieces, ticket, accepted: false };
        deferred.start(message)?;
        let unsent = &message[deferred.pieces.sent..];
        if unsent.is_empty() {
            return Ok(());
        }
        // Another thread took a permit, or the room, since the look above. No more can do so now.
        if self.context.has_reservation() {
            return Err(TrySendError::Full);
        }
        let mut rest = Vec::new();
        rest.try_reserve_exact(unsent.len()).map_err(|_| {
            let text =
                "there is no memory for a copy of the message; use `send`, or raise `ulimit -v`";
            Error::new(ErrorKind::Io, text)
        })?;
        rest.extend_from_slice(unsent);
        deferred.accepted = true;
        // A failure is the direction's, which later calls report.
        self.runtime.spawn(deferred.finish(rest));
        Ok(())
    }
}
