//! The writers that wait on one context, served in turn.
//!
//! A waiter holds back credit, not blocks: a newcomer may claim only what is free beyond the needs
//! of all waiters, so small sends cannot starve a large one. A waiter that is woken and then left
//! unpolled for [`GRACE`] loses that hold. Everybody is then woken, and only those still polled
//! queue again, so any number of unpolled futures cost the others one grace.

mod large_queue;
mod room_queue;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;
use verbstream_ring::Context;

use self::large_queue::{Holder, LargeQueue};
use self::room_queue::RoomQueue;
use crate::lock;

/// How long a woken writer may go unpolled before others pass it. A guess, well above the time
/// slice of a busy machine.
const GRACE: Duration = Duration::from_millis(50);
/// The ticket of a backlog, which has the context to itself and is never refused.
const BACKLOG: u64 = 0;
/// What others must leave free meanwhile, and once the list is closed.
const EVERY_BLOCK: usize = usize::MAX / 2;

/// Tickets rise through the whole process, so a message can take its place from one list to another.
fn next_ticket() -> u64 {
    // Relaxed: they only have to differ.
    static NEXT: AtomicU64 = AtomicU64::new(BACKLOG + 1);
    NEXT.fetch_add(1, Relaxed)
}

#[derive(Debug, Default)]
struct WaitQueues {
    room: RoomQueue,
    large: LargeQueue,
    /// A backlog has the context. Its waker is here while it sleeps.
    is_seized: bool,
    backlog: Option<Waker>,
    /// Only a backlog may still be sent.
    closed: bool,
    has_timer: bool,
    /// To be woken once the lock is free.
    due: VecDeque<Waker>,
}

impl WaitQueues {
    fn held(&self) -> usize {
        if self.is_seized || self.closed { EVERY_BLOCK } else { self.room.need() }
    }

    fn wake(&mut self, context: &Context) {
        match self.is_seized {
            true => self.due.extend(self.backlog.take()),
            false => self.room.wake(|| context.free(), &mut self.due),
        }
    }

    fn holder_is_asleep(&self) -> bool {
        let piece = self.large.holder.as_ref().and_then(|holder| holder.piece);
        piece.is_some_and(|ticket| self.room.is_asleep(ticket))
    }

    /// The large send whose turn it is, if it was left unpolled.
    fn unpolled_holder(&self) -> Option<&Holder> {
        self.large.holder.as_ref().filter(|holder| holder.since.elapsed() >= GRACE)
    }

    /// Whether anybody would sleep for ever if another writer were left unpolled.
    fn needs_timer(&self) -> bool {
        self.room.awaits_a_poll() || (self.large.has_waiters() && !self.holder_is_asleep())
    }

    fn pass_the_unpolled(&mut self) {
        if self.room.first_awake().is_some_and(|since| since.elapsed() >= GRACE) {
            self.room.clear(&mut self.due);
        }
        if self.unpolled_holder().is_some() {
            self.large.clear(&mut self.due);
        }
    }
}

/// The waiting writers of one context. Its lock is the last one taken.
#[derive(Debug)]
pub(super) struct WaitList {
    /// The blocks that all waiters need. Relaxed: a task's own sends see its own changes, and
    /// between tasks it is a matter of fairness, except in [`try_seize`](Self::try_seize).
    held: AtomicUsize,
    state: Mutex<WaitQueues>,
    context: Arc<Context>,
    runtime: Handle,
}

/// What a poll may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Go,
    /// Return `Pending`: a wake-up will come.
    Wait,
    Closed,
}

impl WaitList {
    pub(super) fn new(context: Arc<Context>, runtime: Handle) -> Arc<Self> {
        Arc::new(Self { held: AtomicUsize::new(0), state: Mutex::default(), context, runtime })
    }

    /// The blocks that a writer who is not in line must leave free.
    #[inline]
    pub(super) fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    /// Whether only a backlog may claim.
    #[inline]
    pub(super) fn is_seized(&self) -> bool {
        self.held() >= EVERY_BLOCK
    }

    /// A place in the line for room, which counts from its first poll.
    pub(super) fn join(self: &Arc<Self>) -> RoomTicket {
        RoomTicket { list: self.clone(), ticket: next_ticket() }
    }

    /// A place among the large sends, which counts from its first poll. It may be one that was held before.
    pub(super) fn join_large(self: &Arc<Self>, place: Option<u64>) -> LargeTicket {
        LargeTicket { list: self.clone(), ticket: place.unwrap_or_else(next_ticket), doubted: None }
    }

    /// The place ahead of all others, for the one backlog.
    pub(super) fn join_large_first(self: &Arc<Self>) -> LargeTicket {
        self.join_large(Some(BACKLOG))
    }

    /// Takes the whole context for a backlog, which has the turn of the large sends unless the list is closed.
    pub(super) fn seize(self: &Arc<Self>) -> RoomTicket {
        self.update(|state| {
            state.is_seized = true;
            if state.closed {
                state.large.holder = None;
            }
        });
        RoomTicket { list: self.clone(), ticket: BACKLOG }
    }

    /// [`seize`](Self::seize), unless others wait or a large send is under way.
    pub(super) fn try_seize(self: &Arc<Self>) -> Option<RoomTicket> {
        let taken = self.update(|state| {
            state.pass_the_unpolled();
            let unpolled = state.unpolled_holder().map(|holder| holder.ticket);
            if state.held() > 0 || (state.large.holder.is_some() && unpolled.is_none()) {
                return false;
            }
            unpolled.inspect(|&ticket| state.large.remove(ticket, &mut state.due));
            state.is_seized = true;
            true
        });
        // With the barrier in `Reservation::new`: either the caller's `has_reservation` sees a new
        // reservation, or its maker sees `is_seized`.
        fence(SeqCst);
        taken.then(|| RoomTicket { list: self.clone(), ticket: BACKLOG })
    }

