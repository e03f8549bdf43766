//! What remote memory needs from its connection.

use std::any::Any;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{oneshot, watch};
use verbstream_pages::Memory;
use verbstream_verbs::RemoteAddress;

use super::Access;
use super::buffer::Registration;
use super::direct::Mapping;
use super::region::RegionFile;
use super::work::{Outcome, Work};
use crate::error::{Error, Result};

/// A call that may wait for a blocking thread. Cancelling it undoes it.
pub(crate) type SlowCall<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// One connection's way to its peer's memory.
pub(crate) trait RemoteDevice: Any + Send + Sync + UnwindSafe + RefUnwindSafe {
    fn terms(&self) -> Terms;

    /// Registers `memory` for buffers, or as the [landing](Terms::reads_need_landing) of one read.
    fn register(&self, memory: Arc<Memory>, is_landing: bool) -> SlowCall<'_, Registration>;

    /// Waits until the peer can reach that memory.
    fn expose(&self, exposed: Exposed) -> SlowCall<'_, Box<dyn Grant>>;

    /// Fails where [`submit`](Self::submit) would.
    fn check(&self, work: &Work) -> Result<()>;

    /// The peer's region at `start`, if this process maps it.
    fn mapping(&self, _start: RemoteAddress) -> Option<Arc<Mapping>> {
        None
    }

    /// Queues `work` behind all before it, and gives its id. A channel that closes unused stands for the
    /// [`fault`](Self::fault).
    fn submit(&self, work: Work) -> Result<(u64, oneshot::Receiver<Outcome>)>;

    /// Posts no more of that work.
    fn withdraw(&self, id: u64);

    /// Why the connection is over.
    fn fault(&self) -> Error;
}

/// What a device leaves to its caller.
#[derive(Clone, Copy, Default)]
pub(crate) struct Terms {
    /// A read fills only memory that the peer may write, and so never the user's.
    pub(crate) reads_need_landing: bool,
    /// Immediate data goes with its write, and not as a message after it.
    pub(crate) takes_immediates: bool,
    /// A longer region is exposed in parts of this length, which is a power of two.
    pub(crate) part_len: Option<usize>,
}

/// What a peer is to reach.
#[derive(Clone)]
pub(crate) struct Exposed {
    /// The whole region.
    pub(crate) memory: Arc<Memory>,
    pub(crate) range: Range<usize>,
    pub(crate) access: Access,
    pub(crate) file: Option<Arc<RegionFile>>,
    pub(crate) is_writable: bool,
    /// Only if the region is shared.
    pub(crate) registrations: Option<Arc<Registrations>>,
}

/// A range of a region, and its registration.
type Covered = (Range<usize>, Weak<dyn Any + Send + Sync>);

/// What devices have made of a shared region.
#[derive(Default)]
pub(crate) struct Registrations {
    /// It is locked while a device adds one.
    pub(crate) all: Mutex<Vec<Covered>>,
    /// It closes when the region is dropped.
    pub(crate) region: watch::Sender<()>,
}

/// A peer's access to some memory, which ends when this is dropped.
pub(crate) trait Grant: Send + Sync + UnwindSafe + RefUnwindSafe {
    fn start(&self) -> RemoteAddress;

    /// Drops it at once, and gives what waits until nothing uses the memory for that peer.
    fn revoke(self: Box<Self>) -> SlowCall<'static, ()>;
}

/// Unique in the process, so that no connection takes another's buffer for its own.
pub(crate) fn unique_id() -> u64 {
    // Relaxed: ids only have to differ, and to rise under a lock that orders the calls.
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}
