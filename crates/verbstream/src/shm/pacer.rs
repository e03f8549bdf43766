//! Keeps the receiver off the heels of a writer that streams small records.
//!
//! Each look at the head of a ring takes two cache lines from the writer, whose next commit then
//! waits for them. A receiver that keeps up does that for every message, and cuts the rate to a
//! quarter. So while records come densely, looks are spaced out. Sparse traffic, and requests that
//! wait for replies, are not delayed but by a rare trial.

use std::time::{Duration, Instant};

/// The time between looks at a dense stream, and so the most that pacing adds to a latency.
const INTERVAL: Duration = Duration::from_nanos(2000);
/// Pacing goes on while an interval gathers this many records.
const DENSE: usize = 32;
/// A run of successful looks ends at this many empty ones in a row.
const MAX_GAP: u32 = 4;
/// The successful looks before a trial. Each failed trial doubles them.
const FIRST_TRIAL: u32 = 16;
const RAREST_TRIAL: u32 = 4096;

pub(super) struct Pacer {
    /// While pacing, when the next look is due.
    next_look: Option<Instant>,
    /// This look waited for its turn.
    paced: bool,
    records: usize,
    gap: u32,
    streak: u32,
    trial_at: u32,
}

impl Pacer {
    pub(super) fn new() -> Self {
        Self { next_look: None, paced: false, records: 0, gap: 0, streak: 0, trial_at: FIRST_TRIAL }
    }

    #[inline]
    pub(super) fn before_look(&mut self) {
        if let Some(due) = self.next_look.take() {
            while Instant::now() < due {
                std::hint::spin_loop();
            }
            self.paced = true;
        }
    }

    #[inline]
    pub(super) fn count(&mut self, records: usize) {
        self.records += records;
    }

    /// A look that stopped short of the head disturbed nobody, and counts with the next.
    #[inline]
    pub(super) fn after_look(&mut self, reached_head: bool) {
        if !reached_head {
            return;
        }
        let records = std::mem::take(&mut self.records);
        let pace = if std::mem::take(&mut self.paced) {
            self.streak = 0;
            self.trial_at =
                if records >= DENSE { FIRST_TRIAL } else { (self.trial_at * 2).min(RAREST_TRIAL) };
            records >= DENSE
        } else if records == 0 {
            self.gap = (self.gap + 1).min(MAX_GAP);
            self.streak *= u32::from(self.gap < MAX_GAP);
            false
        } else {
            (self.gap, self.streak) = (0, self.streak + 1);
            self.streak >= self.trial_at
        };
        if pace {
            self.next_look = Some(Instant::now() + INTERVAL);
        }
    }
}
