//! The state of one sending direction, which its writers and its transport share.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use verbstream_cq::Spinner;
use verbstream_proto::{Ending, MAX_CONTEXTS};
use verbstream_ring::Context;

use super::Wire;
use super::bulk_copy::BulkCopier;
use super::counter::SendCounter;

use super::wait_list::WaitList;
use crate::bulk::{Account, Charge, Lender};
use crate::{Config, Error, ErrorKind, Result, Wait, lock};

/// A message of a backlog.
#[derive(Debug)]
pub(super) struct Held {
    pub(super) bytes: Bytes,
    pub(super) _charge: Charge,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// A send context and its writers' bookkeeping.
#[derive(Debug)]
pub(super) struct ContextState {
    pub(super) index: usize,
    pub(super) context: Arc<Context>,
    pub(super) waiters: Arc<WaitList>,
    pub(super) counter: SendCounter,
    /// The room that a message took in the last record, and a little more, if their lengths
    /// differed; else 0. Relaxed: it is a hint.
    pub(super) mixed_len: std::sync::atomic::AtomicUsize,
    pub(super) copier: BulkCopier,
    pub(super) spinner: Mutex<Spinner>,
    /// Relaxed: ids only have to differ, and large messages take turns.
    pub(super) next_large_id: AtomicU32,
    /// What its backlog's task has yet to take, oldest first. Locked before the transport.
    pub(super) backlog: Mutex<Vec<Held>>,
    /// That task has messages. Relaxed: a task sees its own, and an announcement follows each change.
    pub(super) is_holding: AtomicBool,
}

#[derive(Debug, Default)]
struct SendStatus {
    /// Which contexts have a handle.
    in_use: [bool; MAX_CONTEXTS],
    /// Which have a backlog. They close after it.
    backlogs: [bool; MAX_CONTEXTS],
    /// We have disconnected the peer, so the close deadline applies to a backlog.
    has_stopped_peer: bool,
    /// What the end mark is to say, once that is decided.
    ending: Option<Ending>,
    /// The peer has asked for that mark.
    is_disconnected: bool,
    /// All that was committed has reached the peer, and no more can be sent.
    delivered: bool,
    /// The first failure.
    error: Option<Error>,
    /// A call has returned that failure, so it must repeat.
    reported: bool,
}

#[derive(Debug)]
pub(crate) struct Outbox {
    contexts: [OnceLock<Arc<ContextState>>; MAX_CONTEXTS],
    status: Mutex<SendStatus>,
    changed: Notify,
    wait: Wait,
    /// Relaxed: dropping the last handle comes after every use of any.
    pub(super) finishes_on_drop: AtomicBool,
    pub(crate) loans: Lender,
    pub(crate) account: Arc<Account>,
    /// Statistics, so relaxed.
    pub(super) waits: AtomicU64,
    pub(super) copied_loans: AtomicU64,
}

impl Outbox {
    pub(crate) fn new(config: &Config, account: Arc<Account>) -> Arc<Self> {
        Arc::new(Self {
            contexts: Default::default(),
            status: Mutex::default(),
            changed: Notify::new(),
            wait: config.wait,
            finishes_on_drop: false.into(),
            loans: Lender::new(config, &account),
            account,
            waits: AtomicU64::new(0),
            copied_loans: AtomicU64::new(0),
        })
    }

    /// Credit has come, or news of the pool.
    pub(crate) fn wake_writers(&self) {
        self.contexts().for_each(|state| state.waiters.wake());
    }

    /// A flush may be done.
    pub(crate) fn notify(&self) {
        self.changed.notify_waiters();
    }

    /// Fails every call from now on.
    pub(crate) fn fail(&self, error: Error) {
        self.stop(|status| {
            if !status.delivered {
                status.error.get_or_insert(error);
            }
        });
    }

    /// The peer's receiver was dropped, perhaps having `read_all` that was committed.
    pub(crate) fn peer_closed(&self, read_all: bool) {
        let text = "the peer dropped its receive queue, so nothing more can be sent; stop sending, or connect again";
        self.stop(|status| {
            if !status.delivered {
                status.error.get_or_insert_with(|| Error::fatal(ErrorKind::PeerClosed, text));
            }
            status.delivered |= read_all && !status.has_backlog();
        });
    }

