//! What remote memory needs from its connection.

use std::any::Any;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::sync::Arc;

use tokio::sync::oneshot;
use verbstream_pages::Memory;
use verbstream_verbs::RemoteAddress;

use super::buffer::{Guard, Registration};
use super::work::{Outcome, Work};
use super::{Access, Descriptor};
use crate::error::{Error, Result};

/// A call that waits for a blocking thread. Cancelling it undoes it.
pub(crate) type SlowCall<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// One connection's way to its peer's memory. A channel that closes unused stands for its
/// [`fault`](Self::fault).
pub(crate) trait RemoteDevice: Any + Send + Sync + UnwindSafe + RefUnwindSafe {
    /// Registers `memory` for buffers.
    fn register(&self, memory: Arc<Memory>) -> SlowCall<'_, Registration>;

    /// Whether a read fills only memory that the peer may write.
    fn reads_need_landing(&self) -> bool;

    /// Registers `memory`, to which there must never be a reference, for one such read.
    fn register_landing(&self, memory: Arc<Memory>) -> SlowCall<'_, Registration>;

    /// Waits until the peer can reach `memory`.
    fn expose(&self, memory: Arc<Memory>, access: Access) -> SlowCall<'_, Granted>;

    /// Fails where [`submit`](Self::submit) would.
    fn check(&self, work: &Work, target: Descriptor, offset: u64) -> Result<()>;

    /// Queues `work` behind all before it, and gives its id.
    fn submit(
        &self,
        work: Work,
        target: Descriptor,
        offset: u64,
    ) -> Result<(u64, oneshot::Receiver<Outcome>)>;

    /// Posts no more of that work.
    fn withdraw(&self, id: u64);

    /// Why the connection is over.
    fn fault(&self) -> Error;
}

/// The user's hold on a region that the peer can reach.
pub(crate) struct Granted {
    pub(crate) start: RemoteAddress,
    /// Dropping it revokes the region.
    pub(crate) guard: Guard,
    /// Says when the device has finished with the memory.
    pub(crate) closed: oneshot::Receiver<Result<()>>,
}
