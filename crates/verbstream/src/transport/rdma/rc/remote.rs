//! How the user's handles reach the remote memory of a connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use verbstream_verbs::{Memory, ProtectionDomain, RemoteAccess, RemoteAddress};

use super::fabric::RcFabric;
use crate::error::{Error, ErrorKind, Result};
use crate::link::{SendContexts, SharedEngine};
use crate::remote::{
    Access, Descriptor, Granted, Outcome, Registration, RemoteDevice, SlowCall, Work,
};
use crate::transport::rdma::one_sided::{Abilities, Grant, OneSided};

/// Unique in the process, so that no connection takes another's buffer for its own.
fn unique_id() -> u64 {
    // Relaxed: ids only have to differ, and to rise under a lock that orders the calls.
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

#[derive(Clone)]
pub(super) struct RcRemote {
    engine: SharedEngine<RcFabric>,
    runtime: Handle,
    pub(super) abilities: Abilities,
}

pub(super) fn open(
    engine: &SharedEngine<RcFabric>,
    runtime: &Handle,
) -> Result<Arc<dyn RemoteDevice>> {
    Ok(Arc::new(RcRemote::new(engine, runtime)?))
}

impl RcRemote {
    /// The first call on a connection queries the device, and registers one page.
    pub(super) fn new(engine: &SharedEngine<RcFabric>, runtime: &Handle) -> Result<Self> {
        let mut locked = engine.lock();
        let RcFabric { one_sided, qp, queues, domain, .. } = locked.fabric()?;
        let abilities = match one_sided {
            Some(state) => state.abilities,
            None => {
                let abilities = Abilities::of(domain, &qp.control, queues.member().is_some())?;
                let state = OneSided::new(domain, abilities, queues.depths(), runtime.clone())?;
                one_sided.insert(Box::new(state)).abilities
            }
        };
        Ok(Self { engine: engine.clone(), runtime: runtime.clone(), abilities })
    }

    /// Opens `memory` to this peer alone. `finish` runs on the blocking thread, with the grant's id
    /// and start, and the news of its end. Without a revocation it lasts as long as the connection.
    async fn grant<T: Send + 'static>(
        &self,
        memory: Arc<Memory>,
        access: Access,
        finish: impl FnOnce(Self, u64, RemoteAddress, oneshot::Receiver<Result<()>>) -> T
        + Send
        + 'static,
    ) -> Result<T> {
        self.abilities.check_exposure(access, memory.len())?;
        let (opened, is_open) = oneshot::channel();
        let granted = self.blocking(move |remote, domain| {
            let (mut grant, start) = Grant::new(&domain, remote.abilities, memory, access)?;
            let (id, closed) = (unique_id(), oneshot::channel());
            (grant.opened, grant.closed) = (Some(opened), Some(closed.0));
            remote.change(|state, _| state.grants.open(id, grant))?;
            Ok(finish(remote, id, start, closed.1))
        });
        let granted = granted.await?;
        is_open.await.map(|()| granted).map_err(|_| self.fault())
    }

    /// Runs `change` and posts what it made due, unless the connection is over.
    fn change<R>(&self, change: impl FnOnce(&mut OneSided, &mut SendContexts) -> R) -> Result<R> {
        self.engine.lock().change(|fabric, contexts| {
            change(fabric.one_sided.as_mut().expect("`open` made it"), contexts)
        })
    }

    fn admit(&self, state: &OneSided, work: &Work, target: Descriptor, offset: u64) -> Result<()> {
        self.abilities.check_work(work)?;
        if work.buffer().is_some_and(|it| !state.regions.contains_key(&it.registration().id)) {
            let text =
                "the buffer is registered with another connection; use one of this connection's";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        work.check(target, offset)
    }

    /// Runs `work` on a blocking thread of the connection's runtime.
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Self, ProtectionDomain) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        let outcome = self.runtime.spawn_blocking(move || {
            let domain = this.engine.lock().fabric()?.domain.clone();
            work(this, domain)
        });
        outcome.await.unwrap_or_else(|_| Err(Error::runtime_gone()))
    }

    async fn register_for(
        &self,
        memory: Arc<Memory>,
        access: RemoteAccess,
    ) -> Result<Registration> {
        self.blocking(move |remote, domain| {
            let region = domain.register_remote(memory.clone(), access).map_err(Error::verbs)?;
            let id = unique_id();
            remote.change(|state, _| _ = state.regions.insert(id, region))?;
            Ok(Registration { memory, id, _guard: Box::new(Deregister { remote, id }) })
        })
        .await
    }
}

impl RemoteDevice for RcRemote {
    fn register(&self, memory: Arc<Memory>) -> SlowCall<'_, Registration> {
        Box::pin(self.register_for(memory, RemoteAccess::NONE))
    }

    fn reads_need_landing(&self) -> bool {
        self.abilities.is_iwarp
    }

    fn register_landing(&self, memory: Arc<Memory>) -> SlowCall<'_, Registration> {
        Box::pin(async move {
            self.abilities.check_landing()?;
            self.register_for(memory, RemoteAccess::WRITE).await
        })
    }

    fn expose(&self, memory: Arc<Memory>, access: Access) -> SlowCall<'_, Granted> {
        Box::pin(self.grant(memory, access, |remote, id, start, closed| {
            let _ = remote.change(|state, _| state.grants.was_used = true);
            Granted { start, guard: Box::new(Revoke { remote, id }), closed }
        }))
    }

    fn check(&self, work: &Work, target: Descriptor, offset: u64) -> Result<()> {
        self.change(|state, _| self.admit(state, work, target, offset))?
    }

    fn submit(
        &self,
        work: Work,
        target: Descriptor,
        offset: u64,
    ) -> Result<(u64, oneshot::Receiver<Outcome>)> {
        self.change(|state, contexts| {
            self.admit(state, &work, target, offset)?;
            // Under the lock, so that the queue is sorted by id.
            let id = unique_id();
            Ok((id, state.submit(id, work, (target, offset), contexts)))
        })?
    }

    fn withdraw(&self, id: u64) {
        let _ = self.change(|state, _| state.withdraw(id));
    }

    fn fault(&self) -> Error {
        self.engine.lock().fault()
    }
}

/// Deregisters a region when it is dropped.
struct Deregister {
    remote: RcRemote,
    id: u64,
}

impl Drop for Deregister {
    /// This may run under the engine's lock, and deregistering blocks.
    fn drop(&mut self) {
        let (remote, id) = (self.remote.clone(), self.id);
        let deregister = move || drop(remote.change(|state, _| state.regions.remove(&id)));
        self.remote.runtime.spawn_blocking(deregister);
    }
}

/// Revokes a grant when it is dropped. A connection that is over closes all its grants itself.
struct Revoke {
    remote: RcRemote,
    id: u64,
}

impl Drop for Revoke {
    fn drop(&mut self) {
        let (remote, id) = (self.remote.clone(), self.id);
        if let Ok(Some(grant)) = remote.change(|state, _| state.grants.revoke(id)) {
            self.remote.runtime.spawn_blocking(move || {
                let lent = grant.close();
                let _ = remote.change(|state, _| state.grants.finish_revoking(id, lent));
            });
        }
    }
}
