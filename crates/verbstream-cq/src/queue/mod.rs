//! The state that every handle of one stream shares: the source and the buffer, under one lock.

mod exchange;
mod take;
mod wait;

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use crate::cursor::Hits;
use crate::error::Cause;
use crate::waiters::Waiters;
use crate::{CompletionSource, Drained, Error, Options, Prefetch, Stats, Wait, lock};

pub(crate) use wait::{Caller, Demand};

/// Drains in a row before a caller gives way. A guess: only a source that reports `More` without
/// adding what is wanted gets this far.
const MAX_PASSES: usize = 16;

pub(crate) struct Queue<S: CompletionSource> {
    state: Mutex<State<S>>,
    waiters: Arc<Waiters>,
    /// Wakes all of `waiters`; the only waker that the source ever sees.
    waker: Waker,
    pub(crate) wait: Wait,
    pub(crate) capacity: usize,
    lookahead: usize,
    interrupt: Arc<AtomicBool>,
    pub(crate) hits: Hits,
    /// The messages ever added to the buffer, for the backlog of a hit. Relaxed: it is only a count.
    added: AtomicU64,
}

struct State<S: CompletionSource> {
    source: S,
    buffer: Prefetch<S::Item>,
    /// The messages of `hits` that `buffer` no longer counts.
    known_hits: u64,
    armed: bool,
    /// How the source stopped. The first outcome stands.
    outcome: Option<Result<(), Error>>,
    consumers_gone: bool,
    /// The buffer changed in a way that sleeping readers must see.
    changed: bool,
}

impl<S: CompletionSource> Queue<S> {
    pub(crate) fn new(source: S, options: Options) -> Self {
        let waiters = Arc::new(Waiters::new());
        let (capacity, lookahead) = (source.capacity(), source.lookahead());
        let interrupt = source.interrupt().unwrap_or_default();
        let buffer = Prefetch::new(capacity.min(Options::MAX_PREFETCH), options.prefetch, S::count);
        let state = State {
            source,
            buffer,
            known_hits: 0,
            armed: false,
            outcome: None,
            consumers_gone: false,
            changed: false,
        };
        Self {
            state: Mutex::new(state),
            waker: Waker::from(waiters.clone()),
            waiters,
            wait: options.wait,
            capacity,
            lookahead,
            interrupt,
            hits: Hits::default(),
            added: AtomicU64::new(0),
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Locked<'_, S> {
        let mut state = lock(&self.state);
        let hits = self.hits.messages();
        if hits != state.known_hits {
            let more = hits - std::mem::replace(&mut state.known_hits, hits);
            state.buffer.remove(more as usize);
        }
        Locked { state, queue: self, wake: WakeReaders(None) }
    }

    /// Relaxed: it only leads to a drain, which orders the rest.
    #[inline(always)]
    pub(crate) fn is_interrupted(&self) -> bool {
        self.interrupt.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn added(&self) -> u64 {
        self.added.load(Relaxed)
    }

    pub(crate) fn stats(&self) -> Stats {
        self.hits.add_to(self.lock().state.buffer.stats)
    }

    /// Drains the source, and counts what is waiting.
    pub(crate) fn waiting(&self) -> Result<usize, Error> {
        let mut locked = self.lock();
        locked.fill(Options::MAX_PREFETCH);
        match (locked.len(), &locked.state.outcome) {
            (0, Some(Err(error))) => Err(error.clone()),
            (waiting, _) => Ok(waiting),
        }
    }
}

/// The queue, locked. Dropping it wakes the readers for whom something changed.
pub(crate) struct Locked<'a, S: CompletionSource> {
    state: MutexGuard<'a, State<S>>,
    queue: &'a Queue<S>,
    /// After `state`, so that it wakes once the lock is free.
    wake: WakeReaders<'a>,
}

struct WakeReaders<'a>(Option<&'a Waiters>);

impl Drop for WakeReaders<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(waiters) = self.0 {
            waiters.wake_readers();
        }
    }
}

impl<S: CompletionSource> Drop for Locked<'_, S> {
    #[inline(always)]
    fn drop(&mut self) {
        self.state.buffer.stamp();
        if std::mem::take(&mut self.state.changed) && self.queue.waiters.has_readers() {
            self.wake.0 = Some(&self.queue.waiters);
        }
    }
}

impl<S: CompletionSource> Locked<'_, S> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.state.buffer.visible()
    }

    pub(crate) fn oldest_arrival(&mut self) -> Option<tokio::time::Instant> {
        self.state.buffer.oldest_arrival()
    }

    /// Drains until `wanted` are waiting. Returns whether the source was seen empty.
    #[inline]
    fn fill(&mut self, wanted: usize) -> bool {
        for pass in 0..MAX_PASSES {
            let is_enough = self.len() >= wanted && (pass > 0 || !self.queue.is_interrupted());
            if is_enough || self.state.outcome.is_some() {
                return false;
            }
            if self.drain(wanted) != Drained::More {
                return true;
            }
        }
        false
    }

    /// Drains once. A failure counts as the end.
    #[inline]
    pub(crate) fn drain(&mut self, wanted: usize) -> Drained {
        let state = &mut *self.state;
        let before = state.buffer.added();
        state.buffer.set_wanted(wanted);
        state.buffer.stats.polls += 1;
        let drained = state.source.drain(&mut state.buffer);
        self.note_arrivals(before);
        if self.state.consumers_gone {
            self.clear();
        }
        match drained {
            Ok(Drained::Ended) => self.finish(Ok(())),
            Ok(drained) => return drained,
            Err(error) => drop(self.fail(error)),
        }
        Drained::Ended
    }

    #[inline]
    fn note_arrivals(&mut self, added_before: u64) {
        if self.state.buffer.added() != added_before {
            self.state.changed = true;
            self.queue.added.store(self.state.buffer.added(), Relaxed);
        }
    }

    /// Has a source that merges branches put the next `n` messages in the buffer.
    #[inline]
    fn select(&mut self, n: usize) {
        let state = &mut *self.state;
        if state.buffer.held > 0 && state.buffer.selected() < n {
            let before = state.buffer.added();
            state.source.select(&mut state.buffer, n);
            self.note_arrivals(before);
        }
    }

    #[cold]
    fn fail(&mut self, error: io::Error) -> Error {
        let error = Error(Cause::Source(Arc::new(error)));
        self.finish(Err(error.clone()));
        error
    }

    #[cold]
    fn finish(&mut self, outcome: Result<(), Error>) {
        if self.state.outcome.is_none() {
            self.state.outcome = Some(outcome);
            self.state.changed = true;
        }
    }

    #[inline]
    pub(crate) fn source(&mut self) -> &mut S {
        &mut self.state.source
    }

    /// Called when the last consumer goes, which may have taken messages that it left `unread`.
    pub(crate) fn close(&mut self, unread: usize) {
        if self.state.consumers_gone {
            return;
        }
        self.fill(1);
        let unread = unread + self.clear().messages as usize;
        self.state.consumers_gone = true;
        self.state.source.close(unread);
        // What came to a branch meanwhile went with it.
        let buffer = &mut self.state.buffer;
        buffer.unhold(buffer.held);
        self.finish(Err(Error(Cause::Closed)));
    }
}
