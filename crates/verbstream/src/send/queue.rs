//! The sending half.

use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::runtime::Handle;
use tokio::task::coop;
use verbstream_proto::Ending;
use verbstream_ring::BLOCK;
use verbstream_udp::socket::Losses;

use super::backlog::Offered;
use super::batch::BatchSend;
use super::message::Sending;
use super::writer::Writer;
use super::{Geometry, Outbox, SharedDoorbell, Wire};
use crate::remote::{MessageQueue, RemoteMemory, SlowCall};
use crate::{Error, ErrorKind, Result, TrySendError};

/// Sends messages. Clones share one send context, and each task's messages keep their order in it.
///
/// Await [`shutdown`](Self::shutdown) before the process exits. Only that or [`finish`](Self::finish)
/// gives the peer `None`. If the last handle is dropped with neither, the peer gets what was sent
/// and then [`PeerLost`](ErrorKind::PeerLost); see [`Config::abort_on_drop`](crate::Config::abort_on_drop).
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// # let (near, far) = verbstream::Connection::pair()?;
/// # let ((_, tx), (mut rx, _)) = (near.into_split(), far.into_split());
/// tx.send(b"one").await?;
/// tx.send_batch((0..100u32).map(u32::to_le_bytes)).await?;
/// tx.shutdown().await?;
/// assert_eq!(rx.waiting()?, 101);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// A message above the limit is [`MessageTooLarge`](ErrorKind::MessageTooLarge), and changes
/// nothing. The other errors are fatal: [`Closed`](ErrorKind::Closed) after a shutdown,
/// [`PeerClosed`](ErrorKind::PeerClosed) once the peer has dropped its receiver or disconnected
/// this end, or a fault.
#[derive(Clone)]
pub struct SendQueue(pub(super) Arc<ContextHandle>);

/// The clones of one handle, which occupy a context. The last handle to go ends the direction.
pub(super) struct ContextHandle(Writer);

impl Deref for ContextHandle {
    type Target = Writer;

    #[inline]
    fn deref(&self) -> &Writer {
        &self.0
    }
}

impl Drop for ContextHandle {
    fn drop(&mut self) {
        if self.outbox.return_context(self.state.index) {
            self.close(self.ending_of_drop());
        }
    }
}

/// Running totals of one sending direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SendStats {
    /// Times the other side was told of data: wake-ups, or posts to the device.
    pub doorbells: u64,
    /// Times a writer slept for want of room.
    pub waits: u64,
    /// Messages that were queued whole.
    pub messages: u64,
    /// Their payload bytes.
    pub bytes: u64,
    /// The bytes of send memory in use now, in whole blocks of 64: what has not left, and over shared
    /// memory what the peer has not read. Large messages in the pool count until they are read.
    pub queued: u64,
    /// [Loans](SendQueue::send_loan) that were copied, and not sent where they lay.
    pub copied_loans: u64,
    /// Over `udp://`, packets that this machine refused to send, for its firewall or a full queue.
    pub dropped: u64,
    /// Over `udp://`, ICMP errors about packets that were sent: no receiver, a firewall on the way, or
    /// a smaller path MTU. Hosts limit how many they send, so more may be lost.
    pub rejected: u64,
}

impl SendQueue {
    pub(crate) fn new(
        outbox: Arc<Outbox>,
        wire: Arc<dyn Wire>,
        bell: SharedDoorbell,
        geometry: Geometry,
    ) -> Result<Self> {
        let runtime = Handle::current();
        let state = outbox.take_context(&*wire, &runtime)?;
        let (context, waiters) = (state.context.clone(), state.waiters.clone());
        Ok(Self(Arc::new(ContextHandle(Writer {
            state,
            context,
            waiters,
            outbox,
            wire,
            bell,
            geometry,
            runtime,
        }))))
    }

