//! Both directions of a connection's remote memory, as its transport feeds and drains them.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use verbstream_proto::{RegionOffer, RemoteHead, RemoteKind, Violation};

use super::asking::Asking;
use super::frames::{Body, Chunk};
use super::offers::Offers;
use super::serving::{Opening, Serving};
use crate::driver::destroy;
use crate::remote::unique_id;
use crate::{Error, ErrorKind, Result, lock};

/// A chunk takes no more frames once it has this many slices, so that it stays below `IOV_MAX`.
const FULL_SLICES: usize = 250;

/// Locked after its transport.
pub(crate) struct Served {
    /// That of its buffers' registrations.
    pub(super) id: u64,
    /// The most bytes of one request, at both ends.
    request_len: usize,
    /// The peer may map our regions, and we its.
    pub(super) shares_memory: bool,
    /// The bytes of a chunk that have yet to come. Relaxed: the transport's own lock orders its reads.
    missing: AtomicUsize,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) asking: Asking,
    pub(super) serving: Serving,
    pub(super) offers: Offers,
    /// What has come of a head.
    head: Vec<u8>,
    /// The frame whose body is coming, by its kind and its key.
    arriving: Option<(RemoteKind, u32)>,
    body: Body,
    /// A frame has ended the connection, though the transport may read on until it stops.
    has_failed: bool,
    pub(super) is_closed: bool,
}

impl State {
    /// Gives what must be dropped with no lock held.
    pub(super) fn revoke(&mut self, key: u32) -> Option<Opening> {
        let opening = self.serving.openings.remove(&key)?;
        if opening.gate.is_some() {
            opening.close();
            self.offers.withdraw(key);
        }
        if self.arriving == Some((RemoteKind::Write, key)) {
            self.body.memory = None;
        }
        Some(opening)
    }

    fn take_head(&mut self, head: RemoteHead) -> Result<()> {
        self.arriving = Some((head.kind, head.key));
        self.body = match head.kind {
            RemoteKind::Done(_) => self.asking.take_answer()?,
            RemoteKind::Refused => return Err(self.asking.refusal()),
            _ => self.serving.take_request(head)?,
        };
        Ok(())
    }

    fn finish_if_whole(&mut self) {
        if self.body.ranges.is_empty() {
            let has_landed = self.body.memory.take().is_some();
            match self.arriving.take() {
                Some((RemoteKind::Done(old), _)) => self.asking.finish(old),
                Some((RemoteKind::Write, _)) => self.serving.finish_write(has_landed),
                _ => {}
            }
        }
    }
}

impl Served {
    pub(crate) fn new(request_len: usize, shares_memory: bool) -> Arc<Self> {
        Arc::new(Self {
            id: unique_id(),
            request_len,
            shares_memory,
            missing: 0.into(),
            state: Mutex::default(),
        })
    }

    /// A chunk of `len` bytes comes next.
    pub(crate) fn begin_chunk(&self, len: usize) {
        self.missing.store(len, Relaxed);
    }

    #[inline]
    pub(crate) fn is_in_chunk(&self) -> bool {
        self.missing.load(Relaxed) > 0
    }

    /// Takes as many of `bytes` as belong to the chunk, and says how many. An error ends the connection.
    pub(crate) fn feed(&self, bytes: &[u8]) -> Result<usize> {
        let (state, missing) = (&mut *lock(&self.state), self.missing.load(Relaxed));
        let len = bytes.len().min(missing);
        self.missing.store(missing - len, Relaxed);
        let mut bytes = if state.is_closed || state.has_failed { &[] } else { &bytes[..len] };
        while !bytes.is_empty() {
            if state.arriving.is_some() {
                bytes = &bytes[state.body.fill(bytes)..];
            } else {
                let (part, rest) = bytes.split_at(
                    bytes.len().min(RemoteHead::whole_len(&state.head) - state.head.len()),
                );
                state.head.extend_from_slice(part);
                bytes = rest;
                if state.head.len() < RemoteHead::whole_len(&state.head) {
                    continue;
                }
                let head = RemoteHead::decode(&std::mem::take(&mut state.head), self.request_len)
                    .map_err(Error::violation);
                let taken = head.and_then(|head| state.take_head(head)).and_then(|()| {
                    match state.body.len() > bytes.len() + missing - len {
                        true => Err(Error::violation(Violation(
                            "a frame of remote memory is longer than its chunk",
                        ))),
                        false => Ok(()),
                    }
                });

                taken.inspect_err(|_| {
                    (state.has_failed, state.body) = (true, Body::default());
                    // The caller keeps these bytes, and may offer them again.
                    self.missing.store(missing, Relaxed);
                })?;
            }
            state.finish_if_whole();
        }
        Ok(len)
    }

