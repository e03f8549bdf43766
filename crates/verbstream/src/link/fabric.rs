//! What a link needs from the device or socket beneath it.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll};

use verbstream_pages::Memory;
use verbstream_proto::{CONTROL_LEN, Link};

use super::contexts::SendContexts;
use super::packetizer::Packet;

use crate::error::{Error, Result};

/// Carries packets reliably and in order, each into a receive slot of the peer. No method waits, and
/// every error but that of `open_context` is fatal.
///
/// # Safety
///
/// The bytes of a packet that has arrived stay valid and unchanged until its slot is posted again or
/// given to the [`SlotKeeper`]. Those of a request are not read once it has completed.
pub(crate) unsafe trait Fabric: Send + Sized + 'static {
    /// Whether [`is_quiet`](Self::is_quiet) is worth a lock.
    const CAN_BE_QUIET: bool = false;
    /// Whether [`watch`](Self::watch) and [`poll_lone`](Self::poll_lone) are.
    const CAN_PEEK: bool = false;

    fn traits(&self) -> Traits;

    /// Counts that rise while bytes reach the peer, and while its bytes reach us, where completions
    /// do not show that.
    fn progress(&self) -> (u64, u64) {
        (0, 0)
    }

    /// New, zeroed memory for send context `index`, whose length is a power of two and perhaps a hot area.
    fn open_context(&mut self, index: usize) -> Result<Arc<Memory>>;

    /// Sets aside what the packet of request `id` needs. After `false`, a completion is on its way.
    #[inline]
    fn reserve(&mut self, _id: u64) -> bool {
        true
    }

    /// Starts `requests` in their order, with one call to the device.
    ///
    /// # Safety
    ///
    /// Each packet lies in its context, and is not written until it or a later request completes.
    /// [`Borrowed`] bytes last as long as the link.
    unsafe fn post<'a>(&mut self, requests: impl Iterator<Item = &'a Request>) -> Result<()>;

    /// [`post`](Self::post) for one request, which is for `packet`. Returns whether its bytes have left
    /// already, in which case it never completes, and its id is used again.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post).
    #[inline(always)]
    unsafe fn post_packet(&mut self, id: u64, packet: Packet, signalled: bool) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe {
            self.post(std::iter::once(&Request { id, body: Body::Packet(packet), signalled }))
        }
        .map(|()| false)
    }

    /// Lets packets arrive in `slots` again.
    ///
    /// # Safety
    ///
    /// They have completed, and nothing reads them any more.
    unsafe fn post_receives(&mut self, slots: &[usize]) -> Result<()>;

    /// Gives `take` every completion that is ready. A loan must have landed before the packet that names it.
    fn poll(&mut self, take: impl FnMut(Completion<'_>)) -> Result<()>;

    /// Returns as soon as a completion is ready, or after a fraction of a microsecond. It stays ready.
    fn watch(&mut self) {}

    /// If just one completion is ready, and it is a packet, offers its slot and bytes to `take`.
    /// Returns whether that took it. Otherwise all stay ready, and a `poll` follows unless it is quiet.
    #[inline]
    fn poll_lone(&mut self, _take: impl FnOnce(usize, &[u8]) -> bool) -> bool {
        false
    }

    /// Asks for one notification.
    fn arm(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether anything that came since the last poll will notify, which spares one before a sleep.
    fn is_quiet(&self) -> bool {
        false
    }

    /// Consumes a notification, or has `cx` woken by the next.
    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>>;

    /// Does the fabric's own work before the link posts, such as resizing a borrowed window.
    #[inline]
    fn advance(&mut self, _link: &mut Link, _contexts: &SendContexts) -> Result<()> {
        Ok(())
    }

    /// Whether such work is unfinished, so that somebody must wait for notifications.
    #[inline]
    fn is_busy(&self) -> bool {
        false
    }

    /// Called a few times in each `link_timeout`.
    fn tick(&mut self) -> Result<()> {
        Ok(())
    }

    /// Frees what it can, since the peer has stopped sending.
    fn shrink(&mut self, _link: &mut Link) -> Result<()> {
        Ok(())
    }

    /// The link has stopped, and all that came before was polled.
    fn stop(&mut self) {}

    /// Called once, before the fabric is dropped.
    fn slot_keeper(&mut self) -> Box<dyn SlotKeeper>;
}

/// Keeps received packets readable after their fabric has gone.
pub(crate) trait SlotKeeper: Send {
    /// Takes back slots that others can use.
    ///
    /// # Safety
    ///
    /// As for [`Fabric::post_receives`].
    unsafe fn give_back(&mut self, _slots: &[usize]) {}
}

impl SlotKeeper for Arc<Memory> {}

/// What does not change while a fabric lives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Traits {
    /// The most requests in flight.
    pub(crate) send_depth: usize,
    /// The bytes of the first send context.
    pub(crate) send_window: usize,
    /// Receive slots have numbers below this.
    pub(crate) slots: usize,
    pub(crate) proof: Proof,
    /// Each packet holds something scarce until it is known to be complete.
    pub(crate) signals_every_chain: bool,
    /// How many full packets a writer that never yields may pile up before it posts them itself.
    pub(crate) packets_per_post: usize,
    /// Behind this many signalled chains of data, a partly filled packet waits for a completion.
    pub(crate) chains_in_flight: usize,
    /// The longest reply that may go unsignalled, which spares a wake-up.
    pub(crate) max_reply_len: usize,
    /// A device knows the pages of the send contexts, so they can never be freed.
    pub(crate) has_locked_contexts: bool,
}

impl Traits {
    /// The blocks that a few unsignalled replies of this length hold are far fewer than a writer could wait for.
    pub(crate) const SMALL_REPLY_LEN: usize = 1024;
}

/// What shows that a packet has reached the peer, and that the link works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Proof {
    /// Its completion, as on RoCE and InfiniBand. Elsewhere that says only that TCP has it.
    Completion,
    /// A later read of the peer's beacon, which an iWARP device answers alone.
    Beacon,
    /// A later echo, which the peer's program answers. It is asked for only by a flush or a close,
    /// since [`Fabric::tick`] finds a dead link.
    Echo,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    /// It rises by one with each request.
    pub(crate) id: u64,
    pub(crate) body: Body,
    /// It must give a completion.
    pub(crate) signalled: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Body {
    Packet(Packet),

    Control {
        bytes: [u8; CONTROL_LEN],
        is_end: bool,
    },
    /// A control message and the reason of an abort. There is at most one.
    LastWord {
        head: [u8; CONTROL_LEN],
        data: Borrowed,
    },

    /// It takes no slot of the peer, and is there for its completion.
    Nothing,
    /// Of the peer's beacon. It completes only once the peer has answered, and so perhaps after
    /// later requests.
    Read,
}

/// Bytes that somebody else keeps alive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Borrowed(pub(crate) NonNull<[u8]>);

// SAFETY: it is only an address, and whoever follows it answers for that.
unsafe impl Send for Borrowed {}

#[derive(Debug)]
pub(crate) enum Completion<'a> {
    /// A packet or a control message has arrived.
    Packet { slot: usize, bytes: &'a [u8] },
    /// An empty message with immediate data has arrived.
    Immediate { slot: usize, immediate: Option<u32> },
    /// This request and all before it no longer need their bytes. If it was `answered`, the peer's
    /// host took part.
    Sent { id: u64, answered: bool },
    /// A request of the fabric's own has completed, or it has other work to advance.
    Other { answered: bool },
    /// A loan that had to wait can be streamed again.
    Room,
    /// A request has failed, or a receive into `slot`.
    Failed { slot: Option<usize>, error: Error },
}
