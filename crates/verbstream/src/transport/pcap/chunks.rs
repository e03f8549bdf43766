//! What the reading thread and the receive queue share: chunks of packets, going round.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};
use verbstream_cq::Signal;
use verbstream_udp::capture::{Packet, Protocol};

use crate::recv::Metadata;
use crate::{Addr, Drops, Error, Result, lock};

/// Twice the largest packet, so that a full chunk is at least half used.
const CHUNK_BYTES: usize = 128 << 10;
/// Bounds the metadata of small packets to about as much again.
const CHUNK_PACKETS: usize = 1024;

/// Payloads back to back. It allocates only while it grows to its bounds.
#[derive(Default)]
pub(super) struct PayloadChunk {
    pub(super) bytes: Vec<u8>,
    pub(super) payloads: Vec<Range<usize>>,
    /// One for each payload, and then those left from earlier rounds.
    pub(super) metadata: Vec<Arc<Metadata>>,
}

impl PayloadChunk {
    pub(super) fn has_room_for(&self, packet: &Packet<'_>) -> bool {
        self.payloads.len() < CHUNK_PACKETS
            && self.bytes.len() + packet.payload.len() <= CHUNK_BYTES
    }

    pub(super) fn push(&mut self, packet: &Packet<'_>) {
        let metadata = Metadata {
            source: Some(packet.source),
            destination: Some(packet.destination),
            timestamp: packet.timestamp,
            ..Metadata::default()
        };
        match self.metadata.get_mut(self.payloads.len()) {
            // This allocates only if an owned message still has the old ones.
            Some(old) => *Arc::make_mut(old) = metadata,
            None => self.metadata.push(Arc::new(metadata)),
        }
        self.payloads.push(self.bytes.len()..self.bytes.len() + packet.payload.len());
        self.bytes.extend_from_slice(packet.payload);
    }
}

#[derive(Default)]
pub(super) struct Chunks {
    /// Oldest first, and none is empty.
    pub(super) filled: VecDeque<PayloadChunk>,
    free: Vec<PayloadChunk>,
    /// The thread has a packet, and no chunk to put it in.
    pub(super) starved: bool,
    pub(super) drops: Drops,
    pub(super) skipped: Vec<(Protocol, u64)>,
    /// What follows the filled chunks.
    pub(super) outcome: Option<Result<()>>,
    closed: bool,
}

pub(super) struct ChunkQueue {
    pub(super) addr: Addr,
    state: Mutex<Chunks>,
    /// Wakes the receive queue.
    pub(super) signal: Signal,
    /// Wakes the thread from its wait for a chunk.
    freed: Condvar,
    /// Readable once the queue is gone, which wakes the thread from its wait for the file.
    pub(super) closed: OwnedFd,
}

impl ChunkQueue {
    pub(super) fn new(addr: Addr, window_bytes: usize) -> Result<Self> {
        let closed = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::io("cannot make an eventfd", error))?;
        let chunks = window_bytes.div_ceil(CHUNK_BYTES).max(2);
        let free = (0..chunks).map(|_| PayloadChunk::default()).collect();
        let state = Mutex::new(Chunks { free, ..Chunks::default() });
        Ok(Self { addr, state, signal: Signal::new(), freed: Condvar::new(), closed })
    }

    /// Locked after the receive queue, and never over a read.
    pub(super) fn lock(&self) -> MutexGuard<'_, Chunks> {
        lock(&self.state)
    }

    /// Blocks until there is an empty chunk. `None` if the queue is gone.
    pub(super) fn take_free(&self) -> Option<PayloadChunk> {
        let mut state = self.lock();
        if state.free.is_empty() {
            state.starved = true;
            drop(state);
            // A caller that waits for more than the chunks hold has to make room now.
            self.signal.notify();
            let waited = self.freed.wait_while(self.lock(), |state| state.starved && !state.closed);
            state = waited.unwrap_or_else(PoisonError::into_inner);
        }
        let mut chunk = state.free.pop().filter(|_| !state.closed)?;
        drop(state);
        chunk.bytes.clear();
        chunk.bytes.reserve_exact(CHUNK_BYTES);
        chunk.payloads.clear();
        Some(chunk)
    }

    pub(super) fn give_back(&self, chunk: PayloadChunk) {
        let mut state = self.lock();
        state.free.push(chunk);
        if std::mem::take(&mut state.starved) {
            drop(state);
            self.freed.notify_one();
        }
    }

    /// Ends the thread, without waiting for it.
    pub(super) fn close(&self) {
        self.lock().closed = true;
        self.freed.notify_one();
        // It fails only when the counter is full, and so readable already.
        let _ = rustix::io::write(&self.closed, &1u64.to_ne_bytes());
    }
}
