//! The writers that wait for room in one context, served in turn.
//!
//! A waiter holds back credit, not blocks: those behind it may claim only what is free beyond its
//! need. So small sends cannot starve a large one, and a future that is left unpolled holds up
//! nothing but its own share.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// One claim.
    Record,
    /// The pieces of a large message. One such waiter goes at a time, which bounds what the
    /// receiver must put together.
    Large,
    /// The same for a call that has returned already, so that nothing sent later may pass.
    Deferred,
}

#[derive(Debug)]
struct Waiter {
    id: u64,
    kind: Kind,
    need: usize,
    waker: Option<Waker>,
}

#[derive(Debug, Default)]
struct Line {
    waiters: VecDeque<Waiter>,
    last_id: u64,
    /// The waiter whose large message is under way.
    large: Option<u64>,
}

impl Line {
    fn held_by(&self, waiter: &Waiter) -> usize {
        match waiter.kind {
            Kind::Record => waiter.need,
            Kind::Large if self.large == Some(waiter.id) => waiter.need,
            Kind::Large => 0,
            Kind::Deferred => usize::MAX,
        }
    }

    /// What the waiters ahead of `id`, or all of them, hold back.
    fn held_before(&self, id: Option<u64>) -> usize {
        let ahead = self.waiters.iter().take_while(|waiter| Some(waiter.id) != id);
        ahead.fold(0, |sum, waiter| self.held_by(waiter).saturating_add(sum))
    }

    fn remove(&mut self, id: u64) -> Option<Waiter> {
        self.waiters.remove(self.waiters.iter().position(|waiter| waiter.id == id)?)
    }
}

#[derive(Debug, Default)]
pub(super) struct Turns {
    line: Mutex<Line>,
    /// What all waiters hold back. Relaxed: a task's own sends see its own changes, and between
    /// tasks it is only a matter of fairness.
    held: AtomicUsize,
}

impl Turns {
    /// The blocks that a writer who is not in line must leave free.
    #[inline]
    pub(super) fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// Joins the line. A `Deferred` waiter is refused while a large message is under way.
    pub(super) fn join(self: &Arc<Self>, kind: Kind, need: usize) -> Option<Turn> {
        let mut line = lock(&self.line);
        if kind == Kind::Deferred && line.large.is_some() {
            return None;
        }
        line.last_id += 1;
        let id = line.last_id;
        let waiter = Waiter { id, kind, need, waker: None };
        if kind != Kind::Record {
            line.large.get_or_insert(id);
        }
        self.held.store(self.held().saturating_add(line.held_by(&waiter)), Relaxed);
        line.waiters.push_back(waiter);
        Some(Turn { turns: self.clone(), id, claimed: false })
    }

    /// The next in line may have counted a served waiter twice: as held back, and as claimed.
    fn wake_first(&self) {
        let mut line = lock(&self.line);
        let first = line.waiters.iter().position(|waiter| line.held_by(waiter) > 0);
        let waker = first.and_then(|first| line.waiters[first].waker.take());
        drop(line);
        waker.into_iter().for_each(Waker::wake);
    }

    /// Each tries again, and asks for the next credit itself if it must.
    pub(super) fn wake_all(&self) {
        // In chunks, to wake outside the lock without allocating.
        const CHUNK: usize = 16;
        let chunks = lock(&self.line).waiters.len().div_ceil(CHUNK);
        let mut woken_up_to = 0;
        for _ in 0..chunks {
            let mut wakers: [Option<Waker>; CHUNK] = Default::default();
            let mut line = lock(&self.line);
            let asleep = line.waiters.iter_mut().filter(|waiter| waiter.waker.is_some());
            let mut newest = woken_up_to;
            for (slot, waiter) in
                wakers.iter_mut().zip(asleep.filter(|waiter| waiter.id > woken_up_to))
            {
                *slot = waiter.waker.take();
                newest = newest.max(waiter.id);
            }
            woken_up_to = newest;
            drop(line);
            wakers.into_iter().flatten().for_each(Waker::wake);
        }
    }
}

/// A place in line, which is given up on drop.
#[derive(Debug)]
pub(super) struct Turn {
    turns: Arc<Turns>,
    id: u64,
    claimed: bool,
}

impl Turn {
    /// The blocks that this waiter must leave free. `waker` is woken when that, or the credit,
    /// changes.
    pub(super) fn keep(&self, waker: Option<&Waker>) -> usize {
        let mut line = lock(&self.turns.line);
        let is_large = line.large == Some(self.id);
        let Some(waiter) = line.waiters.iter_mut().find(|waiter| waiter.id == self.id) else {
            return 0;
        };
        if let Some(waker) = waker {
            waiter.waker = Some(waker.clone());
        }
        if waiter.kind != Kind::Record && !is_large {
            return usize::MAX;
        }
        line.held_before(Some(self.id))
    }

    /// Leaves having claimed what was held back, which frees nothing for the others.
    pub(super) fn leave_served(mut self) {
        self.claimed = true;
    }

    /// Lets the others go before the next piece of a large message.
    pub(super) fn go_to_back(&mut self) {
        let mut line = lock(&self.turns.line);
        if let Some(waiter) = line.remove(self.id) {
            line.last_id += 1;
            self.id = line.last_id;
            line.large = Some(self.id);
            line.waiters.push_back(Waiter { id: self.id, ..waiter });
        }
        drop(line);
        self.turns.wake_first();
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut line = lock(&self.turns.line);
        let waiter = line.remove(self.id);
        let held = if line.large == Some(self.id) {
            line.large = line
                .waiters
                .iter()
                .find(|waiter| waiter.kind != Kind::Record)
                .map(|waiter| waiter.id);
            line.held_before(None)
        } else {
            match self.turns.held() {
                usize::MAX => usize::MAX,
                held => held - waiter.as_ref().map_or(0, |waiter| line.held_by(waiter)),
            }
        };
        self.turns.held.store(held, Relaxed);
        drop(line);
        if self.claimed { self.turns.wake_first() } else { self.turns.wake_all() }
    }
}
