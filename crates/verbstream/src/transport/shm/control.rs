//! The control socket of a connection, and what has been said on it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};
use tokio::io::Interest;
use verbstream_cq::Signal;
use verbstream_proto::{
    CONTROL_LEN, Control, Ending, LAST_WORD_LEN, LoanReport, MAX_CONTEXTS, PoolMessage, Session,
    Violation,
};
use verbstream_ring::{Context, Rung};

use super::segment::Segment;
use super::socket::Socket;
use crate::bulk::{LoanStatuses, News, Paging, PeerPool};
use crate::driver::Lifecycle;
use crate::send::{Outbox, SharedDoorbell};
use crate::{Error, Result, lock};

/// What was read, and is no whole control message yet.
pub(super) struct Unparsed {
    bytes: [u8; 2 * LAST_WORD_LEN],
    len: usize,
}

impl Default for Unparsed {
    fn default() -> Self {
        Self { bytes: [0; 2 * LAST_WORD_LEN], len: 0 }
    }
}

/// What the driver has learned for the receiver.
#[derive(Clone, Debug, Default)]
pub(super) struct PeerStatus {
    pub(super) aborts: [Option<u32>; MAX_CONTEXTS],
    pub(super) ending: Option<Ending>,
    /// The connection is over, so unfinished claims will stay so.
    pub(super) fault: Option<Error>,
}

#[derive(Debug, Default)]
struct ControlState {
    session: Session,
    news: PeerStatus,
    /// The tail of a message that the socket had no room for.
    unsent: Vec<u8>,
    /// A control message must go, even one with nothing in it.
    message_due: bool,
    /// Times that a writer of the peer has asked to be told of credit.
    credit_requests: u64,
    /// The end mark waits only for a writer that is in the middle of a send.
    end_due: bool,
}

#[derive(Debug)]
pub(super) struct ControlSocket {
    pub(super) socket: Socket,
    pub(super) outbox: Arc<Outbox>,
    pub(super) lifecycle: Arc<Lifecycle>,

    state: Mutex<ControlState>,
    /// Spares the receiver the lock. Relaxed: the lock orders the news, and the signal the flag.
    has_news: AtomicBool,
    /// Wakes our own receiver.
    pub(super) news_signal: Signal,
    /// Armed by that before it sleeps.
    data_bell: SharedDoorbell,
    pub(super) peer_pool: Option<Arc<PeerPool>>,
}

