//! The large messages of one peer that come in pieces, until they are whole.

use bytes::Bytes;
use verbstream_proto::{Assembler, MAX_CONTEXTS, Piece, SLOT_PAYLOAD, Violation};

use crate::bulk::Usage;

#[derive(Debug, Default)]
pub(super) struct Assembly {
    /// By context, as far as any has sent a piece.
    assemblers: Vec<Assembler>,
    begun: u64,
    /// The buffers of messages that were read, for the next ones. An allocator returns blocks of this
    /// size to the system, so each new one would be faulted in again.
    spare: Vec<Vec<u8>>,
}

impl Assembly {
    /// Takes a piece, and gives its message once that is whole. If it `is_counted`, little more is
    /// allocated than has come.
    pub(super) fn push(
        &mut self,
        context: usize,
        piece: Piece,
        data: &[u8],
        limit: usize,
        is_counted: bool,
    ) -> Result<Option<Bytes>, Violation> {
        self.begun += u64::from(piece.first);
        // A message that is kept must not hold much more than its own length.
        let suits = |buffer: &Vec<u8>| (piece.total..=2 * piece.total).contains(&buffer.capacity());
        let spare = piece.first.then(|| self.spare.pop().filter(suits)).flatten();
        let assembler = self.of(context);
        assembler.allocate_at_first(is_counted.then_some(SLOT_PAYLOAD));
        assembler.push_into(piece, data, limit, || spare)
    }

    pub(super) fn of(&mut self, context: usize) -> &mut Assembler {
        assert!(context < MAX_CONTEXTS);
        self.assemblers.resize_with(self.assemblers.len().max(context + 1), Assembler::default);
        &mut self.assemblers[context]
    }

    /// Keeps the buffer of `message`, unless an owned message still has it or `limit` bytes are kept.
    pub(super) fn recycle(&mut self, message: Bytes, limit: usize) {
        if self.spare.iter().map(Vec::capacity).sum::<usize>() < limit && message.is_unique() {
            self.spare.push(message.into());
        }
    }

    pub(super) fn shrink(&mut self) {
        self.spare = Vec::new();
    }

    pub(super) fn usage(&self, unread: usize) -> Usage {
        let held = self.assemblers.iter().map(Assembler::held);
        Usage {
            unread,
            announced: self.assemblers.iter().map(Assembler::announced).sum(),
            arrived: held.clone().sum(),
            largest: held.max().unwrap_or(0),
            begun: self.begun,
        }
    }
}
