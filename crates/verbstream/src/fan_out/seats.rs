//! What a feed knows of each subscriber: how far it has read, what it still holds, and how to wake it.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use verbstream_ring::{Cursor, Rung};

use crate::peers::Membership;
use crate::send::SharedDoorbell;

/// Some entries of the log, and what keeps their bytes.
#[derive(Clone)]
pub(super) struct Hold {
    pub(super) positions: Range<u64>,
    pub(super) memory: Arc<dyn Any + Send + Sync>,
}

pub(super) struct Bells {
    /// The subscriber arms it before it sleeps, and is then due a `wake`.
    pub(super) data: SharedDoorbell,
    pub(super) wake: Box<dyn Fn() + Send + Sync>,
    pub(super) credit: SharedDoorbell,
}

/// Counts of which one rises while a subscriber reads.
type Progress = [u64; 3];

pub(super) struct Seat {
    pub(super) cursor: Cursor,
    /// A peer that is still in its handshake has neither.
    pub(super) bells: Option<Bells>,
    pub(super) membership: Option<Arc<Membership>>,
    /// It is owed nothing more, but may still be reading what it had claimed.
    pub(super) has_left: bool,
    /// Another process may be reading what it holds.
    pub(super) is_mapped: bool,
    /// The position below which all has reached it.
    pub(super) flushed: u64,
    /// What it held when the floor passed, oldest first.
    pinned: VecDeque<Hold>,
    /// Its progress when it was first found in the way, and when that was.
    stall: Option<(Progress, Instant)>,
    /// Its progress when it had been so for too long.
    overdue: Option<Progress>,
}

impl Seat {
    pub(super) fn new(cursor: Cursor, position: u64) -> Self {
        cursor.start_at(position);
        let (bells, membership, pinned, stall, overdue) = Default::default();
        Self {
            cursor,
            bells,
            membership,
            has_left: false,
            is_mapped: false,
            flushed: position,
            pinned,
            stall,
            overdue,
        }
    }

    /// Call it after a full barrier.
    #[inline]
    pub(super) fn ring(&self) {
        if let Some(bells) =
            self.bells.as_ref().filter(|it| it.data.is_armed() && it.data.ring() == Rung::Wake)
        {
            (bells.wake)();
        }
    }

    /// Keeps those that it holds of the `retired`, which are now below the floor, and frees what it has let go of.
    pub(super) fn pin<'a>(&mut self, retired: impl Iterator<Item = &'a Hold>, slots: u64) {
        let Range { start, end } = self.cursor.held();
        // A subscriber that claims more than it can harms only itself.
        let end = end.min(start.saturating_add(2 * slots));
        self.pinned.retain(|hold| hold.positions.end > start);
        if start < end {
            self.pinned.extend(
                retired
                    .filter(|hold| hold.positions.end > start && hold.positions.start < end)
                    .cloned(),
            );
        }
    }

    /// The position from which it is still to read, if it is owed anything.
    pub(super) fn needs_from(&self) -> Option<u64> {
        let start = self.cursor.held().start;
        (!self.has_left && self.cursor.stop().is_none_or(|stop| start < stop)).then_some(start)
    }

    fn progress(&self) -> Progress {
        let sent = self.membership.as_ref().map_or(0, |it| it.direction.progress());
        [self.cursor.held().start, self.flushed, sent]
    }

    /// Whether a flush that reaches `position` waits for it.
    pub(super) fn delays_flush(&self, position: u64) -> bool {
        !self.has_left
            && self.flushed < position
            && self.overdue.is_none_or(|it| it != self.progress())
    }

    /// When it will have been in the way for `limit` without moving, unless it is not or that is too far off.
    pub(super) fn deadline(&mut self, is_in_the_way: bool, limit: Duration) -> Option<Instant> {
        self.stall = is_in_the_way.then(|| {
            let progress = self.progress();
            self.stall.filter(|stall| stall.0 == progress).unwrap_or((progress, Instant::now()))
        });
        self.stall?.1.checked_add(limit)
    }

    /// No flush waits for it until it moves.
    pub(super) fn give_up_waiting(&mut self) {
        self.overdue = Some(self.progress());
    }
}
