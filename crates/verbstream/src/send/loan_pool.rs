//! The memory of a direction's large messages, and which of it is lent, in flight or kept.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use slab::Slab;
use verbstream_pages::Memory;
use verbstream_proto::{GRANULES, Granules, LoanFrame, LoanStatus};

use super::pages::free_gaps;
use crate::{Config, lock};

/// The most loans that a peer's device may have yet to read. Each holds a memory window.
pub(crate) const MAX_UNFETCHED: usize = 32;
/// A plain `send` waits while this many messages, and this many windows' bytes, are in flight. That
/// keeps both ends busy, and little of the pool in use. A guess.
const MOST_AHEAD: usize = 4;
/// Beyond this many bytes two messages are enough, and more would only leave the cache. Measured.
const LONG_BACKLOG: usize = 8 << 20;
/// The kept loans that each call looks at, so that many of them cost no more than a few.
const KEPT_PER_LOOK: usize = 4;

/// Beside a status: our device has yet to read the loan.
const UNWRITTEN: u8 = 1 << 2;

/// How loans reach the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LoanRoute {
    /// As any other message does, in pieces.
    Copied,
    /// It has mapped the pool.
    Mapped,
    /// A socket carries them into its own pool.
    Streamed,
    /// Its device reads them into its own pool.
    Fetched,
    /// Our device writes them into its pool.
    Written,
}

impl LoanRoute {
    /// Whether both pools are locked memory, which is slow to get and which the peer may refuse.
    pub(crate) fn is_locked(self) -> bool {
        matches!(self, Self::Fetched | Self::Written)
    }
}

/// The [`LoanStatus`] of each loan that was sent, by its first granule. The peer decides them.
#[derive(Clone)]
pub(crate) struct LoanStatuses(pub(crate) Arc<dyn AsRef<[AtomicU8]> + Send + Sync>);

impl LoanStatuses {
    pub(crate) fn on_heap() -> Self {
        Self(Arc::new([const { AtomicU8::new(0) }; GRANULES]))
    }

    pub(crate) fn get(&self, first: usize) -> LoanStatus {
        // Acquires the receiver's reads of the loan, which `set` publishes.
        match self.byte(first).load(Acquire) {
            bits if bits & UNWRITTEN != 0 => LoanStatus::InFlight,
            bits => LoanStatus::from_bits(bits),
        }
    }

    /// Keeps a loan in flight, whatever the peer says, until [`LoanPool::mark_written`].
    pub(crate) fn set_unwritten(&self, first: usize) {
        // Relaxed: the commit of its record publishes it.
        self.byte(first).store(LoanStatus::InFlight as u8 | UNWRITTEN, Relaxed);
    }

    /// Returns whether `status` was news. It publishes as `set` does.
    fn raise(&self, first: usize, status: LoanStatus) -> bool {
        let raised = |bits| {
            (LoanStatus::from_bits(bits) < status).then_some(bits & UNWRITTEN | status as u8)
        };
        self.byte(first).fetch_update(Release, Relaxed, raised).is_ok()
    }

    fn byte(&self, first: usize) -> &AtomicU8 {
        &(*self.0).as_ref()[first]
    }

    pub(crate) fn set(&self, first: usize, status: LoanStatus) {
        self.byte(first).store(status as u8, Release);
    }
}

pub(crate) struct PoolMemory {
    pub(crate) memory: Arc<Memory>,
    pub(crate) statuses: LoanStatuses,
    pub(crate) route: LoanRoute,
}

/// A loan that is about to be named in a record.
pub(crate) struct Outgoing<'a> {
    pub(crate) pool: &'a PoolMemory,
    pub(crate) offset: usize,
    /// The transport completes it.
    pub(crate) frame: LoanFrame,
    /// Only if it is streamed: its bytes, if they are not in the pool. The transport puts there
    /// those that it cannot write at once.
    pub(crate) uncopied: Option<&'a [u8]>,
}

#[derive(Debug)]
struct SentLoan {
    span: Range<usize>,
    serial: u64,
}

/// What a caller who wants some of the pool must do.
pub(super) enum Taken {
    Range(PoolRange),
    /// Wait for messages in flight.
    Later,
    /// Do without, since those would not make room.
    Never,
}

struct SenderBooks {
    granules: Granules,
    sent: VecDeque<SentLoan>,
    next_serial: u64,
    bytes_sent: u64,
    /// Pages were used since the free ones were last given back.
    has_pages: bool,
    waiters: Slab<Option<Waker>>,
}

/// Its memory is made at its first use. Its lock is the last one taken.
pub(crate) struct LoanPool {
    /// `None` if there is to be no memory.
    memory: OnceLock<Option<PoolMemory>>,
    /// Relaxed: it only picks the caller that opens the pool.
    is_opening: AtomicBool,
    /// The peer's answer, if the route [is locked](LoanRoute::is_locked).
    peer_has_pool: OnceLock<bool>,
    books: Mutex<SenderBooks>,
    pub(super) own_len: usize,
    most_bytes_ahead: usize,
}