impl ControlSocket {
    /// `inbound` is the memory that this end receives through, and the peer's pool has `pool_len` bytes.
    pub(super) fn new(
        socket: Socket,
        outbox: Arc<Outbox>,
        inbound: &Arc<Segment>,
        pool_len: usize,
    ) -> Arc<Self> {
        let (statuses, credit_bell) = (LoanStatuses(inbound.clone()), inbound.credit_bell());
        Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            let tell = move |news| match news {
                News::Loan(LoanReport { first, status, .. }) => {
                    statuses.set(first, status);
                    if credit_bell.ring() == Rung::Wake {
                        this.upgrade().inspect(|this| this.announce_credit());
                    }
                }
                News::Window(message) => {
                    _ = this.upgrade().inspect(|this| this.say(|it| it.say_of_pool(message)))
                }
            };
            Self {
                socket,
                lifecycle: outbox.account.lifecycle.clone(),
                state: Mutex::default(),
                has_news: AtomicBool::new(false),
                news_signal: Signal::new(),
                data_bell: inbound.data_bell(),
                peer_pool: (pool_len > 0)
                    .then(|| PeerPool::new(pool_len, Paging::Shared, &outbox.account, tell)),
                outbox,
            }
        })
    }

    /// Reads once if the socket is readable, and acts on the messages that are then whole.
    pub(super) fn read(&self, Unparsed { bytes, len }: &mut Unparsed) -> Result<()> {
        let (mut outcome, room) = (None, bytes.len() - *len);
        let _ = self.socket.try_io(Interest::READABLE, || {
            match outcome.insert(self.socket.receive(&mut bytes[*len..])) {
                Ok(received) if received.len == room => Ok(()),
                // It is empty, which spares a read to find that out.
                _ => Err(io::ErrorKind::WouldBlock.into()),
            }
        });
        self.wake_receiver_if_rung();
        let received = match outcome {
            Some(Ok(received)) => received,
            Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => {
                return Err(Error::peer_lost(&error).caused_by(error));
            }
            _ => return Ok(()),
        };
        if received.len == 0 {
            return Err(Error::peer_lost("its process closed the connection or died"));
        }
        if received.truncated || !received.descriptors.0.is_empty() {
            return Err(Error::violation(Violation("it passed descriptors after its hello")));
        }
        let (mut start, end) = (0, *len + received.len);
        let whole_len =
            |head: &[u8]| Control::decode(head).map_or(CONTROL_LEN, |it| it.whole_len());
        while let Some(message) = bytes[start..end].get(..whole_len(&bytes[start..end])) {
            self.receive(message)?;
            start += message.len();
        }
        bytes.copy_within(start..end, 0);
        *len = end - start;
        self.outbox.wake_writers();
        Ok(())
    }

    pub(super) fn wake_receiver_if_rung(&self) {
        if !self.data_bell.is_armed() {
            self.news_signal.notify();
        }
    }

    /// Sends what `change` queues, at once, so that it arrives even if the process then exits.
    pub(super) fn say(&self, change: impl FnOnce(&mut Session)) {
        let mut state = lock(&self.state);
        change(&mut state.session);
        let _ = self.write(&mut state);
        self.lifecycle.wake();
    }

    /// Sends the end mark if nothing more can be committed.
    pub(super) fn end(&self) {
        let closed = self.outbox.rings().all(Context::is_closed);
        let settled = closed && self.outbox.rings().all(Context::is_settled);
        // Only while the close deadline applies: a peer can spoil a ring so that it never settles.
        let due = closed && !settled && self.outbox.is_closing();
        lock(&self.state).end_due = due;
        let ending = self.outbox.ending().filter(|_| settled);
        self.say(|session| ending.into_iter().for_each(|ending| session.end(ending)));
    }

    pub(super) fn session<R>(&self, ask: impl FnOnce(&Session) -> R) -> R {
        ask(&lock(&self.state).session)
    }

    pub(super) fn is_end_due(&self) -> bool {
        lock(&self.state).end_due
    }

    /// Wakes the peer's writers. Any control message does.
    pub(super) fn announce_credit(&self) {
        let mut state = lock(&self.state);
        state.credit_requests += 1;
        self.send_any(&mut state);
    }

    pub(super) fn credit_requests(&self) -> u64 {
        lock(&self.state).credit_requests
    }

    /// Gives the peer something to read, which wakes its receiver if we have rung for that.
    pub(super) fn nudge(&self) {
        self.send_any(&mut lock(&self.state));
    }

    fn send_any(&self, state: &mut ControlState) {
        state.message_due = true;
        if self.write(state).is_err() {
            self.lifecycle.wake();
        }
    }

    pub(super) fn has_unsent(&self) -> bool {
        !lock(&self.state).unsent.is_empty()
    }

    pub(super) fn write_unsent(&self) -> io::Result<()> {
        self.write(&mut lock(&self.state))
    }

    /// Fails only if the socket is full. Any other failure shows when the driver reads.
    fn write(&self, state: &mut ControlState) -> io::Result<()> {
        loop {
            if state.unsent.is_empty() {
                if !std::mem::take(&mut state.message_due) && !state.session.has_news() {
                    return Ok(());
                }
                let control = state.session.transmit();
                state.unsent.extend(control.encode());
                state.unsent.extend(&state.session.reason()[..control.whole_len() - CONTROL_LEN]);
            }
            match rustix::net::send(
                &self.socket,
                &state.unsent,
                SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
            ) {
                Ok(written) => drop(state.unsent.drain(..written)),
                Err(Errno::AGAIN) => return Err(io::ErrorKind::WouldBlock.into()),
                Err(Errno::INTR) => {}
                Err(_) => state.unsent.clear(),
            }
        }
    }

    fn receive(&self, message: &[u8]) -> Result<()> {
        let control = Control::decode(message).map_err(Error::violation)?;
        if let Some(reason) = control.reason(message) {
            return Err(Error::peer_aborted(reason));
        }
        let mut state = lock(&self.state);
        state.session.receive(&control).map_err(Error::violation)?;
        state.news.ending = state.session.peer_ending();
        if let Some((context, id)) = control.abort {
            state.news.aborts[context] = Some(id);
        }
        if control.end.is_some() || control.abort.is_some() {
            self.tell_receiver();
        }
        // Under the lock: the peer's shutdown returns only once our receiver can see the end, and
        // our receiver sees it, and may exit, only once the acknowledgement is written.
        let _ = self.write(&mut state);
        drop(state);
        if control.stop && self.outbox.disconnected() {
            self.end();
        }
        if control.end_ack {
            self.outbox.delivered();
        }
        if let Some(gone) = control.gone {
            self.outbox.peer_closed(gone.read_all);
            // Its search for unread records has touched every commit word.
            self.outbox.free_pages();
        }
        match (control.pool, &self.peer_pool) {
            (Some(PoolMessage::Request(len)), Some(pool)) => pool.take_request(len),
            (Some(message), _) => self.outbox.loans.hear(message),
            (None, _) => {}
        }
        Ok(())
    }

    pub(super) fn is_finished(&self) -> bool {
        let state = lock(&self.state);
        state.session.is_finished() && state.unsent.is_empty()
    }

    /// Says our last word. The lock keeps the driver from closing the socket before that.
    pub(super) fn abort_with(&self, error: Error, reason: &str) {
        self.say(|session| {
            self.lifecycle.fail(error);
            session.abort_with(reason);
        });
    }

    /// Ends the connection. A direction that is over already is not affected.
    pub(super) fn fail(&self, error: Error) {
        let error = self.lifecycle.finish(Err(error)).clone().err().unwrap_or_else(Error::closed);
        lock(&self.state).news.fault = Some(error.clone());
        self.tell_receiver();
        self.outbox.fail(error);
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.has_news.load(Relaxed)
    }

    #[inline]
    pub(super) fn take_news(&self) -> Option<PeerStatus> {
        if !self.has_news() {
            return None;
        }
        let mut state = lock(&self.state);
        self.has_news.store(false, Relaxed);
        let news = state.news.clone();
        state.news.aborts = Default::default();
        Some(news)
    }

    fn tell_receiver(&self) {
        self.has_news.store(true, Relaxed);
        self.news_signal.notify();
        self.lifecycle.announce();
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
