//! One piece of work for a send queue.

use super::control::OwnedQueuePair;
use crate::{Error, MemoryRegion, MemoryWindow, RemoteAddress, Result, sys};

/// From this length, the smallest page, siw lends TCP the pages of an unsignalled send or write. TCP
/// may read them long after later requests have completed. siw copies a signalled one.
const LENT_FROM: u32 = 4096;
/// The key of an empty read or write. No device checks it, but some iWARP cards reserve 0.
const ANY_KEY: u32 = 1;
const ANYWHERE: RemoteAddress = RemoteAddress { address: 1, key: ANY_KEY };

/// A request for [`SendQueue::post`](super::SendQueue::post). It is unsignalled unless
/// [`signalled`](Self::signalled) says otherwise, or the queue needs its completion.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest<'a> {
    id: u64,
    action: Action<'a>,
    payload: Payload<'a>,
    signalled: bool,
}

#[derive(Clone, Copy, Debug)]
enum Action<'a> {
    Send { immediate: Option<u32> },
    Write { to: RemoteAddress, immediate: Option<u32> },
    Read { from: RemoteAddress },
    CompareAndSwap { at: RemoteAddress, expected: u64, new: u64 },
    FetchAdd { at: RemoteAddress, addend: u64 },
    Bind(&'a MemoryWindow),
    Invalidate(&'a MemoryWindow),
}

#[derive(Clone, Copy, Debug)]
enum Payload<'a> {
    Registered { region: &'a MemoryRegion, offset: usize, len: usize, may_inline: bool },
    Inline(&'a [u8]),
}

impl<'a> SendRequest<'a> {
    /// Sends `len` bytes of `region` from `offset`, up to the port's
    /// [largest message](crate::Port::max_message_size).
    #[inline]
    pub fn new(id: u64, region: &'a MemoryRegion, offset: usize, len: usize) -> Self {
        Self {
            id,
            action: Action::Send { immediate: None },
            payload: Payload::Registered { region, offset, len, may_inline: false },
            signalled: false,
        }
    }

    /// Sends `bytes`, up to the queue pair's [inline size](crate::QueuePairControl::capacity). They
    /// are copied while posting, and need not be registered.
    ///
    /// Azure's mana grants an inline size and then ignores it, which fails such a request.
    /// [`inline_if_small`](Self::inline_if_small) works everywhere.
    #[inline]
    pub fn inline(id: u64, bytes: &'a [u8]) -> Self {
        Self {
            id,
            action: Action::Send { immediate: None },
            payload: Payload::Inline(bytes),
            signalled: false,
        }
    }

    /// Has a send or a write of registered bytes go inline, if they fit the queue pair's inline size.
    /// They must still last until it completes.
    #[inline]
    #[must_use]
    pub fn inline_if_small(mut self) -> Self {
        if let Payload::Registered { may_inline, .. } = &mut self.payload {
            *may_inline = matches!(self.action, Action::Send { .. } | Action::Write { .. });
        }
        self
    }

    /// An RDMA write of no bytes. The peer's device answers it without a receive, a key or help from
    /// its program, which makes it a keepalive. On iWARP it completes with no answer, so use a read.
    #[inline]
    pub fn empty_write(id: u64) -> Self {
        Self::inline(id, &[]).write_to(ANYWHERE, None)
    }

    /// An RDMA read of no bytes, which needs no key. It completes once the peer's device has all
    /// that was posted before it, on iWARP too.
    ///
    /// A Soft-iWARP peer ends the connection if an empty read arrives while it is sending. Unless it
    /// is known to be idle, [`read`](Self::read) a byte instead.
    #[inline]
    pub fn empty_read(id: u64) -> Self {
        let from = RemoteAddress { address: 0, key: ANY_KEY };
        Self { action: Action::Read { from }, ..Self::inline(id, &[]) }
    }

    /// Makes it a send with this immediate data, if any. iWARP has none.
    #[inline]
    #[must_use]
    pub fn with_immediate(self, immediate: Option<u32>) -> Self {
        Self { action: Action::Send { immediate }, ..self }
    }

    /// Writes the bytes to the peer's memory, instead of sending them. With `immediate` data, which
    /// iWARP lacks, the write also uses up one of the peer's receives.
    #[inline]
    #[must_use]
    pub fn write_to(self, to: RemoteAddress, immediate: Option<u32>) -> Self {
        Self { action: Action::Write { to, immediate }, ..self }
    }

    /// Reads `len` bytes of the peer's memory into `region`, at `offset`. On iWARP the region needs
    /// [`RemoteAccess::WRITE`](crate::RemoteAccess::WRITE). For a `len` of 0, see
    /// [`empty_read`](Self::empty_read).
    #[inline]
    pub fn read(
        id: u64,
        region: &'a MemoryRegion,
        offset: usize,
        len: usize,
        from: RemoteAddress,
    ) -> Self {
        Self { action: Action::Read { from }, ..Self::new(id, region, offset, len) }
    }

    /// Replaces the peer's `u64` at `at`, a multiple of 8, with `new` if it is `expected`. Its old
    /// value goes to the 8 bytes of `region` at `offset`.
    #[inline]
    pub fn compare_and_swap(
        id: u64,
        region: &'a MemoryRegion,
        offset: usize,
        at: RemoteAddress,
        expected: u64,
        new: u64,
    ) -> Self {
        let action = Action::CompareAndSwap { at, expected, new };
        Self { action, ..Self::new(id, region, offset, size_of::<u64>()) }
    }

    /// Like [`compare_and_swap`](Self::compare_and_swap), but adds `addend`, wrapping.
    #[inline]
    pub fn fetch_add(
        id: u64,
        region: &'a MemoryRegion,
        offset: usize,
        at: RemoteAddress,
        addend: u64,
    ) -> Self {
        let action = Action::FetchAdd { at, addend };
        Self { action, ..Self::new(id, region, offset, size_of::<u64>()) }
    }

    /// Opens `window` to this queue pair's peer. A window is bound once, and once more after each
    /// [move](MemoryWindow::move_to).
    #[inline]
    pub fn bind(id: u64, window: &'a MemoryWindow) -> Self {
        Self { action: Action::Bind(window), ..Self::inline(id, &[]) }
    }

    /// Closes `window`, which this queue pair has bound. The peer's next use of it fails the
    /// connection.
    #[inline]
    pub fn invalidate(id: u64, window: &'a MemoryWindow) -> Self {
        Self { action: Action::Invalidate(window), ..Self::inline(id, &[]) }
    }

    /// Whether success yields a completion. Failure always does.
    #[inline]
    #[must_use]
    pub fn signalled(mut self, signalled: bool) -> Self {
        self.signalled = signalled;
        self
    }

    #[inline(always)]
    pub(super) fn to_raw(
        self,
        queue_pair: &OwnedQueuePair,
        must_signal: bool,
    ) -> Result<(sys::ibv_send_wr, sys::ibv_sge)> {
        let mut request =
            sys::ibv_send_wr { wr_id: self.id, opcode: sys::IBV_WR_SEND, ..Default::default() };
        if !matches!(self.action, Action::Send { immediate: None }) {
            self.action.describe(&mut request, queue_pair)?;
        }
        if self.signalled || must_signal {
            request.send_flags |= sys::IBV_SEND_SIGNALED;
        }
        let mut element = match self.payload {
            Payload::Registered { region, offset, len, may_inline } => {
                if may_inline && (1..=queue_pair.capacity.inline_size as usize).contains(&len) {
                    request.send_flags |= sys::IBV_SEND_INLINE;
                }
                check_len(len, queue_pair.max_message_size, "the port's largest message")?;
                region.element(&queue_pair.domain, offset, len)?
            }
            Payload::Inline([]) => sys::ibv_sge::default(),
            Payload::Inline(bytes) => {
                request.send_flags |= sys::IBV_SEND_INLINE;
                sys::ibv_sge {
                    addr: bytes.as_ptr().expose_provenance() as u64,
                    length: check_len(
                        bytes.len(),
                        queue_pair.capacity.inline_size,
                        "the inline size",
                    )?,
                    lkey: 0,
                }
            }
        };
        if queue_pair.is_iwarp {
            adapt_to_iwarp(&mut request, &mut element);
        }
        Ok((request, element))
    }
}

/// Keeps the device to the memory that the request names, and to the time before its completion.
#[inline]
fn adapt_to_iwarp(request: &mut sys::ibv_send_wr, element: &mut sys::ibv_sge) {
    let is_read = request.opcode == sys::IBV_WR_RDMA_READ;
    // A later send may complete before a read has, so only its own completion can stand for it.
    if is_read || element.length >= LENT_FROM {
        request.send_flags |= sys::IBV_SEND_SIGNALED;
    }
    if is_read && element.length == 0 {
        // Given no element, siw fills the one that an earlier request left in the slot.
        request.num_sge = 1;
        element.lkey = element.lkey.max(ANY_KEY);
    }
}

impl Action<'_> {
    fn describe(self, request: &mut sys::ibv_send_wr, queue_pair: &OwnedQueuePair) -> Result<()> {
        let range = |at: RemoteAddress| sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 {
            remote_addr: at.address,
            rkey: at.key,
        };
        let word =
            |at: RemoteAddress, compare_add, swap| sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
                remote_addr: at.address,
                rkey: at.key,
                compare_add,
                swap,
            };
        request.opcode = match self {
            Self::Send { immediate } => {
                request.__bindgen_anon_1.imm_data = immediate.unwrap_or(0).to_be();
                immediate.map_or(sys::IBV_WR_SEND, |_| sys::IBV_WR_SEND_WITH_IMM)
            }
            Self::Write { to, immediate } => {
                request.wr.rdma = range(to);
                request.__bindgen_anon_1.imm_data = immediate.unwrap_or(0).to_be();
                immediate.map_or(sys::IBV_WR_RDMA_WRITE, |_| sys::IBV_WR_RDMA_WRITE_WITH_IMM)
            }
            Self::Read { from } => {
                request.wr.rdma = range(from);
                sys::IBV_WR_RDMA_READ
            }
            Self::CompareAndSwap { at, expected, new } => {
                request.wr.atomic = word(at, expected, new);
                sys::IBV_WR_ATOMIC_CMP_AND_SWP
            }
            Self::FetchAdd { at, addend } => {
                request.wr.atomic = word(at, addend, 0);
                sys::IBV_WR_ATOMIC_FETCH_AND_ADD
            }
            Self::Bind(window) => {
                request.__bindgen_anon_2.bind_mw = window.binding(&queue_pair.domain)?;
                sys::IBV_WR_BIND_MW
            }
            Self::Invalidate(window) => {
                request.__bindgen_anon_1.invalidate_rkey = window.binding(&queue_pair.domain)?.rkey;
                sys::IBV_WR_LOCAL_INV
            }
        };
        Ok(())
    }
}

#[inline]
fn check_len(len: usize, limit: u32, name: &str) -> Result<u32> {
    u32::try_from(len).ok().filter(|&len| len <= limit).ok_or_else(|| {
        Error::invalid(format!(
            "cannot send {len} bytes when {name} is {limit}; send them in pieces"
        ))
    })
}
