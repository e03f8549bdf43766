//! The ways that a direction is flushed and ends.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use verbstream_proto::Ending;

use super::queue::ContextHandle;
use super::writer::Writer;
use crate::{Error, ErrorKind, Result, SendQueue, SendStats};

impl Writer {
    pub(super) async fn flush(&self) -> Result<()> {
        let Self { outbox, wire, .. } = self;
        outbox.wait_until(|| !outbox.has_backlog()).await?;
        let (loans, ticket) = (outbox.loans.next_serial(), wire.start_flush());
        outbox.wait_until(|| wire.is_flushed(&ticket) && outbox.loans.unfetched(loans) == 0).await
    }

    /// Puts the end mark after what was accepted, unless there is one.
    pub(super) fn close(&self, ending: Ending) {
        if self.outbox.close(ending) {
            self.wire.end();
        }
    }

    pub(super) fn abort(&self, reason: Option<&str>) {
        let text = "this end aborted the connection; connect again";
        self.fail(Error::fatal(ErrorKind::Closed, text), reason);
    }

    fn fail(&self, error: Error, reason: Option<&str>) {
        self.outbox.fail(error.clone());
        self.wire.fail(error, reason);
    }

    /// What a drop says. After a panic the work may be half done, whatever the settings.
    pub(super) fn ending_of_drop(&self) -> Ending {
        let finishes = self.outbox.finishes_on_drop.load(Relaxed) && !std::thread::panicking();
        if finishes { Ending::Finished } else { Ending::Dropped }
    }
}

impl SendQueue {
    /// Says whether dropping the last handle finishes. Until a program has the queue, it does not.
    pub(crate) fn finish_on_drop(&self, finishes: bool) {
        self.0.outbox.finishes_on_drop.store(finishes, Relaxed);
    }

    pub(crate) fn direction(&self) -> Direction {
        Direction { writer: Writer::clone(&self.0), handle: Arc::downgrade(&self.0) }
    }
}

/// A sending direction, for whoever must watch or end it without keeping it open.
#[derive(Clone)]
pub(crate) struct Direction {
    writer: Writer,
    handle: Weak<ContextHandle>,
}

impl Direction {
    pub(crate) fn sender(&self) -> Option<SendQueue> {
        self.handle.upgrade().map(super::queue::SendQueue)
    }

    pub(crate) fn stats(&self) -> SendStats {
        self.writer.stats()
    }

    /// Whether messages wait in the backlog of its context.
    pub(crate) fn has_backlog(&self) -> bool {
        self.writer.state.is_holding.load(Relaxed) && !self.writer.outbox.is_over()
    }

    /// A count that rises while the peer takes what is sent.
    pub(crate) fn progress(&self) -> u64 {
        let Writer { outbox, wire, .. } = &self.writer;
        outbox.released() + outbox.loans.next_serial() + wire.progress()
    }

    /// Whether its end mark has left, or never will.
    pub(crate) fn has_ended(&self) -> bool {
        self.writer.outbox.is_over() || self.writer.wire.has_sent_end()
    }

    /// Ends it as dropping the last handle would, but never as finished if that cuts a writer short.
    pub(crate) fn close(&self) {
        let is_cut = self.writer.outbox.has_waiting_writers();
        self.writer.close(if is_cut { Ending::Dropped } else { self.writer.ending_of_drop() });
    }

    pub(crate) fn finish_on_drop(&self) {
        self.writer.outbox.finishes_on_drop.store(true, Relaxed);
    }

    pub(crate) fn abort(&self, reason: Option<&str>) {
        self.writer.abort(reason);
    }

    /// Asks the peer to send no more. Returns whether the transport has a way to.
    pub(crate) fn stop_peer(&self) -> bool {
        self.writer.outbox.note_peer_stopped();
        self.writer.wire.stop_peer()
    }
}

impl std::fmt::Debug for Direction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Direction").finish_non_exhaustive()
    }
}
