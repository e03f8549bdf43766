//! Gives the pages of an idle sender's rings and pool back to the system.
//!
//! Only the sender may: a receiver that freed pages would race with commits, and zero messages.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::mm::Advice;
use tokio::time::{Instant, sleep_until};
use verbstream_ring::Context;

use crate::send::{Outbox, SharedDoorbell, free_pages};

/// A sender that has sent nothing for one to two of these is idle. Faulting a ring in again takes
/// well under a thousandth of it.
const IDLE_PERIOD: Duration = Duration::from_secs(1);
/// A writer reports each time that it has used this many blocks: 64 KiB. Less is not worth a timer.
pub(super) const BLOCKS_PER_REPORT: u64 = 1024;

/// Kept by the driver. It needs no timer while the rings have few pages.
pub(super) struct IdleTimer {
    credit_bell: SharedDoorbell,
    /// When to look, and the sum of the contexts' positions at the last look.
    next: Option<(Instant, u64)>,
    /// The last trim left pages that were unread, and asked to hear of credit.
    pub(super) awaits_credit: bool,
}

impl IdleTimer {
    pub(super) fn new(credit_bell: SharedDoorbell) -> Self {
        Self { credit_bell, next: None, awaits_credit: false }
    }

    /// Waits for one period, if `has_pages` is set, and trims the rings if nothing was sent in it.
    pub(super) async fn tick(&mut self, has_pages: &AtomicBool, outbox: &Outbox) {
        // Relaxed, here and below: it is a hint, and a wake-up follows each change to `true`.
        if !has_pages.load(Relaxed) {
            return std::future::pending().await;
        }
        let position = || outbox.rings().map(Context::tail).sum();
        let (at, before) =
            *self.next.get_or_insert_with(|| (Instant::now() + IDLE_PERIOD, position()));
        sleep_until(at).await;
        self.next = None;
        if position() == before {
            has_pages.store(false, Relaxed);
            let is_unread = |ring: &Context| ring.in_use() as u64 >= BLOCKS_PER_REPORT / 8;
            if outbox.rings().any(is_unread) | outbox.loans.free_pages() {
                self.credit_bell.arm();
            }
            self.awaits_credit = outbox.rings().any(is_unread) | outbox.loans.free_pages();
            outbox.rings().for_each(|ring| free_pages(ring, Advice::LinuxRemove));
        }
    }
}
