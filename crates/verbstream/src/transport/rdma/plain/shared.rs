//! What the two directions and the driver of a plain connection share.

use std::sync::{Arc, Mutex};

use tokio::sync::Notify;
use verbstream_cq::Signal;
use verbstream_verbs::Status;

use crate::driver::Lifecycle;
use crate::{Error, ErrorKind, Result, lock};

#[derive(Debug, Default)]
pub(super) struct PlainStatus {
    /// A request was flushed, so the queue pair has failed, for a cause that may yet be reported.
    pub(super) flushed: bool,
    /// An iWARP connection has ended. Its outcome waits until the sender has said what it lost.
    pub(super) hung_up: bool,
    pub(super) sending_over: bool,
    pub(super) receiving_over: bool,
    /// For probing, and so only on iWARP: the messages that have come, whether any of ours is not
    /// known to have arrived, and the driver's leave for one probe.
    pub(super) arrivals: u64,
    pub(super) has_unconfirmed: bool,
    pub(super) may_probe: bool,
}

/// Wake the driver's side of probing.
#[derive(Debug, Default)]
pub(super) struct ProbeSignals {
    pub(super) wanted: Notify,
    pub(super) answered: Notify,
}

/// Its lock is the last one taken.
#[derive(Debug)]
pub(super) struct PlainShared {
    pub(super) is_iwarp: bool,
    state: Mutex<PlainStatus>,
    /// An outcome of `Ok` is a disconnect.
    pub(super) lifecycle: Arc<Lifecycle>,
    /// Wakes the sender, for the outcome, a hang-up or a probe.
    pub(super) sender: Signal,
    pub(super) probe: ProbeSignals,
}

impl PlainShared {
    pub(super) fn new(is_iwarp: bool) -> Self {
        let (state, sender, probe) = Default::default();
        Self { is_iwarp, state, lifecycle: Lifecycle::new(), sender, probe }
    }

    pub(super) fn read<R>(&self, read: impl FnOnce(&PlainStatus) -> R) -> R {
        read(&lock(&self.state))
    }

    /// Like `change`, but lets the driver sleep.
    pub(super) fn update<R>(&self, update: impl FnOnce(&mut PlainStatus) -> R) -> R {
        update(&mut lock(&self.state))
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut PlainStatus)) {
        self.update(change);
        self.lifecycle.wake();
    }

    /// Whether the queue pair still takes requests.
    pub(super) fn is_live(&self) -> bool {
        !self.lifecycle.is_over() && !self.read(|state| state.flushed)
    }

    pub(super) fn stop(&self, outcome: Result<()>) {
        self.lifecycle.finish(outcome);
        self.sender.notify();
    }

    pub(super) fn hang_up(&self) {
        self.change(|state| state.hung_up = true);
        self.sender.notify();
    }

    /// Takes the status of a request that failed.
    #[cold]
    pub(super) fn note_failure(&self, status: Status, is_receive: bool) {
        let (kind, advice) = match (status, is_receive) {
            (Status::FLUSHED, _) => return self.change(|state| state.flushed = true),
            // Soft-iWARP gives this to a send that TCP refuses.
            (Status::LOCAL_OPERATION, false) if self.is_iwarp => {
                return self.change(|state| state.flushed = true);
            }
            // Devices differ in the codes that they give for an overflow.
            (
                Status::LOCAL_LENGTH | Status::LOCAL_OPERATION | Status::REMOTE_INVALID_REQUEST,
                true,
            ) => (
                ErrorKind::MessageTooLarge,
                "the peer sent more than a receive holds; raise `Config::max_message_size`",
            ),
            (Status::REMOTE_INVALID_REQUEST | Status::REMOTE_OPERATION, false) => (
                ErrorKind::MessageTooLarge,
                "a message was probably longer than the peer's receive; send less, or have it post more",
            ),
            (Status::RETRIES_EXCEEDED, _) => (
                ErrorKind::PeerLost,
                "the peer does not answer; check the link, and that its queue pair is connected to this one",
            ),
            _ => (ErrorKind::Device, "the device failed a request; check both ends' logs"),
        };
        self.stop(Err(Error::new(kind, format_args!("{advice}, and connect again ({status})"))));
    }
}
