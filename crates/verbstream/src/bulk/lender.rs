//! The sending end of one direction's loans: which range a message gets, and when it must wait.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use verbstream_pages::Memory;
use verbstream_proto::{LoanFrame, LoanReport, LoanStatus, PoolMessage};

use super::account::{Account, Charge};
use super::carrier::{Carrier, LoanStatuses, Outgoing, Paging, Terms};
use super::pool::{Pool, PoolRange};
use super::window::LoanWindow;
use crate::config::Config;
use crate::driver::{Activity, Use, lock};
use crate::error::{Error, Result};

/// A plain `send` waits while this many messages, and this many windows' bytes, are in flight. That
/// keeps both ends busy, and little of the pool in use. A guess.
const MOST_AHEAD: usize = 4;
/// Beyond this many bytes two messages are enough, and more would only leave the cache. Measured.
const LONG_BACKLOG: usize = 8 << 20;
/// The kept loans that each call looks at, so that many of them cost no more than a few.
const KEPT_PER_LOOK: usize = 4;

/// One caller's wish for some of the pool.
#[derive(Debug)]
pub(crate) struct Want {
    len: usize,
    /// It is for a plain send, which has no use for memory that cannot be carried.
    is_send: bool,
    /// It waits only for loans below this serial number, so that no stream of later ones can starve it.
    before: Option<u64>,
}

impl Want {
    pub(crate) fn for_send(len: usize) -> Self {
        Self { len, is_send: true, before: None }
    }

    pub(crate) fn for_loan(len: usize) -> Self {
        Self { len, is_send: false, before: None }
    }
}

pub(crate) enum Found {
    Range(PoolRange),
    /// Look again after news from the peer.
    Later,
    /// Do without, since no wait would make room.
    Never,
}

enum State {
    Unopened,
    Opening,
    Open(Arc<Pool>, LoanStatuses),
    /// There is to be no memory, or no more.
    Over,
}

struct Sent {
    range: PoolRange,
    serial: u64,
}

struct Books {
    state: State,
    /// Without one, the pool only spares the heap for loans that are then copied.
    carrier: Option<Arc<dyn Carrier>>,
    window: LoanWindow,
    /// The start of the pool that we may have written.
    charge: Charge,
    /// Oldest first, but for the kept ones.
    sent: VecDeque<Sent>,
    next_serial: u64,
    bytes_sent: u64,
    /// No more messages will be accepted, so those that were must not wait for the peer's program.
    is_closing: bool,
    /// Ranges were used since the last trim.
    is_dirty: bool,
    activity: Activity,
}

/// Locked after the transport, and before the pool.
pub(crate) struct Lender {
    terms: OnceLock<Terms>,
    books: Mutex<Books>,
    own_len: usize,
    most_bytes_ahead: usize,
}

impl Lender {
    pub(crate) fn new(config: &Config, account: &Arc<Account>) -> Self {
        let books = Books {
            state: State::Unopened,
            carrier: None,
            window: LoanWindow::default(),
            charge: account.charge_pool(),
            sent: VecDeque::new(),
            next_serial: 0,
            bytes_sent: 0,
            is_closing: false,
            is_dirty: false,
            activity: Activity::default(),
        };
        let (own_len, most_bytes_ahead) = (config.loan_pool, MOST_AHEAD * config.window_bytes());
        Self { terms: OnceLock::new(), books: Mutex::new(books), own_len, most_bytes_ahead }
    }

    /// Both ends have offered pools. Call it before any other method.
    pub(crate) fn start(&self, terms: Terms, carrier: Arc<dyn Carrier>) {
        let mut books = lock(&self.books);
        (books.carrier, books.window) =
            (Some(carrier), LoanWindow::new(*self.terms.get_or_init(|| terms)));
    }

    pub(crate) fn terms(&self) -> Terms {
        self.terms.get().copied().unwrap_or_default()
    }

    /// Returns whether the caller is the one that must call [`open`](Self::open).
    pub(crate) fn start_opening(&self) -> bool {
        let state = &mut lock(&self.books).state;
        let is_due = matches!(state, State::Unopened);
        if is_due {
            *state = State::Opening;
        }
        is_due
    }

    /// Makes the pool. It blocks if that is locked.
    pub(crate) fn open(&self) {
        let Terms { pool_len, paging, .. } = self.terms();
        let carrier = self.with_books(|books| {
            let is_affordable = paging != Paging::Locked || books.charge.try_raise(pool_len);
            books.carrier.clone().filter(|_| is_affordable)
        });
        let warn = |error| tracing::warn!("large messages will be copied: {error}");
        let carried = carrier.as_ref().and_then(|carrier| carrier.open().map_err(warn).ok());
        let books = &mut *lock(&self.books);
        if carried.is_none() {
            books.carrier = None;
            books.charge.set(0);
        }
        if let State::Opening = books.state {
            books.state = match carried {
                Some((memory, statuses)) => State::Open(Pool::new(memory, pool_len), statuses),
                None => Memory::new(self.own_len).map_or(State::Over, |memory| {
                    State::Open(Pool::new(Arc::new(memory), self.own_len), LoanStatuses::on_heap())
                }),
            };
        }
    }

