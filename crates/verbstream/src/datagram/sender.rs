//! Makes a `SendQueue` of a transmitter, and runs its driver.
//!
//! The driver starts with the queue. It ends when a shutdown is complete or at the first fault, and
//! then drops the transmitter, whatever handles the user still holds.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use tracing::Instrument;
use verbstream_cq::{CompletionSource, CompletionStream, Drained, Options, Prefetch};
use verbstream_proto::SLOT_PAYLOAD;
use verbstream_ring::BLOCK;

use super::Transmitter;
use super::dispatch::Dispatch;
use crate::send::{CloseDeadline, FlushTicket, Geometry, Outbox, Wire};
use crate::{Config, Error, ErrorKind, Result, SendQueue, Wait, lock};

/// A queue whose messages, of up to `max_len` bytes, are one datagram each.
pub(crate) fn send_queue(
    transmitter: impl Transmitter,
    max_len: usize,
    config: &Config,
) -> Result<SendQueue> {
    let max_len = max_len.min(config.max_message_size);
    let geometry = Geometry {
        headroom: 0,
        // A batch packs many datagrams into one claim.
        max_body: max_len.max(SLOT_PAYLOAD),
        // With these equal, no message is ever sent in pieces.
        max_whole: max_len,
        max_message: max_len,
        immediates: transmitter.carries_immediates(),
        // About once for each full claim.
        reap_mask: !((SLOT_PAYLOAD / BLOCK) as u64 - 1),
    };
    let outbox = Outbox::new(config.wait);
    let dispatch = Dispatch::new(transmitter, outbox.clone());
    let bell = dispatch.bell.clone();
    let sender = Arc::new(Sender(Mutex::new(dispatch)));
    let queue = SendQueue::new(outbox, sender.clone(), bell, geometry)?;
    tokio::spawn(drive(Completions(sender), config.close_timeout).in_current_span());
    Ok(queue)
}

struct Sender<T>(Mutex<Dispatch<T>>);

impl<T: Transmitter> Wire for Sender<T> {
    fn open_context(&self, index: usize) -> Result<Arc<verbstream_ring::Context>> {
        lock(&self.0).open_context(index)
    }

    fn wake(&self) {
        lock(&self.0).advance();
    }

    fn reap(&self) {
        self.wake();
    }

    /// Skipped blocks bring no completion, so they are freed here.
    fn await_credit(&self) {
        self.wake();
    }

    fn abort(&self, _: usize, _: u32) {}

    fn start_flush(&self) -> FlushTicket {
        lock(&self.0).start_flush()
    }

    fn is_flushed(&self, ticket: &FlushTicket) -> bool {
        lock(&self.0).is_flushed(ticket)
    }

    fn end(&self) {
        let mut dispatch = lock(&self.0);
        dispatch.closing = true;
        dispatch.advance();
        dispatch.attention.notify_one();
    }

    fn doorbells(&self) -> u64 {
        lock(&self.0).doorbells
    }

    fn too_large(&self, len: usize, limit: usize) -> String {
        T::too_large(len, limit)
    }
}

/// The transmitter's notifications, for the wait loop. It yields no items.
struct Completions<T: Transmitter>(Arc<Sender<T>>);

impl<T: Transmitter> CompletionSource for Completions<T> {
    type Item = ();

    fn drain(&mut self, _: &mut Prefetch<()>) -> io::Result<Drained> {
        self.0.wake();
        Ok(Drained::Empty)
    }

    fn arm(&mut self) -> io::Result<()> {
        let armed = lock(&self.0.0).transmitter.as_mut().map_or(Ok(()), T::arm);
        Ok(armed.map_err(Error::into_fatal)?)
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(transmitter) = &mut lock(&self.0.0).transmitter else { return Poll::Pending };
        transmitter.poll_notified(cx).map_err(|error| error.into_fatal().into())
    }

    fn capacity(&self) -> usize {
        0
    }
}

/// Fails every waiter if the driver is dropped with its runtime.
impl<T: Transmitter> Drop for Completions<T> {
    fn drop(&mut self) {
        let mut dispatch = lock(&self.0.0);
        dispatch.stop(Error::runtime_gone());
        dispatch.transmitter = None;
    }
}

async fn drive<T: Transmitter>(completions: Completions<T>, close_timeout: Duration) {
    let sender = completions.0.clone();
    let (attention, outbox) = {
        let dispatch = lock(&sender.0);
        (dispatch.attention.clone(), dispatch.outbox.clone())
    };
    // Writers that spin reap for themselves, so the driver never has to.
    let stream = CompletionStream::with_options(completions, Options::new().wait(Wait::Sleep));
    let mut pump = stream.pump();
    let mut failed = pin!(poll_fn(|cx| pump.poll_drain(cx)));
    let mut deadline = CloseDeadline::new(close_timeout);
    while lock(&sender.0).over.is_none() {
        let error = tokio::select! {
            biased;
            error = &mut failed => Error::from_queue(error),
            () = attention.notified() => continue,
            _ = deadline.expired(&outbox) => stuck(close_timeout),
        };
        lock(&sender.0).stop(error);
    }
    let mut dispatch = lock(&sender.0);
    match &dispatch.over {
        Some(error) if !matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerClosed) => {
            tracing::warn!(%error, "failed")
        }
        _ => tracing::debug!("closed"),
    }
    // Destroying a queue pair and its regions can take milliseconds.
    let transmitter = dispatch.transmitter.take();
    tokio::task::spawn_blocking(move || drop(transmitter));
}

fn stuck(limit: Duration) -> Error {
    let text = format!(
        "the last datagrams did not leave within {limit:?}; check the link, or raise `Config::close_timeout`"
    );
    Error::fatal(ErrorKind::TimedOut, text)
}
