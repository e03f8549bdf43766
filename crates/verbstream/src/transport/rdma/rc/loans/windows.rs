//! Opens each loan to the peer through a memory window, from when it is sent until the peer has read it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;

use verbstream_proto::{Link, LoanStatus};
use verbstream_verbs::MemoryWindow;
use verbstream_verbs::raw::{SendQueue, SendRequest};

use crate::bulk::{LoanStatuses, Outgoing};
use crate::error::{Error, Result};
use crate::nic::post_error;
use crate::transport::rdma::requests::LOAN_STEP;

/// The most loans that the peer's device may have yet to read. Each holds a window.
pub(crate) const MAX_UNFETCHED: usize = 32;
/// Binds and invalidations in flight.
pub(super) const MAX_STEPS: usize = 2;

/// What a window shows, once the queued steps are posted.
#[derive(Clone, Copy)]
struct View {
    key: u32,
    /// The first granule of its loan.
    loan: Option<usize>,
}

enum WindowStep {
    Bind(usize, Range<usize>),
    Invalidate(usize),
}

/// It must be dropped before its queue pair, which a bound window keeps busy.
#[derive(Default)]
pub(crate) struct LoanWindows {
    windows: Vec<MemoryWindow>,
    statuses: Option<LoanStatuses>,
    /// One for each window.
    views: Vec<View>,
    unfetched: usize,
    steps: VecDeque<WindowStep>,
    steps_in_flight: usize,
}

impl LoanWindows {
    /// Gives `false` if too many loans are unfetched. The first call takes the pool's `windows`.
    pub(crate) fn expose(
        &mut self,
        windows: &mut Vec<MemoryWindow>,
        loan: &mut Outgoing<'_>,
    ) -> bool {
        let &mut Outgoing { memory, statuses, offset, ref mut frame, .. } = loan;
        if self.statuses.is_none() {
            self.windows = std::mem::take(windows);
            let keys = self.windows.iter().map(|window| window.remote_address().key);
            self.views = keys.map(|key| View { key, loan: None }).collect();
            self.statuses = Some(statuses.clone());
        }
        self.close_fetched();
        let Some(index) = self.views.iter().position(|view| view.loan.is_none()) else {
            return false;
        };
        let view = &mut self.views[index];
        view.key = MemoryWindow::next_key(view.key);
        self.steps.push_back(WindowStep::Bind(index, offset..offset + frame.len));
        statuses.set(frame.first, LoanStatus::Unfetched);
        (view.loan, self.unfetched) = (Some(frame.first), self.unfetched + 1);
        (frame.address, frame.key) = ((memory.as_ptr().addr() + offset) as u64, view.key);
        true
    }

    fn close_fetched(&mut self) {
        let Some(statuses) = &self.statuses else { return };
        for (index, view) in self.views.iter_mut().enumerate() {
            if view.loan.take_if(|first| statuses.get(*first) != LoanStatus::Unfetched).is_some() {
                self.unfetched -= 1;
                self.steps.push_back(WindowStep::Invalidate(index));
            }
        }
    }

    #[inline]
    pub(super) fn post(&mut self, sends: &mut SendQueue, link: &mut Link) -> Result<()> {
        if self.unfetched == 0 && self.steps.is_empty() {
            return Ok(());
        }
        self.close_fetched();
        link.set_names_loans(self.unfetched > 0);
        while link.may_send()
            && self.steps_in_flight < MAX_STEPS
            && let Some(step) = self.steps.pop_front()
        {
            let request = match step {
                WindowStep::Bind(index, range) => {
                    self.windows[index].move_to(range).map_err(Error::verbs)?;
                    SendRequest::bind(LOAN_STEP, &self.windows[index])
                }
                WindowStep::Invalidate(index) => {
                    SendRequest::invalidate(LOAN_STEP, &self.windows[index])
                }
            };
            // SAFETY: the windows stay until their requests have completed, or the queue pair has failed.
            unsafe { sends.post_one(request.signalled(true)) }.map_err(post_error)?;
            self.steps_in_flight += 1;
        }
        if self.steps.iter().any(|step| matches!(step, WindowStep::Bind(..))) {
            link.hold_data(true);
        }
        Ok(())
    }

    pub(super) fn complete_step(&mut self) {
        self.steps_in_flight -= 1;
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.unfetched + self.steps_in_flight > 0 || !self.steps.is_empty()
    }
}
