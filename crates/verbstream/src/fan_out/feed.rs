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
use crate::{Config, Lag, Result, lock};

/// Where subscribers may skip, how long a flush waits for one that does not move. A guess, above most round trips.
const FLUSH_GRACE: Duration = Duration::from_millis(250);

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
    /// The feed was aborted, perhaps with a reason.
    pub(super) abort: Option<Option<String>>,

    is_blocked: bool,
}

impl Feed {
    pub(super) fn new(config: &Config, outbox: Arc<Outbox>) -> Result<Arc<Self>> {
        let layout = Layout::new(config)?;
        let (sequencers, flushes, abort, is_blocked) = Default::default();
        let state = State {
            store: Store::new(&layout, config.on_lag),
            sequencers,
            flushes,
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
        let mut has_moved = state.sequence(&self.loans);
        // Whoever can change the outcome is asked to say so, and then comes one more look.
        if state.is_blocked {
            let slow =
                state.store.seats.iter().filter(|(_, seat)| {
                    state.store.waits_for(seat) || self.config.on_lag == Lag::Skip
                });
            slow.flat_map(|(_, seat)| &seat.bells).for_each(|bells| bells.credit.arm());
        }
        self.bell.arm();
        has_moved |= state.sequence(&self.loans);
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
            if sequencers.iter().all(|it| it.reader.position() >= ticket[it.context]) {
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

    /// Stops waiting for the subscribers that have been in the way for too long. Gives those that must be evicted,
    /// and when to look again.
    pub(super) fn audit(&self) -> (Vec<Arc<Membership>>, Option<Instant>) {
        let limit = match self.config.on_lag {
            Lag::Skip => FLUSH_GRACE,
            Lag::Wait if self.closing.initialized() => self.config.close_timeout,
            Lag::Wait => return (Vec::new(), None),
            Lag::Evict(limit) if self.closing.initialized() => limit.min(self.config.close_timeout),
            Lag::Evict(limit) => limit,
        };
        let (State { store, flushes, is_blocked, .. }, now) = (&mut *self.lock(), Instant::now());
        let (mut evicted, mut next, flush) =
            (Vec::new(), None, flushes.front().and_then(|flush| flush.1));
        for key in Vec::from_iter(store.seats.iter().map(|(key, _)| key)) {
            let is_in_the_way = (*is_blocked && store.waits_for(&store.seats[key]))
                || flush.is_some_and(|it| store.seats[key].delays_flush(it));
            let seat = &mut store.seats[key];
            let Some(deadline) = seat.deadline(is_in_the_way, limit) else { continue };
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

impl State {
    /// Takes a record from each context in turn. Returns whether there was any.
    #[inline]
    fn sequence(&mut self, loans: &LoanStatuses) -> bool {
        let (mut has_moved, mut has_more) = (false, true);
        self.is_blocked = false;
        while std::mem::take(&mut has_more) && !self.is_blocked {
            for sequencer in &mut self.sequencers {
                let stepped = sequencer.step(&mut self.store, loans);
                (has_more, self.is_blocked) =
                    (has_more || stepped == Some(true), self.is_blocked || stepped.is_none());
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

    /// Changes the seat, and has the feed's task look at what follows from that.
    pub(super) fn change(&self, change: impl FnOnce(&mut Seat)) {
        change(&mut self.feed.lock().store.seats[self.key]);
        self.feed.attention.notify_one();
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        let _seat = self.feed.lock().store.seats.remove(self.key);
        self.feed.attention.notify_one();
    }
}

pub(super) fn cursor_on_heap() -> Cursor {
    Cursor(Arc::new([const { AtomicU64::new(0) }; Cursor::WORDS]))
}
