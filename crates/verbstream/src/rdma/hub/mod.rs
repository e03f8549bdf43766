//! What the peers of one queue share on one device: a protection domain, a receive queue, a
//! completion queue, and the registered memory for both directions.
//!
//! The first peer makes it and the last takes it away, so it never keeps a removed device open.

mod layout;
mod loans;
mod pool;
mod router;
mod seat;

pub(super) use seat::{Place, Seat};

use std::future::poll_fn;
use std::sync::{Arc, Mutex, Weak, mpsc};

use tokio::task::AbortHandle;
use verbstream_cq::{CompletionStream, Options, Watcher};
use verbstream_verbs::raw::SharedReceiveQueue;
use verbstream_verbs::{
    CompletionChannel, CompletionQueue, Device, DeviceEvents, MemoryRegion, ProtectionDomain,
};

use super::hardware::{beacon, register};
use crate::nic::needing;
use crate::{Config, Error, ErrorKind, Result, Wait, lock};
use layout::Layout;
use pool::Pool;
use router::Router;

/// The default of `Config::max_peers`: as many as fit in 8 MiB of locked memory, with a card's queues.
pub(crate) const MAX_PEERS: usize = 256;

/// A listener's hubs, one for each device that has peers.
#[derive(Default)]
pub(crate) struct Hubs {
    open: Mutex<Vec<Weak<Hub>>>,
    /// Held while a hub is made, which takes milliseconds. Each channel closes once its hub's
    /// memory is unlocked.
    making: Mutex<Vec<(Weak<Hub>, mpsc::Receiver<()>)>>,
}

impl Hubs {
    /// Hands each peer the completions that have come for it.
    pub(crate) fn refresh(&self) {
        lock(&self.open).iter().filter_map(Weak::upgrade).for_each(|hub| hub.refresh());
    }

    /// It may register memory, so it blocks.
    pub(super) fn on(&self, device: &Device, config: &Config) -> Result<Arc<Hub>> {
        let mut made = lock(&self.making);
        let mut open = lock(&self.open);
        open.retain(|hub| hub.strong_count() > 0);
        if let Some(hub) = open
            .iter()
            .filter_map(Weak::upgrade)
            .find(|hub| hub.domain.device() == device && hub.is_sound())
        {
            return Ok(hub);
        }
        drop(open);
        // Two hubs may not fit the limit on locked memory, so one that is going is waited for.
        made.retain(|(hub, unlocked)| hub.strong_count() > 0 || unlocked.recv().is_ok());
        let (locked, unlocked) = mpsc::channel();
        let hub =
            Arc::new(Hub::new(device, config, locked).map_err(|error| match error.kind() {
                kind @ (ErrorKind::LockedMemory | ErrorKind::InvalidInput) => {
                    Error::new(kind, format_args!("{error}; or lower `Config::max_peers`"))
                }
                _ => error,
            })?);
        lock(&self.open).push(Arc::downgrade(&hub));
        made.push((Arc::downgrade(&hub), unlocked));
        Ok(hub)
    }
}

pub(crate) struct Hub {
    layout: Layout,
    /// For making queue pairs without the lock of `pool`, which has the slots and so goes later.
    receives: SharedReceiveQueue,
    events: Mutex<DeviceEvents>,
    pool: Arc<Mutex<Pool>>,
    router: Watcher<Router>,
    /// Routes completions whenever the device signals.
    task: AbortHandle,
    completions: Arc<CompletionQueue>,
    /// The send buffers, and then each seat's places for control messages.
    sends: MemoryRegion,
    beacon: Option<MemoryRegion>,
    domain: ProtectionDomain,
    _locked: mpsc::Sender<()>,
}

impl Hub {
    fn new(device: &Device, config: &Config, locked: mpsc::Sender<()>) -> Result<Self> {
        let layout = Layout::new(config.max_peers.unwrap_or(MAX_PEERS), config.window_bytes());
        let domain = ProtectionDomain::new(device).map_err(Error::verbs)?;
        let channel = CompletionChannel::new(device).map_err(Error::verbs)?;
        let completions = CompletionQueue::with_channel(&channel, layout.completions() as u32);
        let completions = Arc::new(completions.map_err(Error::verbs)?);
        let receives = SharedReceiveQueue::new(&domain, &completions, layout.slots() as u32);
        let receives = receives.map_err(Error::verbs)?;
        let events = Mutex::new(receives.events().map_err(Error::verbs)?);
        let lens = [layout.slots() * layout.packet_len, layout.send_memory()];
        let region =
            |len| register(&domain, len).map_err(|error| needing(error, "the queue", &lens));
        let (slots, sends) = (region(lens[0])?, region(lens[1])?);
        let beacon = beacon(&domain).map_err(|error| needing(error, "the queue", &lens))?;
        let pool = Arc::new(Mutex::new(Pool::new(layout, receives.clone(), slots)));
        let router = Router::new(channel, completions.clone(), Arc::downgrade(&pool))?;
        let stream = CompletionStream::with_options(router, Options::new().wait(Wait::Sleep));
        let (router, mut pump, routed) = (stream.watcher(), stream.pump(), Arc::downgrade(&pool));
        let task = tokio::spawn(async move {
            let error = poll_fn(|cx| pump.poll_drain(cx)).await;
            if let Some(pool) = routed.upgrade() {
                lock(&pool).fail(Error::from_queue(error));
            }
        });
        Ok(Self {
            layout,
            receives,
            events,
            _locked: locked,
            pool,
            router,
            task: task.abort_handle(),
            completions,
            sends,
            beacon,
            domain,
        })
    }

    /// A failed hub takes no newcomer, who would fail with it and keep it alive for the next.
    fn is_sound(&self) -> bool {
        let mut events = lock(&self.events);
        let fatal = std::iter::from_fn(|| events.try_next()).find(|event| event.is_fatal());
        let mut pool = lock(&self.pool);
        if let Some(event) = fatal {
            pool.fail(Error::new(ErrorKind::Device, event));
        }
        pool.fault.is_none()
    }

    fn refresh(&self) {
        self.router.drain();
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.task.abort();
    }
}
