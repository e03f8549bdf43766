//! What other tasks leave for the queue's next drain.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::task::Wake;

use tokio::sync::Notify;
use verbstream_cq::Signal;

use super::work_list::WorkList;
use crate::bulk::Budget;
use crate::{Connection, Result, lock};

/// How soon the queue must read some mail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Notice {
    NextDrain,
    /// Before any call counts or hands over a message, and soon even if nobody is receiving.
    Urgent,
}

#[derive(Debug, Default)]
pub(super) struct Mailbox {
    /// Members to look at. A stale index costs only a look.
    pub(super) woken: WorkList,
    /// The same for those that may also have been paused, resumed or dismissed.
    pub(super) changed: WorkList,
    pub(super) joining: Vec<Connection>,
    /// Peers have waited for the budget since the last audit.
    pub(super) audit_due: bool,
    /// It is time to look for members that have gone idle.
    pub(super) shrink_due: bool,
    /// No more peers will come: the listener was stopped, or has failed.
    pub(super) listener_outcome: Option<Result<()>>,
    /// Some of it must be read before the next receive call.
    is_urgent: bool,
}

/// What the queue's source shares with its task, its members and the user's handles.
#[derive(Debug)]
pub(super) struct FanInShared {
    pub(super) budget: Arc<Budget>,
    /// Wakes whoever sleeps on the queue.
    pub(super) signal: Signal,
    /// Wakes the queue's task.
    pub(super) attention: Notify,
    /// Has the next receive call drain first, whatever it has fetched.
    pub(super) interrupt: Arc<AtomicBool>,
    /// Some member may have memory to free once it is idle. Relaxed: `attention` follows each rise.
    pub(super) has_grown: AtomicBool,
    mailbox: Mutex<Mailbox>,
    /// Spares a drain the lock. Relaxed: the lock orders the mail, and the signal the flag.
    has_mail: AtomicBool,
}

impl FanInShared {
    pub(super) fn new(budget: Arc<Budget>) -> Self {
        Self {
            budget,
            signal: Signal::new(),
            attention: Notify::new(),
            interrupt: Arc::default(),
            has_grown: AtomicBool::new(false),
            mailbox: Mutex::default(),
            has_mail: AtomicBool::new(false),
        }
    }

    pub(super) fn post(&self, notice: Notice, add: impl FnOnce(&mut Mailbox)) {
        let mut mailbox = lock(&self.mailbox);
        add(&mut mailbox);
        self.has_mail.store(true, Relaxed);
        if notice == Notice::Urgent {
            mailbox.is_urgent = true;
            // Publishes `has_mail` to the drain that sees this.
            self.interrupt.store(true, Release);
        }
        drop(mailbox);
        self.signal.notify();
        if notice == Notice::Urgent {
            self.attention.notify_one();
        }
    }

    #[inline]
    pub(super) fn has_mail(&self) -> bool {
        self.has_mail.load(Relaxed)
    }

    /// Exchanges the mail, if there is any, for `empty`, whose allocations are used again.
    #[inline]
    pub(super) fn take(&self, empty: &mut Mailbox) -> bool {
        let any = self.has_mail();
        if any {
            let mut mailbox = lock(&self.mailbox);
            self.has_mail.store(false, Relaxed);
            mailbox.is_urgent = false;
            std::mem::swap(&mut *mailbox, empty);
        }
        any
    }

    /// Lets the consumer's cursor go on, unless more urgent mail has come. The cursor takes no lock,
    /// so the flag must not fall, even briefly, before every pause is in force.
    pub(super) fn end_interrupt(&self) {
        let mailbox = lock(&self.mailbox);
        self.interrupt.store(mailbox.is_urgent, Release);
    }
}

/// Has the queue look at one member. It is also a waker.
#[derive(Debug)]
pub(super) struct Bell {
    pub(super) shared: Arc<FanInShared>,
    pub(super) index: usize,
    pub(super) notice: Notice,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.shared.post(self.notice, |mailbox| match self.notice {
            Notice::NextDrain => mailbox.woken.push(self.index),
            Notice::Urgent => mailbox.changed.push(self.index),
        });
    }
}
