//! The receive window, which is wider only while the peer has a use for that.
//!
//! A peer that shares a budget starts small, and gets up to `queue_depth` whenever it runs out of credit.
//! Any peer gets more if the receiver then has to wait for the path.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use verbstream_proto::{Link, SLOT_PAYLOAD};

use crate::bulk::{Account, Charge};
use crate::config::Config;

/// With fewer slots than this, each packet's credit would cost a message of its own.
pub(super) const LEAST_DEPTH: usize = 8;
/// 8 MiB, a little more than Linux lets a socket's own window grow to.
const LONG_PATH_DEPTH: usize = 512;
/// Far more than a round trip within a rack, or a peer's wake-up.
const LONG_WAIT: Duration = Duration::from_millis(1);
/// Windows may take this part of what pools and windows share.
const SHARE_DIVISOR: usize = 2;

pub(super) struct Window {
    least: usize,
    usual: usize,
    pub(super) most: usize,
    /// Since when the receiver has waited for a peer without credit, and the packets that had come by then.
    starved: Option<(Instant, u32)>,
    /// For the slots beyond `least`.
    charge: Charge,
}

impl Window {
    pub(super) fn new(least: usize, config: &Config, account: &Arc<Account>) -> Self {
        let (usual, most) = (config.queue_depth, config.chosen_depth.unwrap_or(LONG_PATH_DEPTH));
        Self { least, usual, most, starved: None, charge: account.charge_pool() }
    }

    /// Widens it for a peer that has run out of credit, and takes back what the peer has given up.
    #[inline]
    pub(super) fn balance(&mut self, link: &mut Link) {
        let cost = |depth: usize| (depth - self.least) * SLOT_PAYLOAD;
        if link.take_spare() > 0 {
            self.charge.set(cost(link.depth()));
        }
        let mut more = link.take_demand().min(self.usual.saturating_sub(link.depth()));
        let waited = self.starved.take_if(|(_, packets)| *packets != link.packets_received());
        if waited.is_some_and(|(since, _)| since.elapsed() >= LONG_WAIT) {
            more = (3 * link.depth()).min(self.most - link.depth());
        }
        if more > 0 && self.charge.try_raise_within(cost(link.depth() + more), SHARE_DIVISOR) {
            link.lend(more);
        }
        if link.is_starved() && self.starved.is_none() {
            self.starved = Some((Instant::now(), link.packets_received()));
        }
    }

    pub(super) fn shrink(&mut self, link: &mut Link) {
        self.starved = None;
        link.shrink_allotment(self.least - Link::POOLED_DEPTH);
    }
}
