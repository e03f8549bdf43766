//! A message above one record, which goes in pieces.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::task::coop;
use verbstream_proto::{PIECE_PREFIX, Piece, write_piece};

use super::turns::Kind;
use super::writer::{Progress, Writer};
use super::{Geometry, Wire};
use crate::Result;

/// A large message that is partly sent.
pub(super) struct Large {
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

impl Writer {
    pub(super) fn piece_blocks(&self) -> usize {
        self.blocks_for(self.geometry.max_body)
    }

    #[inline(never)]
    pub(super) fn poll_send_large(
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
}
