//! Puts the large messages of one context back together.

use bytes::Bytes;

use crate::{Piece, Violation};

/// The first allocation for a peer that has abandoned a message. It is below the size at which
/// allocators map memory, so beginning one message after another costs no system calls.
const WARY_ALLOCATION: usize = 32 * 1024;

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
    /// A message was abandoned, and none has outgrown its first allocation since.
    wary: bool,
}

#[derive(Debug)]
struct Partial {
    first: Piece,
    /// `None` once aborted: the remaining pieces are ignored.
    data: Option<Vec<u8>>,
}

impl Assembler {
    /// Takes a piece, and gives the message once it is whole. One that cannot be allocated is
    /// [`Violation::OUT_OF_MEMORY`].
    pub fn push(
        &mut self,
        piece: Piece,
        data: &[u8],
        limit: usize,
    ) -> Result<Option<Bytes>, Violation> {
        self.push_into(piece, data, limit, || None)
    }

    /// [`push`](Self::push), where `spare` may give a used buffer for a message that begins.
    pub fn push_into(
        &mut self,
        piece: Piece,
        data: &[u8],
        limit: usize,
        spare: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Result<Option<Bytes>, Violation> {
        if piece.first {
            if piece.total > limit {
                return Err(Violation::TOO_LARGE);
            }
            // A mark from the past is forgotten, or it would match again when the ids wrap.
            let mark = self.early_abort.take_if(|id| piece.id.wrapping_sub(*id) < 1 << 31);
            self.wary |= self.partial.take().is_some();
            let most = if self.wary { WARY_ALLOCATION } else { usize::MAX };
            let capacity = piece.total.min(self.first_allocation.unwrap_or(most)).min(most);
            let mut data = (mark != Some(piece.id)).then(|| spare().unwrap_or_default());
            data.iter_mut().for_each(Vec::clear);
            data.as_mut().map_or(Ok(()), |data| reserve(data, capacity))?;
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
            let doubled = self.first_allocation.map(|_| 2 * (message.len() + data.len()));
            reserve(message, doubled.map_or(piece.total, |doubled| doubled.min(piece.total)))?;
            self.wary = false;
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

    /// Allocates `bytes` for a message at first, and then twice as much as has come. With `None` it
    /// allocates the whole.
    pub fn allocate_at_first(&mut self, bytes: Option<usize>) {
        self.first_allocation = bytes;
    }

    /// The whole length of an unfinished message, or 0.
    pub fn announced(&self) -> usize {
        self.partial
            .as_ref()
            .filter(|it| it.data.is_some())
            .map_or(0, |partial| partial.first.total)
    }

    /// The bytes held of an unfinished message.
    pub fn held(&self) -> usize {
        self.partial.as_ref().and_then(|partial| partial.data.as_ref()).map_or(0, Vec::len)
    }
}

fn reserve(message: &mut Vec<u8>, capacity: usize) -> Result<(), Violation> {
    message.try_reserve_exact(capacity - message.len()).map_err(|_| Violation::OUT_OF_MEMORY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_an_abandoned_message_the_next_must_earn_its_memory() {
        let mut assembler = Assembler::default();
        assembler.allocate_at_first(Some(1 << 20));
        let mut allocated = |first, len| {
            let piece = Piece { id: 0, total: 1 << 24, first };
            assert_eq!(assembler.push(piece, &vec![0; len], usize::MAX), Ok(None));
            assembler.partial.as_ref().unwrap().data.as_ref().unwrap().capacity()
        };
        assert_eq!(
            [(); 3].map(|()| allocated(true, 1)),
            [1 << 20, WARY_ALLOCATION, WARY_ALLOCATION]
        );
        assert_eq!(allocated(false, WARY_ALLOCATION), 2 * (1 + WARY_ALLOCATION));
        assert_eq!(allocated(false, 9 << 20), 1 << 24);
    }
}