    /// Has `read` fill the rest of the body that is coming, and then `tail`. Says how many bytes went to `tail`.
    pub(crate) fn read_with(
        &self,
        tail: &mut [u8],
        read: impl FnOnce(&mut [IoSliceMut<'_>]) -> usize,
    ) -> usize {
        let state = &mut *lock(&self.state);
        let len = read(&mut Vec::from_iter(state.body.spaces().chain([IoSliceMut::new(tail)])));
        if state.body.memory.is_none() {
            return len;
        }
        let landed = state.body.advance(len);
        self.missing.fetch_sub(landed, Relaxed);
        state.finish_if_whole();
        len - landed
    }

    /// Whether there is a chunk or an offer to write.
    pub(crate) fn has_output(&self) -> bool {
        let state = lock(&self.state);
        state.serving.has_answer() || state.asking.has_request() || state.offers.has_unsent()
    }

    /// Whether an operation of ours is under way.
    pub(crate) fn is_asking(&self) -> bool {
        lock(&self.state).asking.is_busy()
    }

    /// Offers `send` one chunk, if there is one, behind the `prefix` for its length. Gives what that leaves, which
    /// must go next.
    pub(crate) fn write_chunk<const N: usize>(
        &self,
        prefix: impl FnOnce(usize) -> [u8; N],
        send: impl FnOnce(&mut [IoSlice<'_>]) -> Result<usize>,
    ) -> Result<Vec<u8>> {
        let (State { asking, serving, .. }, mut chunk) =
            (&mut *lock(&self.state), Chunk::default());
        let has_room = |chunk: &Chunk| chunk.slices < FULL_SLICES;
        while chunk.len < self.request_len * 3 / 2 && has_room(&chunk) {
            // One of each, so that neither end's operations starve the other's.
            let has_asked = asking.ask(&mut chunk, self.request_len);
            if !((has_room(&chunk) && serving.answer(&mut chunk)) || has_asked) {
                break;
            }
        }
        if chunk.len == 0 { Ok(Vec::new()) } else { chunk.write(&prefix(chunk.len), send) }
    }

    /// See [`Offers::send`].
    pub(crate) fn send_offers(&self, send: impl FnMut(RegionOffer, &[BorrowedFd<'_>]) -> bool) {
        lock(&self.state).offers.send(send);
    }

    pub(crate) fn take_offer(&self, offer: RegionOffer, files: Option<[OwnedFd; 2]>) {
        let mut state = lock(&self.state);
        let files = files.filter(|_| self.shares_memory && !state.is_closed);
        state.offers.take(offer, files);
    }

    /// `error`, unless it is the peer's hanging up after our refusal.
    pub(crate) fn explain(&self, error: Error) -> Error {
        let text = "the peer reached for memory that is not exposed to it, which ends a connection; see the peer's error, and connect again";
        let is_refusal =
            error.kind() == ErrorKind::PeerLost && lock(&self.state).serving.has_refused;
        if is_refusal { Error::fatal(ErrorKind::RemoteAccess, text) } else { error }
    }

    /// Revokes everything, and sends every waiter to look at the connection's fault.
    pub(crate) fn close(&self) {
        let mut state = lock(&self.state);
        let openings = std::mem::take(&mut state.serving.openings);
        openings.values().for_each(Opening::close);
        *state = State { is_closed: true, ..State::default() };
        drop(state);
        // Freeing a region takes long, and may run a user's code.
        openings.into_values().filter_map(Opening::into_last_of_region).for_each(destroy);
    }
}

impl std::fmt::Debug for Served {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Served").finish_non_exhaustive()
    }
}