    /// Runs `work`, and then makes the request for a window that it has left.
    fn with_books<R>(&self, work: impl FnOnce(&mut Books) -> R) -> R {
        let mut books = lock(&self.books);
        let result = work(&mut books);
        if let Some((bytes, carrier)) =
            books.window.take_request().and_then(|it| Some((it, books.carrier.clone()?)))
        {
            drop(books);
            carrier.ask(bytes);
        }
        result
    }

    pub(crate) fn take(&self, want: &mut Want) -> Found {
        self.with_books(|books| books.find(want, self.terms(), self.most_bytes_ahead))
    }

    /// Whether `range` is of this pool.
    pub(crate) fn has_lent(&self, range: &PoolRange) -> bool {
        matches!(&lock(&self.books).state, State::Open(pool, _) if Arc::ptr_eq(pool, &range.pool))
    }

    /// Whether `range` can be carried, once the peer has said.
    pub(crate) fn admits(&self, range: &PoolRange) -> Option<bool> {
        self.with_books(|books| match books.carrier {
            Some(_) => books.window.admits(range.place.end),
            None => Some(false),
        })
    }

    /// See [`Carrier::stream`]. `at` counts from the start of `range`.
    pub(crate) fn stream(&self, range: &PoolRange, at: usize, bytes: &[u8]) -> Result<usize> {
        let carrier = lock(&self.books).carrier.clone().ok_or_else(Error::closed)?;
        carrier.stream(range.place.start + at, bytes)
    }

    /// Leaves the first `len` bytes of the range to the peer, and gives the frame that names them.
    /// The range stays in `slot` if [too many](Self::is_crowded) are on their way.
    pub(crate) fn carry(
        &self,
        slot: &mut Option<PoolRange>,
        len: usize,
        is_streamed: bool,
    ) -> Result<Option<LoanFrame>> {
        let books = lock(&self.books);
        let (Some(carrier), State::Open(_, statuses), Some(range)) =
            (&books.carrier, &books.state, &*slot)
        else {
            return Err(Error::closed());
        };
        let (carrier, statuses) = (carrier.clone(), &statuses.clone());
        drop(books);
        let (offset, frame) =
            (range.place.start, LoanFrame { first: range.first(), len, ..LoanFrame::default() });
        statuses.set(frame.first, LoanStatus::InFlight);
        let mut loan =
            Outgoing { memory: &range.pool.memory, statuses, offset, frame, is_streamed };
        let carried = carrier.carry(&mut loan).map(|is_carried| is_carried.then_some(loan.frame));
        // After a failure too, since the transport may have it.
        if let Some(mut range) = slot.take_if(|_| !matches!(carried, Ok(None))) {
            range.truncate(len);
            let books = &mut *lock(&self.books);
            books.sent.push_back(Sent { range, serial: books.next_serial });
            (books.next_serial, books.bytes_sent) =
                (books.next_serial + 1, books.bytes_sent + len as u64);
        }
        carried
    }

    /// Whether the next loan must wait for others to arrive.
    pub(crate) fn is_crowded(&self) -> bool {
        self.terms().most_unfetched.is_some_and(|most| self.unfetched(u64::MAX) >= most)
    }

    /// How many loans below the serial number `before` have yet to arrive, although their records may have.
    pub(crate) fn unfetched(&self, before: u64) -> usize {
        if self.terms().most_unfetched.is_none() {
            return 0;
        }
        let books = lock(&self.books);
        books.in_state(..LoanStatus::InFlight).filter(|loan| loan.serial < before).count()
    }

    /// The serial number of the next loan to be sent.
    pub(crate) fn next_serial(&self) -> u64 {
        lock(&self.books).next_serial
    }

    pub(crate) fn bytes_sent(&self) -> u64 {
        lock(&self.books).bytes_sent
    }

    /// The bytes of the loans that were sent, and that the peer has not read.
    pub(crate) fn in_flight(&self) -> usize {
        lock(&self.books).in_state(..LoanStatus::Kept).map(|loan| loan.range.place.len()).sum()
    }

    /// Takes the peer's news of loans. It changes nothing for those that are not with the peer.
    pub(crate) fn report(&self, LoanReport { first, end, status }: LoanReport) {
        if let State::Open(_, statuses) = &lock(&self.books).state {
            (first..end).for_each(|granule| statuses.raise(granule, status));
        }
    }

    /// Takes what the peer says of our loan window.
    pub(crate) fn hear(&self, message: PoolMessage) {
        let books = &mut *lock(&self.books);
        books.window.hear(message);
        // Locked memory is too dear to keep for another try.
        if books.window.is_refused()
            && self.terms().paging == Paging::Locked
            && books.carrier.take().is_some()
        {
            books.state = State::Unopened;
            books.charge.set(0);
        }
    }

