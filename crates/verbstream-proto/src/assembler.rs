//! Puts the large messages of one context back together.

use bytes::Bytes;

use crate::{Piece, Violation};

/// Holds at most one unfinished message, since a context sends them one at a time.
///
/// A cancelled message never gets its last piece, so an abort mark only frees memory sooner. Marks
/// travel apart from the pieces, and may come early, late, or be replaced by a later one.
#[derive(Debug, Default)]
pub struct Assembler {
    partial: Option<Partial>,
    /// A mark that overtook its message.
    early_abort: Option<u32>,
    first_allocation: Option<usize>,
}

#[derive(Debug)]
struct Partial {
    first: Piece,
    /// `None` once aborted: the remaining pieces are ignored.
    data: Option<Vec<u8>>,
}

impl Assembler {
    /// Takes a piece, and gives the message once it is whole.
    pub fn push(
        &mut self,
        piece: Piece,
        data: &[u8],
        limit: usize,
    ) -> Result<Option<Bytes>, Violation> {
        if piece.first {
            if piece.total > limit {
                return Err(Violation::TOO_LARGE);
            }
            // A mark from the past is forgotten, or it would match again when the ids wrap.
            let mark = self.early_abort.take_if(|id| piece.id.wrapping_sub(*id) < 1 << 31);
            let capacity = piece.total.min(self.first_allocation.unwrap_or(usize::MAX));
            let data = (mark != Some(piece.id)).then(|| Vec::with_capacity(capacity));
            self.partial = Some(Partial { first: piece, data });
        }
        let partial = self
            .partial
            .as_mut()
            .filter(|p| (p.first.id, p.first.total) == (piece.id, piece.total));
        let partial = partial.ok_or(Violation("a piece came without its beginning"))?;
        let Some(message) = &mut partial.data else { return Ok(None) };
        if message.len() + data.len() > piece.total {
            return Err(Violation("a piece runs past the end of its message"));
        }
        if message.len() + data.len() > message.capacity() {
            message.reserve_exact(piece.total - message.len());
        }
        message.extend_from_slice(data);
        if message.len() < piece.total {
            return Ok(None);
        }
        Ok(self.partial.take().and_then(|whole| whole.data).map(Bytes::from))
    }

    /// Takes the abort mark of message `id`.
    pub fn abort(&mut self, id: u32) {
        match &mut self.partial {
            Some(partial) if partial.first.id == id => partial.data = None,
            _ => self.early_abort = Some(id),
        }
    }

    /// Allocates the whole of a message only once more than `bytes` of it have come.
    pub fn allocate_at_first(&mut self, bytes: usize) {
        self.first_allocation = Some(bytes);
    }

    /// The whole length of the unfinished message, or 0.
    pub fn awaited(&self) -> usize {
        let live = self.partial.as_ref().filter(|partial| partial.data.is_some());
        live.map_or(0, |partial| partial.first.total)
    }

    /// The bytes held of an unfinished message.
    pub fn held(&self) -> usize {
        self.partial.as_ref().and_then(|partial| partial.data.as_ref()).map_or(0, Vec::len)
    }
}
