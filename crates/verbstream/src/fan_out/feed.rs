//! The state that a feed's writers, its task and its subscribers' tasks share.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;
use verbstream_proto::Ending;
use verbstream_ring::Cursor;

use super::seats::Seat;
use super::sequencer::Sequencer;
use super::store::{Layout, Store};

use crate::bulk::LoanStatuses;
use crate::peers::Membership;
use crate::send::{FlushTicket, Outbox, SharedDoorbell};
use crate::{Config, Error, Lag, Result, lock};

/// The least that a flush waits for a subscriber that does not move. A guess, above most round trips.
const FLUSH_GRACE: Duration = Duration::from_millis(250);

/// Lets a subscriber read nothing from the present head of the log on.
type Stop = Box<dyn Fn(&Feed) + Send>;

pub(super) struct Feed {
    pub(super) config: Config,
    pub(super) layout: Layout,
    pub(super) outbox: Arc<Outbox>,
    pub(super) loans: LoanStatuses,
    /// Rung after each commit.
    pub(super) bell: SharedDoorbell,
    /// Wakes the feed's task.
    pub(super) attention: Notify,
    /// Set once no more messages are accepted.
    pub(super) closing: SetOnce<()>,
    /// Set once the log is complete.
    pub(super) ending: SetOnce<Ending>,
    /// Set once nothing more is written to the feed's memory, and nobody waits for a subscriber.
    pub(super) over: SetOnce<()>,
    /// The position that the latest flush must reach. Relaxed: a wake-up follows each rise.
    pub(super) flush_to: AtomicU64,
    /// Locked before a connection's own.
    state: Mutex<State>,
}

pub(super) struct State {
    pub(super) store: Store,
    pub(super) sequencers: Vec<Sequencer>,
    /// The unfinished flushes, oldest first, each with its position in the log once that is known.
    pub(super) flushes: VecDeque<(FlushTicket, Option<u64>)>,
    /// The disconnected subscribers that are owed records which are not in the log yet, oldest first.
    stops: VecDeque<(FlushTicket, Stop)>,
    /// The feed was aborted, perhaps with a reason.
    pub(super) abort: Option<Option<String>>,

    is_blocked: bool,
}

impl Feed {
    pub(super) fn new(config: &Config, max_peers: usize, outbox: Arc<Outbox>) -> Result<Arc<Self>> {
        let layout = Layout::new(config, max_peers)?;
        let (sequencers, flushes, stops, abort, is_blocked) = Default::default();
        let state = State {
            store: Store::new(&layout, config.on_lag),
            sequencers,
            flushes,
            stops,
            abort,
            is_blocked,
        };
        let (attention, closing, ending, over, flush_to) = Default::default();
        let (config, loans, bell) =
            (config.clone(), LoanStatuses::on_heap(), SharedDoorbell::on_heap());
        bell.arm();
        Ok(Arc::new(Self {
            config,
            layout,
            outbox,
            loans,
            bell,
            attention,
            closing,
            ending,
            over,
            flush_to,
            state: state.into(),
        }))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Moves all that it can to the log, and wakes whoever waits for that. Returns whether records are left.
    pub(super) fn pump(&self) -> bool {
        let mut guard = self.lock();
        let state = &mut *guard;
        if state.abort.is_some() || self.over.initialized() {
            return false;
        }
        state.store.is_urgent = self.closing.initialized() || !state.flushes.is_empty();
        let head = state.store.log.head();
        let mut has_moved = state.sequence(self);
        // Whoever must move first is asked to say so, until one more look finds the same.
        loop {
            let awaited = state.is_blocked.then(|| state.store.awaited());
            if let Some((_, slowest)) = awaited {
                // Where they may skip, any of them could free a block.
                let seats =
                    state.store.seats.iter().filter(|(key, _)| {
                        slowest == Some(*key) || self.config.on_lag == Lag::Skip
                    });
                seats.flat_map(|(_, seat)| &seat.bells).for_each(|bells| bells.credit.arm());
            }
            self.bell.arm();
            has_moved |= state.sequence(self);
            if !state.is_blocked || awaited == Some(state.store.awaited()) {
                break;
            }
        }
        if state.store.log.head() != head {
            // Either a subscriber that arms its bell then sees the head, or we see that bell.
            fence(SeqCst);
            state.store.seats.iter().for_each(|(_, seat)| seat.ring());
        }
        let has_flushed = !state.flushes.is_empty() && self.advance_flushes(state);
        if let Some(ending) = self.closing.initialized().then(|| self.outbox.ending()).flatten()
            && self.outbox.rings().all(|ring| ring.is_closed())
            && state.sequencers.iter().all(|it| it.reader.is_finished())
            && self.ending.set(ending).is_ok()
        {
            self.attention.notify_one();
        }
        let is_blocked = state.is_blocked;
        drop(guard);
        if has_moved {
            self.outbox.wake_writers();
        }
        if has_flushed {
            self.outbox.notify();
        }
        is_blocked
    }

    /// Returns whether one has finished.
    fn advance_flushes(&self, State { store, sequencers, flushes, .. }: &mut State) -> bool {
        for (ticket, position) in flushes.iter_mut().filter(|(_, position)| position.is_none()) {
            if have_passed(sequencers, ticket) {
                self.flush_to.store(*position.insert(store.log.head()), Relaxed);
                let behind = store.seats.iter().filter(|(_, seat)| seat.flushed < store.log.head());
                behind.flat_map(|(_, seat)| &seat.bells).for_each(|bells| (bells.wake)());
                self.attention.notify_one();
            }
        }
        let is_done =
            |position: u64| !store.seats.iter().any(|(_, seat)| seat.delays_flush(position));
        let done = flushes.iter().take_while(|(_, position)| position.is_some_and(is_done)).count();
        flushes.drain(..done).count() > 0
    }

    /// Has a subscriber get all that was sent so far, and no more.
    pub(super) fn disconnect(&self, stop: Stop) {
        let mut state = self.lock();
        let ticket = state.ticket();
        state.stops.push_back((ticket, stop));
        drop(state);
        self.pump();
        self.attention.notify_one();
    }

    /// Sees that nothing more is written to the feed's memory, since nobody knows any longer who reads it.
    pub(super) fn abandon(&self) {
        // Under the lock, so that no pump is under way.
        let _ = (self.lock(), self.over.set(()));
        self.outbox.fail(Error::runtime_gone());
    }

    /// How long `seat` may be in the way without moving.
    fn patience(&self, seat: &Seat, blocks_log: bool) -> Duration {
        let limit = match self.config.on_lag {
            Lag::Skip => return FLUSH_GRACE,
            Lag::Wait => Duration::MAX,
            Lag::Evict(limit) if blocks_log => limit,
            Lag::Evict(limit) => limit.max(FLUSH_GRACE),
        };
        let is_ending = self.closing.initialized()
            || seat.membership.as_ref().is_some_and(|it| it.is_unwanted());
        if is_ending { limit.min(self.config.close_timeout) } else { limit }
    }

    /// Stops waiting for the subscribers that have been in the way for too long. Gives those that must be evicted,
    /// and when to look again.
    pub(super) fn audit(&self) -> (Vec<Arc<Membership>>, Option<Instant>) {
        let (State { store, flushes, stops, is_blocked, .. }, now) =
            (&mut *self.lock(), Instant::now());
        if self.config.on_lag == Lag::Wait && stops.is_empty() && !self.closing.initialized() {
            return (Vec::new(), None);
        }
        let (mut evicted, mut next, flush) =
            (Vec::new(), None, flushes.front().and_then(|flush| flush.1));
        for key in Vec::from_iter(store.seats.iter().map(|(key, _)| key)) {
            let blocks_log = *is_blocked && store.waits_for(&store.seats[key]);
            let seat = &mut store.seats[key];
            let is_in_the_way = blocks_log || flush.is_some_and(|it| seat.delays_flush(it));
            let Some(deadline) = seat.deadline(is_in_the_way, self.patience(seat, blocks_log))
            else {
                continue;
            };
            if deadline <= now && self.config.on_lag == Lag::Skip {
                seat.give_up_waiting();
            } else if deadline <= now {
                seat.has_left = true;
                evicted.extend(seat.membership.clone());
            }
            next = Some(next.map_or(deadline, |next: Instant| next.min(deadline)));
        }
        (evicted, next)
    }
}

fn have_passed(sequencers: &[Sequencer], ticket: &FlushTicket) -> bool {
    sequencers.iter().all(|it| it.reader.position() >= ticket[it.context])
}

impl State {
    /// Covers all that was sent so far.
    pub(super) fn ticket(&self) -> FlushTicket {
        let mut ticket = FlushTicket::default();
        self.sequencers.iter().for_each(|it| ticket[it.context] = it.reader.committed_end());
        ticket
    }

