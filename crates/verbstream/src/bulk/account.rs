//! What one connection draws from a budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::arrivals::{Arrivals, Gate, Standing, Usage};
use super::budget::{Budget, Share};
use crate::driver::Lifecycle;

/// A connection that is the program's own has no budget, and its account refuses nothing.
#[derive(Debug)]
pub(crate) struct Account {
    pub(crate) lifecycle: Arc<Lifecycle>,
    gate: Arc<Gate>,
    /// With our key among its arrivals.
    budget: Option<(Arc<Budget>, usize)>,
    /// Relaxed: it is set under the lock of the arrivals, and elsewhere a late view only counts longer.
    has_left: AtomicBool,
}

impl Account {
    pub(crate) fn new(budget: Option<Arc<Budget>>, lifecycle: Arc<Lifecycle>) -> Arc<Self> {
        let gate = Gate::new(lifecycle.clone());
        let budget = budget.map(|budget| {
            let key = budget.with_arrivals(|arrivals| arrivals.add(gate.clone()));
            (budget, key)
        });
        Arc::new(Self { lifecycle, gate, has_left: budget.is_none().into(), budget })
    }

    #[inline]
    fn budget(&self) -> Option<&Budget> {
        self.budget.as_ref().filter(|_| self.is_limited()).map(|(budget, _)| &**budget)
    }

    #[inline]
    pub(crate) fn is_limited(&self) -> bool {
        !self.has_left.load(Relaxed)
    }

    fn with_arrivals<R: Default>(&self, change: impl FnOnce(&mut Arrivals, usize) -> R) -> R {
        let Some((budget, key)) = self.budget.as_ref().filter(|_| self.is_limited()) else {
            return R::default();
        };
        budget.with_arrivals(|it| if self.is_limited() { change(it, *key) } else { R::default() })
    }

    /// The program has taken the connection, which counts for nothing from now on.
    pub(crate) fn leave(&self) {
        self.with_arrivals(|arrivals, key| {
            self.has_left.store(true, Relaxed);
            arrivals.report(key, Usage::default());
        });
    }

    pub(crate) fn report(&self, usage: Usage) {
        self.with_arrivals(|arrivals, key| arrivals.report(key, usage));
    }

    /// Whether the transport must take in no more. A peer that `has_unread` on the heap may go on once
    /// that is read, and one that waits for a turn is woken.
    #[inline]
    pub(crate) fn must_wait(&self, has_unread: bool) -> bool {
        self.gate.is(Standing::Waiting) || (has_unread && self.is_spent())
    }

    /// Whether the budget has no room for more of this peer's messages.
    #[inline]
    pub(crate) fn is_spent(&self) -> bool {
        self.budget().is_some_and(Budget::is_spent) && !self.gate.is(Standing::Turn)
    }

    pub(crate) fn is_overdrawn(&self) -> bool {
        self.budget().is_some_and(Budget::is_overdrawn)
    }

    /// A paused peer gets no turn.
    pub(crate) fn set_paused(&self, is_paused: bool) {
        self.with_arrivals(|arrivals, key| {
            arrivals.set_paused(key, is_paused);
            arrivals.serve(None);
        });
    }

    /// Its unfinished messages will stay so.
    pub(crate) fn abandon(&self) {
        self.with_arrivals(|arrivals, key| {
            arrivals.abandon(key);
            arrivals.serve(Some(key));
        });
    }

    pub(crate) fn has_turn(&self) -> bool {
        self.gate.is(Standing::Turn)
    }

    /// Whether it holds memory for a message that has all but stopped for `limit`, although it `had_room`.
    pub(crate) fn has_stalled(&self, had_room: bool, limit: Duration) -> bool {
        self.with_arrivals(|arrivals, key| arrivals.has_stalled(key, had_room, limit))
    }

    /// Counts a message of `bytes` that waits to leave.
    pub(crate) fn charge_backlog(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge =
            Charge { account: self.clone(), share: |budget| &budget.backlogs, bytes: 0 };
        charge.set(bytes);
        charge
    }

    /// An empty charge for a pool or a window.
    pub(crate) fn charge_pool(self: &Arc<Self>) -> Charge {
        Charge { account: self.clone(), share: |budget| &budget.pools, bytes: 0 }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        if let Some((budget, key)) = &self.budget {
            budget.with_arrivals(|arrivals| arrivals.remove(*key));
        }
    }
}

/// Bytes of a budget, which return when it is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    account: Arc<Account>,
    share: fn(&Budget) -> &Share,
    bytes: usize,
}

impl Charge {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn account(&self) -> &Account {
        &self.account
    }

    /// Makes it `bytes`, whatever the limit.
    pub(crate) fn set(&mut self, bytes: usize) {
        let bytes = if self.account.is_limited() { bytes } else { 0 };
        if let Some((budget, _)) = &self.account.budget {
            let more = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
            (self.share)(budget).used.fetch_add(more, Relaxed);
        }
    }

    /// Makes it at least `bytes`, unless that would pass the limit.
    pub(crate) fn try_raise(&mut self, bytes: usize) -> bool {
        self.try_raise_within(bytes, 1)
    }

    /// The same, unless that would pass the limit divided by `divisor`.
    pub(crate) fn try_raise_within(&mut self, bytes: usize, divisor: usize) -> bool {
        let Some(budget) = self.account.budget().filter(|_| bytes > self.bytes) else {
            return true;
        };
        let Share { used, limit } = (self.share)(budget);
        let raised = |used| Some(used + bytes - self.bytes).filter(|&used| used <= limit / divisor);
        let is_raised = used.fetch_update(Relaxed, Relaxed, raised).is_ok();
        if is_raised {
            self.bytes = bytes;
        }
        is_raised
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
