//! The pool in which a peer's loans are read: its own pages, or ours that they have landed in.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use verbstream_pages::Memory;
use verbstream_proto::{GRANULES, Granules, LoanReport, LoanStatus, PoolMessage, Violation};

use super::account::{Account, Charge};
use super::carrier::Paging;
use super::pool::free_gaps;
use crate::driver::lock;

/// What the sender must be told.
#[derive(Clone, Copy, Debug)]
pub(crate) enum News {
    Loan(LoanReport),
    Window(PoolMessage),
}

pub(crate) struct PeerPool {
    pub(crate) len: usize,
    books: Mutex<Books>,
}

struct Books {
    /// From the first loan on.
    memory: Option<Arc<Memory>>,
    paging: Paging,
    /// Until the pool is closed. It is called under the pool's lock, on any thread.
    tell: Option<Box<dyn Fn(News) + Send + Sync>>,
    /// Its bytes are the loan window, if the account is limited.
    charge: Charge,
    /// Of a locked pool: the sender has asked for it, and the transport has yet to hear.
    was_asked: bool,
    is_wanted: bool,
    granules: Granules,
    /// By first granule.
    loans: Vec<Entry>,
    /// The granules that owned messages hold.
    owned: usize,
    /// The loans that were delivered, and of which the sender has not heard since.
    unreported: usize,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    len: u32,
    /// Its run and its owned messages.
    holders: u32,
    is_kept: bool,
    is_owned: bool,
}

impl PeerPool {
    pub(crate) const MISSING: Violation = Violation("it named a loan without a pool");

    pub(crate) fn new(
        len: usize,
        paging: Paging,
        account: &Arc<Account>,
        tell: impl Fn(News) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let books = Books {
            memory: None,
            paging,
            tell: Some(Box::new(tell)),
            charge: account.charge_pool(),
            was_asked: false,
            is_wanted: false,
            granules: Granules::new(len),
            loans: Vec::new(),
            owned: 0,
            unreported: 0,
        };
        Arc::new(Self { len, books: Mutex::new(books) })
    }

    pub(crate) fn is_open(&self) -> bool {
        lock(&self.books).memory.is_some()
    }

    /// Gives the pool its memory, unless it has some or is closed.
    ///
    /// # Safety
    ///
    /// Nothing writes `memory` but to granules that are returned, or that [`reserve`](Self::reserve) has set aside.
    pub(crate) unsafe fn open(&self, memory: Arc<Memory>) {
        assert!(self.len <= memory.len());
        let books = &mut *lock(&self.books);
        if books.memory.is_none() && books.tell.is_some() {
            (books.memory, books.loans) = (Some(memory), vec![Entry::default(); GRANULES]);
        }
    }

    /// Widens the loan window to `len` bytes if the budget allows, or with 0 closes it, and answers. The
    /// answer for a pool that is [wanted](Self::take_wanted) is left to the transport.
    pub(crate) fn take_request(&self, len: usize) {
        let books = &mut *lock(&self.books);
        let is_unread = |loan: &Entry| loan.holders > 0 && !loan.is_owned;
        if books.paging == Paging::Locked {
            let is_first = !std::mem::replace(&mut books.was_asked, true);
            books.is_wanted |= is_first && books.charge.try_raise(self.len);
            if books.is_wanted {
                return books.charge.account().lifecycle.wake();
            }
        } else if len == 0 && !books.loans.iter().any(is_unread) {
            books.charge.set(0);
            if books.paging == Paging::Private {
                books.free_gaps();
            }
        } else if books.tell.is_some() {
            books.charge.try_raise(len.min(self.len));
        }
        books.answer();
    }

    /// Says once that a locked pool is to be opened, which takes long. [`answer`](Self::answer) must follow.
    pub(crate) fn take_wanted(&self) -> bool {
        std::mem::take(&mut lock(&self.books).is_wanted)
    }

    pub(crate) fn answer(&self) {
        lock(&self.books).answer();
    }

    /// The account has left its budget.
    pub(crate) fn lift_window(&self) {
        let books = &mut *lock(&self.books);
        books.charge.set(0);
        if books.paging != Paging::Locked {
            books.tell(News::Window(PoolMessage::Unlimited));
        }
    }

    /// Sets aside the granules of `len` bytes at `offset` for the caller to fill, until it calls
    /// [`mark_landed`](Self::mark_landed) with them.
    pub(crate) fn reserve(&self, offset: usize, len: usize) -> Result<Range<usize>, Violation> {
        let books = &mut *lock(&self.books);
        let first = books.granules.index(offset);
        books.claim(first, offset - books.granules.offset(first) + len)
    }

    pub(crate) fn mark_landed(&self, span: Range<usize>) {
        lock(&self.books).granules.free(span);
    }

    /// Where the granule `first` starts.
    pub(crate) fn offset(&self, first: usize) -> usize {
        lock(&self.books).granules.offset(first.min(GRANULES))
    }

    /// The loan that a record names.
    pub(crate) fn take(self: &Arc<Self>, first: usize, len: usize) -> Result<PeerLoan, Violation> {
        let books = &mut *lock(&self.books);
        books.claim(first, len)?;
        books.loans[first] = Entry { len: len as u32, holders: 1, ..Entry::default() };
        books.unreported += 1;
        let start = books.memory.as_ref().ok_or(Self::MISSING)?.at(books.granules.offset(first));
        Ok(PeerLoan { pool: self.clone(), start, first: first as u32, len: len as u32 })
    }

