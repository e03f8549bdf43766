//! A window that grows and shrinks, with receives borrowed from a pool that many links share.

use super::{CONTROL_SLOTS, Link, Role};
use crate::{Control, Violation};

/// What a pooled link never gives up: a window of one, and as many for a flush.
const OWN_DEPTH: usize = 1;
const OWN_RESERVE: usize = 1;

#[derive(Debug, Default)]
pub(super) struct Allotment {
    /// The peer has spent its last credit.
    pub(super) ran_dry: bool,
    /// Its latest packet said so.
    pub(super) is_peer_stalled: bool,
    /// The depth to shrink to.
    target: Option<usize>,
    recall_due: bool,
    /// Credit that we have given up, and not yet told the peer of.
    returned: u16,
}

impl Allotment {
    #[inline]
    pub(super) fn is_shrinking(&self) -> bool {
        self.target.is_some()
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.recall_due || self.returned > 0
    }

    pub(super) fn take_news(&mut self) -> (bool, u16) {
        (std::mem::take(&mut self.recall_due), std::mem::take(&mut self.returned))
    }
}

impl Link {
    /// The receives that a [pooled](Self::pooled) link has with no allotment.
    pub const POOLED_SLOTS: usize = OWN_DEPTH + OWN_RESERVE + CONTROL_SLOTS as usize;
    /// The window that its hello states.
    pub const POOLED_DEPTH: usize = OWN_DEPTH;

    /// An accepting end whose receives are in a shared pool.
    pub fn pooled(peer_depth: usize) -> Self {
        let link = Self::new(Role::Passive, OWN_DEPTH, peer_depth);
        Self { reserve: OWN_RESERVE, posted_data: OWN_RESERVE, ..link }
    }

    /// How many receives to borrow: enough to double the window, if the peer has run out of credit
    /// since the last call.
    pub fn take_demand(&mut self) -> usize {
        let due = std::mem::take(&mut self.allotment.ran_dry)
            && !self.allotment.is_shrinking()
            && !self.withhold;
        if due { self.depth } else { 0 }
    }

    /// Whether all that has come was read, and the peer could send no more then.
    #[inline]
    pub fn is_starved(&self) -> bool {
        self.allotment.is_peer_stalled && self.in_use() == 0
    }

    /// The window, in slots.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Widens the window by `slots` that are posted.
    pub fn lend(&mut self, slots: usize) {
        self.depth += slots;
        self.posted_data += slots;
    }

    /// Starts to cut the allotment down to `slots`, and asks the peer for the credit that it holds.
    pub fn shrink_allotment(&mut self, slots: usize) {
        let target = OWN_DEPTH + slots;
        if target < self.allotment.target.unwrap_or(self.depth) {
            self.allotment.target = Some(target);
            self.allotment.recall_due |= self.peer_data_credits > target;
        }
    }

    /// Narrows the window by the posted slots that can go back now, and says how many. Call it
    /// between reposting and sending.
    pub fn take_spare(&mut self) -> usize {
        let Some(target) = self.allotment.target else { return 0 };
        let spare = (self.depth - target).min(self.posted_data.saturating_sub(self.reserve));
        self.depth -= spare;
        self.posted_data -= spare;
        self.allotment.target.take_if(|target| *target == self.depth);
        spare
    }

    pub(super) fn settle_allotment(&mut self, control: &Control) -> Result<(), Violation> {
        let returned = control.returned as usize;
        let left = self.peer_data_credits.checked_sub(returned);
        self.peer_data_credits =
            left.ok_or(Violation("it returned credit that it did not have"))?;
        self.posted_data += returned;
        if control.recall && self.data_credits > 1 {
            // One is kept, so that the next message need not wait.
            let unused = std::mem::replace(&mut self.data_credits, 1) - 1;
            self.allotment.returned = self.allotment.returned.saturating_add(unused as u16);
        }
        Ok(())
    }
}
