//! Moves one send context's records to the log, which gives all messages one order.
#![allow(unsafe_code)]

use std::sync::Arc;

use verbstream_proto::{Frame, Frames, LoanStatus, Piece};
use verbstream_ring::Reader;

use super::arena::Block;
use super::store::Store;
use crate::bulk::LoanStatuses;

/// A loan that is in the log. The pool has it back once no hold is left.
struct Lent(LoanStatuses, usize);

impl Drop for Lent {
    fn drop(&mut self) {
        self.0.set(self.1, LoanStatus::Returned);
    }
}

/// A large message that comes in pieces. It enters the log only whole.
struct Partial {
    id: u32,
    block: Block,
    filled: usize,
    total: usize,
}

pub(super) struct Sequencer {
    pub(super) context: usize,
    pub(super) reader: Reader,
    partial: Option<Partial>,
}

/// The length of a record without its padding, its messages, and their bytes.
#[inline]
pub(super) fn measure(tag: u64, body: &[u8]) -> (usize, usize, usize) {
    Frames::new(tag, body).fold((0, 0, 0), |sum @ (_, messages, bytes), frame| match frame {
        Ok(Frame::Messages { offset, len, count }) => {
            (offset + len * count, messages + count, bytes + len * count)
        }
        _ => sum,
    })
}

impl Sequencer {
    pub(super) fn new(context: usize, reader: Reader) -> Self {
        Self { context, reader, partial: None }
    }

    /// Moves one record. Gives whether there was one, or `None` if the log has no room for it.
    #[inline]
    pub(super) fn step(&mut self, store: &mut Store, loans: &LoanStatuses) -> Option<bool> {
        // Only this process writes the commit words, so they are never corrupt.
        let Ok(Some(record)) = self.reader.peek() else { return Some(false) };
        if let Some(tag) = record.tag {
            // SAFETY: a committed record is the reader's until it is released.
            let body = unsafe { record.bytes.as_ref() };
            match Frames::new(tag, body).next() {
                Some(Ok(Frame::Loan(loan))) => {
                    let (cost, start) = (
                        store.room_for_large(loan.len)?,
                        store.pool_start() + loan.address as usize,
                    );
                    // From here on it is the log that makes writers wait, and not the pool.
                    loans.set(loan.first, LoanStatus::Kept);
                    store.push_large(
                        start..start + loan.len,
                        Arc::new(Lent(loans.clone(), loan.first)),
                        cost,
                    );
                }
                Some(Ok(Frame::Piece(piece, data))) => self.assemble(store, piece, &body[data])?,
                _ => {
                    let (len, messages, _) = measure(tag, body);
                    store.push_record(tag, &body[..len], messages)?;
                }
            }
        }
        self.reader.advance(&record);
        Some(true)
    }

    fn assemble(
        &mut self,
        store: &mut Store,
        Piece { id, total, first }: Piece,
        data: &[u8],
    ) -> Option<()> {
        if first {
            self.partial = None;
            self.partial = Some(Partial { id, block: store.take_block(total)?, filled: 0, total });
        }
        let Some(partial) =
            self.partial.as_mut().filter(|it| it.id == id && it.filled + data.len() <= it.total)
        else {
            return Some(());
        };
        let cost = if partial.filled + data.len() == partial.total {
            Some(store.room_for_large(partial.total)?)
        } else {
            None
        };
        // SAFETY: the block holds the whole message, which is not in the log yet.
        unsafe { store.write(*partial.block + partial.filled, data) };
        partial.filled += data.len();
        if let Some((cost, Partial { block, total, .. })) =
            cost.and_then(|cost| Some((cost, self.partial.take()?)))
        {
            store.push_large(*block..*block + total, block, cost);
        }
        Some(())
    }
}
