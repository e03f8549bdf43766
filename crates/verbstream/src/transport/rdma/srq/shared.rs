//! The objects that members share, and a listener's list of them.

use std::future::poll_fn;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::task::Poll;

use tokio::task::AbortHandle;
use verbstream_verbs::raw::SharedReceiveQueue;
use verbstream_verbs::{
    CompletionQueue, Device, DeviceEvents, LockBudget, MemoryRegion, ProtectionDomain,
};

use super::pool::SrqPool;
use super::sizes::{SrqSizes, Terms};
use crate::link::Standby;
use crate::nic::{Completions, domain, needing, register};
use crate::transport::rdma::requests::{Depths, register_beacon};
use crate::{Config, Error, ErrorKind, Result, lock};

/// The default of `Config::max_peers`: as many as fit in 8 MiB of locked memory, with a card's queues.
pub(crate) const MAX_PEERS: usize = 256;

/// A listener's shared queues, one for each device that has peers.
#[derive(Default)]
pub(crate) struct SrqRegistry {
    open: Mutex<Vec<Weak<SharedReceives>>>,
    /// Held while one is made, which takes milliseconds. Each channel closes once its queue's
    /// memory is unlocked.
    making: Mutex<Vec<(Weak<SharedReceives>, mpsc::Receiver<()>)>>,
}

impl SrqRegistry {
    /// Hands each peer the completions that have come for it.
    pub(crate) fn refresh(&self) {
        lock(&self.open).iter().filter_map(Weak::upgrade).for_each(|srq| srq.refresh());
    }

    /// It may register memory, so it blocks.
    pub(crate) fn on(&self, device: &Device, config: &Config) -> Result<Arc<SharedReceives>> {
        let mut made = lock(&self.making);
        let mut open = lock(&self.open);
        open.retain(|srq| srq.strong_count() > 0);
        if let Some(srq) = open
            .iter()
            .filter_map(Weak::upgrade)
            .find(|srq| srq.domain.device() == device && srq.is_sound())
        {
            return Ok(srq);
        }
        drop(open);
        // Two may not fit the limit on locked memory, so one that is going is waited for.
        made.retain(|(srq, unlocked)| srq.strong_count() > 0 || unlocked.recv().is_ok());
        let (locked, unlocked) = mpsc::channel();
        let srq =
            Arc::new(SharedReceives::new(device, config, locked).map_err(
                |error| match error.kind() {
                    kind @ (ErrorKind::LockedMemory | ErrorKind::InvalidInput) => {
                        Error::new(kind, format_args!("{error}; or lower `Config::max_peers`"))
                    }
                    _ => error,
                },
            )?);
        lock(&self.open).push(Arc::downgrade(&srq));
        made.push((Arc::downgrade(&srq), unlocked));
        Ok(srq)
    }
}

/// What the members on one device share.
pub(crate) struct SharedReceives {
    pub(super) sizes: SrqSizes,
    /// For making queue pairs without the lock of `pool`. It goes before the slots.
    pub(super) receives: Option<SharedReceiveQueue>,
    events: Mutex<DeviceEvents>,
    pub(super) pool: Arc<Mutex<SrqPool>>,
    /// Runs [`route_completions`].
    task: AbortHandle,
    pub(super) completions: Arc<CompletionQueue>,
    pub(super) slots: Arc<MemoryRegion>,
    /// The send buffers, and then each member's buffers for control messages.
    pub(super) sends: MemoryRegion,
    pub(super) beacon: Option<MemoryRegion>,
    pub(super) domain: ProtectionDomain,
    _locked: mpsc::Sender<()>,
}

