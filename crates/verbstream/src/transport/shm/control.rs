//! The control socket of a connection, and what has been said on it.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};
use verbstream_cq::Signal;
use verbstream_proto::{
    CONTROL_LEN, Control, Ending, LAST_WORD_LEN, MAX_CONTEXTS, Session, Violation,
};
use verbstream_ring::{Context, Rung};

use super::pools::Pools;
use super::segment::Segment;
use super::socket::Socket;
use crate::driver::Lifecycle;
use crate::recv::{Inbox, Membership, PeerPool};
use crate::send::{LoanStatuses, Outbox};
use crate::{Error, Result, lock};

/// The control message that is being read, and how much of it has come.
pub(super) type PartialMessage = ([u8; LAST_WORD_LEN], usize);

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
    /// Our rings have pages that an idle spell would free.
    pub(super) has_pages: AtomicBool,
    state: Mutex<ControlState>,
    /// Spares the receiver the lock. Relaxed: the lock orders the news, and the signal the flag.
    has_news: AtomicBool,
    /// Wakes our own receiver. The eventfd would not do, since the peer controls it.
    pub(super) news_signal: Signal,
    membership: Arc<Membership>,
    pub(super) pools: Option<Arc<Pools>>,
}

impl ControlSocket {
    /// `inbound` is the memory that this end receives through.
    pub(super) fn new(
        socket: Socket,
        outbox: Arc<Outbox>,
        inbox: &mut Inbox,
        inbound: &Arc<Segment>,
        pools: Option<Arc<Pools>>,
    ) -> Arc<Self> {
        let (statuses, credit_bell) = (LoanStatuses(inbound.clone()), inbound.credit_bell());
        Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            inbox.pool = Some(PeerPool::new(move |first, status| {
                statuses.set(first, status);
                if credit_bell.ring() == Rung::Wake {
                    this.upgrade().inspect(|this| this.announce_credit());
                }
            }));
            Self {
                socket,
                outbox,
                lifecycle: Lifecycle::new(),
                has_pages: AtomicBool::new(false),
                state: Mutex::default(),
                has_news: AtomicBool::new(false),
                news_signal: Signal::new(),
                membership: inbox.membership.clone(),
                pools,
            }
        })
    }

    /// Reads once, and acts on a message that is then whole. The outer error is the socket's.
    pub(super) fn read(&self, (message, filled): &mut PartialMessage) -> io::Result<Result<()>> {
        let whole_len =
            |head: &[u8]| Control::decode(head).map_or(CONTROL_LEN, |it| it.whole_len());
        let wanted = whole_len(&message[..*filled]);
        let received = self.socket.receive(&mut message[*filled..wanted])?;
        *filled += received.len;
        Ok(if received.len == 0 {
            Err(Error::peer_lost("its process closed the connection or died"))
        } else if received.truncated || !received.descriptors.0.is_empty() {
            Err(Error::violation(Violation("it passed descriptors after its hello")))
        } else if *filled == whole_len(&message[..*filled]) {
            self.receive(&message[..std::mem::take(filled)])
        } else {
            Ok(())
        })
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

    /// Gives the peer something to read.
    pub(super) fn probe(&self) {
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
        }
        self.outbox.wake_writers();
        self.outbox.loans.wake();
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
        self.membership.alert();
    }
}