    /// For a call that cannot wait, and found its room held back. `Go` means that it is no longer.
    pub(super) fn ask_to_pass(self: &Arc<Self>) -> Turn {
        self.update(|state| {
            state.pass_the_unpolled();
            match state.held() {
                _ if state.closed => Turn::Closed,
                0 => Turn::Go,
                _ => Turn::Wait,
            }
        })
    }

    /// Blocks have come free.
    pub(super) fn wake(self: &Arc<Self>) {
        self.update(|state| state.wake(&self.context));
    }

    /// Refuses every waiter but a backlog, now and from now on.
    pub(super) fn close(self: &Arc<Self>) {
        self.update(|state| {
            state.closed = true;
            state.room.clear(&mut state.due);
            state.large.clear(&mut state.due);
            state.due.extend(state.backlog.take());
        });
    }

    fn update<R>(self: &Arc<Self>, change: impl FnOnce(&mut WaitQueues) -> R) -> R {
        let mut state = lock(&self.state);
        // A large send that sleeps for want of room is not unpolled; its grace starts when it wakes.
        if state.holder_is_asleep() {
            state.large.holder.iter_mut().for_each(|holder| holder.since = Instant::now());
        }
        let result = change(&mut state);
        self.held.store(state.held(), Relaxed);
        let start_timer = state.needs_timer() && !std::mem::replace(&mut state.has_timer, true);
        while let Some(waker) = state.due.pop_front() {
            drop(state);
            waker.wake();
            state = lock(&self.state);
        }
        drop(state);
        if start_timer {
            self.runtime.spawn(keep_grace(Arc::downgrade(self)));
        }
        result
    }
}

/// Runs only while some writers depend on another's being polled.
async fn keep_grace(list: Weak<WaitList>) {
    let check = |state: &mut WaitQueues| {
        state.pass_the_unpolled();
        state.has_timer = state.needs_timer();
        state.has_timer
    };
    loop {
        tokio::time::sleep(GRACE / 2).await;
        if !list.upgrade().is_some_and(|list| list.update(check)) {
            return;
        }
    }
}

/// A place in the line for room, which is given up on drop.
#[derive(Debug)]
pub(super) struct RoomTicket {
    list: Arc<WaitList>,
    ticket: u64,
}

impl RoomTicket {
    pub(super) fn is_backlogs(&self) -> bool {
        self.ticket == BACKLOG
    }

    /// Asks whether it is this writer's turn to claim `blocks`.
    pub(super) fn poll(&self, blocks: usize, waker: &Waker) -> Turn {
        if self.is_backlogs() {
            return Turn::Go;
        }
        self.list.update(|state| {
            if state.closed {
                return Turn::Closed;
            }
            if state.is_seized {
                state.room.sleep(self.ticket, blocks, waker);
            } else if state.room.poll(self.ticket, blocks, waker) {
                return Turn::Go;
            }
            Turn::Wait
        })
    }

    /// It was this writer's turn, and there was no room. It must then ask for credit, and look again.
    pub(super) fn sleep(&self, blocks: usize, waker: &Waker) {
        self.list.update(|state| match self.ticket {
            BACKLOG => state.backlog = Some(waker.clone()),
            _ if state.closed => state.due.push_back(waker.clone()),
            ticket => state.room.sleep(ticket, blocks, waker),
        });
    }
}

impl Drop for RoomTicket {
    fn drop(&mut self) {
        self.list.update(|state| {
            match self.ticket {
                BACKLOG => (state.is_seized, state.backlog) = (false, None),
                ticket => _ = state.room.remove(ticket),
            }
            state.wake(&self.list.context);
        });
    }
}

/// A place among the large sends, which is given up on drop.
#[derive(Debug)]
pub(super) struct LargeTicket {
    list: Arc<WaitList>,
    ticket: u64,
    /// The holder that the last poll found unpolled, and since when it had been.
    doubted: Option<(u64, Instant)>,
}

impl LargeTicket {
    /// Asks for the turn, and takes it from a send that was left unpolled.
    pub(super) fn poll(&mut self, waker: &Waker) -> Turn {
        self.list.update(|state| {
            if state.closed {
                return Turn::Closed;
            }
            if state.large.renew(self.ticket, None) {
                return Turn::Go;
            }
            // One task may drive both sends and be about to poll the other, so it takes two polls.
            let unpolled = state.unpolled_holder().map(|holder| (holder.ticket, holder.since));
            let doubted = std::mem::replace(&mut self.doubted, unpolled);
            if state.large.holder.is_none() || (unpolled.is_some() && unpolled == doubted) {
                state.large.give_to(self.ticket);
                return Turn::Go;
            }
            state.large.wait(self.ticket, waker);
            state.due.extend(unpolled.map(|_| waker.clone()));
            Turn::Wait
        })
    }

    pub(super) fn place(&self) -> u64 {
        self.ticket
    }

    /// Passes its turn on if a send with an earlier place waits, and returns whether it did.
    pub(super) fn yield_to_earlier(&self) -> bool {
        self.list.update(|state| {
            let is_due = state.large.first_waiting().is_some_and(|first| first < self.ticket);
            if is_due {
                state.large.remove(self.ticket, &mut state.due);
            }
            is_due
        })
    }

    /// Returns whether it is still this send's turn. `piece` is where its next piece waits for room.
    pub(super) fn renew(&self, piece: Option<&RoomTicket>) -> bool {
        self.list.update(|state| state.large.renew(self.ticket, piece.map(|piece| piece.ticket)))
    }
}

impl Drop for LargeTicket {
    fn drop(&mut self) {
        self.list.update(|state| state.large.remove(self.ticket, &mut state.due));
    }
}
