//! The receive queue's view of the chunks.
#![allow(unsafe_code)]

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll};

use slab::Slab;
use verbstream_cq::{CompletionSource, Drained, Prefetch, Room};

use super::exchange::{Chunk, Exchange};
use crate::Config;
use crate::datagram::Spill;
use crate::recv::{Lease, Run, Shape};

/// A chunk that runs point into.
struct Held {
    chunk: Chunk,
    runs: usize,
}

pub(super) struct CaptureSource {
    exchange: Arc<Exchange>,
    /// A lease's place is its key here.
    held: Slab<Held>,
    spill: Spill,
    capacity: usize,
}

impl CaptureSource {
    pub(super) fn new(exchange: Arc<Exchange>, config: &Config) -> Self {
        Self {
            exchange,
            held: Slab::new(),
            spill: Spill::new(config),
            capacity: config.queue_depth,
        }
    }

    fn unpack(&mut self, chunk: Chunk, buffer: &mut Prefetch<Run>) {
        let place = self.held.insert(Held { runs: chunk.payloads.len(), chunk });
        let chunk = &self.held[place].chunk;
        for (payload, details) in chunk.payloads.iter().zip(&chunk.details) {
            let start = NonNull::from(&chunk.bytes[payload.clone()]).cast();
            let shape = Shape { len: payload.len(), stride: payload.len() as u32, count: 1 };
            // SAFETY: the bytes are on the heap, and their chunk stays in `held`, untouched, until
            // the lease of each of its runs is back.
            let run = unsafe { Run::in_window(start, shape, Lease { place, mark: 0 }) };
            buffer.push(run.with_details(details.clone()));
        }
    }

    /// Takes back the lease of a run that is gone. Returns whether that freed its chunk.
    fn end_lease(&mut self, lease: Lease) -> bool {
        self.held[lease.place].runs -= 1;
        let freed = self.held[lease.place].runs == 0;
        if freed {
            self.exchange.give_back(self.held.remove(lease.place).chunk);
        }
        freed
    }
}

impl CompletionSource for CaptureSource {
    type Item = Run;

    /// Bounded, since no chunk goes back to be filled meanwhile.
    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        loop {
            let mut state = self.exchange.lock();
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
        self.exchange.signal.poll_notified(cx).map(Ok)
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        for run in runs {
            // The run goes first, so that the thread finds its details free to write over.
            if let Some(lease) = self.spill.release(run) {
                self.end_lease(lease);
            }
        }
    }

    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        let state = self.exchange.lock();
        if !state.starved || !state.filled.is_empty() {
            return Room::Enough;
        }
        drop(state);
        // If nothing is freed below the limit, a batch holds the chunks, and will give them back.
        let (mut room, mut copied) = (Room::Enough, 0);
        let leased = self.held.iter().map(|(_, held)| held.runs).sum();
        // Newest first, since those that were moved before are the oldest.
        let runs = buffer.iter_mut().rev().filter_map(|run| Some((run.lease()?, run)));
        for (lease, run) in runs.take(leased) {
            if !self.spill.move_to_heap(run) {
                room = if room == Room::Made { room } else { Room::Full };
                break;
            }
            copied += 1;
            if self.end_lease(lease) {
                room = Room::Made;
            }
        }
        buffer.count_copied(copied);
        room
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn close(&mut self, _: usize) {
        self.exchange.close();
    }
}