    pub(crate) fn try_send_some<'a>(&self, messages: impl Iterator<Item = &'a [u8]>) -> usize {
        if self.0.state.is_holding.load(Relaxed) { 0 } else { self.0.try_send_some(messages) }
    }

    /// See `Message::reply`.
    #[inline]
    pub(crate) fn send_or_hold(&self, message: Offered<'_>) -> Result<()> {
        self.0.send_or_hold(message)
    }

    /// Waits for room, and queues `message`. It leaves with no further call while the runtime runs.
    ///
    /// A message above [`max_reserve`](Self::max_reserve) and 64 KiB is copied once, into a
    /// [loan](Self::loan). Without a pool it goes in pieces. Other writers may send meanwhile.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, nothing of the message is delivered. A send that is woken and then left
    /// unpolled for 50 ms lets other writers pass. If it is large and another large send takes its
    /// turn, it starts again when it is polled.
    #[inline]
    pub fn send(&self, message: &[u8]) -> impl Future<Output = Result<()>> + Send {
        Sending { writer: &self.0, message, progress: None }
    }

    /// [`send`](Self::send) with four bytes that the receiver finds in its completion, and here in
    /// [`Message::immediate`](crate::Message::immediate). They travel in network byte order.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) unless the connection is [plain](crate::Config::plain),
    /// and on iWARP.
    pub async fn send_with_immediate(&self, message: &[u8], immediate: u32) -> Result<()> {
        if !self.0.geometry.immediates || message.len() > self.max_message_size() {
            coop::consume_budget().await;
        }
        if !self.0.geometry.immediates {
            let text = "this queue cannot send immediate data; use `Config::plain` on InfiniBand or RoCE, \
                        or put the number in the message";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        self.0.check_size(message.len())?;
        let mut ticket = None;
        poll_fn(|cx| self.0.poll_send_immediate(cx, &mut ticket, message, immediate)).await
    }

    /// [`send`](Self::send) without waiting.
    ///
    /// If only the start of a large message can go, the rest is copied and sent in the background.
    /// Until then this context is full, and `flush` and `shutdown` wait for the peer to take it.
    /// A large message gives `Full` while other writers wait, and behind an open permit unless it
    /// fits whole.
    pub fn try_send(&self, message: &[u8]) -> Result<(), TrySendError> {
        self.0.try_send(Offered(message, None), false)
    }

    /// Sends every message, packed many to a claim. The iterator runs while the claim is open, so
    /// a slow one holds up the other writers of this context.
    ///
    /// # Cancel safety
    ///
    /// If it is cancelled or fails, a prefix of whole messages was sent.
    #[inline]
    pub fn send_batch<I>(&self, messages: I) -> impl Future<Output = Result<()>> + Send
    where
        I: IntoIterator,
        I::IntoIter: Send,
        I::Item: AsRef<[u8]> + Send,
    {
        let mut batch = BatchSend::new(messages.into_iter());
        poll_fn(move |cx| self.0.poll_send_batch(cx, &mut batch, false))
    }

    /// Waits until the first message is sent, adds as many more as fit, and says how many went.
    /// That is 0 only if `messages` is empty.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, none was sent.
    pub fn send_some<T>(&self, messages: &[T]) -> impl Future<Output = Result<usize>> + Send
    where
        T: AsRef<[u8]> + Sync,
    {
        let mut batch = BatchSend::new(messages.iter());
        poll_fn(move |cx| {
            let outcome = std::task::ready!(self.0.poll_send_batch(cx, &mut batch, true));
            // A failure after the first is left for the next call.
            std::task::Poll::Ready(if batch.sent > 0 {
                Ok(batch.sent)
            } else {
                outcome.map(|()| 0)
            })
        })
    }

    /// The largest `len` to reserve: by default 128 KiB over `shm://` and 16 KiB over `rdma://`.
    pub fn max_reserve(&self) -> usize {
        self.0.geometry.max_whole
    }

    /// The largest message: the smaller of the two ends' limits, and for datagrams, of their MTUs.
    pub fn max_message_size(&self) -> usize {
        self.0.geometry.max_message
    }

    /// A handle with a send context of its own, so that it does not contend with other writers,
    /// and its permits hold up nobody else. Order holds within a context, not between two.
    ///
    /// The context is free again when the handle and its clones are dropped.
    ///
    /// # Errors
    ///
    /// [`Overflow`](ErrorKind::Overflow) if all 16 contexts are in use, or
    /// [`LockedMemory`](ErrorKind::LockedMemory): over `rdma://` each registers 256 KiB.
    pub fn with_own_context(&self) -> Result<Self> {
        let state = self.0.outbox.take_context(&*self.0.wire, &self.0.runtime)?;
        let (context, waiters) = (state.context.clone(), state.waiters.clone());
        Ok(Self(Arc::new(ContextHandle(Writer {
            state,
            context,
            waiters,
            ..Writer::clone(&self.0)
        }))))
    }

    /// Waits until all that was committed, in any context, is in the peer's memory, read or not.
    ///
    /// Over `rdma://` that includes waiting for any open permit ahead of a committed message.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub async fn flush(&self) -> Result<()> {
        coop::consume_budget().await;
        self.0.flush().await
    }

    /// Ends this direction for every handle: the peer gets all that was accepted, and then `None`. It
    /// does not wait, so the runtime must go on running. Open permits are voided.
    pub fn finish(&self) {
        self.0.close(Ending::Finished);
    }

    /// [`finish`](Self::finish), and then waits for the peer to acknowledge all that was accepted, which
    /// needs no receive call there.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the shutdown goes on in the background. Call it again to wait for it.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut) if nothing moves for [`Config::close_timeout`](crate::Config::close_timeout),
    /// or [`PeerClosed`](ErrorKind::PeerClosed) if the peer dropped its receiver with messages unread.
    pub async fn shutdown(&self) -> Result<()> {
        self.finish();
        coop::consume_budget().await;
        self.0.outbox.wait_until(|| false).await
    }

    /// Ends the whole connection at once, with no end mark. The peer gets what had arrived, and then
    /// [`PeerLost`](ErrorKind::PeerLost). Calls at this end give [`Closed`](ErrorKind::Closed).
    /// A datagram sender drops what has not left.
    pub fn abort(&self) {
        self.0.abort(None);
    }

    /// [`abort`](Self::abort), with a reason that the peer finds in [`Error::peer_reason`]. It passes a
    /// full window. Only its first 255 bytes go, and none in plain mode or with datagrams.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> verbstream::Result<()> {
    /// # let (near, far) = verbstream::Connection::pair()?;
    /// # let ((_, tx), (mut rx, _)) = (near.into_split(), far.into_split());
    /// tx.abort_with("the disk is full");
    /// assert_eq!(rx.recv().await.unwrap_err().peer_reason(), Some("the disk is full"));
    /// # Ok(()) }
    /// ```
    pub fn abort_with(&self, reason: &str) {
        self.0.abort(Some(reason));
    }

    /// Waits until no send can succeed any more, and says why: a shutdown, an abort, a peer that has
    /// dropped its receiver, or a fault.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub async fn closed(&self) -> Error {
        coop::consume_budget().await;
        self.0.outbox.wait_until_stopped().await
    }

    /// A handle that exposes memory to the peer, and reads and writes the peer's.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) unless this is a connection to verbstream, or the connection's fault.
    /// Over `rdma://` the first call registers one page, so it may give [`LockedMemory`](ErrorKind::LockedMemory).
    pub fn remote_memory(&self) -> Result<RemoteMemory> {
        let text =
            "only a connection to one verbstream peer has remote memory; use one, or send messages";
        let device = self.0.wire.remote_device(&self.0.runtime);
        let device = device.ok_or_else(|| Error::new(ErrorKind::Unsupported, text))??;
        Ok(RemoteMemory::new(device, Arc::new(self.clone()), self.0.runtime.clone()))
    }

    /// The running totals, of all contexts.
    pub fn stats(&self) -> SendStats {
        self.0.stats()
    }
}

