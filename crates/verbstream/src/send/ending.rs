//! The ways that a direction is flushed and ends.

use std::sync::atomic::Ordering::Relaxed;

use super::writer::Writer;
use crate::{Error, ErrorKind, Result, SendQueue};

impl Writer {
    pub(super) async fn flush(&self) -> Result<()> {
        let Self { outbox, wire, .. } = self;
        outbox.wait_until(|| !outbox.has_deferred()).await?;
        let ticket = wire.start_flush();
        outbox.wait_until(|| wire.is_flushed(&ticket)).await
    }

    /// Starts an orderly end.
    pub(super) fn close(&self) {
        if self.outbox.close() {
            self.wire.end();
        }
    }

    pub(super) fn abort(&self) {
        let error =
            Error::fatal(ErrorKind::Closed, "this end aborted the connection; connect again");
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

    /// Bounds the wait for another task, which is to close this direction.
    pub(crate) fn abort_unless_closed_in_time(&self) {
        let writer = Writer::clone(&self.0);
        self.0.runtime.spawn(async move {
            let stopped = writer.outbox.wait_until_stopped();
            if tokio::time::timeout(writer.outbox.close_timeout, stopped).await.is_err() {
                writer.abort();
            }
        });
    }
}
