//! Writes requests to the stream from where they lie. One completes once the kernel has all of it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use verbstream_pages::Memory;
use verbstream_proto::{
    CONTROL_LEN, MAX_CHUNK_LEN, MAX_CONTEXTS, PREFIX_LEN, chunk_prefix, length_prefix,
    progress_prefix, remote_prefix,
};

use super::stream::Stream;
use crate::error::{Error, Result};
use crate::link::{Body, Packet, Request};
use crate::remote::Served;

/// Enough for half of the default window in one write, with the link's control messages.
pub(super) const SEND_DEPTH: usize = 40;
/// A lone packet of up to this length is copied behind its prefix, since the kernel takes one buffer
/// more cheaply than two. A guess.
const SMALL_LEN: usize = 256;

/// A message is streamed in chunks of this length. What the socket leaves of one is copied, and each
/// costs the receiver a system call. A guess.
const CHUNK_LEN: usize = 256 << 10;
/// Enough for what a writer offers at once.
const CHUNKS_PER_WRITE: usize = 8;

enum Unwritten {
    Request([u8; PREFIX_LEN], Request),
    /// A keepalive, or a report of progress.
    Prefix([u8; PREFIX_LEN]),
    /// A chunk that lies in the pool.
    Loan([u8; PREFIX_LEN], Arc<Memory>, Range<usize>),
    /// What the socket left of a chunk that was streamed.
    Rest(Vec<u8>),
}

#[derive(Default)]
pub(super) struct Outbound {
    contexts: [Option<Arc<Memory>>; MAX_CONTEXTS],

    queue: VecDeque<Unwritten>,
    /// The bytes of the first in `queue` that the kernel has.
    written: usize,
    /// The latest signalled request that is written, until it is reported.
    completed: Option<u64>,
    /// A packet is written and not yet covered by a signalled request.
    has_uncovered_packet: bool,
    /// The link waits for `completed`, as it never does for control messages alone.
    is_awaited: bool,
    /// The bytes of all that has left `queue`.
    total: u64,
}

impl Outbound {
    pub(super) fn open_context(&mut self, index: usize, len: usize) -> Result<Arc<Memory>> {
        let memory =
            Memory::new(len + verbstream_ring::Memory::hot_len(len / verbstream_ring::BLOCK))
                .map_err(Error::mapping)?;
        Ok(self.contexts[index].insert(Arc::new(memory)).clone())
    }

    /// # Safety
    ///
    /// A packet lies in its context, and is not written until its completion is taken. Borrowed bytes
    /// last for as long as anything is written.
    #[inline]
    pub(super) unsafe fn push(&mut self, request: Request) {
        let len = match request.body {
            Body::Packet(packet) => packet.len,
            Body::LastWord { head, data } => head.len() + data.0.len(),
            Body::Control { .. } => CONTROL_LEN,
            Body::Nothing | Body::Read => 0,
        };
        self.queue.push_back(Unwritten::Request(length_prefix(len), request));
    }

    /// Writes `packet` past the queue, and says whether the socket took all of it. If not, the rest is queued
    /// as request `id`, which is signalled.
    ///
    /// # Safety
    ///
    /// As for [`push`](Self::push).
    #[inline]
    pub(super) unsafe fn write_packet(
        &mut self,
        stream: &mut Stream,
        id: u64,
        packet: Packet,
    ) -> Result<bool> {
        if !self.is_blocked() {
            // SAFETY: the caller's promise.
            let body = unsafe {
                packet.bytes(self.contexts[packet.context].as_ref().expect("it was opened"))
            };
            let written = write_prefixed(stream, body)?;
            if written == PREFIX_LEN + body.len() {
                self.total += written as u64;
                return Ok(true);
            }
            self.written = written;
        }
        // SAFETY: the caller's promise.
        unsafe { self.push(Request { id, body: Body::Packet(packet), signalled: true }) };
        Ok(false)
    }

    pub(super) fn push_keepalive(&mut self) {
        self.queue.push_back(Unwritten::Prefix(length_prefix(0)));
    }

    /// Queues a report of how much has arrived.
    pub(super) fn push_progress(&mut self, received: u64) {
        self.queue.push_back(Unwritten::Prefix(progress_prefix(received)));
    }

    /// Queues the bytes at `place` in `pool`.
    ///
    /// # Safety
    ///
    /// Nothing writes them until the peer has them.
    pub(super) unsafe fn push_loan(&mut self, pool: &Arc<Memory>, place: Range<usize>) {
        for start in place.clone().step_by(MAX_CHUNK_LEN) {
            let chunk = start..place.end.min(start + MAX_CHUNK_LEN);
            self.queue.push_back(Unwritten::Loan(
                chunk_prefix(start, chunk.len()),
                pool.clone(),
                chunk,
            ));
        }
    }

    /// Writes the start of `bytes` from where they lie, for `offset` in the peer's pool, and says how
    /// many it has taken. Nothing may be queued.
    pub(super) fn stream(
        &mut self,
        stream: &mut Stream,
        offset: usize,
        bytes: &[u8],
    ) -> Result<usize> {
        let (mut prefixes, mut slices) =
            ([[0; PREFIX_LEN]; CHUNKS_PER_WRITE], [[IoSlice::new(&[]); 3]; CHUNKS_PER_WRITE]);
        for (index, ((prefix, slices), chunk)) in
            prefixes.iter_mut().zip(&mut slices).zip(bytes.chunks(CHUNK_LEN)).enumerate()
        {
            *prefix = chunk_prefix(offset + index * CHUNK_LEN, chunk.len());
            *slices = [&prefix[..], chunk, padding(chunk)].map(IoSlice::new);
        }
        let mut written = stream.send({ slices }.as_flattened_mut())?;
        self.total += written as u64;
        let mut taken = 0;
        for parts in &slices {
            if written == 0 {
                break;
            }
            taken += parts[1].len();
            let mut rest = Vec::new();
            for part in parts {
                rest.extend_from_slice(&part[written.min(part.len())..]);
                written = written.saturating_sub(part.len());
            }
            self.queue.extend((!rest.is_empty()).then_some(Unwritten::Rest(rest)));
        }
        Ok(taken)
    }