impl SharedReceives {
    fn new(device: &Device, config: &Config, locked: mpsc::Sender<()>) -> Result<Self> {
        let (domain, limits) = (domain(device, config)?, device.limits().map_err(Error::verbs)?);
        let budget = LockBudget::now();
        let mut terms = Terms {
            members: config.max_peers.unwrap_or(MAX_PEERS),
            window_len: config.window_bytes(),
            has_srq: limits.max_shared_queues > 0,
            sends: Depths::queue_for_shared(device),
            room: budget.room(),
            ring_len: 0,
        };
        if terms.room.is_some() {
            // What fails here fails again below, with a better explanation.
            terms.ring_len = domain.ring_len(terms.capacity()).unwrap_or(0);
        }
        let make = |sizes: SrqSizes| {
            let sizes = if config.max_peers.is_none() { sizes.within(&limits) } else { sizes };
            Self::with_sizes(domain.clone(), sizes, locked.clone())
        };
        let [first, smaller @ ..] = SrqSizes::choices(terms, budget);
        let made = smaller.into_iter().fold(make(first), |made, sizes| match made {
            Err(error) if error.kind() == ErrorKind::LockedMemory => make(sizes),
            made => made,
        })?;
        tracing::info!(
            locked_memory = %budget,
            max_peers = made.sizes.terms.members,
            packet_len = made.sizes.packet_len,
            copies_replies = made.sizes.is_staged(),
            "sized the shared queues of {}",
            device.name()
        );
        Ok(made)
    }

    fn with_sizes(
        domain: ProtectionDomain,
        sizes: SrqSizes,
        _locked: mpsc::Sender<()>,
    ) -> Result<Self> {
        let (device, terms) = (domain.device(), sizes.terms);
        let polled = Completions::new(device, sizes.completions())?;
        let completions = polled.queue().clone();
        let receives = terms
            .has_srq
            .then(|| SharedReceiveQueue::new(&domain, &completions, sizes.slots() as u32));
        let receives = receives.transpose().map_err(Error::verbs)?;
        let events =
            receives.as_ref().map_or_else(|| completions.events(), SharedReceiveQueue::events);
        let events = Mutex::new(events.map_err(Error::verbs)?);
        let lens = [sizes.slots() * sizes.packet_len, sizes.send_memory()];
        let explain = |error| needing(error, "the queue", &lens);
        let region = |len| register(&domain, len).map_err(explain);
        let (slots, sends) = (Arc::new(region(lens[0])?), region(lens[1])?);
        let beacon = register_beacon(&domain).map_err(explain)?;
        let pool =
            Arc::new(Mutex::new(SrqPool::new(sizes, receives.clone(), slots.clone(), polled)));
        let task = tokio::spawn(route_completions(Arc::downgrade(&pool))).abort_handle();
        Ok(Self {
            sizes,
            receives,
            events,
            pool,
            task,
            completions,
            slots,
            sends,
            beacon,
            domain,
            _locked,
        })
    }

    /// One that has failed takes no newcomer, who would fail with it and keep it alive for the next.
    fn is_sound(&self) -> bool {
        let mut events = lock(&self.events);
        let fatal = std::iter::from_fn(|| events.try_next()).find(|event| event.is_fatal());
        let mut pool = lock(&self.pool);
        if let Some(event) = fatal {
            pool.fail(Error::new(ErrorKind::Device, event));
        }
        pool.fault.is_none()
    }

    pub(super) fn refresh(&self) {
        lock(&self.pool).route(None);
    }
}

impl Drop for SharedReceives {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Hands members their completions whenever the device notifies. It keeps the queue armed, except
/// while members are polling it.
async fn route_completions(pool: Weak<Mutex<SrqPool>>) {
    let mut standby = Standby::new();
    poll_fn(|cx| {
        let Some(pool) = pool.upgrade() else { return Poll::Ready(()) };
        loop {
            // Members arm too, so the events are read under their lock.
            let mut pool = lock(&pool);
            let is_notified = match pool.completions.poll_notified(cx) {
                Poll::Ready(Err(error)) => {
                    pool.fail(error);
                    return Poll::Ready(());
                }
                polled => polled.is_ready(),
            };
            pool.is_armed &= !is_notified;
            if !standby.holds(cx, pool.member_polls) {
                pool.arm();
            } else if is_notified {
                pool.route(None);
            }
            if !is_notified {
                return Poll::Pending;
            }
        }
    })
    .await;
}
