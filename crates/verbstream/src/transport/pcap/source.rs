//! The receive queue's view of the chunks.
#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll};

use slab::Slab;
use verbstream_cq::{CompletionSource, Drained, Prefetch, Room};

use super::chunks::{ChunkQueue, PayloadChunk};
use crate::Config;
use crate::recv::{HeapQuota, Lease, Run, Shape};

/// A chunk that runs point into.
struct Held {
    chunk: PayloadChunk,
    runs: usize,
}

pub(super) struct CaptureSource {
    chunks: Arc<ChunkQueue>,
    /// A lease's place is its key here.
    held: Slab<Held>,
    quota: HeapQuota,
    capacity: usize,
}

impl CaptureSource {
    pub(super) fn new(chunks: Arc<ChunkQueue>, config: &Config) -> Self {
        Self {
            chunks,
            held: Slab::new(),
            quota: HeapQuota::for_datagrams(config.spill_limit),
            capacity: config.queue_depth,
        }
    }

    fn unpack(&mut self, chunk: PayloadChunk, buffer: &mut Prefetch<Run>) {
        let place = self.held.insert(Held { runs: chunk.payloads.len(), chunk });
        let chunk = &self.held[place].chunk;
        for (payload, metadata) in chunk.payloads.iter().zip(&chunk.metadata) {
            let start = NonNull::from(&chunk.bytes[payload.clone()]).cast();
            let shape = Shape { len: payload.len(), stride: payload.len() as u32, count: 1 };
            // SAFETY: the bytes are on the heap, and their chunk stays in `held`, untouched, until
            // the lease of each of its runs is back.
            let run = unsafe { Run::in_window(start, shape, Lease { index: place, mark: 0 }) };
            buffer.push(run.with_details(metadata.clone()));
        }
    }
}

/// Takes back the lease of a run that is gone. Returns whether that freed its chunk.
fn end_lease(held: &mut Slab<Held>, chunks: &ChunkQueue, lease: Lease) -> bool {
    held[lease.index].runs -= 1;
    let freed = held[lease.index].runs == 0;
    if freed {
        chunks.give_back(held.remove(lease.index).chunk);
    }
    freed
}

impl CompletionSource for CaptureSource {
    type Item = Run;

    /// Bounded, since no chunk goes back to be filled meanwhile.
    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        loop {
            let mut state = self.chunks.lock();
            *buffer.drops() = state.drops;
            if buffer.is_full() && !state.filled.is_empty() {
                return Ok(Drained::More);
            }
            let Some(chunk) = state.filled.pop_front() else {
                return match &state.outcome {
                    None => Ok(Drained::Empty),
                    Some(Ok(())) => Ok(Drained::Ended),
                    Some(Err(error)) => Err(error.clone().into()),
                };
            };
            drop(state);
            self.unpack(chunk, buffer);
        }
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.chunks.signal.poll_notified(cx).map(Ok)
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        for run in runs {
            // The run goes first, so that the thread finds its metadata free to write over.
            if let Some(lease) = self.quota.release(run) {
                end_lease(&mut self.held, &self.chunks, lease);
            }
        }
    }

    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        let state = self.chunks.lock();
        if !state.starved || !state.filled.is_empty() {
            return Room::Enough;
        }
        drop(state);
        let mut freed = false;
        let unlease = |lease| freed |= end_lease(&mut self.held, &self.chunks, lease);
        match self.quota.spill(buffer, |_| true, unlease) {
            _ if freed => Room::Made,
            spilled if spilled.at_limit => Room::Full,
            // A batch holds the chunks, and will give them back.
            _ => Room::Enough,
        }
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn close(&mut self, _: usize) {
        self.chunks.close();
    }
}
