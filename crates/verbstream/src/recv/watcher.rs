//! Counting without taking.

use super::AnySource;
use crate::{Error, Result, Stats};

/// Counts the waiting messages of a [`RecvQueue`](crate::RecvQueue) from any task. It sees those
/// still in the device, even while the receiver is busy.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// # let (near, far) = verbstream::Connection::pair()?;
/// # let ((_, tx), (rx, _)) = (near.into_split(), far.into_split());
/// let watcher = rx.watcher();
/// tx.send(b"urgent").await?;
/// assert_eq!(watcher.wait_for(1).await?, 1);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// The queue's fault once no message is waiting, or [`Closed`](crate::ErrorKind::Closed) if the
/// queue was dropped before its end.
#[derive(Clone, Debug)]
pub struct Watcher(pub(super) verbstream_cq::Watcher<AnySource>);

impl Watcher {
    /// How many messages are waiting.
    pub fn waiting(&self) -> Result<usize> {
        self.0.waiting().map_err(Error::from_queue)
    }

    /// Like [`RecvQueue::wait_for`](crate::RecvQueue::wait_for). An `n` above the window can only
    /// be reached once the receiver's last batch has gone back.
    ///
    /// # Cancel safety
    ///
    /// It takes nothing, so it is cancel safe.
    pub async fn wait_for(&self, n: usize) -> Result<usize> {
        self.0.wait_for(n).await.map_err(Error::from_queue)
    }

    /// The queue's running totals.
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }
}
