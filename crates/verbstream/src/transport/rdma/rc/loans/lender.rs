//! Opens each loan to the peer through a memory window, from when it is sent until the peer has read it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use verbstream_proto::{Link, LoanStatus};
use verbstream_verbs::raw::{SendQueue, SendRequest};
use verbstream_verbs::{Memory, MemoryWindow, ProtectionDomain, RemoteAccess};

use crate::driver::lock;
use crate::error::{Error, Result};
use crate::link::PoolOpener;
use crate::nic::{or_lower, post_error};
use crate::send::{LoanStatuses, MAX_UNFETCHED, Outgoing};
use crate::transport::rdma::requests::LOAN_STEP;

/// Binds and invalidations in flight.
pub(super) const MAX_STEPS: usize = 2;

/// One window for each loan that may be unfetched, over a new pool.
fn pool_with_windows(
    domain: &ProtectionDomain,
    len: usize,
) -> verbstream_verbs::Result<(Arc<Memory>, Vec<MemoryWindow>)> {
    let memory = Arc::new(Memory::new(len)?);
    let mut windows = vec![domain.window(memory.clone(), RemoteAccess::READ)?];
    for _ in 1..MAX_UNFETCHED {
        windows.push(windows[0].sibling()?);
    }
    Ok((memory, windows))
}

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
pub(crate) struct Lender {
    /// Filled by the thread that registers the pool, and taken for the first loan.
    registered: Arc<Mutex<Vec<MemoryWindow>>>,
    windows: Vec<MemoryWindow>,
    statuses: Option<LoanStatuses>,
    /// One for each window.
    views: Vec<View>,
    unfetched: usize,
    steps: VecDeque<WindowStep>,
    steps_in_flight: usize,
}

impl Lender {
    pub(crate) fn pool_opener(&self, domain: &ProtectionDomain) -> PoolOpener {
        let (registered, domain) = (self.registered.clone(), domain.clone());
        Box::new(move |len| {
            let (memory, windows) = pool_with_windows(&domain, len)
                .map_err(|error| or_lower(Error::verbs(error), "loan_pool"))?;
            *lock(&registered) = windows;
            Ok(memory)
        })
    }

    /// Gives `false` if too many loans are unfetched.
    pub(crate) fn expose(&mut self, loan: &mut Outgoing<'_>) -> bool {
        let &mut Outgoing { pool, offset, ref mut frame, .. } = loan;
        if self.statuses.is_none() {
            self.windows = std::mem::take(&mut lock(&self.registered));
            let keys = self.windows.iter().map(|window| window.remote_address().key);
            self.views = keys.map(|key| View { key, loan: None }).collect();
            self.statuses = Some(pool.statuses.clone());
        }
        self.close_fetched();
        let Some(index) = self.views.iter().position(|view| view.loan.is_none()) else {
            return false;
        };
        let view = &mut self.views[index];
        view.key = MemoryWindow::next_key(view.key);
        self.steps.push_back(WindowStep::Bind(index, offset..offset + frame.len));
        pool.statuses.set(frame.first, LoanStatus::Unfetched);
        (view.loan, self.unfetched) = (Some(frame.first), self.unfetched + 1);
        (frame.address, frame.key) = ((pool.memory.as_ptr().addr() + offset) as u64, view.key);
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
