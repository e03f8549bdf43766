//! A hub's receive slots, send buffers and seats, under one lock, which is the last one taken.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use verbstream_cq::Signal;
use verbstream_verbs::raw::SharedReceiveQueue;
use verbstream_verbs::{Memory, MemoryRegion, WorkCompletion};

use super::layout::Layout;
use super::loans::Loans;
use crate::Error;
use crate::nic::post_error;
use crate::rdma::slots::{receive_request, slot_of};

/// What waits for one seat. The receives and sends that are posted bound it.
#[derive(Default)]
pub(super) struct Mail {
    pub(super) completions: VecDeque<WorkCompletion>,
    /// Others need its loan cut to this.
    pub(super) squeeze: Option<usize>,
    pub(super) signal: Signal,
}

pub(super) struct Pool {
    /// Before `slots`, so that it stops using them before they go.
    receives: SharedReceiveQueue,
    slots: MemoryRegion,
    packet_len: usize,
    pub(super) mail: Vec<Mail>,
    pub(super) free_seats: Vec<usize>,
    /// From a queue pair's number to its seat.
    pub(super) routes: HashMap<u32, usize>,
    pub(super) spare_buffers: Vec<usize>,
    pub(super) loans: Loans,
    /// It fails every seat.
    pub(super) fault: Option<Error>,
}

impl Pool {
    /// Posts every slot. A free seat's reserve stays posted, and nobody has credit for it.
    pub(super) fn new(layout: Layout, receives: SharedReceiveQueue, slots: MemoryRegion) -> Self {
        let mut pool = Self {
            receives,
            slots,
            packet_len: layout.packet_len,
            mail: (0..layout.seats).map(|_| Mail::default()).collect(),
            free_seats: (0..layout.seats).rev().collect(),
            routes: HashMap::new(),
            spare_buffers: layout.spare_buffers().collect(),
            loans: Loans::new(layout.seats, layout.lendable, layout.max_loan()),
            fault: None,
        };
        // SAFETY: they are new.
        unsafe { pool.post(0..layout.slots()) };
        pool
    }

    pub(super) fn slot_memory(&self) -> Arc<Memory> {
        self.slots.memory().clone()
    }

    /// # Safety
    ///
    /// These slots are not posted, and nothing reads them until they complete again.
    pub(super) unsafe fn post(&mut self, slots: impl Iterator<Item = usize>) {
        let requests = slots.map(|slot| receive_request(&self.slots, slot, self.packet_len));
        // SAFETY: the caller's promise, and the region outlives the queue.
        if let Err(error) = unsafe { self.receives.post(requests) } {
            self.fail(post_error(error));
        }
    }

    /// Takes a completion that was just polled.
    pub(super) fn route(&mut self, completion: &WorkCompletion) {
        let Some(&seat) = self.routes.get(&completion.qp_num()) else {
            // SAFETY: the slot has completed, and no seat knows of it.
            return unsafe { self.post(slot_of(completion).into_iter()) };
        };
        let mail = &mut self.mail[seat];
        mail.completions.push_back(*completion);
        if mail.completions.len() == 1 {
            mail.signal.notify();
        }
    }

    /// Forgets a seat's queue pair, and posts the slots that it had not taken.
    pub(super) fn unroute(&mut self, seat: usize) {
        self.routes.retain(|_, routed| *routed != seat);
        let mail = std::mem::take(&mut self.mail[seat]);
        // SAFETY: they have completed, and the seat never saw them.
        unsafe { self.post(mail.completions.iter().filter_map(slot_of)) };
    }

    pub(super) fn borrow(&mut self, seat: usize, wanted: usize) -> usize {
        self.loans.borrow(seat, wanted, |other, share| {
            self.mail[other].squeeze = Some(share);
            self.mail[other].signal.notify();
        })
    }

    pub(super) fn fail(&mut self, error: Error) {
        if self.fault.is_none() {
            self.fault = Some(error.into_fatal());
            self.mail.iter().for_each(|mail| mail.signal.notify());
        }
    }
}
