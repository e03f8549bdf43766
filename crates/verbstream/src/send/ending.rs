//! The ways that a direction is flushed and ends.

use std::sync::atomic::Ordering::Relaxed;

use super::writer::Writer;
use crate::{Error, ErrorKind, Result, SendQueue};

impl Writer {
    pub(super) async fn flush(&self) -> Result<()> {
        let Self { outbox, wire, .. } = self;
        outbox.wait_until(|| !outbox.has_deferred()).await?;
        let (loans, ticket) = (outbox.loans.next_serial(), wire.start_flush());
        outbox.wait_until(|| wire.is_flushed(&ticket) && outbox.loans.unfetched(loans) == 0).await
    }

    /// Starts an orderly end.
    pub(super) fn close(&self) {
        if self.outbox.postpone_close() {
            self.fail_unless_closed_in_time();
        } else if self.outbox.close() {
            self.wire.end();
        }
    }

    fn fail_unless_closed_in_time(&self) {
        let (writer, limit) = (self.clone(), self.outbox.close_timeout);
        self.runtime.spawn(async move {
            if tokio::time::timeout(limit, writer.outbox.wait_until_stopped()).await.is_err() {
                writer.fail(
                    Error::timed_out("the peer did not read its replies", limit, "close_timeout")
                        .into_fatal(),
                );
            }
        });
    }

    pub(super) fn abort(&self) {
        self.fail(Error::fatal(
            ErrorKind::Closed,
            "this end aborted the connection; connect again",
        ));
    }

    fn fail(&self, error: Error) {
        self.outbox.fail(error.clone());
        self.wire.fail(error);
    }

    /// The last handle was dropped. After a panic its work may be half done, which an end mark would hide.
    pub(super) fn last_handle_dropped(&self) {
        let aborts = self.outbox.abort_on_drop.load(Relaxed) || std::thread::panicking();
        if !aborts || self.outbox.stopped().is_some() {
            return self.close();
        }
        let writer = self.clone();
        self.runtime.spawn(async move {
            let _ = tokio::time::timeout(writer.outbox.close_timeout, writer.flush()).await;
            writer.abort();
        });
    }
}

impl SendQueue {
    /// Has the last handle abort when it is dropped, whatever the settings.
    pub(crate) fn abort_on_drop(&self) {
        self.0.outbox.abort_on_drop.store(true, Relaxed);
    }

    /// Has `flush` and the end mark wait for messages that the caller holds, until `end_backlog`.
    pub(crate) fn start_backlog(&self) -> Result<()> {
        self.0.outbox.start_backlog()
    }

    pub(crate) fn end_backlog(&self) {
        if self.0.outbox.end_backlog() {
            self.0.close();
        }
    }
}
