//! The receiving direction: one slot for each message.
#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use verbstream_cq::{CompletionSource, Drained, Prefetch, Room};
use verbstream_ring::BLOCK;
use verbstream_verbs::raw::{ReceiveQueue, ReceiveRequest};
use verbstream_verbs::{MemoryRegion, Opcode, ProtectionDomain};

use super::completions::Completions;
use super::link::{Link, State};
use super::overrun::OverrunCheck;
use crate::datagram::{Pool, Spill};
use crate::rdma::{post_error, register};
use crate::recv::{Details, Run};
use crate::{Config, Result, lock};

/// Free slots are posted once they are this fraction of all, or before a sleep. A guess.
const CHAIN_DIVISOR: usize = 8;

/// Its verbs objects, which the driver takes when the connection is over.
pub(super) struct Receives {
    queue: ReceiveQueue,
    completions: Completions,
    region: MemoryRegion,
}

pub(super) struct PlainSource {
    pub(super) receives: Arc<Mutex<Option<Receives>>>,
    link: Arc<Link>,
    pool: Pool,
    spill: Spill,
    max_len: usize,
    posted: usize,
    /// How many free slots may wait to be posted together.
    slack: usize,
    /// Only on iWARP.
    overruns: Option<OverrunCheck>,
}

fn slot_len(max_len: usize) -> usize {
    max_len.max(1).next_multiple_of(BLOCK)
}

pub(super) fn memory_len(max_len: usize, slots: usize) -> usize {
    slots.saturating_mul(slot_len(max_len))
}

impl PlainSource {
    /// Registers and posts the slots, so it blocks.
    pub(super) fn new(
        config: &Config,
        domain: &ProtectionDomain,
        (queue, completions): (ReceiveQueue, Completions),
        link: Arc<Link>,
    ) -> Result<Self> {
        // In a queue of many peers, this tells one's slots from another's. Relaxed: they only differ.
        static NEXT_MARK: AtomicU64 = AtomicU64::new(1 << 63);

        let (max_len, slots) = super::settings::sizes(config, link.is_iwarp);
        let region = register(domain, memory_len(max_len, slots))?;
        let memory = region.memory().clone();
        let start = NonNull::new(memory.as_ptr()).expect("a mapping is not null");
        let mark = NEXT_MARK.fetch_add(1, Relaxed);
        // SAFETY: the mapping is zeroed and that long, and the device writes only posted slots.
        let pool = unsafe { Pool::new((start, memory), slots, slot_len(max_len), mark) };
        let receives = Arc::new(Mutex::new(Some(Receives { queue, completions, region })));
        // On iWARP a receive that is posted late ends the connection.
        let slack = if link.is_iwarp { 0 } else { slots / CHAIN_DIVISOR };
        let (spill, overruns) = (Spill::new(config), link.is_iwarp.then(OverrunCheck::default));
        let mut source = Self { receives, link, pool, spill, max_len, posted: 0, slack, overruns };
        source.post_free()?;
        Ok(source)
    }

    fn post_free(&mut self) -> Result<()> {
        let Some(Receives { queue, region, completions }) = &mut *lock(&self.receives) else {
            return Ok(());
        };
        let (stride, len) = (slot_len(self.max_len), self.max_len);
        let request = |slot: usize| ReceiveRequest::new(slot as u64, region, slot * stride, len);
        // SAFETY: nothing points into a free slot, and it is next read after its completion. A
        // region's memory stays mapped until it is deregistered.
        let posted = unsafe { queue.post(self.pool.take().map(request)) };
        // The front of a chain that was refused still completes.
        let count = posted.as_ref().map_or_else(|error| error.posted, |&count| count);
        self.posted += count;
        if let Some(overruns) = self.overruns.as_mut().filter(|_| count > 0) {
            let filled = completions.peek().map(|all| {
                all.iter().filter(|completion| completion.status().is_success()).count()
            });
            overruns.count_chain(count, filled.is_ok_and(|filled| filled < self.posted - count));
        }
        posted.map(drop).map_err(post_error)
    }

    fn refill(&mut self) {
        let is_live = |state: &State| state.outcome.is_none() && !state.flushed;
        // A post that the end of the connection overtakes is not the cause of that end.
        if self.link.read(is_live)
            && let Err(error) = self.post_free()
            && self.link.read(is_live)
        {
            self.link.stop(Err(error));
        }
    }
}

impl CompletionSource for PlainSource {
    type Item = Run;

    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        // An outcome counts only once a poll made after it has emptied the queue.
        let outcome = self.link.read(|state| state.outcome.clone());
        if let Some(receives) = &mut *lock(&self.receives) {
            let drained = receives.completions.drain(|completion| {
                let slot = completion.id() as usize;
                self.posted -= 1;
                if !completion.status().is_success() {
                    self.pool.put_back(slot);
                    self.overruns.iter_mut().for_each(OverrunCheck::count_failure);
                    return self.link.note_failure(completion.status(), true);
                }
                let is_write = completion.opcode() == Some(Opcode::ReceiveWriteImmediate);
                let len = if is_write { 0 } else { completion.byte_len().min(self.max_len) };
                let details = Details { immediate: completion.immediate(), ..Details::default() };
                // SAFETY: the slot was posted, and this is its completion.
                unsafe { self.pool.deliver(buffer, slot, 0..len, details) };
            });
            drained.unwrap_or_else(|error| self.link.stop(Err(error)));
        }
        if let Some(overruns) = &self.overruns {
            self.link.update(|state| state.arrivals = overruns.arrivals(self.posted));
        }
        self.refill();
        let Some(outcome) = outcome else { return Ok(Drained::Empty) };
        outcome?;
        self.overruns.as_ref().map_or(Ok(()), |overruns| overruns.verdict(self.posted))?;
        Ok(Drained::Ended)
    }

    fn arm(&mut self) -> io::Result<()> {
        Ok(lock(&self.receives).as_ref().map_or(Ok(()), |receives| receives.completions.arm())?)
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // They go only after a drain has given the outcome, which wakes every reader.
        let Some(receives) = &*lock(&self.receives) else { return Poll::Pending };
        receives.completions.poll_notified(cx).map_err(Into::into)
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        runs.filter_map(|run| self.spill.release(run)).for_each(|lease| self.pool.release(lease));
        if self.pool.room() - self.posted > self.slack {
            self.refill();
        }
    }

    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        self.spill.make_room(&mut self.pool, buffer)
    }

    fn capacity(&self) -> usize {
        self.pool.slots()
    }

    fn close(&mut self, _: usize) {
        self.link.change(|state| state.receiving_over = true);
    }
}
