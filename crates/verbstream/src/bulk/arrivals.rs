//! The heap that arriving messages take, from their first piece until they are read.
//!
//! A peer needs a turn to go on with a large message, and the turn sets the whole length aside. Turns
//! are given in order while they fit the limit. While nobody has one, one peer may overdraw, so that
//! the messages under way can never all be stuck. A peer that is slow loses its turn, and keeps only
//! what has come.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use slab::Slab;

use super::stall::Stall;
use crate::driver::Lifecycle;

/// A peer is slow if it would need more audits than this for its message. A guess.
const SLOW_AUDITS: usize = 64;
/// A message that grows by less than this a second has stalled. A guess, far below any link.
const LEAST_BYTES_PER_SECOND: f64 = 16.0 * 1024.0;

/// The heap that one peer's messages take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    /// Of those that are whole.
    pub(crate) unread: usize,
    /// Of those that are not: their whole lengths, what has come, and the most that has of one.
    pub(crate) announced: usize,
    pub(crate) arrived: usize,
    pub(crate) largest: usize,
    /// How many have ever begun.
    pub(crate) begun: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// It may send, and joins the line with its next piece.
    Free,
    Waiting,
    Turn,
}

/// A peer's standing, for its transport to read without a lock.
#[derive(Debug)]
pub(super) struct Gate {
    /// Relaxed: a wake-up follows each change that lets a peer go on.
    standing: AtomicU8,
    lifecycle: Arc<Lifecycle>,
}

impl Gate {
    pub(super) fn new(lifecycle: Arc<Lifecycle>) -> Arc<Self> {
        Arc::new(Self { standing: AtomicU8::new(Standing::Free as u8), lifecycle })
    }

    #[inline]
    pub(super) fn is(&self, standing: Standing) -> bool {
        self.standing.load(Relaxed) == standing as u8
    }

    fn set(&self, standing: Standing) {
        let was_waiting = self.standing.swap(standing as u8, Relaxed) == Standing::Waiting as u8;
        if was_waiting != (standing == Standing::Waiting) {
            self.lifecycle.wake();
            self.lifecycle.announce();
        }
    }
}

#[derive(Debug)]
struct Peer {
    gate: Arc<Gate>,
    usage: Usage,
    /// What is set aside for its unfinished messages. What came without a turn is at most a window.
    reserved: usize,
    /// While it waits. A paused peer keeps its place, but is not in the line.
    place: Option<u64>,
    is_paused: bool,
    /// What had arrived at the last audit in its turn.
    audited: Option<usize>,
    stall: Stall,
}

#[derive(Debug, Default)]
pub(super) struct Arrivals {
    limit: usize,
    peers: Slab<Peer>,
    /// All that is unread or reserved.
    used: usize,
    /// The keys of the peers that wait, by their places.
    line: BTreeMap<u64, usize>,
    last_place: u64,
    turns: BTreeSet<usize>,
}

impl Arrivals {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Gives the peer's key.
    pub(super) fn add(&mut self, gate: Arc<Gate>) -> usize {
        let (usage, reserved, place, is_paused, audited, stall) = Default::default();
        self.peers.insert(Peer { gate, usage, reserved, place, is_paused, audited, stall })
    }

    pub(super) fn remove(&mut self, key: usize) {
        self.report(key, Usage::default());
        self.peers.remove(key);
    }

    pub(super) fn report(&mut self, key: usize, usage: Usage) {
        let peer = &mut self.peers[key];
        let before = std::mem::replace(&mut peer.usage, usage);
        self.used = self.used + usage.unread - before.unread;
        if usage.largest < before.largest {
            peer.stall = Stall::default();
        }
        if usage.announced == 0 {
            self.abandon(key);
        } else if usage.begun == before.begun && self.turns.contains(&key) {
            self.reserve(key, usage.announced);
        } else {
            self.end_turn(key);
            if usage.begun != before.begun || usage.arrived > before.arrived {
                self.join_line(key);
            }
        }
        self.serve(Some(key));
    }

    /// The peer's unfinished messages will stay so.
    pub(super) fn abandon(&mut self, key: usize) {
        self.turns.remove(&key);
        self.reserve(key, 0);
        self.peers[key].place.take().and_then(|place| self.line.remove(&place));
    }

    pub(super) fn set_paused(&mut self, key: usize, is_paused: bool) {
        let peer = &mut self.peers[key];
        peer.is_paused = is_paused;
        match peer.place {
            Some(place) if is_paused => self.line.remove(&place),
            Some(place) => self.line.insert(place, key),
            None => None,
        };
    }

    /// Takes their turns from those who are slow, if others wait and the limit allows.
    pub(super) fn audit(&mut self) {
        for key in Vec::from_iter(self.turns.iter().copied()) {
            let Peer { usage, audited, reserved, .. } = &mut self.peers[key];
            let least = audited.replace(usage.arrived).map(|it| it + usage.announced / SLOW_AUDITS);
            let is_slow = least.is_some_and(|least| usage.arrived <= least);
            if is_slow
                && !self.line.is_empty()
                && self.used - *reserved + usage.arrived <= self.limit
            {
                self.end_turn(key);
                self.show(key);
            }
        }
    }

    /// Whether the peer's largest message has all but stopped for `limit`, although it `had_room`.
    pub(super) fn has_stalled(&mut self, key: usize, had_room: bool, limit: Duration) -> bool {
        let Peer { usage, place, reserved, stall, is_paused, .. } = &mut self.peers[key];
        let is_at_fault = had_room && *reserved > 0 && place.is_none() && !*is_paused;
        let least = (limit.as_secs_f64() * LEAST_BYTES_PER_SECOND) as u64;
        stall.has_lasted(is_at_fault.then_some(usage.largest as u64), least.max(1), limit)
    }

