//! The memory that all the peers of one listener share.
//!
//! It has three parts, so that peers who fill one cannot stop those who need another. The formula is
//! in `docs/guide/fan-in.md`.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::arrivals::Arrivals;
use crate::config::Config;
use crate::driver::lock;

/// A part that nobody waits for. Relaxed: it is only a count.
#[derive(Debug)]
pub(super) struct Share {
    pub(super) used: AtomicUsize,
    pub(super) limit: usize,
}

#[derive(Debug)]
pub(crate) struct Budget {
    /// Its lock is the last one taken, but for those that waking a task takes.
    arrivals: Mutex<Arrivals>,
    /// Whether they have reached their limit. Relaxed: it is a hint, and the next release corrects it.
    is_spent: AtomicBool,
    /// Messages that were accepted and wait to leave. They are never refused, so this can be overdrawn.
    pub(super) backlogs: Share,
    /// Pools, and wider windows. They only add speed, so whoever is refused does without.
    pub(super) pools: Share,
}

impl Budget {
    pub(crate) fn new(config: &Config) -> Arc<Self> {
        let share = |limit| Share { used: AtomicUsize::new(0), limit };
        Arc::new(Self {
            arrivals: Mutex::new(Arrivals::new(config.spill_limit)),
            is_spent: AtomicBool::new(false),
            backlogs: share(config.spill_limit),
            pools: share(config.pools_limit()),
        })
    }

    pub(super) fn with_arrivals<R>(&self, change: impl FnOnce(&mut Arrivals) -> R) -> R {
        let mut arrivals = lock(&self.arrivals);
        let result = change(&mut arrivals);
        self.is_spent.store(arrivals.is_spent(), Relaxed);
        result
    }

    #[inline]
    pub(super) fn is_spent(&self) -> bool {
        self.is_spent.load(Relaxed)
    }

    /// Whether backlogs are past their limit.
    #[inline]
    pub(crate) fn is_overdrawn(&self) -> bool {
        self.backlogs.used.load(Relaxed) > self.backlogs.limit
    }

    /// Whether peers wait to go on with large messages. [`audit`](Self::audit) is due while they do.
    pub(crate) fn has_line(&self) -> bool {
        lock(&self.arrivals).has_line()
    }

    /// Whether they can go on only after some messages are read.
    pub(crate) fn awaits_reading(&self) -> bool {
        let arrivals = lock(&self.arrivals);
        arrivals.has_line() && !arrivals.has_turns()
    }

    /// Passes the turns of slow peers on. Returns whether others still wait for an overdraft, so that
    /// peers which have stalled must go.
    pub(crate) fn audit(&self) -> bool {
        self.with_arrivals(|arrivals| {
            arrivals.audit();
            arrivals.serve(None);
            arrivals.has_line() && arrivals.has_turns() && arrivals.is_spent()
        })
    }
}
