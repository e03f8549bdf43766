//! The regions that the peer may use: opening each, and closing it again.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use verbstream_verbs::raw::SendRequest;
use verbstream_verbs::{Memory, MemoryRegion, MemoryWindow, RemoteAddress};

use super::Port;
use super::port::unique_id;
use crate::Result;
use crate::error::Error;
use crate::remote::Access;

/// How the peer gets in.
enum Door {
    Window(MemoryWindow),
    /// Open to the whole protection domain, which must be this connection's alone.
    Region(MemoryRegion),
}

/// Dropping it deregisters the memory, which blocks.
struct Grant {
    door: Option<Door>,
    /// Soft-iWARP answers a read with the region's own pages, and TCP may send them long after the
    /// region is deregistered. So such memory is kept until the peer has all that was sent by then.
    lent: Option<Arc<Memory>>,
    /// Of closing the door.
    outcome: verbstream_verbs::Result<()>,
    opened: Option<oneshot::Sender<()>>,
    closed: Option<oneshot::Sender<Result<()>>>,
}

impl Grant {
    fn close(&mut self) {
        self.outcome = match self.door.take() {
            Some(Door::Window(window)) => window.destroy(),
            Some(Door::Region(region)) => region.deregister(),
            None => return,
        };
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.close();
        self.lent = None;
        let outcome = self.outcome.clone().map_err(Error::verbs);
        let _ = self.closed.take().map(|closed| closed.send(outcome));
    }
}

/// A request about the window of a grant.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Bind(u64),
    Invalidate(u64),
}

pub(super) struct Grants {
    by_id: HashMap<u64, Grant>,
    /// At most two for each grant.
    unposted: VecDeque<Step>,
    /// Grants that are closed, and whose lent memory needs a receipt.
    draining: VecDeque<u64>,
    /// Revocations that are not yet in effect. Messages wait for them.
    revoking: usize,
    was_used: bool,
    runtime: Handle,
}

impl Grants {
    pub(super) fn new(runtime: Handle) -> Self {
        Self {
            by_id: HashMap::new(),
            unposted: VecDeque::new(),
            draining: VecDeque::new(),
            revoking: 0,
            was_used: false,
            runtime,
        }
    }

    pub(super) fn is_revoking(&self) -> bool {
        self.revoking > 0
    }

    pub(super) fn was_used(&self) -> bool {
        self.was_used
    }

    /// The next step, which counts as posted.
    pub(super) fn next_request(&mut self, id: u64) -> Option<(Step, SendRequest<'_>)> {
        let step @ (Step::Bind(grant) | Step::Invalidate(grant)) = self.unposted.pop_front()?;
        let Some(Door::Window(window)) = &self.by_id.get(&grant)?.door else { return None };
        Some(match step {
            Step::Bind(_) => (step, SendRequest::bind(id, window)),
            Step::Invalidate(_) => (step, SendRequest::invalidate(id, window)),
        })
    }

    pub(super) fn complete(&mut self, step: Step) {
        match step {
            Step::Bind(id) => self.announce(id),
            Step::Invalidate(id) => {
                self.revoking -= 1;
                self.release(id);
            }
        }
    }

    /// The next grant that needs a receipt, after which it must be [released](Self::release).
    pub(super) fn next_to_drain(&mut self) -> Option<u64> {
        self.draining.pop_front()
    }

    pub(super) fn release(&mut self, id: u64) {
        let grant = self.by_id.remove(&id);
        self.runtime.spawn_blocking(move || drop(grant));
    }

    /// Sends those who wait for a window to look at the connection's fault.
    pub(super) fn abandon(&mut self) {
        self.by_id.values_mut().for_each(|grant| grant.opened = None);
    }

    fn announce(&mut self, id: u64) {
        let opened = self.by_id.get_mut(&id).and_then(|grant| grant.opened.take());
        let _ = opened.map(|opened| opened.send(()));
    }

    fn open(&mut self, id: u64, grant: Grant) {
        let is_window = matches!(grant.door, Some(Door::Window(_)));
        self.by_id.insert(id, grant);
        self.was_used = true;
        if is_window { self.unposted.push_back(Step::Bind(id)) } else { self.announce(id) }
    }

    fn revoke(&mut self, id: u64, port: &Port) {
        let Some(grant) = self.by_id.get(&id) else { return };
        self.revoking += 1;
        if let Some(Door::Window(_)) = grant.door {
            return self.unposted.push_back(Step::Invalidate(id));
        }
        let (mut grant, port) = (self.by_id.remove(&id), port.clone());
        self.runtime.spawn_blocking(move || {
            grant.iter_mut().for_each(Grant::close);
            let grant = grant.filter(|grant| grant.lent.is_some());
            let _ = port.change(|state, _| {
                state.grants.revoking -= 1;
                if let Some(grant) = grant {
                    state.grants.by_id.insert(id, grant);
                    state.grants.draining.push_back(id);
                }
            });
        });
    }
}

/// Revokes a grant when it is dropped.
struct Revoker {
    port: Port,
    id: u64,
}

impl Drop for Revoker {
    fn drop(&mut self) {
        // A connection that is over closes all its grants.
        let _ = self.port.change(|state, _| state.grants.revoke(self.id, &self.port));
    }
}

/// The user's hold on a grant.
pub(crate) struct Granted {
    pub(crate) start: RemoteAddress,
    revoker: Revoker,
    closed: oneshot::Receiver<Result<()>>,
}

impl Granted {
    /// Waits until the peer can reach `memory`.
    pub(crate) async fn new(port: &Port, memory: Arc<Memory>, access: Access) -> Result<Self> {
        port.abilities.check_exposure(access)?;
        let (granted, opened) =
            port.blocking(move |port| Self::register(port, memory, access)).await?;
        opened.await.map_err(|_| port.fault())?;
        Ok(granted)
    }

    fn register(
        port: Port,
        memory: Arc<Memory>,
        access: Access,
    ) -> Result<(Self, oneshot::Receiver<()>)> {
        let lent =
            (port.abilities.is_iwarp && access.contains(Access::READ)).then(|| memory.clone());
        let (domain, access) = (port.domain()?, access.to_verbs());
        let door = if port.abilities.has_windows {
            domain
                .window(memory, access)
                .map(|window| (window.remote_address(), Door::Window(window)))
        } else {
            domain
                .register_remote(memory, access)
                .map(|region| (region.remote_address(), Door::Region(region)))
        };
        let (start, door) = door.map_err(Error::verbs)?;
        let (id, opened, closed) = (unique_id(), oneshot::channel(), oneshot::channel());
        let grant = Grant {
            door: Some(door),
            lent,
            outcome: Ok(()),
            opened: Some(opened.0),
            closed: Some(closed.0),
        };
        port.change(|state, _| state.grants.open(id, grant))?;
        Ok((Self { start, revoker: Revoker { port, id }, closed: closed.1 }, opened.1))
    }

    /// Succeeds once the device has finished with the memory.
    pub(crate) async fn revoke(self) -> Result<()> {
        let port = self.revoker.port.clone();
        drop(self.revoker);
        self.closed.await.unwrap_or_else(|_| Err(port.fault()))
    }
}
