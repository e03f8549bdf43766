//! Messages, borrowed and owned.

use std::fmt;
use std::net::SocketAddr;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;

use super::chunk::ChunkPart;
use super::lender::LentSlot;
use super::metadata::Metadata;
use super::run::{Backing, Run, UNNUMBERED};
use crate::send::Offered;
use crate::{Error, ErrorKind, PeerId, Result, SendQueue};

/// A message of a [`Batch`](crate::Batch), read in place. It derefs to its payload.
#[derive(Clone, Copy)]
pub struct MessageRef<'a> {
    pub(super) payload: &'a [u8],
    pub(super) run: &'a Run,
    pub(super) index: usize,
}

impl<'a> MessageRef<'a> {
    #[inline]
    pub(super) fn new(run: &'a Run, index: usize) -> Option<Self> {
        run.message(index).map(|payload| Self { payload, run, index })
    }

    /// The payload, for as long as the batch is borrowed.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// The way back to the sender, in a queue of many peers.
    #[inline]
    pub fn reply_to(&self) -> Option<&'a SendQueue> {
        self.run.peer().map(|peer| &peer.replies.sender)
    }

    /// An owned message: a copy, unless the message is on the heap already, or is a datagram or a
    /// large message whose place can be spared.
    #[inline(always)]
    pub fn to_message(&self) -> Message {
        let payload = match &self.run.backing {
            Backing::Chunk(chunk) => Payload::Shared(ChunkPart::new(chunk, chunk, self.payload)),
            _ => self.own_payload(),
        };
        Message(payload, self.run.metadata.clone(), self.number())
    }

    fn own_payload(&self) -> Payload {
        match (self.run.lend(self.payload), &self.run.backing) {
            (Some(slot), _) => Payload::Lent(slot),
            (None, Backing::Heap(bytes) | Backing::Detached(bytes)) if self.run.count() == 1 => {
                Payload::Heap(bytes.clone())
            }
            (None, Backing::Loan(loan)) => Payload::Heap(
                loan.to_owned().unwrap_or_else(|| Bytes::copy_from_slice(self.payload)),
            ),
            _ => Payload::Heap(Bytes::copy_from_slice(self.payload)),
        }
    }

    #[inline(always)]
    fn number(&self) -> u64 {
        self.run.sequence_of(self.index)
    }

    #[inline]
    fn metadata(&self) -> Option<&'a Metadata> {
        self.run.metadata.as_deref()
    }
}

/// An owned message. It may be kept for ever, and never stalls its queue. It derefs to its payload.
///
/// Small messages that came together share one allocation, of at most 4 KiB.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// # let (near, far) = verbstream::Connection::pair()?;
/// # let ((_, tx), (mut rx, _)) = (near.into_split(), far.into_split());
/// tx.send(b"hello").await?;
/// let message = rx.recv().await?.unwrap();
/// drop(rx);
/// assert!(message.starts_with(b"he"));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Message(Payload, Option<Arc<Metadata>>, u64);

/// The others could be a `Bytes` too, but only at the cost of an allocation.
#[derive(Clone)]
enum Payload {
    Heap(Bytes),
    Lent(LentSlot),
    Shared(ChunkPart),
}

impl Message {
    /// The payload.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        match &self.0 {
            Payload::Heap(bytes) => bytes,
            Payload::Lent(slot) => slot.as_ref(),
            Payload::Shared(part) => part.as_ref(),
        }
    }

    /// The way back to the sender, in a queue of many peers. It stays open while this message is
    /// kept, so keep [`into_bytes`](Self::into_bytes) if the peer waits for the end mark.
    pub fn reply_to(&self) -> Option<&SendQueue> {
        self.metadata()?.peer.as_ref().map(|peer| &peer.replies.sender)
    }

    /// The payload, without a copy.
    pub fn into_bytes(self) -> Bytes {
        match self.0 {
            Payload::Heap(bytes) => bytes,
            Payload::Lent(slot) => Bytes::from_owner(slot),
            Payload::Shared(part) => Bytes::from_owner(part),
        }
    }

    fn number(&self) -> u64 {
        self.2
    }

    fn metadata(&self) -> Option<&Metadata> {
        self.1.as_deref()
    }

    /// Message `index` of `run`.
    #[inline(always)]
    pub(super) fn in_chunk(run: &Run, index: usize) -> Self {
        let part =
            ChunkPart::of(run, index).expect("the cursor's copy is a chunk with that message");
        Self(Payload::Shared(part), run.metadata.clone(), run.sequence_of(index))
    }

    #[inline(always)]
    pub(super) fn from_run(run: &Run, index: usize) -> Option<Self> {
        MessageRef::new(run, index).map(|message| message.to_message())
    }

    /// Appends these messages of `run` to `messages`, with one copy for each chunk of them.
    pub(super) fn extend(messages: &mut Vec<Self>, run: &Run, mut indices: Range<usize>) {
        messages.reserve(indices.len());
        while !indices.is_empty() {
            let Some((original, count)) = run.chunk(indices.clone()) else {
                messages.extend(indices.next().and_then(|index| Self::from_run(run, index)));
                continue;
            };
            let chunk = Arc::from(original);
            messages.extend(run.payloads(indices.start, count).zip(indices.clone()).map(
                |(payload, index)| {
                    Self(
                        Payload::Shared(ChunkPart::new(&chunk, original, payload)),
                        run.metadata.clone(),
                        run.sequence_of(index),
                    )
                },
            ));
            indices.start += count;
        }
    }
}

