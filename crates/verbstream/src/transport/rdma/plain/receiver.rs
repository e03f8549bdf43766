//! The receiving direction: one slot for each message.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::task::{Context, Poll};

use verbstream_cq::{Drained, Prefetch};
use verbstream_ring::BLOCK;
use verbstream_verbs::raw::ReceiveQueue;
use verbstream_verbs::{Opcode, ProtectionDomain, WorkCompletion};

use super::overrun::OverrunCheck;
use super::shared::PlainShared;
use crate::error::Result;
use crate::nic::{Completions, ReceiveSlots, post_error};
use crate::recv::{Metadata, Run, SlotDevice, SlotPool};

/// Free slots are posted once they are this fraction of all, or before a sleep. A guess.
const CHAIN_DIVISOR: usize = 8;

pub(super) struct PlainReceiver {
    queue: ReceiveQueue,
    completions: Completions,
    slots: ReceiveSlots,
    shared: Arc<PlainShared>,
    max_len: usize,
    posted: usize,
    /// How many free slots may wait to be posted together.
    slack: usize,
    /// Only on iWARP.
    overruns: Option<OverrunCheck>,
    /// Taken from the device to count them, for the next drain.
    peeked: Vec<WorkCompletion>,
}

pub(super) fn slot_len(max_len: usize) -> usize {
    max_len.max(1).next_multiple_of(BLOCK)
}

impl PlainReceiver {
    /// Registers and posts the slots, so it blocks.
    pub(super) fn new(
        domain: &ProtectionDomain,
        (queue, completions): (ReceiveQueue, Completions),
        shared: Arc<PlainShared>,
        (max_len, slots): (usize, usize),
    ) -> Result<Self> {
        let mut this = Self {
            queue,
            completions,
            slots: ReceiveSlots::new(domain, slots, slot_len(max_len), 0..max_len)?,
            max_len,
            posted: 0,
            // On iWARP a receive that is posted late ends the connection.
            slack: if shared.is_iwarp { 0 } else { slots / CHAIN_DIVISOR },
            overruns: shared.is_iwarp.then(OverrunCheck::default),
            peeked: Vec::new(),
            shared,
        };
        this.post_free().map(|()| this)
    }

    fn post_free(&mut self) -> Result<()> {
        // SAFETY: a slot is next read after its completion. A region's memory stays mapped until it
        // is deregistered.
        let posted = unsafe { self.queue.post(self.slots.requests()) };
        // The front of a chain that was refused still completes.
        let count = posted.as_ref().map_or_else(|error| error.posted, |&count| count);
        self.posted += count;
        if let Some(overruns) = self.overruns.as_mut().filter(|_| count > 0) {
            let peeked = self.completions.drain(|completion| {
                self.peeked.push(*completion);
                Ok(())
            });
            let filled = self.peeked.iter().filter(|it| it.status().is_success()).count();
            overruns.count_chain(count, peeked.is_ok() && filled < self.posted - count);
        }
        posted.map(drop).map_err(post_error)
    }
}

impl SlotDevice for PlainReceiver {
    fn pools(&mut self) -> impl Iterator<Item = &mut SlotPool> {
        std::iter::once(&mut self.slots.pool)
    }

    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> Result<Drained> {
        let mut take = |completion: &WorkCompletion| {
            let slot = completion.id() as usize;
            self.posted -= 1;
            if completion.status().is_success() {
                let is_write = completion.opcode() == Some(Opcode::ReceiveWriteImmediate);
                let len = if is_write { 0 } else { completion.byte_len().min(self.max_len) };
                let metadata =
                    Metadata { immediate: completion.immediate(), ..Metadata::default() };
                // SAFETY: the slot was posted, and this is its completion.
                unsafe { self.slots.pool.deliver(buffer, slot, 0..len, metadata) };
            } else {
                self.slots.pool.put_back(slot);
                self.overruns.iter_mut().for_each(OverrunCheck::count_failure);
                self.shared.note_failure(completion.status(), true);
            }
            Ok(())
        };
        self.peeked.drain(..).try_for_each(|completion| take(&completion))?;
        self.completions.drain(take)?;
        if let Some(overruns) = &self.overruns {
            self.shared.update(|state| state.arrivals = overruns.arrivals(self.posted));
        }
        Ok(Drained::Empty)
    }

    fn check_end(&self) -> Result<()> {
        self.overruns.as_ref().map_or(Ok(()), |overruns| overruns.verdict(self.posted))
    }

    fn refill(&mut self, urgent: bool) -> Result<()> {
        let is_due = urgent || self.slots.pool.room() - self.posted > self.slack;
        if !is_due || !self.shared.is_live() {
            return Ok(());
        }
        // A post that the end of the connection overtakes is not the cause of that end.
        self.post_free().or_else(|error| if self.shared.is_live() { Err(error) } else { Ok(()) })
    }

    fn arm(&mut self) -> Result<()> {
        self.completions.arm()
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.completions.poll_notified(cx)
    }

    fn close(&mut self) -> Result<()> {
        self.shared.change(|state| state.receiving_over = true);
        Ok(())
    }
}
