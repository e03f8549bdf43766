//! How the user's handles reach the remote memory of a connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::runtime::Handle;
use verbstream_verbs::{Memory, ProtectionDomain, RemoteAccess};

use super::operation::{Operation, Outcome};
use super::{Abilities, OneSided, Work};
use crate::rdma::engine::SharedEngine;
use crate::rdma::poster::Poster;
use crate::rdma::wire::over;
use crate::remote::Descriptor;
use crate::{Error, ErrorKind, Result};

/// Unique in the process, so that no connection takes another's buffer for its own.
pub(super) fn unique_id() -> u64 {
    // Relaxed: ids only have to differ, and to rise under a lock that orders the calls.
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

#[derive(Clone)]
pub(crate) struct Port {
    engine: SharedEngine,
    runtime: Handle,
    pub(super) abilities: Abilities,
}

impl Port {
    /// The first call on a connection queries the device, and registers one page.
    pub(in crate::rdma) fn open(shared: &SharedEngine, runtime: &Handle) -> Result<Self> {
        let engine = &mut *shared.lock();
        let (None, Some(hardware)) = (&engine.fault, &mut engine.hardware) else {
            return Err(over(&engine.fault));
        };
        let state = match hardware.one_sided.take() {
            Some(state) => state,
            None => Box::new(OneSided::new(hardware, runtime.clone())?),
        };
        let state = hardware.one_sided.insert(state);
        Ok(Self { engine: shared.clone(), runtime: runtime.clone(), abilities: state.abilities })
    }

    /// Registers `memory` for buffers.
    pub(crate) async fn register(&self, memory: Arc<Memory>) -> Result<Registration> {
        self.blocking(|port| Registration::new(port, memory, RemoteAccess::NONE)).await
    }

    /// Whether a read fills only memory that the peer may write, so that it needs a
    /// [`landing`](Self::landing).
    pub(crate) fn reads_need_landing(&self) -> bool {
        self.abilities.is_iwarp
    }

    /// Registers `memory`, to which there must never be a reference, for one read.
    pub(crate) async fn landing(&self, memory: Arc<Memory>) -> Result<Registration> {
        self.abilities.check_landing()?;
        self.blocking(|port| Registration::new(port, memory, RemoteAccess::WRITE)).await
    }

    /// Queues `work` at its first poll, which alone sets the order, and waits for the device. If
    /// cancelled, what is not yet posted never is.
    pub(crate) async fn perform(&self, work: Work, target: Descriptor, offset: u64) -> Outcome {
        let (id, outcome) = self.change(|state, poster| {
            self.admit(state, &work, target, offset)?;
            // Under the lock, so that the queue is sorted by id.
            let id = unique_id();
            let (operation, outcome) = Operation::new(id, work, (target, offset), poster);
            state.operations.push_back(operation);
            Ok::<_, Error>((id, outcome))
        })??;
        let withdrawal = Withdrawal { port: self, id };
        let outcome = outcome.await;
        std::mem::forget(withdrawal);
        outcome.unwrap_or_else(|_| Err(self.fault()))
    }

    /// Fails where [`perform`](Self::perform) would before it queues anything.
    pub(crate) fn check(&self, work: &Work, target: Descriptor, offset: u64) -> Result<()> {
        self.change(|state, _| self.admit(state, work, target, offset))?
    }

    fn admit(&self, state: &OneSided, work: &Work, target: Descriptor, offset: u64) -> Result<()> {
        self.abilities.check_work(work)?;
        if work
            .buffer()
            .is_some_and(|buffer| !state.regions.contains_key(&buffer.registration().id))
        {
            let text =
                "the buffer is registered with another connection; use one of this connection's";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        work.check(target, offset)
    }

    /// Runs `change` and posts what it made due, unless the connection is over.
    pub(super) fn change<R>(
        &self,
        change: impl FnOnce(&mut OneSided, &mut Poster) -> R,
    ) -> Result<R> {
        let engine = &mut *self.engine.lock();
        let state = engine.hardware.as_mut().and_then(|hardware| hardware.one_sided.as_mut());
        let (None, Some(state)) = (&engine.fault, state) else { return Err(over(&engine.fault)) };
        let result = change(state, &mut engine.poster);
        engine.advance();
        Ok(result)
    }

    pub(super) fn domain(&self) -> Result<ProtectionDomain> {
        let engine = self.engine.lock();
        engine
            .hardware
            .as_ref()
            .map(|hardware| hardware.domain.clone())
            .ok_or_else(|| over(&engine.fault))
    }

    pub(super) fn fault(&self) -> Error {
        over(&self.engine.lock().fault)
    }

    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let port = self.clone();
        let outcome = self.runtime.spawn_blocking(move || work(port)).await;
        outcome.unwrap_or_else(|_| Err(Error::runtime_gone()))
    }
}

/// Withdraws an operation whose future is dropped.
struct Withdrawal<'a> {
    port: &'a Port,
    id: u64,
}

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        let _ = self.port.change(|state, _| state.withdraw(self.id));
    }
}

/// Keeps memory registered while the connection lasts, and mapped after that.
pub(crate) struct Registration {
    pub(crate) memory: Arc<Memory>,
    pub(super) id: u64,
    port: Port,
}

impl Registration {
    fn new(port: Port, memory: Arc<Memory>, access: RemoteAccess) -> Result<Self> {
        let region =
            port.domain()?.register_remote(memory.clone(), access).map_err(Error::verbs)?;
        let id = unique_id();
        port.change(|state, _| _ = state.regions.insert(id, region))?;
        Ok(Self { memory, id, port })
    }
}

impl Drop for Registration {
    /// This may run under the engine's lock, and deregistering blocks.
    fn drop(&mut self) {
        let (port, id) = (self.port.clone(), self.id);
        self.port
            .runtime
            .spawn_blocking(move || drop(port.change(|state, _| state.regions.remove(&id))));
    }
}
