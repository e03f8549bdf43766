//! A large message that goes through the window in pieces, and is put together on the receiver's heap.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use verbstream_proto::{PIECE_PREFIX, Piece, write_piece};
use verbstream_ring::Claim;

use super::wire::Wire;
use super::writer::Writer;
use crate::Result;

/// How much of a message was sent. Dropping it part way sends the abort mark.
pub(super) struct Pieces {
    wire: Arc<dyn Wire>,
    context: usize,
    id: u32,
    total: usize,
    pub(super) sent: usize,
    /// Nothing was ahead of it, so its last pieces must not wait for company.
    is_lone: bool,
}

impl Drop for Pieces {
    fn drop(&mut self) {
        if (1..self.total).contains(&self.sent) {
            self.wire.abort_message(self.context, self.id);
        }
    }
}

impl Writer {
    pub(super) fn start_pieces(&self, total: usize) -> Pieces {
        let id = self.state.next_large_id.fetch_add(1, Relaxed);
        let (wire, is_lone) = (self.wire.clone(), self.wire.is_idle());
        Pieces { wire, context: self.state.index, id, total, sent: 0, is_lone }
    }

    /// The most bytes of a message in one piece.
    pub(super) fn piece_len(&self) -> usize {
        self.geometry.max_body - PIECE_PREFIX
    }

    /// Commits `data` as the next piece.
    pub(super) fn send_piece(
        &self,
        mut claim: Claim<'_>,
        pieces: &mut Pieces,
        data: &[u8],
    ) -> Result<()> {
        let piece = Piece { id: pieces.id, total: pieces.total, first: pieces.sent == 0 };
        let headroom = self.geometry.headroom;
        let (len, tag) = write_piece(&mut claim.bytes()[headroom..], piece, data);
        pieces.sent += data.len();
        let is_last = pieces.sent == pieces.total;
        if is_last {
            self.state.counter.count(1, pieces.total);
        }
        self.committed(claim.commit(headroom + len, tag), 0, 0)?;
        if pieces.is_lone && is_last {
            self.wire.reap();
        }
        Ok(())
    }
}