impl LoanPool {
    pub(super) fn new(config: &Config) -> Arc<Self> {
        let (granules, sent, waiters) = (Granules::new(0), VecDeque::new(), Slab::new());
        Arc::new(Self {
            memory: OnceLock::new(),
            is_opening: AtomicBool::new(false),
            peer_has_pool: OnceLock::new(),
            books: Mutex::new(SenderBooks {
                granules,
                sent,
                next_serial: 0,
                bytes_sent: 0,
                has_pages: false,
                waiters,
            }),
            own_len: config.pool_len(),
            most_bytes_ahead: MOST_AHEAD * config.window_bytes(),
        })
    }

    /// Returns whether the caller is the one that must call [`open`](Self::open).
    pub(super) fn start_opening(&self) -> bool {
        self.memory.get().is_none() && !self.is_opening.swap(true, Relaxed)
    }

    pub(super) fn open(&self, memory: Option<PoolMemory>) {
        lock(&self.books).granules = Granules::new(memory.as_ref().map_or(0, |it| it.memory.len()));
        self.memory.get_or_init(|| memory);
        self.wake();
    }

    pub(super) fn memory(&self) -> Option<&PoolMemory> {
        self.memory.get()?.as_ref()
    }

    /// Returns whether it was the peer's first answer, which alone counts.
    pub(crate) fn take_answer(&self, peer_has_pool: bool) -> bool {
        let is_first = self.peer_has_pool.set(peer_has_pool).is_ok();
        self.wake();
        is_first
    }

    /// Whether the peer can take loans where they lie, once that is known.
    pub(super) fn is_shared(&self) -> Option<bool> {
        match self.memory.get()?.as_ref().map_or(LoanRoute::Copied, |pool| pool.route) {
            route if route.is_locked() => self.peer_has_pool.get().copied(),
            route => Some(route != LoanRoute::Copied),
        }
    }

    /// Takes room for `len` bytes. Only loans below the serial number `before` are waited for, so
    /// that no stream of later ones can starve the caller. A plain send `is_paced`.
    pub(super) fn take(self: &Arc<Self>, len: usize, before: u64, is_paced: bool) -> Taken {
        let Some(memory) = self.memory.get() else { return Taken::Later };
        let Some(pool) = memory else { return Taken::Never };
        if is_paced {
            match self.is_shared() {
                None => return Taken::Later,
                Some(false) => return Taken::Never,
                Some(true) => {}
            }
        }
        let books = &mut *lock(&self.books);
        let awaited = |loan: &&SentLoan| {
            loan.serial < before && pool.statuses.get(loan.span.start) != LoanStatus::Kept
        };
        books.collect(&pool.statuses, is_paced);
        if is_paced {
            let ahead = books.sent.iter().filter(awaited).map(|loan| loan.span.len());
            let bytes = books.granules.offset(ahead.clone().sum());
            let most = if bytes > LONG_BACKLOG { 2 } else { MOST_AHEAD };
            if bytes >= self.most_bytes_ahead && ahead.count() >= most {
                return Taken::Later;
            }
        }
        let span = books.granules.take_lowest(len).or_else(|| {
            books.collect(&pool.statuses, true);
            books.granules.take_lowest(len)
        });
        if let Some(span) = span {
            let (offset, pool) = (books.granules.offset(span.start), self.clone());
            books.has_pages = true;
            return Taken::Range(PoolRange { pool, span, offset, len });
        }
        let mut later = books.granules.clone();
        books.sent.iter().filter(awaited).for_each(|loan| later.free(loan.span.clone()));
        if later.take_lowest(len).is_some() { Taken::Later } else { Taken::Never }
    }

    pub(crate) fn bytes_sent(&self) -> u64 {
        lock(&self.books).bytes_sent
    }

    /// The serial number of the next loan to be sent.
    pub(super) fn next_serial(&self) -> u64 {
        lock(&self.books).next_serial
    }

    /// How many loans below the serial number `before` the peer's device has yet to read.
    pub(super) fn unfetched(&self, before: u64) -> usize {
        let Some(pool) = self.memory().filter(|it| it.route == LoanRoute::Fetched) else {
            return 0;
        };
        let is_unfetched = |loan: &&SentLoan| {
            loan.serial < before && pool.statuses.get(loan.span.start) == LoanStatus::Unfetched
        };
        lock(&self.books).sent.iter().filter(is_unfetched).count()
    }

    /// The bytes of the loans that were sent, and that the peer has not read.
    pub(crate) fn in_flight(&self) -> usize {
        let (Some(pool), books) = (self.memory(), lock(&self.books)) else { return 0 };
        let unread =
            books.sent.iter().filter(|it| pool.statuses.get(it.span.start) < LoanStatus::Kept);
        books.granules.offset(unread.map(|loan| loan.span.len()).sum())
    }

