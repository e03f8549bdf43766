//! Keeps the receiver off the heels of a writer that streams small messages flat out.
//!
//! Each look at the head of a ring takes cache lines from the writer, whose next commits then wait
//! for them. A receiver that keeps up does that for every message, and cuts the rate several times
//! over. So when looks keep succeeding, it tries spacing them out, and goes on only while that
//! raises the rate. Traffic at a set pace, or that waits for replies, meets only a rare trial.

use std::time::{Duration, Instant};

use crate::Wait;

/// The time between paced looks, and so the most that pacing adds to a latency. A look costs the
/// writer from 1 to 3 µs.
const INTERVAL: Duration = Duration::from_micros(10);
/// How much faster a paced interval must be than the unpaced looks before it.
const GAIN: f32 = 1.25;
/// Paced intervals, before the unpaced rate is measured again.
const MAX_INTERVALS: u32 = 256;
/// A streak of successful looks ends at this many empty ones in a row. Most round trips do that.
const MAX_GAP: u32 = 3;
/// The looks over which the unpaced rate is measured.
const SAMPLE: u32 = 16;
/// The streak before a sample. Each failed trial doubles it.
const FIRST_TRIAL: u32 = 8;
const RAREST_TRIAL: u32 = 8192;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Off,
    Watching,
    Sampling { since: Instant },
    Pacing { since: Instant, to_beat: f32, intervals: u32 },
}

pub(super) struct PollPacer {
    phase: Phase,
    messages: usize,
    gap: u32,
    streak: u32,
    trial_at: u32,
    /// The last look reached the head, so the next must wait if we are pacing.
    at_head: bool,
}

impl PollPacer {
    /// `Wait::Busy` asks for the least latency, so it never paces.
    pub(super) fn new(wait: Wait) -> Self {
        let phase = if wait == Wait::Busy { Phase::Off } else { Phase::Watching };
        Self { phase, messages: 0, gap: 0, streak: 0, trial_at: FIRST_TRIAL, at_head: false }
    }

    #[inline]
    pub(super) fn before_look(&self) {
        if let (Phase::Pacing { since, .. }, true) = (self.phase, self.at_head) {
            while since.elapsed() < INTERVAL {
                std::hint::spin_loop();
            }
        }
    }

    /// A look that stopped short of the head disturbed nobody, and counts with the next.
    #[inline(always)]
    pub(super) fn after_look(
        &mut self,
        messages: usize,
        reached_head: bool,
        now: impl Fn() -> Instant,
    ) {
        if let Phase::Off = self.phase {
            return;
        }
        (self.messages, self.at_head) = (self.messages.wrapping_add(messages), reached_head);
        if !reached_head {
            return;
        }
        self.gap = if messages == 0 { (self.gap + 1).min(MAX_GAP) } else { 0 };
        self.streak = if self.gap < MAX_GAP { self.streak + u32::from(messages > 0) } else { 0 };
        if self.streak >= self.trial_at || self.is_on_trial() {
            self.advance(now);
        }
    }

    /// [`after_look`](Self::after_look) for one message at the head, outside a trial.
    #[inline(always)]
    pub(super) fn after_lone_look(&mut self, now: impl Fn() -> Instant) {
        (self.gap, self.streak) = (0, self.streak.wrapping_add(1));
        if self.streak == self.trial_at {
            self.advance(now);
        }
    }

    #[inline]
    pub(super) fn is_on_trial(&self) -> bool {
        matches!(self.phase, Phase::Sampling { .. } | Phase::Pacing { .. })
    }

    #[inline(never)]
    fn advance(&mut self, now: impl Fn() -> Instant) {
        self.phase = match self.phase {
            Phase::Watching if self.streak >= self.trial_at => {
                self.messages = 0;
                Phase::Sampling { since: now() }
            }
            Phase::Sampling { .. } if self.streak == 0 => Phase::Watching,
            Phase::Sampling { since } if self.streak >= self.trial_at + SAMPLE => {
                let now = now();
                if now - since > INTERVAL * SAMPLE / 2 {
                    // Looks this far apart need no pacing, as when the thread has other queues.
                    self.end_trial(false)
                } else {
                    Phase::Pacing {
                        since: now,
                        to_beat: self.take_rate(now - since) * GAIN,
                        intervals: 0,
                    }
                }
            }
            Phase::Pacing { since, to_beat, intervals } => {
                self.judge(now(), since, to_beat, intervals)
            }
            unchanged => unchanged,
        };
    }

    fn judge(&mut self, now: Instant, since: Instant, to_beat: f32, intervals: u32) -> Phase {
        if self.take_rate(now - since) > to_beat && intervals < MAX_INTERVALS {
            return Phase::Pacing { since: now, to_beat, intervals: intervals + 1 };
        }
        // One good interval may be chance, as when a burst falls into it.
        self.end_trial(intervals > 1)
    }

    fn end_trial(&mut self, has_gained: bool) -> Phase {
        self.trial_at =
            if has_gained { FIRST_TRIAL } else { (self.trial_at * 2).min(RAREST_TRIAL) };
        self.streak = 0;
        Phase::Watching
    }

    fn take_rate(&mut self, time: Duration) -> f32 {
        std::mem::take(&mut self.messages) as f32 / time.as_secs_f32()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The paced share of 100,000 looks at a simulated writer. An unpaced look takes 200 ns and
    /// finds `unpaced` messages, after `empty` looks that find none; a paced one finds `paced`.
    fn paced_share(wait: Wait, empty: usize, unpaced: usize, paced: usize) -> f64 {
        let (mut pacer, mut now, mut paced_looks) = (PollPacer::new(wait), Instant::now(), 0);
        for _ in 0..100_000 {
            if matches!(pacer.phase, Phase::Pacing { .. }) {
                (now, paced_looks) = (now + INTERVAL, paced_looks + 1);
                pacer.after_look(paced, true, || now);
            } else {
                now += Duration::from_nanos(200);
                (0..empty).for_each(|_| pacer.after_look(0, true, || now));
                pacer.after_look(unpaced, true, || now);
            }
        }
        f64::from(paced_looks) / 1e5
    }

    #[test]
    fn a_writer_that_gets_faster_is_paced_unless_the_wait_is_busy() {
        assert!(paced_share(Wait::Adaptive, 1, 1, 400) > 0.9);
        assert_eq!(paced_share(Wait::Busy, 1, 1, 400), 0.0);
    }

    #[test]
    fn a_writer_with_a_pace_of_its_own_meets_only_rare_trials() {
        assert!(paced_share(Wait::Adaptive, 0, 2, 100) < 0.001);
    }

    #[test]
    fn round_trips_are_never_paced() {
        assert_eq!(paced_share(Wait::Adaptive, 6, 1, 1), 0.0);
    }
}
