//! A subscriber's place in a feed, in the publisher's process or its own.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use verbstream_pages::Memory;
use verbstream_proto::{FeedOffer, Violation};
use verbstream_ring::{Cursor, Entry, LogReader, Rung, Words, log_words};

use crate::memory_file::sealed_len;
use crate::send::SharedDoorbell;
use crate::{Error, Result};

pub(super) const CURSOR_LEN: usize = Cursor::WORDS * size_of::<u64>();
/// A publisher that waits hears of each such part of its log that is read: an eighth of its window.
const STEPS_PER_LOG: u64 = 16;

struct MappedWords(Arc<Memory>, usize);

impl AsRef<[AtomicU64]> for MappedWords {
    #[inline]
    fn as_ref(&self) -> &[AtomicU64] {
        // SAFETY: `words` checked the length, a mapping is aligned, and these bytes are used only as atomics.
        unsafe { NonNull::slice_from_raw_parts(self.0.at(0).cast(), self.1).as_ref() }
    }
}

/// The first `count` words of a mapping.
pub(super) fn words(memory: Arc<Memory>, count: usize) -> Words {
    assert!(count * size_of::<u64>() <= memory.len());
    Arc::new(MappedWords(memory, count))
}

#[derive(Debug)]
pub(crate) struct Follower {
    pub(crate) reader: LogReader,
    pub(crate) offer: FeedOffer,
    memory: Arc<Memory>,
    /// Armed by a publisher that waits for us.
    credit_bell: SharedDoorbell,
    /// How far it has been told that we have read.
    announced: u64,
}

impl Follower {
    pub(super) fn new(
        offer: FeedOffer,
        memory: Arc<Memory>,
        cursor: Cursor,
        credit_bell: SharedDoorbell,
    ) -> Self {
        let slots = offer.slots as usize;
        let reader =
            LogReader::new(words(memory.clone(), log_words(slots)), slots, cursor, offer.may_skip);
        Self { announced: reader.position(), reader, offer, memory, credit_bell }
    }

    /// Maps the files that came with a publisher's `offer`.
    pub(crate) fn open(
        offer: FeedOffer,
        feed: &OwnedFd,
        cursor: &OwnedFd,
        credit_bell: SharedDoorbell,
    ) -> Result<Self> {
        let is_sound = offer.slots.is_power_of_two() && offer.slots > 1;
        let len = sealed_len(feed, |len| {
            is_sound && len >= log_words(offer.slots as usize) * size_of::<u64>()
        })?;
        let memory = Memory::shared_read_only(feed, len).map_err(Error::mapping)?;
        let cursor = Memory::shared(cursor, sealed_len(cursor, |len| len == CURSOR_LEN)?)
            .map_err(Error::mapping)?;
        Ok(Self::new(
            offer,
            Arc::new(memory),
            Cursor(words(Arc::new(cursor), Cursor::WORDS)),
            credit_bell,
        ))
    }

    /// The bytes that `entry` names. They stay as they are from its claim until its release.
    #[inline]
    pub(crate) fn bytes_of(&self, entry: &Entry) -> Result<NonNull<[u8]>, Violation> {
        let is_inside = entry
            .offset
            .checked_add(entry.len.into())
            .is_some_and(|end| end <= self.memory.len() as u64);
        let bytes = || {
            NonNull::slice_from_raw_parts(self.memory.at(entry.offset as usize), entry.len as usize)
        };
        is_inside.then(bytes).ok_or(Violation("an entry lies outside its feed"))
    }

    /// Lets go of all below `position`. Returns whether the publisher must be woken.
    #[inline]
    pub(crate) fn release(&mut self, position: u64) -> bool {
        self.reader.release(position);
        let is_due = position >= self.announced + u64::from(self.offer.slots) / STEPS_PER_LOG
            || (position > self.announced && self.reader.held() == 0 && !self.reader.has_unread());
        if is_due {
            self.announced = position;
        }
        is_due && self.credit_bell.ring() == Rung::Wake
    }

    /// Whether it holds so much that the publisher may be waiting for it.
    pub(crate) fn is_crowded(&self) -> bool {
        self.reader.held() >= 2 * u64::from(self.offer.slots) / STEPS_PER_LOG
    }
}