    /// Tells the sender to wait for none of the loans that are here, since the reader waits for more.
    pub(crate) fn keep_all(&self) {
        let books = &mut *lock(&self.books);
        for first in 0..books.loans.len() {
            if books.unreported == 0 {
                break;
            }
            books.keep(first);
        }
    }

    /// No more loans will come. From now on the pool holds only the bytes of those that are still kept.
    pub(crate) fn close(&self) {
        let books = &mut *lock(&self.books);
        if books.tell.take().is_none() {
            return;
        }
        books.charge.set(0);
        let held = books.loans.iter().enumerate().filter(|(_, loan)| loan.holders > 0);
        let mut held =
            held.map(|(first, loan)| (books.granules.offset(first), loan.len as usize)).peekable();
        match &books.memory {
            _ if held.peek().is_none() => books.memory = None,
            // The sender may still be using other parts, so they are not ours to free.
            Some(memory) if books.paging == Paging::Shared => {
                // SAFETY: only loans point into it, and nobody writes those. A failure changes nothing.
                let _ = unsafe { memory.make_private(held.map(|(start, len)| start..start + len)) };
            }
            _ => books.free_gaps(),
        }
    }
}

impl Books {
    fn window(&self) -> usize {
        if self.charge.account().is_limited() { self.charge.bytes() } else { usize::MAX }
    }

    fn answer(&mut self) {
        let is_refused = self.paging == Paging::Locked && self.memory.is_none();
        if is_refused {
            self.charge.set(0);
        }
        self.tell(News::Window(PoolMessage::Answer(if is_refused { 0 } else { self.window() })));
    }

    fn claim(&mut self, first: usize, len: usize) -> Result<Range<usize>, Violation> {
        if self.memory.is_none() || self.tell.is_none() {
            return Err(PeerPool::MISSING);
        }
        let span = self.granules.take_named(first, len)?;
        if self.granules.offset(span.end) > self.window() {
            self.granules.free(span);
            return Err(Violation("it named a range outside its loan window"));
        }
        Ok(span)
    }

    fn tell(&self, news: News) {
        self.tell.iter().for_each(|tell| tell(news));
    }

    fn keep(&mut self, first: usize) {
        let loan = &mut self.loans[first];
        if loan.holders > 0 && !std::mem::replace(&mut loan.is_kept, true) {
            self.unreported -= 1;
            let end = self.granules.span(first, loan.len as usize).end;
            self.tell(News::Loan(LoanReport { first, end, status: LoanStatus::Kept }));
        }
    }

    fn free_gaps(&self) {
        // SAFETY: nothing uses a free granule, and the lock keeps it free.
        self.memory.iter().for_each(|memory| unsafe { free_gaps(memory, &self.granules) });
    }
}

impl fmt::Debug for PeerPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PeerPool").finish_non_exhaustive()
    }
}

/// One holder of a message in a pool. The last to be dropped returns it to the sender.
#[derive(Debug)]
pub(crate) struct PeerLoan {
    pool: Arc<PeerPool>,
    start: NonNull<u8>,
    first: u32,
    len: u32,
}

// SAFETY: it only reads bytes that nobody writes while it lives.
unsafe impl Send for PeerLoan {}
// SAFETY: as above.
unsafe impl Sync for PeerLoan {}

impl PeerLoan {
    /// The message where it lies, to keep for ever, unless such messages hold half of the pool.
    pub(crate) fn to_owned(&self) -> Option<Bytes> {
        let (first, mut locked) = (self.first as usize, lock(&self.pool.books));
        let books = &mut *locked;
        let (loan, granules) =
            (&mut books.loans[first], books.granules.span(0, self.len as usize).end);
        if !loan.is_owned {
            if 2 * (books.owned + granules) > books.granules.count() {
                return None;
            }
            (loan.is_owned, books.owned) = (true, books.owned + granules);
        }
        loan.holders = loan.holders.checked_add(1)?;
        books.keep(first);
        drop(locked);
        Some(Bytes::from_owner(Self { pool: self.pool.clone(), ..*self }))
    }
}

impl AsRef<[u8]> for PeerLoan {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the pool keeps the memory, and its granules are not written until they are returned.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len as usize) }
    }
}

impl Drop for PeerLoan {
    fn drop(&mut self) {
        let (first, books) = (self.first as usize, &mut *lock(&self.pool.books));
        books.loans[first].holders -= 1;
        if books.loans[first].holders > 0 {
            return;
        }
        let loan = std::mem::take(&mut books.loans[first]);
        let span = books.granules.span(first, loan.len as usize);
        books.owned -= if loan.is_owned { span.len() } else { 0 };
        books.unreported -= usize::from(!loan.is_kept);
        if books.tell.is_none() {
            let bytes =
                NonNull::slice_from_raw_parts(self.start, books.granules.offset(span.len()));
            // SAFETY: this was the last holder, and the sender never hears that they are free.
            unsafe { verbstream_pages::free(bytes) };
        }
        books.granules.free(span.clone());
        books.tell(News::Loan(LoanReport { first, end: span.end, status: LoanStatus::Returned }));
    }
}
