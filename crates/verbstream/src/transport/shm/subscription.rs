//! Reads a publisher's feed in place, where a connection would read its rings.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;

use verbstream_cq::{Drained, Prefetch};
use verbstream_proto::{LOAN_TAG, MAX_CONTEXTS, Violation, alike_messages_within};
use verbstream_ring::{Entry, LogError};

use crate::fan_out::Follower;
use crate::recv::{Inbox, Lease, Origin, Run, Shape};

/// The index of its leases, which is that of no ring.
const FEED: usize = MAX_CONTEXTS;
/// Each claim takes a barrier.
const ENTRIES_PER_CLAIM: usize = 64;

#[derive(Debug)]
pub(super) struct Subscription {
    pub(super) follower: Follower,
    /// While this pipe is open, the publisher leaves what we hold alone, even after the connection has ended.
    presence: Option<OwnedFd>,
    entries: Vec<Entry>,
    /// Runs that still point into the feed.
    pub(super) leases: usize,
    /// While there are any, the position below which none points.
    pub(super) needed_from: u64,
    has_begun: bool,
    /// The publisher has stopped waiting for us, and used the memory of unread messages again.
    pub(super) is_overtaken: bool,
    /// It takes no more.
    is_over: bool,
}

impl Subscription {
    pub(super) fn new(follower: Follower, presence: OwnedFd) -> Self {
        let (entries, leases, needed_from, has_begun, is_overtaken, is_over) = Default::default();
        Self {
            follower,
            presence: Some(presence),
            entries,
            leases,
            needed_from,
            has_begun,
            is_overtaken,
            is_over,
        }
    }

    /// Takes at most one claim. Reading or `make_room` comes before any sleep that could miss what it leaves.
    pub(super) fn drain(
        &mut self,
        inbox: &mut Inbox,
        buffer: &mut Prefetch<Run>,
    ) -> Result<Drained, Violation> {
        if !std::mem::replace(&mut self.has_begun, true) {
            inbox.number_from(buffer, self.follower.offer.sequence);
        }
        if !self.has_unread() || inbox.is_full(None) {
            return Ok(Drained::Empty);
        }
        let mut position = self.follower.reader.position();
        let before = position;
        match self
            .follower
            .reader
            .take(&mut self.entries, ENTRIES_PER_CLAIM.min(buffer.room().max(1)))
        {
            Err(LogError::Corrupt) => {
                return Err(Violation("an entry of its feed has an impossible cost"));
            }
            taken => self.is_overtaken = taken.is_err(),
        }
        for entry in &self.entries {
            let (bytes, start_mark) = (self.follower.bytes_of(entry)?, position);
            position += u64::from(entry.cost);
            if self.leases == 0 {
                self.needed_from = start_mark;
            }
            inbox.number_from(buffer, entry.sequence);
            let lease = Lease { index: FEED, mark: position };
            let alike = if entry.tag == LOAN_TAG {
                Some((bytes.len(), 1))
            } else {
                alike_messages_within(entry.tag, bytes.len())
            };
            // SAFETY: the entry is claimed, and is not released while it is leased. We hold the mapping.
            unsafe {
                if let Some((len, count)) = alike {
                    let shape = Shape { len, stride: len as u32, count: count as u32 };
                    self.leases += usize::from(inbox.push_alike(
                        buffer,
                        (bytes.cast(), shape),
                        lease,
                        false,
                    )?);
                } else {
                    let (origin, bytes) =
                        (Origin { context: 0, lease, start_mark, copy: false }, bytes.as_ref());
                    let (unpacked, outcome) =
                        inbox.unpack(buffer, origin, bytes, [Ok((entry.tag, bytes))].into_iter());
                    self.leases += unpacked.leases;
                    outcome?;
                }
            }
        }
        Ok(if self.follower.reader.position() != before && self.has_unread() {
            Drained::More
        } else {
            Drained::Empty
        })
    }

    pub(super) fn has_unread(&self) -> bool {
        !(self.is_over || self.is_overtaken) && self.follower.reader.has_unread()
    }

    /// Lets go of what no run needs. Returns whether the publisher must be woken.
    #[inline]
    pub(super) fn release(&mut self) -> bool {
        self.presence.take_if(|_| self.is_over && self.leases == 0);
        self.follower.release(if self.leases == 0 {
            self.follower.reader.position()
        } else {
            self.needed_from
        })
    }

    pub(super) fn end(&mut self) {
        self.is_over = true;
        self.release();
    }
}
