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
use std::sync::atomic::{AtomicUsize, fence};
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
/// The ticket of a deferred message, which comes before all others and never loses its place.
const DEFERRED: u64 = 0;
/// Its need, which leaves no room for anybody else.
const EVERY_BLOCK: usize = usize::MAX / 2;

#[derive(Debug, Default)]
struct WaitQueues {
    room: RoomQueue,
    large: LargeQueue,
    last_ticket: u64,
    /// Only a deferred message may still be sent.
    closed: bool,
    has_timer: bool,
    /// To be woken once the lock is free.
    due: VecDeque<Waker>,
}

impl WaitQueues {
    fn next_ticket(&mut self) -> u64 {
        self.last_ticket += 1;
        self.last_ticket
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
        let first = self.room.first_awake();
        if first.is_some_and(|(ticket, since)| ticket != DEFERRED && since.elapsed() >= GRACE) {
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
    /// between tasks it is a matter of fairness, except in [`defer`](Self::defer).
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

    /// Whether a deferred message has the context to itself.
    #[inline]
    pub(super) fn is_deferring(&self) -> bool {
        self.held() >= EVERY_BLOCK
    }

    /// A place in the line for room, which counts from its first poll.
    pub(super) fn join(self: &Arc<Self>) -> RoomTicket {
        RoomTicket { list: self.clone(), ticket: lock(&self.state).next_ticket() }
    }

    /// A place among the large sends, which counts from its first poll.
    pub(super) fn join_large(self: &Arc<Self>) -> LargeTicket {
        let ticket = lock(&self.state).next_ticket();
        LargeTicket { list: self.clone(), ticket, doubted: None }
    }

    /// Takes the whole context for a message whose call has returned, so that nothing sent later
    /// can pass it. Fails if others wait, or if a large send is under way.
    pub(super) fn defer(self: &Arc<Self>) -> Option<RoomTicket> {
        let taken = self.update(|state| {
            state.pass_the_unpolled();
            let unpolled = state.unpolled_holder().map(|holder| holder.ticket);
            if state.room.need() > 0 || (state.large.holder.is_some() && unpolled.is_none()) {
                return false;
            }
            unpolled.inspect(|&ticket| state.large.remove(ticket, &mut state.due));
            state.room.add_awake(DEFERRED, EVERY_BLOCK);
            true
        });
        // With the barrier in `Reservation::new`: either the caller's `has_reservation` sees a new
        // reservation, or its maker sees `is_deferring`.
        fence(SeqCst);
        taken.then(|| RoomTicket { list: self.clone(), ticket: DEFERRED })
    }

    /// For a call that cannot wait, and found its room held back. `Go` means that it is no longer.
    pub(super) fn ask_to_pass(self: &Arc<Self>) -> Turn {
        self.update(|state| {
            state.pass_the_unpolled();
            match state.room.need() {
                _ if state.closed => Turn::Closed,
                0 => Turn::Go,
                _ => Turn::Wait,
            }
        })
    }

    /// Blocks have come free.
    pub(super) fn wake(self: &Arc<Self>) {
        self.update(|state| state.room.wake(|| self.context.free(), &mut state.due));
    }

    /// Refuses every waiter but a deferred message, now and from now on.
    pub(super) fn close(self: &Arc<Self>) {
        self.update(|state| {
            let deferring = state.room.need() >= EVERY_BLOCK;
            state.closed = true;
            state.room.clear(&mut state.due);
            state.large.clear(&mut state.due);
            if deferring {
                state.room.add_awake(DEFERRED, EVERY_BLOCK);
            }
        });
    }

    fn update<R>(self: &Arc<Self>, change: impl FnOnce(&mut WaitQueues) -> R) -> R {
        let mut state = lock(&self.state);
        // A large send that sleeps for want of room is not unpolled; its grace starts when it wakes.
        if state.holder_is_asleep() {
            state.large.holder.iter_mut().for_each(|holder| holder.since = Instant::now());
        }
        let result = change(&mut state);
        self.held.store(state.room.need(), Relaxed);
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
    /// Asks whether it is this writer's turn to claim `blocks`.
    pub(super) fn poll(&self, blocks: usize, waker: &Waker) -> Turn {
        self.list.update(|state| {
            if self.is_refused(state) {
                return Turn::Closed;
            }
            if state.room.poll(self.ticket, self.need(blocks), waker) {
                Turn::Go
            } else {
                Turn::Wait
            }
        })
    }

    /// It was this writer's turn, and there was no room. It must then ask for credit, and look again.
    pub(super) fn sleep(&self, blocks: usize, waker: &Waker) {
        self.list.update(|state| match self.is_refused(state) {
            true => state.due.push_back(waker.clone()),
            false => state.room.sleep(self.ticket, self.need(blocks), waker),
        });
    }

    fn is_refused(&self, state: &WaitQueues) -> bool {
        state.closed && self.ticket != DEFERRED
    }

    fn need(&self, blocks: usize) -> usize {
        if self.ticket == DEFERRED { EVERY_BLOCK } else { blocks }
    }
}

impl Drop for RoomTicket {
    fn drop(&mut self) {
        self.list.update(|state| {
            state.room.remove(self.ticket);
            state.room.wake(|| self.list.context.free(), &mut state.due);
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
