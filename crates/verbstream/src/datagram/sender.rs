//! Makes a `SendQueue` of a transmitter, and runs its driver.
//!
//! The driver starts with the queue. It ends when a shutdown is complete or at the first fault, and
//! then drops the transmitter, whatever handles the user still holds.

use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use verbstream_cq::{CompletionSource, CompletionStream, Drained, Options, Prefetch, Pump};
use verbstream_proto::SLOT_PAYLOAD;
use verbstream_ring::BLOCK;
use verbstream_udp::socket::Losses;

use super::Transmitter;
use super::dispatch::Dispatch;
use crate::bulk::Account;
use crate::driver::{self, Driver, Lifecycle, destroy};
use crate::send::{CloseDeadline, CloseProgress, FlushTicket, Geometry, Outbox, Wire};
use crate::{Config, Error, ErrorKind, Result, SendQueue, Wait, lock};

/// A queue whose messages, of up to `max_len` bytes, are one datagram each. It has an `account` if it is
/// half of a connection.
pub(crate) fn send_queue(
    transmitter: impl Transmitter,
    max_len: usize,
    config: &Config,
    account: Option<Arc<Account>>,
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
        is_shared: false,
        // About once for each full claim.
        reap_mask: !((SLOT_PAYLOAD / BLOCK) as u64 - 1),
    };
    let outbox =
        Outbox::new(config, account.unwrap_or_else(|| Account::new(None, Lifecycle::new())));
    let dispatch = Dispatch::new(transmitter, outbox.clone());
    let (bell, lifecycle) = (dispatch.bell.clone(), dispatch.lifecycle.clone());
    let sender = Arc::new(Sender(Mutex::new(dispatch)));
    let queue = SendQueue::new(outbox.clone(), sender.clone(), bell, geometry)?;
    // Writers that spin reap for themselves, so the driver never has to.
    let options = Options::new().wait(Wait::Sleep);
    let pump = CompletionStream::with_options(Notifications(sender.clone()), options).pump();
    let deadline = CloseDeadline::new(config.close_timeout);
    driver::spawn(lifecycle, SendDriver { sender, pump, outbox, deadline });
    Ok(queue)
}

struct Sender<T>(Mutex<Dispatch<T>>);

impl<T: Transmitter> Wire for Sender<T> {
    fn open_context(&self, index: usize) -> Result<Arc<verbstream_ring::Context>> {
        lock(&self.0).open_context(index)
    }

    /// Behind datagrams in flight it leaves the new ones to the driver, so that they go together.
    fn wake(&self) {
        let mut dispatch = lock(&self.0);
        if dispatch.backlog.is_idle() {
            dispatch.advance_for_writer()
        } else {
            dispatch.lifecycle.hurry()
        }
    }

    fn reap(&self) {
        lock(&self.0).advance_for_writer();
    }

    /// Skipped blocks bring no completion, so they are freed here.
    fn await_credit(&self) {
        self.reap();
    }

    fn abort_message(&self, _: usize, _: u32) {}

    fn fail(&self, error: Error, _: Option<&str>) {
        lock(&self.0).stop(error);
    }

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
        dispatch.lifecycle.wake();
    }

    fn doorbells(&self) -> u64 {
        lock(&self.0).doorbells
    }

    fn losses(&self) -> Losses {
        let dispatch = lock(&self.0);
        dispatch.transmitter.as_ref().map_or(dispatch.losses, T::losses)
    }

    fn too_large(&self, len: usize, limit: usize) -> String {
        T::too_large(len, limit)
    }
}

/// The transmitter's notifications, for the wait loop. It yields no items.
struct Notifications<T: Transmitter>(Arc<Sender<T>>);

impl<T: Transmitter> CompletionSource for Notifications<T> {
    type Item = ();

    fn drain(&mut self, _: &mut Prefetch<()>) -> io::Result<Drained> {
        lock(&self.0.0).advance();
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

struct SendDriver<T: Transmitter> {
    sender: Arc<Sender<T>>,
    pump: Pump<Notifications<T>>,
    outbox: Arc<Outbox>,
    deadline: CloseDeadline,
}

impl<T: Transmitter> Driver for SendDriver<T> {
    async fn step(&mut self) -> Result<()> {
        // A batch frees its blocks only with its last datagram, which a slow pace may put off for long.
        let progress =
            || CloseProgress { moved: lock(&self.sender.0).doorbells, ..CloseProgress::default() };
        tokio::select! {
            biased;
            error = poll_fn(|cx| self.pump.poll_drain(cx)) => Err(Error::from_queue(error)),
            _ = self.deadline.expired(&self.outbox, progress) => {
                let text = format!(
                    "none of the last datagrams left within {:?}; check the link, or raise \
                     `Config::close_timeout`",
                    self.deadline.limit
                );
                Err(Error::fatal(ErrorKind::TimedOut, text))
            }
        }
    }

    fn stop(&mut self, outcome: &Result<()>) {
        let mut dispatch = lock(&self.sender.0);
        outcome.clone().unwrap_or_else(|error| dispatch.stop(error));
        let transmitter = dispatch.transmitter.take();
        dispatch.losses = transmitter.as_ref().map_or(dispatch.losses, T::losses);
        drop(dispatch);
        destroy(transmitter);
    }
}
