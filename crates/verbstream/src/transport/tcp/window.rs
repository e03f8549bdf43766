//! The receive window of a peer that shares a budget: small at first, and wider while it has a use for that.

use std::sync::Arc;

use verbstream_proto::{Link, SLOT_PAYLOAD};

use crate::bulk::{Account, Charge};

/// With fewer slots than this, each packet's credit would cost a message of its own.
pub(super) const LEAST_DEPTH: usize = 8;
/// Windows may take this part of what pools and windows share.
const SHARE_DIVISOR: usize = 2;

pub(super) struct Window {
    least: usize,
    pub(super) most: usize,
    /// For the slots beyond `least`.
    charge: Charge,
}

impl Window {
    pub(super) fn new(least: usize, most: usize, account: &Arc<Account>) -> Self {
        Self { least, most, charge: account.charge_pool() }
    }

    /// Widens it for a peer that has run out of credit, and takes back what the peer has given up.
    #[inline]
    pub(super) fn balance(&mut self, link: &mut Link) {
        let cost = |depth: usize| (depth - self.least) * SLOT_PAYLOAD;
        if link.take_spare() > 0 {
            self.charge.set(cost(link.depth()));
        }
        let more = link.take_demand().min(self.most - link.depth());
        if more > 0 && self.charge.try_raise_within(cost(link.depth() + more), SHARE_DIVISOR) {
            link.lend(more);
        }
    }

    pub(super) fn shrink(&self, link: &mut Link) {
        link.shrink_allotment(self.least - Link::POOLED_DEPTH);
    }
}
