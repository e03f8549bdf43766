//! Several consumers of one queue.

use verbstream_cq::SharedStream;

use super::{AnySource, Message};
use crate::{Error, Result, TryRecvError};

/// A queue that several tasks receive from. Each message goes to one of them.
///
/// Cancel safety and errors are those of [`RecvQueue`](crate::RecvQueue). Dropping the last clone
/// drops the queue.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// # let (near, far) = verbstream::Connection::pair()?;
/// # let ((_, tx), (rx, _)) = (near.into_split(), far.into_split());
/// let shared = rx.into_shared();
/// let worker = shared.clone();
/// let job = tokio::spawn(async move { worker.recv().await });
/// tx.send(b"job").await?;
/// assert_eq!(job.await.unwrap()?.unwrap(), "job");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct SharedRecvQueue(pub(super) SharedStream<AnySource>);

impl SharedRecvQueue {
    /// Waits for one message. `None` is the end.
    pub async fn recv(&self) -> Result<Option<Message>> {
        let mut message = None;
        let copied = self.0.copy(1, |run, indices| message = Message::from_run(run, indices.start));
        copied.await.map_err(Error::from_queue)?;
        Ok(message)
    }

    /// [`recv`](Self::recv) without waiting.
    pub fn try_recv(&self) -> Result<Message, TryRecvError> {
        let mut message = None;
        self.0
            .try_copy(1, |run, indices| message = Message::from_run(run, indices.start))
            .map_err(TryRecvError::from_queue)?;
        message.ok_or(TryRecvError::Empty)
    }

    /// Waits for one message, appends up to `n` to `messages`, and says how many: 0 at the end.
    pub async fn recv_many(&self, messages: &mut Vec<Message>, n: usize) -> Result<usize> {
        let copied = self.0.copy(n, |run, indices| Message::extend(messages, run, indices));
        copied.await.map_err(Error::from_queue)
    }

    /// How many messages are waiting, those still in the device too.
    pub fn waiting(&self) -> Result<usize> {
        self.0.waiting().map_err(Error::from_queue)
    }
}