    /// The peer acknowledged the end mark.
    pub(crate) fn delivered(&self) {
        self.stop(|status| status.delivered |= status.error.is_none());
    }

    /// The peer wants no more than was accepted. Returns whether the transport must send the end mark.
    pub(crate) fn disconnected(&self) -> bool {
        let mut status = lock(&self.status);
        status.is_disconnected |= status.ending.is_none();
        drop(status);
        self.close(Ending::Finished)
    }

    pub(super) fn note_peer_stopped(&self) {
        lock(&self.status).has_stopped_peer = true;
    }

    pub(crate) fn ending(&self) -> Option<Ending> {
        lock(&self.status).ending
    }

    /// Whether an ending waits for the peer, so that the close deadline applies.
    pub(crate) fn is_closing(&self) -> bool {
        let status = lock(&self.status);
        (status.ending.is_some() || (status.has_stopped_peer && status.has_backlog()))
            && !status.is_over()
    }

    pub(super) fn is_over(&self) -> bool {
        lock(&self.status).is_over()
    }

    pub(super) fn has_waiting_writers(&self) -> bool {
        !self.has_backlog() && self.contexts().any(|state| state.waiters.held() > 0)
    }

    /// Closes the contexts, each after what it has accepted. Returns whether the transport must be told.
    pub(super) fn close(&self, ending: Ending) -> bool {
        let mut due = false;
        self.stop(|status| {
            due = !status.is_stopped();
            status.ending.get_or_insert(ending);
        });
        due
    }

    fn stop(&self, change: impl FnOnce(&mut SendStatus)) {
        let mut status = lock(&self.status);
        change(&mut status);
        let (is_stopped, is_over) = (status.is_stopped(), status.is_over());
        let is_done =
            |state: &&Arc<ContextState>| is_stopped && (is_over || !status.backlogs[state.index]);
        self.contexts().filter(is_done).for_each(|state| state.context.close());
        drop(status);
        if is_stopped {
            if is_over {
                self.loans.end()
            } else {
                self.loans.close()
            }
            self.contexts().for_each(|state| state.waiters.close());
        }
        self.notify();
    }

    /// Why a context is closed.
    #[cold]
    pub(crate) fn refusal(&self) -> Error {
        lock(&self.status).refusal()
    }

    /// The same if the direction is over, and else `error`, which the transport has met.
    pub(super) fn refusal_or(&self, error: Error) -> Error {
        if self.is_over() { self.refusal() } else { error }
    }

    /// Why no send can succeed any more, if that is so. It does not count as reported.
    pub(super) fn stopped(&self) -> Option<Error> {
        let status = lock(&self.status);
        status.is_stopped().then(|| status.reason())
    }

    pub(super) async fn wait_until_stopped(&self) -> Error {
        loop {
            let changed = self.changed.notified();
            match self.stopped() {
                Some(reason) => return reason,
                None => changed.await,
            }
        }
    }

    /// Waits until `done`, the delivery of everything, or a failure.
    pub(crate) async fn wait_until(&self, done: impl Fn() -> bool) -> Result<()> {
        loop {
            let changed = self.changed.notified();
            {
                let mut status = lock(&self.status);
                if status.delivered && !status.reported {
                    return Ok(());
                }
                if status.is_over() {
                    return Err(status.refusal());
                }
            }
            if done() {
                return Ok(());
            }
            changed.await;
        }
    }

    /// Has flushes and the end mark wait for a backlog. Returns whether the context had none.
    pub(super) fn start_backlog(&self, index: usize) -> Result<bool> {
        let mut status = lock(&self.status);
        if status.is_stopped() {
            return Err(status.refusal());
        }
        if status.has_stopped_peer {
            // For the close deadline.
            self.account.lifecycle.wake();
        }
        Ok(!std::mem::replace(&mut status.backlogs[index], true))
    }

    /// Returns whether a close was waiting for it, so that the transport must be told again.
    pub(super) fn end_backlog(&self, state: &ContextState) -> bool {
        let mut is_closing = false;
        self.stop(|status| {
            (status.backlogs[state.index], is_closing) = (false, status.ending.is_some())
        });
        is_closing
    }

    pub(super) fn has_backlog(&self) -> bool {
        lock(&self.status).has_backlog()
    }

    pub(super) fn has_backlog_in(&self, index: usize) -> bool {
        lock(&self.status).backlogs[index]
    }

