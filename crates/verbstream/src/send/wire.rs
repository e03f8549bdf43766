//! What a transport does for its senders.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use tokio::runtime::Handle;

use verbstream_proto::FeedOffer;
use verbstream_ring::{Context, Doorbell};

use crate::remote::RemoteDevice;
use crate::{Error, Result};

/// The sizes that a transport gives its writers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    /// Bytes to leave free before each record's body.
    pub(crate) headroom: usize,
    /// The largest body of a record, with a piece's prefix.
    pub(crate) max_body: usize,
    /// The largest message that goes in one record.
    pub(crate) max_whole: usize,
    pub(crate) max_message: usize,
    /// A message may have immediate data. It is committed as a whole first piece, with that as its id.
    pub(crate) immediates: bool,
    /// The receiver's core reads the very memory that writers fill.
    pub(crate) is_shared: bool,
    /// A commit that changes any of these bits of the position calls [`Wire::reap`], and starts the idle clock.
    pub(crate) reap_mask: u64,
}

/// The position that each context must reach.
pub(crate) type FlushTicket = [u64; verbstream_proto::MAX_CONTEXTS];

/// The transport under a [`SendQueue`](super::SendQueue). No method blocks, unless it says so.
pub(crate) trait Wire: Send + Sync {
    /// Makes context `index`. It succeeds at most once for each.
    fn open_context(&self, index: usize) -> Result<Arc<Context>>;

    /// The doorbell said that nobody is looking at the contexts.
    fn wake(&self);

    /// Looks for completions and credit now, for a writer that may never yield to the driver.
    fn reap(&self) {}

    /// A writer is about to sleep, so [`Outbox::wake_writers`](super::Outbox::wake_writers) must
    /// follow the next credit.
    fn await_credit(&self) {}

    /// Sends the abort mark of a large message.
    fn abort_message(&self, context: usize, id: u32);

    /// Ends the whole connection at once, with no end mark. Its own waiters get `error`, and the peer
    /// gets `reason`.
    fn fail(&self, error: Error, reason: Option<&str>);

    /// Asks the peer for its end mark, once, and has the driver look at the close deadline. Returns
    /// whether the peer can be asked.
    fn stop_peer(&self) -> bool {
        false
    }

    /// Whether the end mark is on its way to a peer that has yet to acknowledge it.
    fn has_sent_end(&self) -> bool {
        false
    }

    /// Whether a message would leave at once, and the next would wait for the driver.
    fn is_idle(&self) -> bool {
        false
    }

    /// Starts a flush of all that is committed, and gives its ticket.
    fn start_flush(&self) -> FlushTicket {
        FlushTicket::default()
    }

    /// Whether that flush is done. [`Outbox::notify`](super::Outbox::notify) follows a change.
    fn is_flushed(&self, _ticket: &FlushTicket) -> bool {
        true
    }

    /// Sends the end mark once every context is closed and its last claim finished. Called again
    /// when a context closes late.
    fn end(&self);

    /// The way to the peer's memory, if there is one. Slow work goes to `runtime`.
    fn remote_device(&self, _runtime: &Handle) -> Option<Result<Arc<dyn RemoteDevice>>> {
        None
    }

    /// The end mark will follow what is still to be sent, so that must not wait for the peer's program.
    fn expect_end(&self) {}

    /// Has the peer read a feed in place, if it can and may. Gives the bell that it arms to hear of messages, for
    /// which [`wake`](Self::wake) is then due, and the one that it rings as it reads.
    fn offer_feed(
        &self,
        _offer: FeedOffer,
        _files: &[BorrowedFd<'_>],
    ) -> Option<[SharedDoorbell; 2]> {
        None
    }

    /// What a higher layer keeps with the queue.
    fn extension(&self) -> Option<&dyn Any> {
        None
    }

    /// A count that rises while bytes leave or arrive, where the contexts do not show that.
    fn progress(&self) -> u64 {
        0
    }

    /// The system calls or posts that told the other side of data.
    fn doorbells(&self) -> u64;

    /// The datagrams that are known to be lost.
    fn losses(&self) -> verbstream_udp::socket::Losses {
        verbstream_udp::socket::Losses::default()
    }

    /// The cause and the remedy for a message of `len` bytes, which is above `limit`.
    fn too_large(&self, len: usize, limit: usize) -> String {
        format!(
            "the message has {len} bytes, and this connection's limit is {limit}; split it, or raise \
             `Config::max_message_size` at both ends, and any `Config::max_receive_size` at the peer"
        )
    }
}

/// A doorbell, wherever it lives.
#[derive(Clone, Debug)]
pub(crate) struct SharedDoorbell {
    doorbell: NonNull<Doorbell>,
    _owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: it is a shared reference to an atomic, with the `Send + Sync` owner of that atomic.
unsafe impl Send for SharedDoorbell {}
// SAFETY: as above.
unsafe impl Sync for SharedDoorbell {}

impl SharedDoorbell {
    pub(crate) fn on_heap() -> Self {
        let owner = Arc::new(Doorbell::default());
        Self { doorbell: NonNull::from(&*owner), _owner: owner }
    }

    /// # Safety
    ///
    /// `doorbell` must be aligned, and valid for atomic access while `owner` lives.
    pub(crate) unsafe fn at(
        doorbell: NonNull<Doorbell>,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { doorbell, _owner: owner }
    }
}

impl Deref for SharedDoorbell {
    type Target = Doorbell;

    #[inline]
    fn deref(&self) -> &Doorbell {
        // SAFETY: both constructors tie it to the owner that we hold.
        unsafe { self.doorbell.as_ref() }
    }
}