    pub(super) fn is_spent(&self) -> bool {
        self.used >= self.limit
    }

    pub(super) fn has_line(&self) -> bool {
        !self.line.is_empty()
    }

    pub(super) fn has_turns(&self) -> bool {
        !self.turns.is_empty()
    }

    /// Gives every turn that is due, and shows the standing of the peer that has `changed`.
    pub(super) fn serve(&mut self, changed: Option<usize>) {
        while let Some(key) = self.next_turn() {
            self.peers[key].place.take().and_then(|place| self.line.remove(&place));
            self.peers[key].audited = None;
            self.turns.insert(key);
            self.reserve(key, self.peers[key].usage.announced);
            self.show(key);
        }
        changed.into_iter().for_each(|key| self.show(key));
    }

    fn next_turn(&self) -> Option<usize> {
        let others = |key: usize| self.used - self.peers[key].reserved;
        let first = *self.line.values().next()?;
        if others(first) + self.peers[first].usage.announced <= self.limit {
            return Some(first);
        }
        // Once all is read, this holds at least for the peer that overdrew last.
        let may_overdraw = |&key: &usize| others(key) <= self.limit;
        self.turns.is_empty().then(|| self.line.values().copied().find(may_overdraw))?
    }

    fn end_turn(&mut self, key: usize) {
        self.turns.remove(&key);
        self.reserve(key, self.peers[key].reserved.min(self.peers[key].usage.arrived));
    }

    fn join_line(&mut self, key: usize) {
        let peer = &mut self.peers[key];
        if peer.place.is_none() {
            self.last_place += 1;
            (peer.place, peer.stall) = (Some(self.last_place), Stall::default());
            self.set_paused(key, self.peers[key].is_paused);
        }
    }

    fn reserve(&mut self, key: usize, bytes: usize) {
        self.used = self.used + bytes - std::mem::replace(&mut self.peers[key].reserved, bytes);
    }

    fn show(&self, key: usize) {
        self.peers[key].gate.set(match self.peers[key].place {
            Some(_) => Standing::Waiting,
            None if self.turns.contains(&key) => Standing::Turn,
            None => Standing::Free,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::Standing::{Free, Turn, Waiting};
    use super::*;

    fn three(limit: usize) -> Arrivals {
        let mut arrivals = Arrivals::new(limit);
        (0..3).for_each(|_| _ = arrivals.add(Gate::new(Lifecycle::new())));
        arrivals
    }

    fn standings(arrivals: &Arrivals) -> [Standing; 3] {
        let of = |key: usize| {
            [Free, Waiting, Turn].into_iter().find(|&it| arrivals.peers[key].gate.is(it))
        };
        [0, 1, 2].map(|key| of(key).unwrap())
    }

    fn sends(
        arrivals: &mut Arrivals,
        key: usize,
        arrived: usize,
        announced: usize,
    ) -> [Standing; 3] {
        arrivals.report(key, Usage { unread: 0, announced, arrived, largest: arrived, begun: 1 });
        standings(arrivals)
    }

    fn holds(arrivals: &mut Arrivals, key: usize, unread: usize) -> [Standing; 3] {
        arrivals.report(key, Usage { unread, ..Usage::default() });
        standings(arrivals)
    }

    fn audited_twice(arrivals: &mut Arrivals) -> [Standing; 3] {
        (0..2).for_each(|_| arrivals.audit());
        arrivals.serve(None);
        standings(arrivals)
    }

    #[test]
    fn one_message_at_a_time_overdraws_once_the_last_is_read() {
        let arrivals = &mut three(10);
        (0..2).for_each(|key| _ = sends(arrivals, key, 1, 12));
        assert_eq!(sends(arrivals, 2, 1, 12), [Turn, Waiting, Waiting]);
        assert_eq!(holds(arrivals, 0, 12), [Free, Waiting, Waiting]);
        assert_eq!(holds(arrivals, 0, 0), [Free, Turn, Waiting]);
    }

    #[test]
    fn a_slow_peer_keeps_only_what_has_come_and_then_waits_its_turn() {
        let arrivals = &mut three(10);
        sends(arrivals, 0, 2, 10);
        assert_eq!(audited_twice(arrivals), [Turn, Free, Free], "nobody waits");
        sends(arrivals, 1, 1, 4);
        assert_eq!(sends(arrivals, 2, 1, 4), [Turn, Waiting, Waiting]);
        assert_eq!(audited_twice(arrivals), [Free, Turn, Turn]);
        assert_eq!(sends(arrivals, 0, 3, 10), [Waiting, Turn, Turn]);
    }

    #[test]
    fn a_slow_peer_keeps_its_turn_if_nobody_else_could_finish() {
        let arrivals = &mut three(10);
        sends(arrivals, 0, 11, 20);
        sends(arrivals, 1, 1, 4);
        assert_eq!(audited_twice(arrivals), [Turn, Waiting, Free]);
        let has_stalled = |(key, had_room)| arrivals.has_stalled(key, had_room, Duration::ZERO);
        assert_eq!([(0, false), (1, true), (0, true)].map(has_stalled), [false, false, true]);
    }

    #[test]
    fn a_paused_peer_gets_no_turn_and_holds_up_nobody() {
        let arrivals = &mut three(10);
        arrivals.set_paused(0, true);
        sends(arrivals, 0, 1, 4);
        assert_eq!(sends(arrivals, 1, 1, 4), [Waiting, Turn, Free]);
        arrivals.set_paused(0, false);
        arrivals.serve(None);
        assert_eq!(standings(arrivals), [Turn, Turn, Free]);
    }
}