    /// The blocks that the transport has finished with, in all contexts.
    pub(crate) fn released(&self) -> u64 {
        self.rings().map(|ring| ring.tail().saturating_sub(ring.in_use() as u64)).sum()
    }

    /// [`free_pages`] for each context.
    pub(crate) fn free_pages(&self) {
        self.rings().for_each(free_pages);
    }

    /// The ring of each context.
    pub(crate) fn rings(&self) -> impl Iterator<Item = &Context> {
        self.contexts().map(|state| &*state.context)
    }

    /// A context that no handle uses, made if need be.
    pub(super) fn take_context(
        &self,
        wire: &dyn Wire,
        runtime: &Handle,
    ) -> Result<Arc<ContextState>> {
        let index = {
            let mut status = lock(&self.status);
            if status.is_stopped() && self.contexts[0].get().is_some() {
                return Err(status.refusal());
            }
            let index = status.in_use.iter().position(|in_use| !in_use).ok_or_else(|| {
                let text = format!("all {MAX_CONTEXTS} send contexts are in use; drop a handle that has its own, or clone one");
                Error::new(ErrorKind::Overflow, text)
            })?;
            status.in_use[index] = true;
            index
        };
        match self.contexts[index].get() {
            Some(state) => Ok(state.clone()),
            None => self.open(index, wire, runtime).inspect_err(|_| _ = self.return_context(index)),
        }
    }

    fn open(&self, index: usize, wire: &dyn Wire, runtime: &Handle) -> Result<Arc<ContextState>> {
        // The transport calls us under its own lock, so it is not called under ours.
        let context = wire.open_context(index)?;
        let state = Arc::new(ContextState {
            index,
            waiters: WaitList::new(context.clone(), runtime.clone()),
            context,
            counter: SendCounter::default(),
            mixed_len: 0.into(),
            copier: BulkCopier::default(),
            spinner: Mutex::new(Spinner::new(self.wait)),
            next_large_id: AtomicU32::new(0),
            backlog: Mutex::default(),
            is_holding: false.into(),
        });
        let mut status = lock(&self.status);
        self.contexts[index].get_or_init(|| state.clone());
        if !status.is_stopped() {
            return Ok(state);
        }
        state.context.close();
        // A connection whose peer has left already is still made, and its first send says so.
        let outcome = if index == 0 { Ok(state) } else { Err(status.refusal()) };
        drop(status);
        // The reader may be waiting for this context to finish.
        wire.wake();
        outcome
    }

    /// Returns whether that was the last handle.
    pub(super) fn return_context(&self, index: usize) -> bool {
        let mut status = lock(&self.status);
        status.in_use[index] = false;
        !status.in_use.contains(&true)
    }

    pub(super) fn count_wait(&self) {
        self.waits.fetch_add(1, Relaxed);
    }

    pub(super) fn contexts(&self) -> impl Iterator<Item = &Arc<ContextState>> {
        self.contexts.iter().filter_map(OnceLock::get)
    }
}

/// Gives the pages of `ring` that hold no record back to the system. No device may need them again.
#[allow(unsafe_code)]
pub(crate) fn free_pages(ring: &Context) {
    // SAFETY: the ring keeps every writer out of these bytes meanwhile, and holds no record in them.
    ring.with_free_memory(|bytes| unsafe { verbstream_pages::free(bytes) });
}

impl SendStatus {
    fn has_backlog(&self) -> bool {
        self.backlogs.contains(&true)
    }

    fn is_stopped(&self) -> bool {
        self.ending.is_some() || self.error.is_some()
    }

    fn is_over(&self) -> bool {
        self.delivered || self.error.is_some()
    }

    fn refusal(&mut self) -> Error {
        self.reported |= self.error.is_some() || self.is_disconnected;
        self.reason()
    }

    fn reason(&self) -> Error {
        let (kind, text) = match self.is_disconnected {
            true => (
                ErrorKind::PeerClosed,
                "the peer has disconnected this end, so nothing more can be sent; receive until the end, and connect again",
            ),
            false => (
                ErrorKind::Closed,
                "this direction was shut down, so nothing more can be sent; send before `shutdown`",
            ),
        };
        self.error.clone().unwrap_or_else(|| Error::fatal(kind, text))
    }
}
