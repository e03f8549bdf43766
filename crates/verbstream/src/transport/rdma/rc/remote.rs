//! How the user's handles reach the remote memory of a connection.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use verbstream_verbs::{Memory, ProtectionDomain, RemoteAccess, RemoteAddress};

use super::fabric::RcFabric;
use crate::error::{Error, Result};
use crate::link::{SendContexts, SharedEngine};
use crate::remote::{
    self, Exposed, Outcome, Registration, RemoteDevice, SlowCall, Terms, Work, unique_id,
};
use crate::transport::rdma::one_sided::{Abilities, Grant, OneSided};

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

    /// Opens that memory to this peer alone.
    async fn grant(&self, exposed: Exposed) -> Result<Box<dyn remote::Grant>> {
        self.abilities.check_exposure(exposed.access)?;
        let (opened, is_open) = oneshot::channel();
        let granted = self.blocking(move |remote, domain| {
            let alive = remote.change(|state, _| state.grants.alive.subscribe())?;
            let (mut grant, start) = Grant::new(&domain, remote.abilities, &exposed, alive)?;
            let (id, closed) = (unique_id(), oneshot::channel());
            (grant.opened, grant.closed) = (Some(opened), Some(closed.0));
            remote.change(|state, _| {
                state.grants.was_used = true;
                state.grants.open(id, grant);
            })?;
            Ok(Box::new(RcGrant { remote, id, start, closed: AssertUnwindSafe(Some(closed.1)) })
                as _)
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

    fn admit(&self, state: &OneSided, work: &Work) -> Result<()> {
        self.abilities.check_work(work.verb)?;
        let is_ours =
            work.buffer.as_ref().is_none_or(|it| state.regions.contains_key(&it.registration().id));
        if is_ours { Ok(()) } else { Err(Registration::foreign()) }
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
    fn terms(&self) -> Terms {
        self.abilities.terms()
    }

    fn register(&self, memory: Arc<Memory>, is_landing: bool) -> SlowCall<'_, Registration> {
        Box::pin(async move {
            let access = if is_landing {
                self.abilities.check_landing().map(|()| RemoteAccess::WRITE)?
            } else {
                RemoteAccess::NONE
            };
            self.register_for(memory, access).await
        })
    }

    fn expose(&self, exposed: Exposed) -> SlowCall<'_, Box<dyn remote::Grant>> {
        Box::pin(self.grant(exposed))
    }

    fn check(&self, work: &Work) -> Result<()> {
        self.change(|state, _| self.admit(state, work))?
    }

    fn submit(&self, work: Work) -> Result<(u64, oneshot::Receiver<Outcome>)> {
        self.change(|state, contexts| {
            self.admit(state, &work)?;
            // Under the lock, so that the queue is sorted by id.
            let id = unique_id();
            Ok((id, state.submit(id, work, contexts)))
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
struct RcGrant {
    remote: RcRemote,
    id: u64,
    start: RemoteAddress,
    /// Says when the device has finished with the memory.
    closed: AssertUnwindSafe<Option<oneshot::Receiver<Result<()>>>>,
}

impl remote::Grant for RcGrant {
    fn start(&self) -> RemoteAddress {
        self.start
    }

    fn revoke(mut self: Box<Self>) -> SlowCall<'static, ()> {
        let (closed, remote) =
            (self.closed.take().expect("it is taken only here"), self.remote.clone());
        Box::pin(async move { closed.await.unwrap_or_else(|_| Err(remote.fault())) })
    }
}

impl Drop for RcGrant {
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