    /// Takes the peer's news of a loan. It changes nothing unless that loan is with the peer.
    pub(crate) fn report(&self, first: usize, status: LoanStatus) {
        if self.memory().is_some_and(|pool| pool.statuses.raise(first, status)) {
            self.wake();
        }
    }

    /// Our device has finished with a loan.
    pub(crate) fn mark_written(&self, first: usize) {
        // Publishes that to `get`.
        let before =
            self.memory().map(|pool| pool.statuses.byte(first).fetch_and(!UNWRITTEN, Release));
        if before.is_some_and(|bits| LoanStatus::from_bits(bits) > LoanStatus::InFlight) {
            self.wake();
        }
    }

    /// The peer has acknowledged the end mark, and so has its own copy of every loan.
    pub(crate) fn take_all_back(&self) {
        if let Some(pool) = self.memory() {
            let books = lock(&self.books);
            books
                .sent
                .iter()
                .for_each(|loan| pool.statuses.set(loan.span.start, LoanStatus::Returned));
        }
    }

    pub(super) fn has_waiters(&self) -> bool {
        !lock(&self.books).waiters.is_empty()
    }

    /// Has every waiter look again.
    pub(crate) fn wake(&self) {
        let mut locked = lock(&self.books);
        for key in 0..locked.waiters.capacity() {
            if let Some(waker) = locked.waiters.get_mut(key).and_then(Option::take) {
                drop(locked);
                waker.wake();
                locked = lock(&self.books);
            }
        }
    }

    /// Gives the free pages back to the system. Returns whether the peer still has loans.
    pub(crate) fn free_pages(&self) -> bool {
        let Some(pool) = self.memory().filter(|it| !it.route.is_locked()) else {
            return false;
        };
        let books = &mut *lock(&self.books);
        books.collect(&pool.statuses, true);
        if std::mem::take(&mut books.has_pages) {
            // SAFETY: nothing uses a free granule, and the lock keeps it free.
            unsafe { free_gaps(&pool.memory, &books.granules, pool.route == LoanRoute::Mapped) };
        }
        !books.sent.is_empty()
    }
}

impl std::fmt::Debug for LoanPool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LoanPool").finish_non_exhaustive()
    }
}

impl SenderBooks {
    /// Frees the loans that have come back: `all` of them, or those that are cheap to find.
    fn collect(&mut self, statuses: &LoanStatuses, all: bool) {
        let mut kept = 0;
        for _ in 0..self.sent.len() {
            match statuses.get(self.sent[0].span.start) {
                LoanStatus::Returned => {
                    self.sent
                        .pop_front()
                        .into_iter()
                        .for_each(|loan| self.granules.free(loan.span));
                    self.has_pages = true;
                    continue;
                }
                _ if all => {}
                LoanStatus::Kept if kept < KEPT_PER_LOOK => kept += 1,
                _ => break,
            }
            self.sent.rotate_left(1);
        }
    }
}

/// A place among those who wait for a pool.
pub(super) struct PoolTicket {
    pool: Arc<LoanPool>,
    key: usize,
    /// The serial number of the first loan that was sent after the wait began.
    pub(super) before: u64,
}

impl PoolTicket {
    pub(super) fn new(pool: &Arc<LoanPool>) -> Self {
        let mut books = lock(&pool.books);
        Self { pool: pool.clone(), key: books.waiters.insert(None), before: books.next_serial }
    }

    pub(super) fn sleep(&self, waker: &Waker) {
        let waker = waker.clone();
        let _replaced = lock(&self.pool.books).waiters[self.key].replace(waker);
    }
}

impl Drop for PoolTicket {
    fn drop(&mut self) {
        let _waker = lock(&self.pool.books).waiters.remove(self.key);
    }
}

/// Some of a pool, which its owner alone uses until it is sent or dropped.
pub(super) struct PoolRange {
    pub(super) pool: Arc<LoanPool>,
    /// Empty once it is sent.
    span: Range<usize>,
    pub(super) offset: usize,
    len: usize,
}

impl PoolRange {
    pub(super) fn first(&self) -> usize {
        self.span.start
    }

    fn start(&self) -> *mut u8 {
        self.pool
            .memory()
            .expect("a range comes of an open pool")
            .memory
            .as_ptr()
            .wrapping_add(self.offset)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: its granules are inside the pool's memory, and nobody else has them.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }

    /// Leaves the first `len` bytes to the peer, and frees the rest. Their status must be set.
    pub(super) fn hand_over(&mut self, len: usize) {
        let books = &mut *lock(&self.pool.books);
        let span = books.granules.span(self.span.start, len.min(self.len));
        (self.span.start, self.len) = (span.end, 0);
        books.sent.push_back(SentLoan { span, serial: books.next_serial });
        books.next_serial += 1;
        books.bytes_sent += len as u64;
    }
}

impl Drop for PoolRange {
    fn drop(&mut self) {
        if !self.span.is_empty() {
            let mut books = lock(&self.pool.books);
            books.granules.free(self.span.clone());
            books.has_pages = true;
            drop(books);
            self.pool.wake();
        }
    }
}
