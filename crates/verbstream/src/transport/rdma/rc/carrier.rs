//! Registers the two pools of a connection's loans, each at its first use.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use verbstream_verbs::{Memory, MemoryWindow, ProtectionDomain, RemoteAccess};

use super::fabric::RcFabric;
use super::loans::MAX_UNFETCHED;
use crate::bulk::{Carrier, LoanStatuses, Outgoing, PeerPool};
use crate::driver::destroy;
use crate::link::SharedEngine;
use crate::nic::{if_spare, or_lower, register};
use crate::{Error, Result, blocking, lock};

struct RcCarrier {
    engine: SharedEngine<RcFabric>,
    pool_len: usize,
    /// From when the pool is registered until its first loan, which gives them to the fabric.
    windows: Mutex<Vec<MemoryWindow>>,
}

pub(super) fn new(engine: SharedEngine<RcFabric>, pool_len: usize) -> Arc<dyn Carrier> {
    Arc::new(RcCarrier { engine, pool_len, windows: Mutex::default() })
}

/// Runs `lock`, which locks a pool of `len` bytes. One that the user did not ask for must leave room.
fn lock_pool<T>(
    engine: &SharedEngine<RcFabric>,
    len: usize,
    lock: impl FnOnce(&ProtectionDomain) -> Result<T>,
) -> Result<T> {
    let (domain, is_default) =
        engine.lock().fabric().map(|it| (it.domain.clone(), it.has_default_pool))?;
    let locked = if is_default { if_spare(len, || lock(&domain)) } else { lock(&domain) };
    locked.map_err(|error| or_lower(error, "loan_pool"))
}

impl Carrier for RcCarrier {
    fn open(&self) -> Result<(Arc<Memory>, LoanStatuses)> {
        let open = |domain: &ProtectionDomain| {
            let memory = domain.place(self.pool_len)?;
            let mut windows = vec![domain.window(memory.clone(), RemoteAccess::READ)?];
            for _ in 1..MAX_UNFETCHED {
                windows.push(windows[0].sibling()?);
            }
            *lock(&self.windows) = windows;
            Ok((memory, LoanStatuses::on_heap()))
        };
        lock_pool(&self.engine, self.pool_len, |domain| open(domain).map_err(Error::verbs))
    }

    fn ask(&self, bytes: usize) {
        self.engine.lock().ask_for_loan_window(bytes);
    }

    fn carry(&self, loan: &mut Outgoing<'_>) -> Result<bool> {
        let expose = |fabric: &mut RcFabric| {
            Ok(fabric
                .loans
                .as_mut()
                .is_some_and(|it| it.windows.expose(&mut lock(&self.windows), loan)))
        };
        self.engine.lock().write(expose)
    }
}

/// A pool that the peer has refused is unlocked.
impl Drop for RcCarrier {
    fn drop(&mut self) {
        let windows = std::mem::take(&mut *lock(&self.windows));
        if !windows.is_empty() {
            destroy(windows);
        }
    }
}

/// Makes the pool that the peer's loans land in, and answers its request.
pub(super) async fn open_landing(engine: SharedEngine<RcFabric>, pool: Arc<PeerPool>) {
    let (shared, opened) = (engine.clone(), pool.clone());
    let open = move || {
        let region = lock_pool(&shared, opened.len, |domain| register(domain, opened.len))?;
        let memory = region.memory().clone();
        if let Some(loans) = &mut shared.lock().fabric()?.loans {
            loans.fetcher.landing = Some(region);
        }
        // SAFETY: only the fetcher's reads write to it.
        unsafe { opened.open(memory) };
        Ok(())
    };
    if let (Err(error), true) = (blocking(open).await, engine.lock().fabric().is_ok()) {
        tracing::warn!("the peer's large messages will be copied: {error}");
    }
    pool.answer();
}