impl From<Message> for Bytes {
    fn from(message: Message) -> Self {
        message.into_bytes()
    }
}

impl From<Message> for Vec<u8> {
    fn from(message: Message) -> Self {
        message.into_bytes().into()
    }
}

#[cold]
pub(super) fn no_peer() -> Error {
    let text =
        "only a message of a queue of many peers can be answered; use the connection's `SendQueue`";
    Error::new(ErrorKind::Unsupported, text)
}

macro_rules! impl_message {
    ($type:ty, $name:literal) => {
        impl $type {
            /// Who sent it, in a queue of many peers.
            #[inline]
            pub fn peer(&self) -> Option<PeerId> {
                self.metadata()?.peer.as_ref().map(|peer| peer.id)
            }

            /// Sends `answer` to the peer that sent this, in a queue of many peers. It never waits.
            ///
            /// If that peer's window is full, the answer is copied and the peer is paused until its
            /// answers have left. So a client that does not read holds up nobody, and costs only
            /// the answers to what was already received. Answers keep their order among themselves.
            ///
            /// Those that wait count in the queue's [budget](crate::Config::spill_limit). While that is
            /// overdrawn, a call gives one request at a time, and a peer that reads nothing for
            /// [`link_timeout`](crate::Config::link_timeout) is aborted.
            ///
            /// # Errors
            ///
            /// Those of [`SendQueue::send`], or [`Unsupported`](ErrorKind::Unsupported) in any other
            /// queue.
            #[inline]
            pub fn reply(&self, answer: &[u8]) -> Result<()> {
                self.answer(Offered(answer, None))
            }

            /// [`reply`](Self::reply), but an answer that has to wait is kept and not copied.
            #[inline]
            pub fn reply_bytes(&self, answer: Bytes) -> Result<()> {
                self.answer(Offered(&answer, Some(&answer)))
            }

            #[inline]
            fn answer(&self, answer: Offered<'_>) -> Result<()> {
                let peer = self.metadata().and_then(|metadata| metadata.peer.as_ref());
                peer.ok_or_else(no_peer)?.replies.sender.send_or_hold(answer)
            }

            /// The sender's address, for a datagram.
            #[inline]
            pub fn source(&self) -> Option<SocketAddr> {
                self.metadata()?.source
            }

            /// The address or group that a datagram was sent to.
            #[inline]
            pub fn destination(&self) -> Option<SocketAddr> {
                self.metadata()?.destination
            }

            /// When it arrived, if the transport records that.
            #[inline]
            pub fn timestamp(&self) -> Option<SystemTime> {
                self.metadata()?.timestamp
            }

            /// The immediate data that came with it, over verbs.
            #[inline]
            pub fn immediate(&self) -> Option<u32> {
                self.metadata()?.immediate
            }

            /// Its number, from 0, if it was [published](crate::Listener::into_send_queue). That shows a gap, a late
            /// start and a restarted publisher.
            #[inline]
            pub fn sequence(&self) -> Option<u64> {
                Some(self.number()).filter(|&number| number != UNNUMBERED)
            }
        }

        impl Deref for $type {
            type Target = [u8];

            #[inline]
            fn deref(&self) -> &[u8] {
                self.payload()
            }
        }

        impl AsRef<[u8]> for $type {
            #[inline]
            fn as_ref(&self) -> &[u8] {
                self.payload()
            }
        }

        /// Compares payloads.
        impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for $type {
            fn eq(&self, other: &T) -> bool {
                self.payload() == other.as_ref()
            }
        }

        impl Eq for $type {}

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let start = self[..self.len().min(32)].escape_ascii();
                write!(f, "{}({} bytes, starting \"{start}\")", $name, self.len())
            }
        }
    };
}

impl_message!(MessageRef<'_>, "MessageRef");
impl_message!(Message, "Message");
