//! A message above one record, which goes through the pool or else in pieces.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use verbstream_proto::{PIECE_PREFIX, Piece, write_piece};
use verbstream_ring::Claim;

use super::pooled::PooledSend;
use super::room::poll_budget;
use super::wait_list::{LargeTicket, RoomTicket, Turn};
use super::wire::Wire;
use super::writer::Writer;
use crate::Result;

/// Fewer pieces than this are copied, so that several messages share a system call. A guess.
const LEAST_IN_PLACE: usize = 8;

/// What one send keeps between polls. Dropping it cancels the send.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) ticket: Option<RoomTicket>,
    pooled: Option<PooledSend>,
    large: Option<LargeSend>,
}

/// How much of a large message was sent. Dropping it part way sends the abort mark.
pub(super) struct Pieces {
    wire: Arc<dyn Wire>,
    context: usize,
    id: u32,
    total: usize,
    pub(super) sent: usize,
    /// Nothing was ahead of it, so its last pieces must not wait for company.
    is_lone: bool,
}

impl Pieces {
    pub(super) fn left(&self) -> usize {
        self.total - self.sent
    }

    fn next(&self) -> Piece {
        Piece { id: self.id, total: self.total, first: self.sent == 0 }
    }
}

impl Drop for Pieces {
    fn drop(&mut self) {
        if self.sent > 0 && self.left() > 0 {
            self.wire.abort_message(self.context, self.id);
        }
    }
}

/// What a `send` in pieces keeps between polls.
struct LargeSend {
    /// Before `ticket`, so that the abort mark precedes the next message.
    pieces: Pieces,
    ticket: LargeTicket,
}

impl Writer {
    pub(super) fn start_pieces(&self, total: usize) -> Pieces {
        let id = self.state.next_large_id.fetch_add(1, Relaxed);
        let (wire, is_lone) = (self.wire.clone(), self.wire.is_idle());
        Pieces { wire, context: self.state.index, id, total, sent: 0, is_lone }
    }

    /// The blocks of the next piece of a message that has `left` bytes to go.
    pub(super) fn piece_blocks(&self, left: usize) -> usize {
        self.blocks_for(self.geometry.max_body.min(PIECE_PREFIX + left))
    }

    /// Commits the start of `rest`, which is what is left of the message, as its next piece.
    pub(super) fn send_piece(
        &self,
        mut claim: Claim<'_>,
        pieces: &mut Pieces,
        rest: &[u8],
    ) -> Result<()> {
        let data = &rest[..rest.len().min(self.geometry.max_body - PIECE_PREFIX)];
        let headroom = self.geometry.headroom;
        let (len, tag) = write_piece(&mut claim.bytes()[headroom..], pieces.next(), data);
        pieces.sent += data.len();
        if pieces.left() == 0 {
            self.state.counter.count(1, pieces.total);
        }
        self.committed(claim.commit(headroom + len, tag), 0, 0)?;
        if pieces.is_lone && pieces.left() == 0 {
            self.wire.reap();
        }
        Ok(())
    }

    /// Spares the copy of as many pieces as the transport can take at once. The last is left for
    /// `claim`, so that a flush, which goes by the context, covers them all.
    fn send_in_place(
        &self,
        cx: &mut Context<'_>,
        claim: &Claim<'_>,
        pieces: &mut Pieces,
        rest: &[u8],
    ) {
        let len = self.geometry.max_body - PIECE_PREFIX;
        let full = (rest.len() - 1) / len;
        if full >= LEAST_IN_PLACE {
            let (context, data) = (self.state.index, &rest[..full * len]);
            let sent = self.wire.send_in_place(context, claim.position(), pieces.next(), data);
            pieces.sent += sent;
            (0..sent / len).for_each(|_| _ = poll_budget(cx, ()));
        }
    }

    #[inline(never)]
    pub(super) fn poll_send_large(
        &self,
        cx: &mut Context<'_>,
        progress: &mut Progress,
        message: &[u8],
    ) -> Poll<Result<()>> {
        let sent = match self.check_size(message.len()) {
            Ok(()) => ready!(self.poll_either_way(cx, progress, message)),
            refused => ready!(poll_budget(cx, refused)),
        };
        *progress = Progress::default();
        Poll::Ready(sent)
    }

    fn poll_either_way(
        &self,
        cx: &mut Context<'_>,
        progress: &mut Progress,
        message: &[u8],
    ) -> Poll<Result<()>> {
        if progress.large.is_none() && self.suits_pool(message.len()) {
            let pooled = progress.pooled.get_or_insert_default();
            if ready!(self.poll_send_pooled(cx, &mut progress.ticket, pooled, message))? {
                return Poll::Ready(Ok(()));
            }
        }
        self.poll_pieces(cx, progress, message)
    }

    /// Each piece waits for room like any other record, so other writers may send in between.
    fn poll_pieces(
        &self,
        cx: &mut Context<'_>,
        Progress { ticket: room, large, .. }: &mut Progress,
        message: &[u8],
    ) -> Poll<Result<()>> {
        let LargeSend { pieces, ticket } = large.get_or_insert_with(|| {
            let (pieces, ticket) = (self.start_pieces(message.len()), self.waiters.join_large());
            LargeSend { pieces, ticket }
        });
        let mut has_turn = pieces.sent > 0 && ticket.renew(None);
        while pieces.left() > 0 {
            if !has_turn {
                // If it had the turn and lost it, the next message has replaced its pieces.
                if pieces.sent > 0 {
                    *pieces = self.start_pieces(message.len());
                }
                match ticket.poll(cx.waker()) {
                    Turn::Go => {}
                    Turn::Closed => return poll_budget(cx, Err(self.outbox.refusal())),
                    Turn::Wait => {
                        *room = None;
                        return Poll::Pending;
                    }
                }
            }
            let blocks = self.piece_blocks(pieces.left());
            let claimed = self.poll_room(cx, room, blocks, |keep| self.context.claim(blocks, keep));
            // After the claim, so that the first piece of any later holder comes behind it.
            has_turn = ticket.renew(room.as_ref());
            match claimed? {
                Poll::Ready(claim) if has_turn => {
                    self.send_in_place(cx, &claim, pieces, &message[pieces.sent..]);
                    self.send_piece(claim, pieces, &message[pieces.sent..])?;
                }
                Poll::Ready(claim) => {
                    drop(claim);
                    self.abandoned();
                }
                Poll::Pending => return Poll::Pending,
            }
        }
        Poll::Ready(Ok(()))
    }
}
