//! Finds out what has arrived on iWARP, where a send completes as soon as TCP has it.
//!
//! The answer to a read shows that the peer has all that was sent before. A plain peer exposes
//! nothing, so the read is empty, and Soft-iWARP ends the connection if such a read arrives while it
//! is sending. So the driver allows a probe only when one is needed, and the peer is quiet.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use verbstream_cq::Watcher;

use super::shared::PlainShared;
use crate::recv::AnySource;
use crate::{Error, ErrorKind};

/// A peer counts as quiet this long after its last message was seen. A guess: a default receive
/// takes as long at 3 Mbit/s.
const QUIET: Duration = Duration::from_millis(50);
/// How often in each `link_timeout` the driver looks for messages that no flush has asked about.
/// Two of these periods may pass before their probe, which has the rest to be answered in.
const LOOKS: u32 = 8;

/// The sender's side. It counts messages from 0.
#[derive(Default)]
pub(super) struct ArrivalReads {
    left: u64,
    arrived: u64,
    /// How many messages are ahead of the probe that is posted.
    probed: Option<u64>,
    has_asked: bool,
}

impl ArrivalReads {
    pub(super) fn unconfirmed(&self) -> Range<u64> {
        self.arrived..self.left
    }

    pub(super) fn is_probing(&self) -> bool {
        self.probed.is_some()
    }

    pub(super) fn ask(&mut self, shared: &PlainShared) {
        if !std::mem::replace(&mut self.has_asked, true) {
            shared.probe.wanted.notify_one();
        }
    }

    /// Takes the completions of `left` more messages, and perhaps that of the probe.
    pub(super) fn complete(&mut self, left: usize, is_answered: bool, shared: &PlainShared) {
        self.left += left as u64;
        if let Some(probed) = self.probed.take_if(|_| is_answered) {
            (self.arrived, self.has_asked) = (probed, false);
            shared.probe.answered.notify_one();
        }
    }

    /// Tells the driver where things stand. Returns whether a probe must be posted now.
    pub(super) fn take_turn(
        &mut self,
        in_flight: usize,
        has_room: bool,
        shared: &PlainShared,
    ) -> bool {
        let posted = self.left + in_flight as u64;
        let is_due = shared.update(|state| {
            state.has_unconfirmed = posted > self.arrived;
            has_room && !state.flushed && std::mem::take(&mut state.may_probe)
        });
        self.probed = is_due.then_some(posted).or(self.probed);
        is_due
    }
}

/// The driver's side. It ends only if a probe goes unanswered.
pub(super) async fn run(
    shared: Arc<PlainShared>,
    queue: Watcher<AnySource>,
    link_timeout: Duration,
) -> Error {
    let (mut seen, mut heard_at) = (0, None);
    let mut is_quiet = || {
        queue.drain();
        let arrivals = shared.read(|state| state.arrivals);
        if std::mem::replace(&mut seen, arrivals) != arrivals {
            heard_at = Some(Instant::now());
        }
        heard_at.is_none_or(|at| at.elapsed() >= QUIET)
    };
    let period = link_timeout / LOOKS;
    loop {
        let is_wanted = timeout(period, shared.probe.wanted.notified()).await.is_ok();
        if !shared.read(|state| state.has_unconfirmed) || !is_wanted && !is_quiet() {
            continue;
        }
        while !is_quiet() {
            sleep(QUIET).await;
        }
        shared.update(|state| state.may_probe = true);
        shared.sender.notify();
        // In steps, so that after a stall of the runtime the sender can take the answer first.
        let mut looks = 2;
        while timeout(period, shared.probe.answered.notified()).await.is_err() {
            looks += 1;
            if looks == LOOKS {
                let text = format!(
                    "the peer did not confirm our messages within {link_timeout:?}; check the link, \
                     or raise `Config::link_timeout`"
                );
                return Error::fatal(ErrorKind::PeerLost, text);
            }
        }
    }
}