    /// Writes a chunk of remote memory, if there is one. Nothing may be queued.
    pub(super) fn write_remote(&mut self, stream: &mut Stream, served: &Served) -> Result<()> {
        let rest = served.write_chunk(remote_prefix, |slices| {
            stream.send(slices).inspect(|&len| self.total += len as u64)
        })?;
        self.queue.extend((!rest.is_empty()).then_some(Unwritten::Rest(rest)));
        Ok(())
    }

    pub(super) fn bytes_written(&self) -> u64 {
        self.total + self.written as u64
    }

    /// Whether the socket had no room for all of it.
    pub(super) fn is_blocked(&self) -> bool {
        !self.queue.is_empty()
    }

    pub(super) fn is_completion_awaited(&self) -> bool {
        self.is_awaited
    }

    pub(super) fn take_completion(&mut self) -> Option<u64> {
        self.is_awaited = false;
        self.completed.take()
    }

    /// Writes as much as the socket takes.
    #[inline]
    pub(super) fn write(&mut self, stream: &mut Stream) -> Result<()> {
        loop {
            let queued = self.queue.len();
            self.write_once(stream)?;
            // Only loans can make the queue longer than one system call takes.
            if self.queue.is_empty() || queued - self.queue.len() < SEND_DEPTH {
                return Ok(());
            }
        }
    }

    #[inline]
    fn write_once(&mut self, stream: &mut Stream) -> Result<()> {
        let small = self.queue.front().filter(|_| self.queue.len() == 1 && self.written == 0);
        let written = match small.map(|unwritten| self.parts(unwritten)) {
            Some([_, [], body]) if !body.is_empty() => write_prefixed(stream, body),
            _ => self.write_vectored(stream),
        };
        self.written += written?;
        self.complete_written();
        Ok(())
    }

    #[inline(never)]
    fn write_vectored(&self, stream: &mut Stream) -> Result<usize> {
        let mut slices = [IoSlice::new(&[]); 3 * (SEND_DEPTH + 1)];
        let parts = self.queue.iter().flat_map(|unwritten| self.parts(unwritten));
        let parts = parts.filter(|part| !part.is_empty());
        let count = slices.iter_mut().zip(parts).map(|(to, part)| *to = IoSlice::new(part)).count();
        let mut slices = &mut slices[..count];
        IoSlice::advance_slices(&mut slices, self.written);
        stream.send(slices)
    }

    #[inline]
    fn complete_written(&mut self) {
        while let Some(first) = self.queue.front() {
            let len = self.parts(first).iter().map(|part| part.len()).sum();
            let Some(rest) = self.written.checked_sub(len) else { break };
            if let &Unwritten::Request(_, Request { id, body, signalled }) = first {
                self.has_uncovered_packet |= matches!(body, Body::Packet(_));
                if signalled {
                    self.completed = Some(id);
                    self.is_awaited |= std::mem::take(&mut self.has_uncovered_packet);
                }
            }
            (self.written, self.total) = (rest, self.total + len as u64);
            self.queue.pop_front();
        }
    }

    #[inline]
    fn parts<'a>(&'a self, unwritten: &'a Unwritten) -> [&'a [u8]; 3] {
        match unwritten {
            Unwritten::Request(prefix, request) => match &request.body {
                Body::Packet(packet) => {
                    let context = self.contexts[packet.context].as_ref().expect("it was opened");
                    // SAFETY: the promise of `push`.
                    [prefix, &[], unsafe { packet.bytes(context) }]
                }
                // SAFETY: as above.
                Body::LastWord { head, data } => [prefix, head, unsafe { data.0.as_ref() }],
                Body::Control { bytes, .. } => [prefix, &[], bytes],
                Body::Nothing | Body::Read => [&[]; 3],
            },
            Unwritten::Prefix(prefix) => [prefix, &[], &[]],
            Unwritten::Loan(prefix, pool, place) => {
                // SAFETY: the promise of `push_loan`.
                let chunk = unsafe {
                    std::slice::from_raw_parts(pool.at(place.start).as_ptr(), place.len())
                };
                [prefix, chunk, padding(chunk)]
            }
            Unwritten::Rest(rest) => [rest, &[], &[]],
        }
    }
}

#[inline]
fn write_prefixed(stream: &mut Stream, body: &[u8]) -> Result<usize> {
    let prefix = length_prefix(body.len());
    if body.len() > SMALL_LEN {
        return stream.send(&mut [&prefix, body].map(IoSlice::new));
    }
    let mut bytes = [0; PREFIX_LEN + SMALL_LEN];
    bytes[..PREFIX_LEN].copy_from_slice(&prefix);
    bytes[PREFIX_LEN..][..body.len()].copy_from_slice(body);
    stream.send(&mut [IoSlice::new(&bytes[..PREFIX_LEN + body.len()])])
}

fn padding(chunk: &[u8]) -> &'static [u8] {
    &[0; PREFIX_LEN][..chunk.len().next_multiple_of(PREFIX_LEN) - chunk.len()]
}
