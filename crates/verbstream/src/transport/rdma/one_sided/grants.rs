//! The regions that the peer may use: opening each, and closing it again.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use verbstream_verbs::raw::SendRequest;
use verbstream_verbs::{Memory, MemoryRegion, MemoryWindow, ProtectionDomain, RemoteAddress};

use super::abilities::Abilities;
use super::sharing;
use crate::Result;
use crate::error::Error;
use crate::remote::{Access, Exposed};

/// How the peer gets in.
enum Opening {
    Window(MemoryWindow),
    /// Open to the whole protection domain, which must be this connection's alone.
    Region(MemoryRegion),
}

/// Dropping it deregisters the memory, which blocks.
pub(crate) struct Grant {
    opening: Option<Opening>,
    /// Soft-iWARP answers a read with the region's own pages, and TCP may send them long after the
    /// region is deregistered. So such memory is kept until the peer has all that was sent by then.
    lent: Option<Arc<Memory>>,
    /// Of closing the opening.
    outcome: verbstream_verbs::Result<()>,
    pub(crate) opened: Option<oneshot::Sender<()>>,
    pub(crate) closed: Option<oneshot::Sender<Result<()>>>,
}

impl Grant {
    /// Registers `memory`, so it blocks. Also gives where the peer will find it.
    pub(crate) fn new(
        domain: &ProtectionDomain,
        abilities: Abilities,
        exposed: &Exposed,
        connection: watch::Receiver<()>,
    ) -> Result<(Self, RemoteAddress)> {
        let (memory, access) = (exposed.memory.slice(exposed.range.clone()), exposed.access);
        let lent = (abilities.is_iwarp && access.contains(Access::READ)).then(|| memory.clone());
        let (start, opening) = if abilities.takes_window(memory.len())
            && (exposed.is_writable || abilities.domain_is_shared)
        {
            let window = sharing::window(domain, abilities, exposed, connection)?;
            (window.remote_address(), Opening::Window(window))
        } else {
            let region = if exposed.is_writable {
                domain.register_remote(memory, access.to_verbs())
            } else {
                domain.register_read_only(memory)
            };
            let region = region.map_err(Error::verbs)?;
            (region.remote_address(), Opening::Region(region))
        };
        Ok((
            Self { opening: Some(opening), lent, outcome: Ok(()), opened: None, closed: None },
            start,
        ))
    }

    /// Ends the peer's access, which blocks. Gives the grant back if its memory needs a receipt.
    pub(crate) fn close(mut self) -> Option<Self> {
        self.deregister();
        self.lent.is_some().then_some(self)
    }

    fn deregister(&mut self) {
        self.outcome = match self.opening.take() {
            Some(Opening::Window(window)) => window.destroy(),
            Some(Opening::Region(region)) => region.deregister(),
            None => return,
        };
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.deregister();
        self.lent = None;
        let outcome = self.outcome.clone().map_err(Error::verbs);
        let _ = self.closed.take().map(|closed| closed.send(outcome));
    }
}

/// A request about the window of a grant.
#[derive(Clone, Copy)]
pub(super) enum GrantStep {
    Bind(u64),
    Invalidate(u64),
}

pub(crate) struct Grants {
    by_id: HashMap<u64, Grant>,
    /// At most two for each grant.
    unposted: VecDeque<GrantStep>,
    /// Grants that are closed, and whose lent memory needs a receipt.
    draining: VecDeque<u64>,
    /// Revocations that are not yet in effect. Messages wait for them.
    revoking: usize,
    /// The user has exposed memory, which a peer may then reach for by mistake.
    pub(crate) was_used: bool,
    /// It closes with the connection.
    pub(crate) alive: watch::Sender<()>,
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
            alive: watch::Sender::default(),
            runtime,
        }
    }

    pub(super) fn is_revoking(&self) -> bool {
        self.revoking > 0
    }

    pub(super) fn is_bind_next(&self) -> bool {
        matches!(self.unposted.front(), Some(GrantStep::Bind(_)))
    }

    /// The next step, which counts as posted.
    pub(super) fn next_request(&mut self, id: u64) -> Option<(GrantStep, SendRequest<'_>)> {
        let step @ (GrantStep::Bind(grant) | GrantStep::Invalidate(grant)) =
            self.unposted.pop_front()?;
        let Some(Opening::Window(window)) = &self.by_id.get(&grant)?.opening else { return None };
        Some(match step {
            GrantStep::Bind(_) => (step, SendRequest::bind(id, window)),
            GrantStep::Invalidate(_) => (step, SendRequest::invalidate(id, window)),
        })
    }

    pub(super) fn complete(&mut self, step: GrantStep) {
        match step {
            GrantStep::Bind(id) => self.announce(id),
            GrantStep::Invalidate(id) => {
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

    pub(crate) fn open(&mut self, id: u64, grant: Grant) {
        let is_window = matches!(grant.opening, Some(Opening::Window(_)));
        self.by_id.insert(id, grant);
        if is_window { self.unposted.push_back(GrantStep::Bind(id)) } else { self.announce(id) }
    }

    /// Starts a revocation. If it gives the grant, [close](Grant::close) that on a blocking thread,
    /// and then call [`finish_revoking`](Self::finish_revoking).
    pub(crate) fn revoke(&mut self, id: u64) -> Option<Grant> {
        let grant = self.by_id.get(&id)?;
        self.revoking += 1;
        if let Some(Opening::Window(_)) = grant.opening {
            self.unposted.push_back(GrantStep::Invalidate(id));
            return None;
        }
        self.by_id.remove(&id)
    }

    /// Takes what [`Grant::close`] gave.
    pub(crate) fn finish_revoking(&mut self, id: u64, lent: Option<Grant>) {
        self.revoking -= 1;
        if let Some(grant) = lent {
            self.by_id.insert(id, grant);
            self.draining.push_back(id);
        }
    }
}