    /// Called at each tick of the idle clock. If nothing was sent since the last, gives back pages and
    /// the loan window. Returns whether another tick is due.
    pub(crate) fn trim(&self) -> bool {
        self.with_books(|books| {
            let is_busy = books.activity.judge(books.next_serial) == Use::Busy;
            books.collect(true);
            let is_locked = books.carrier.is_some() && self.terms().paging == Paging::Locked;
            let (State::Open(pool, _), false) = (&books.state, is_busy || is_locked) else {
                return is_busy;
            };
            let is_settled = Arc::strong_count(pool) == 1 + books.sent.len()
                && books.in_state(..LoanStatus::Kept).next().is_none();
            if books.is_dirty {
                pool.free_pages();
            }
            if books.is_dirty && is_settled && books.window.give_back() {
                books.is_dirty = false;
                books.charge.set(0);
            }
            false
        })
    }

    /// Whether the peer has loans, whose return would leave something to trim.
    pub(crate) fn has_loans_out(&self) -> bool {
        !lock(&self.books).sent.is_empty()
    }

    /// No more messages will be accepted.
    pub(crate) fn close(&self) {
        lock(&self.books).is_closing = true;
    }

    /// Nothing more will be sent, so the pool goes with its last loan.
    pub(crate) fn end(&self) {
        let books = &mut *lock(&self.books);
        books.collect(true);
        if let (State::Open(pool, _), Paging::Shared) = (&books.state, self.terms().paging) {
            pool.free_pages();
        }
        (books.state, books.carrier, books.sent) = (State::Over, None, VecDeque::new());
        books.charge.set(0);
    }
}

impl Books {
    fn find(&mut self, want: &mut Want, terms: Terms, most_bytes_ahead: usize) -> Found {
        let pool = match &self.state {
            State::Open(pool, _) if self.carrier.is_some() || !want.is_send => pool.clone(),
            State::Opening => return Found::Later,
            _ => return Found::Never,
        };
        if want.before.is_none() {
            self.window.allow_request();
        }
        let before = *want.before.get_or_insert(self.next_serial);
        self.collect(want.is_send);
        if want.is_send {
            let ahead = self.awaited(before).map(|range| range.place.len());
            let (count, bytes) = ahead.fold((0, 0), |(count, bytes), len| (count + 1, bytes + len));
            if bytes >= most_bytes_ahead.max(terms.path_len)
                && count >= if bytes > LONG_BACKLOG { 2 } else { MOST_AHEAD }
            {
                return Found::Later;
            }
        }
        let lowest = pool.take(want.len).or_else(|| {
            self.collect(true);
            pool.take(want.len)
        });
        self.is_dirty |= lowest.is_some();
        // How much of the pool can be had, and a range for a loan to be copied from.
        let (mut reach, mut uncarried) = (usize::MAX, None);
        if let Some(range) = lowest {
            let end = range.place.end;
            if !((want.is_send && terms.streams) || self.charge.try_raise(end)) {
                reach = self.charge.bytes();
            } else if self.carrier.is_none() {
                return Found::Range(range);
            } else {
                match self.window.admits(end) {
                    None if want.is_send => return Found::Later,
                    None | Some(true) => return Found::Range(range),
                    Some(false) => {
                        (reach, uncarried) =
                            (self.window.len(), Some(range).filter(|_| !want.is_send))
                    }
                }
            }
        }
        match pool.end_without(want.len, self.awaited(before).chain(&uncarried)) {
            Some(end) if end <= reach => Found::Later,
            _ => uncarried.map_or(Found::Never, Found::Range),
        }
    }

    /// The loans that were sent and whose status is in `statuses`.
    fn in_state(&self, statuses: std::ops::RangeTo<LoanStatus>) -> impl Iterator<Item = &Sent> {
        self.sent.iter().filter(move |loan| statuses.contains(&self.status(loan)))
    }

    fn status(&self, loan: &Sent) -> LoanStatus {
        let State::Open(_, statuses) = &self.state else { return LoanStatus::Kept };
        statuses.get(loan.range.first())
    }

    /// The ranges that a caller may count on to come back.
    fn awaited(&self, before: u64) -> impl Iterator<Item = &PoolRange> {
        let is_awaited = move |loan: &&Sent| {
            !self.is_closing && loan.serial < before && self.status(loan) != LoanStatus::Kept
        };
        self.sent.iter().filter(is_awaited).map(|loan| &loan.range)
    }

    /// Frees the loans that have come back: `all` of them, or those that are cheap to find.
    fn collect(&mut self, all: bool) {
        let mut kept = 0;
        for _ in 0..self.sent.len() {
            match self.status(&self.sent[0]) {
                LoanStatus::Returned => {
                    self.is_dirty = self.sent.pop_front().is_some();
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

impl std::fmt::Debug for Lender {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Lender").finish_non_exhaustive()
    }
}