/// For a feed, whose subscribers are connections.
impl SendQueue {
    pub(crate) fn wire(&self) -> &Arc<dyn Wire> {
        &self.0.wire
    }

    /// Whether a record of `len` bytes can be sent as it is.
    pub(crate) fn takes_record(&self, len: usize) -> bool {
        len <= self.0.geometry.max_body.min(self.max_message_size())
    }

    pub(crate) async fn send_record(
        &self,
        record: (u64, &[u8]),
        counts: (usize, usize),
    ) -> Result<()> {
        let mut ticket = None;
        poll_fn(|cx| self.0.poll_send_record(cx, &mut ticket, record, counts)).await
    }

    /// [`shutdown`](Self::shutdown), with either ending.
    pub(crate) async fn end_with(&self, ending: Ending) -> Result<()> {
        self.0.close(ending);
        self.shutdown().await
    }

    pub(crate) fn peer_reads_nothing(&self) {
        self.0.outbox.peer_closed(true);
    }
}

impl MessageQueue for SendQueue {
    fn send_immediate(&self, immediate: u32) -> SlowCall<'_, ()> {
        let mut ticket = None;
        Box::pin(poll_fn(move |cx| self.0.poll_send_immediate(cx, &mut ticket, &[], immediate)))
    }
}

impl Writer {
    pub(super) fn stats(&self) -> SendStats {
        let Self { outbox, wire, .. } = self;
        let (doorbells, waits) = (wire.doorbells(), outbox.waits.load(Relaxed));
        let (queued, copied_loans) =
            (outbox.loans.in_flight() as u64, outbox.copied_loans.load(Relaxed));
        let Losses { dropped, rejected, .. } = wire.losses();
        outbox.contexts().fold(
            SendStats {
                doorbells,
                waits,
                queued,
                copied_loans,
                dropped,
                rejected,
                ..SendStats::default()
            },
            |sum, state| {
                let (messages, bytes) = state.counter.count(0, 0);
                let queued = sum.queued + (state.context.in_use() * BLOCK) as u64;
                SendStats {
                    messages: sum.messages + messages,
                    bytes: sum.bytes + bytes,
                    queued,
                    ..sum
                }
            },
        )
    }
}

impl fmt::Debug for SendQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendQueue").field("context", &self.0.state.index).finish_non_exhaustive()
    }
}
