//! A writer of one send context, and what it does after each commit.

use std::ops::Range;
use std::sync::Arc;

use tokio::runtime::Handle;
use verbstream_proto::copy_message;
use verbstream_ring::{BLOCK, Rung};

use super::bulk_copy::SHORTEST_BULK;
use super::outbox::ContextState;
use super::wait_list::WaitList;
use super::{Geometry, Outbox, SharedDoorbell, Wire};
use crate::{Error, ErrorKind, Result};

/// What it takes to write to one context.
#[derive(Clone)]
pub(super) struct Writer {
    pub(super) state: Arc<ContextState>,
    /// Those of `state`, one load nearer.
    pub(super) context: Arc<verbstream_ring::Context>,
    pub(super) waiters: Arc<WaitList>,
    pub(super) outbox: Arc<Outbox>,
    pub(super) wire: Arc<dyn Wire>,
    pub(super) bell: SharedDoorbell,
    pub(super) geometry: Geometry,
    pub(super) runtime: Handle,
}

impl Writer {
    #[inline]
    pub(super) fn blocks_for(&self, body: usize) -> usize {
        (self.geometry.headroom + body).saturating_sub(1) / BLOCK + 1
    }

    #[inline]
    pub(super) fn check_size(&self, len: usize) -> Result<()> {
        let limit = self.geometry.max_message;
        if len <= limit {
            return Ok(());
        }
        Err(Error::new(ErrorKind::MessageTooLarge, self.wire.too_large(len, limit)))
    }

    /// Copies `from` to the start of `to`, which is in a context or the pool.
    #[inline(always)]
    pub(super) fn copy(&self, to: &mut [u8], from: &[u8]) {
        if from.len() >= SHORTEST_BULK && self.geometry.is_shared {
            self.state.copier.copy(&mut to[..from.len()], from);
        } else {
            copy_message(to, from);
        }
    }

    /// Counts a commit, and tells the transport of it.
    #[inline(always)]
    pub(super) fn committed(
        &self,
        positions: Range<u64>,
        messages: usize,
        bytes: usize,
    ) -> Result<()> {
        match self.state.counter.count_and_ring(&self.bell, messages, bytes) {
            Rung::Quiet if (positions.start ^ positions.end) & self.geometry.reap_mask == 0 => {
                Ok(())
            }
            rung => self.answer(rung, positions),
        }
    }

    #[inline(never)]
    fn answer(&self, rung: Rung, Range { start, end }: Range<u64>) -> Result<()> {
        if (start ^ end) & self.geometry.reap_mask != 0 {
            self.outbox.account.lifecycle.note_use();
        }
        match rung {
            Rung::Quiet => self.wire.reap(),
            Rung::Wake => self.wire.wake(),
            // The peer read it, and then dropped its receiver.
            Rung::Closed if self.context.is_released(end) => {}
            Rung::Closed => {
                self.outbox.peer_closed(false);
                return Err(self.outbox.refusal());
            }
        }
        Ok(())
    }

    /// Blocks were given up: records behind them may now leave, and writers may have room.
    pub(super) fn abandoned(&self) {
        if self.bell.ring() == Rung::Wake {
            self.wire.wake();
        }
        self.waiters.wake();
    }
}
