//! A region that its peer maps, and reaches with no help from the owner.
//!
//! A memory file cannot be taken back, so each exposure has a gate: one shared word, which the owner closes and in
//! which the peer counts its writers. Only a process of the same user is trusted to heed it.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use verbstream_pages::Memory;
use verbstream_proto::RegionOffer;

use super::work::{Piece, Verb, Work};
use super::{Access, racy};
use crate::memory_file::{sealed_file, sealed_len};

/// The most that is copied between two looks at the gate.
pub(super) const PIECE_LEN: usize = 64 << 10;
/// A unit of Tokio's budget pays for a page, so a task yields after 512 KiB, or 128 page faults.
const BYTES_PER_UNIT: usize = 4096;

/// Enough to start the processor's own prefetching.
const PREFETCHED_LINES: usize = 4;

const CLOSED: u64 = 1 << 63;

pub(super) async fn pay_for(len: usize) {
    for _ in 0..len.div_ceil(BYTES_PER_UNIT) {
        tokio::task::coop::consume_budget().await;
    }
}

/// Carries out an atomic, and gives the old value. It orders the plain bytes around it, as a lock would need.
pub(super) fn change_word(word: &AtomicU64, expected: Option<u64>, operand: u64) -> u64 {
    match expected {
        Some(expected) => {
            word.compare_exchange(expected, operand, AcqRel, Acquire).unwrap_or_else(|old| old)
        }
        None => word.fetch_add(operand, AcqRel),
    }
}

pub(super) struct Gate(Memory);

impl Gate {
    pub(super) fn new() -> Option<(Self, OwnedFd)> {
        let file = sealed_file(size_of::<u64>()).ok()?;
        Some((Self(map(&file, size_of::<u64>())?), file))
    }

    fn word(&self) -> &AtomicU64 {
        racy::word(&self.0, 0).expect("a mapping is aligned")
    }

    pub(super) fn close(&self) {
        self.word().fetch_or(CLOSED, Relaxed);
        // A reader that sees any later write to the region then finds the gate closed, after its own fence.
        fence(Release);
    }

    pub(super) fn has_writers(&self) -> bool {
        // Acquires the bytes of those that have left.
        self.word().load(Acquire) & !CLOSED != 0
    }

    fn is_open(&self) -> bool {
        self.word().load(Relaxed) & CLOSED == 0
    }

    fn write<T>(&self, write: impl FnOnce() -> Option<T>) -> Option<T> {
        // Acquire keeps the write behind this count, which `close` is before or after.
        let written = (self.word().fetch_add(1, Acquire) & CLOSED == 0).then(write).flatten();
        // Publishes the write to `has_writers`.
        self.word().fetch_sub(1, Release);
        written
    }
}

/// The first `len` bytes of a file, if that cannot shrink beneath them.
fn map(file: &OwnedFd, len: usize) -> Option<Memory> {
    sealed_len(file, |whole| whole >= len).ok()?;
    Memory::shared(file, len).ok()
}

pub(crate) struct Mapping {
    pub(super) gate: Gate,
    memory: Memory,
    offer: RegionOffer,
}

impl Mapping {
    /// `None` if it cannot be mapped, which leaves it to the owner.
    pub(super) fn new(offer: RegionOffer, [region, gate]: [OwnedFd; 2]) -> Option<Self> {
        let mut memory = map(&region, offer.offset.checked_add(offer.len)? as usize)?;
        if Access(offer.rights) == Access::READ {
            memory.make_read_only().ok()?;
        }
        Some(Self { gate: Gate(map(&gate, size_of::<u64>())?), memory, offer })
    }

    /// Gives the old value of an atomic, or `None` at the first piece that is not allowed, which is then the next.
    pub(super) async fn perform(&self, work: &mut Work) -> Option<u64> {
        let mut old = Access(self.offer.rights).contains(work.verb.right()).then_some(0)?;
        while let Some(piece) = work.peek(PIECE_LEN) {
            // The next span's page is then looked up, and its first lines fetched, during this copy.
            let next = self.offer.offset.wrapping_add(work.offset_after()) as usize;
            (0..PREFETCHED_LINES).for_each(|line| {
                verbstream_ring::prefetch(
                    self.memory.as_ptr().wrapping_add(next).wrapping_add(64 * line),
                )
            });
            old = self.move_piece(work, piece)?;
            work.pass(piece);
            pay_for(piece.len).await;
        }
        Some(old)
    }

    #[inline]
    fn move_piece(&self, work: &Work, Piece { remote, local, len }: Piece) -> Option<u64> {
        let within = remote.address.wrapping_sub(self.offer.address);
        let offset = (within <= self.offer.len.checked_sub(len as u64)?)
            .then(|| (self.offer.offset + within) as usize)?;
        let (theirs, ours) = (
            self.memory.at(offset),
            work.buffer.as_ref().map(|it| it.registration().memory.at(local)),
        );
        let atomic = |expected, operand| {
            self.gate
                .write(|| Some(change_word(racy::word(&self.memory, offset)?, expected, operand)))
        };
        // SAFETY: the piece is inside the mapping, and inside the buffer, which the work has to itself. The owner
        // may be writing its side, and only the bytes that are copied depend on that.
        unsafe {
            match work.verb {
                Verb::Read => {
                    self.gate.is_open().then_some(ours?)?.copy_from(theirs, len);
                    // Pairs with the fence of `Gate::close`.
                    fence(Acquire);
                    if self.gate.is_open() {
                        return Some(0);
                    }
                    ours?.write_bytes(0, len);
                    None
                }
                Verb::Write(_) => {
                    self.gate.write(|| ours.map(|ours| theirs.copy_from(ours, len))).map(|()| 0)
                }
                Verb::CompareAndSwap { expected, new } => atomic(Some(expected), new),
                Verb::FetchAdd(addend) => atomic(None, addend),
            }
        }
    }
}