    /// Takes a record from each context in turn. Returns whether there was any.
    #[inline]
    fn sequence(&mut self, feed: &Feed) -> bool {
        let (mut has_moved, mut has_more) = (false, true);
        self.is_blocked = false;
        while std::mem::take(&mut has_more) && !self.is_blocked {
            while let Some((ticket, stop)) = self.stops.front()
                && have_passed(&self.sequencers, ticket)
            {
                stop(feed);
                self.stops.pop_front();
            }
            let blocked = self.sequencers.iter_mut().position(|it| {
                it.step(&mut self.store, &feed.loans)
                    .inspect(|stepped| has_more |= stepped)
                    .is_none()
            });
            if let Some(blocked) = blocked {
                // It has the next room, or small records could starve a large one.
                self.sequencers.rotate_left(blocked);
                self.is_blocked = true;
            }
            has_moved |= has_more;
        }
        if has_moved {
            // Only now, so that writers on other threads cannot keep this call going.
            self.sequencers.iter_mut().for_each(|it| it.reader.release(it.reader.position()));
        }
        has_moved
    }
}

/// A seat, which is given up when this is dropped.
pub(super) struct Taken {
    pub(super) feed: Arc<Feed>,
    key: usize,
    /// The position at which its subscriber starts, and the number of the message there.
    pub(super) start: (u64, u64),
}

impl Taken {
    /// Starts at the head unless it is told where.
    pub(super) fn new(feed: &Arc<Feed>, cursor: Cursor, start: Option<(u64, u64)>) -> Self {
        let store = &mut feed.lock().store;
        let start = start.unwrap_or((store.log.head(), store.sequence));
        Self { feed: feed.clone(), key: store.seats.insert(Seat::new(cursor, start.0)), start }
    }

    pub(super) fn was_evicted(&self) -> bool {
        self.feed.lock().store.seats[self.key].has_left
    }

    /// Changes the seat, and has the feed's task look at what follows from that.
    pub(super) fn change(&self, change: impl FnOnce(&mut Seat)) {
        change(&mut self.feed.lock().store.seats[self.key]);
        self.feed.attention.notify_one();
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        // A runtime that shuts down drops its tasks in any order.
        if self.feed.lock().store.seats[self.key].is_mapped {
            self.feed.abandon();
        }
        let _seat = self.feed.lock().store.seats.remove(self.key);
        self.feed.attention.notify_one();
    }
}

pub(super) fn cursor_on_heap() -> Cursor {
    Cursor(Arc::new([const { AtomicU64::new(0) }; Cursor::WORDS]))
}
