//! The pool in which a peer's loans are read: its own pages, or ours that they have landed in.
#![allow(unsafe_code)]

use std::fmt;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;
use verbstream_pages::Memory;
use verbstream_proto::{GRANULES, Granules, LoanStatus, Violation};

use crate::lock;
use crate::send::free_gaps;

/// Tells the sender of the loan at a granule. It is called under the pool's lock, on any thread.
type Report = Box<dyn Fn(usize, LoanStatus) + Send + Sync>;

pub(crate) struct PeerPool {
    open: OnceLock<Box<OpenPool>>,
    report: Report,
}

struct OpenPool {
    memory: Arc<Memory>,
    /// The sender or its device writes it, so a loan is there as soon as it is named.
    sender_fills: bool,
    books: Mutex<ReceiverBooks>,
}

struct ReceiverBooks {
    granules: Granules,
    /// By first granule.
    loans: Vec<Entry>,
    /// The granules that owned messages hold.
    owned: usize,
    /// The loans that were delivered, and of which the sender has not heard since.
    unreported: usize,
    has_pages: bool,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    len: u32,
    /// Its run and its owned messages.
    holders: u32,
    has_landed: bool,
    is_kept: bool,
    is_owned: bool,
}

impl PeerPool {
    pub(crate) const MISSING: Violation = Violation("it named a loan without a pool");

    pub(crate) fn new(report: impl Fn(usize, LoanStatus) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { open: OnceLock::new(), report: Box::new(report) })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.get().is_some()
    }

    /// Gives the pool the first `len` bytes of `memory`, unless it has some.
    ///
    /// # Safety
    ///
    /// If the `sender_fills` it, that writes only granules that are returned. Otherwise nothing writes
    /// it, but to what [`reserve`](Self::reserve) gives.
    pub(crate) unsafe fn open(&self, memory: Arc<Memory>, len: usize, sender_fills: bool) {
        assert!(len <= memory.len());
        self.open.get_or_init(|| {
            let (granules, loans) = (Granules::new(len), vec![Entry::default(); GRANULES]);
            let books =
                ReceiverBooks { granules, loans, owned: 0, unreported: 0, has_pages: false };
            Box::new(OpenPool { memory, sender_fills, books: Mutex::new(books) })
        });
    }

    /// Sets aside the place of a loan, and gives its offset. Its granules are the caller's to fill,
    /// until [`mark_landed`](Self::mark_landed).
    pub(crate) fn reserve(&self, first: usize, len: usize) -> Result<usize, Violation> {
        lock(&self.open.get().ok_or(Self::MISSING)?.books).reserve(first, len)
    }

    pub(crate) fn mark_landed(&self, first: usize) {
        self.open.get().inspect(|open| lock(&open.books).loans[first].has_landed = true);
    }

    /// The loan that a record names.
    pub(super) fn take(self: &Arc<Self>, first: usize, len: usize) -> Result<PeerLoan, Violation> {
        let open = self.open.get().ok_or(Self::MISSING)?;
        let books = &mut *lock(&open.books);
        if open.sender_fills {
            books.reserve(first, len)?;
        }
        let is_ready = |loan: &&mut Entry| {
            (loan.has_landed || open.sender_fills) && loan.holders == 0 && loan.len as usize == len
        };
        let loan = books.loans.get_mut(first).filter(is_ready);
        loan.ok_or(Violation("it named a loan that it had not sent"))?.holders = 1;
        books.unreported += 1;
        let start = open.memory.as_ptr().wrapping_add(books.granules.offset(first));
        let start = NonNull::new(start).expect("a mapping is not null");
        Ok(PeerLoan { pool: self.clone(), start, first: first as u32, len: len as u32 })
    }

    /// Tells the sender to wait for none of the loans that are here, since the reader waits for more.
    pub(super) fn keep_all(&self) {
        let Some(open) = self.open.get() else { return };
        let books = &mut *lock(&open.books);
        let unreported =
            books.loans.iter_mut().enumerate().filter(|(_, it)| it.holders > 0 && !it.is_kept);
        for (first, loan) in unreported.take(std::mem::take(&mut books.unreported)) {
            loan.is_kept = true;
            (self.report)(first, LoanStatus::Kept);
        }
    }

    /// Gives the free pages back to the system.
    ///
    /// # Safety
    ///
    /// The memory is a private mapping, and no device knows it.
    pub(crate) unsafe fn free_pages(&self) {
        let Some(open) = self.open.get() else { return };
        let books = &mut *lock(&open.books);
        if std::mem::take(&mut books.has_pages) {
            // SAFETY: nothing uses a free granule, and the lock keeps it free.
            unsafe { free_gaps(&open.memory, &books.granules, false) };
        }
    }
}

impl ReceiverBooks {
    fn reserve(&mut self, first: usize, len: usize) -> Result<usize, Violation> {
        self.granules.take_named(first, len)?;
        self.loans[first] = Entry { len: len as u32, ..Entry::default() };
        Ok(self.granules.offset(first))
    }
}

impl fmt::Debug for PeerPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PeerPool").finish_non_exhaustive()
    }
}

/// One holder of a message in a pool. The last to be dropped returns it to the sender.
#[derive(Debug)]
pub(super) struct PeerLoan {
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
    fn books(&self) -> std::sync::MutexGuard<'_, ReceiverBooks> {
        lock(&self.pool.open.get().expect("a loan comes of an open pool").books)
    }

    /// The message where it lies, to keep for ever, unless such messages hold half of the pool.
    pub(super) fn to_owned(&self) -> Option<Bytes> {
        let (first, mut locked) = (self.first as usize, self.books());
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
        if !std::mem::replace(&mut loan.is_kept, true) {
            books.unreported -= 1;
            (self.pool.report)(first, LoanStatus::Kept);
        }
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
        let (first, books) = (self.first as usize, &mut *self.books());
        books.loans[first].holders -= 1;
        if books.loans[first].holders == 0 {
            let loan = std::mem::take(&mut books.loans[first]);
            let span = books.granules.span(first, loan.len as usize);
            books.owned -= if loan.is_owned { span.len() } else { 0 };
            books.unreported -= usize::from(!loan.is_kept);
            books.granules.free(span);
            books.has_pages = true;
            (self.pool.report)(first, LoanStatus::Returned);
        }
    }
}
