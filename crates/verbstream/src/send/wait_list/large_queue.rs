//! The large sends of one context, which go one at a time so that the receiver assembles only one.

use std::collections::{BTreeMap, VecDeque};
use std::task::Waker;

use tokio::time::Instant;

/// The send whose turn it is.
#[derive(Debug)]
pub(super) struct Holder {
    pub(super) ticket: u64,
    /// When it was last polled, or last had reason to sleep.
    pub(super) since: Instant,
    /// The ticket with which it waits for room.
    pub(super) piece: Option<u64>,
}

#[derive(Debug, Default)]
pub(super) struct LargeQueue {
    pub(super) holder: Option<Holder>,
    waiting: BTreeMap<u64, Waker>,
}

impl LargeQueue {
    pub(super) fn has_waiters(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn first_waiting(&self) -> Option<u64> {
        self.waiting.keys().next().copied()
    }

    /// If it is the turn of `ticket`, notes that it is being polled, and returns `true`.
    pub(super) fn renew(&mut self, ticket: u64, piece: Option<u64>) -> bool {
        let holder = self.holder.as_mut().filter(|holder| holder.ticket == ticket);
        holder.map(|holder| (holder.since, holder.piece) = (Instant::now(), piece)).is_some()
    }

    pub(super) fn give_to(&mut self, ticket: u64) {
        self.waiting.remove(&ticket);
        self.holder = Some(Holder { ticket, since: Instant::now(), piece: None });
    }

    pub(super) fn wait(&mut self, ticket: u64, waker: &Waker) {
        self.waiting.insert(ticket, waker.clone());
    }

    /// Forgets `ticket`, and passes its turn on if it had it.
    pub(super) fn remove(&mut self, ticket: u64, due: &mut VecDeque<Waker>) {
        self.waiting.remove(&ticket);
        if self.holder.take_if(|holder| holder.ticket == ticket).is_some()
            && let Some((next, waker)) = self.waiting.pop_first()
        {
            self.give_to(next);
            due.push_back(waker);
        }
    }

    /// Wakes and forgets every waiter. Those that are polled again get their old places back.
    pub(super) fn clear(&mut self, due: &mut VecDeque<Waker>) {
        due.extend(std::mem::take(&mut self.waiting).into_values());
    }
}
