//! The control socket of a connection, and what has been said on it.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};
use tokio::io::Interest;
use verbstream_cq::Signal;
use verbstream_proto::{
    CONTROL_LEN, Control, Ending, FeedOffer, LAST_WORD_LEN, LoanReport, MAX_CONTEXTS, Notice,
    PoolMessage, Session, Violation,
};
use verbstream_ring::{Context, Rung};

use super::segment::Segment;
use super::socket::{Received, Socket, send_with_descriptors};
use super::subscription::Subscription;
use crate::bulk::{LoanStatuses, News, Paging, PeerPool};
use crate::driver::Lifecycle;
use crate::fan_out::Follower;
use crate::remote::Served;
use crate::send::{Outbox, SharedDoorbell};
use crate::{Error, Result, lock};

/// The most bytes in one request for remote memory. A socket holds a few.
const REQUEST_LEN: usize = 64 << 10;

const STRAY_FILES: Violation =
    Violation("it passed descriptors after its hello that are no offer of memory");

/// What was read, and is no whole message yet.
#[derive(Debug)]
struct Unparsed {
    /// Those that came with its start.
    files: Option<Vec<OwnedFd>>,
    bytes: [u8; 2 * LAST_WORD_LEN],
    len: usize,
}

impl Default for Unparsed {
    fn default() -> Self {
        Self { files: None, bytes: [0; 2 * LAST_WORD_LEN], len: 0 }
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
    /// Only at the end that connected, and until it is offered a feed: what it then rings as it reads.
    feed_bell: Option<SharedDoorbell>,
    /// Until the receiver takes it.
    subscription: Option<Box<Subscription>>,
}

#[derive(Debug)]
pub(super) struct ControlSocket {
    pub(super) socket: Socket,
    pub(super) outbox: Arc<Outbox>,
    pub(super) lifecycle: Arc<Lifecycle>,

    /// Locked before `state`.
    unparsed: Mutex<Unparsed>,
    state: Mutex<ControlState>,
    /// Made when either end first uses remote memory.
    served: OnceLock<Arc<Served>>,
    /// Another user's descriptors are not even looked at, which a pipe could make block.
    is_same_user: bool,
    /// The peer is trusted with our regions' files.
    shares_memory: bool,
    /// The peer reads a feed of ours, which hears of each message. Relaxed: the offer comes after it.
    is_feeding: AtomicBool,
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
        is_same_user: bool,
        shares_memory: bool,
        is_client: bool,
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
                unparsed: Mutex::default(),
                state: ControlState {
                    feed_bell: is_client.then(|| inbound.credit_bell()),
                    ..ControlState::default()
                }
                .into(),
                is_feeding: false.into(),
                served: OnceLock::new(),
                is_same_user,
                shares_memory,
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
    pub(super) fn read(&self) -> Result<()> {
        let mut outcome = Ok(false);
        let _ = self.socket.try_io(Interest::READABLE, || {
            outcome = self.read_once();
            // That it is empty spares a read to find that out.
            if matches!(outcome, Ok(true)) { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
        });
        self.wake_receiver_if_rung();
        if self.has_remote_output() {
            let _ = self.write_unsent();
        }
        outcome.map(drop)
    }

    /// The same whether or not it is known to be readable. Returns whether it may have more.
    pub(super) fn read_once(&self) -> Result<bool> {
        let unparsed = &mut *lock(&self.unparsed);
        let (tail, mut outcome) = (&mut unparsed.bytes[unparsed.len..], Ok(Received::default()));
        let room = tail.len();
        let mut read = |spaces: &mut [IoSliceMut<'_>]| {
            outcome = self.socket.receive(spaces);
            outcome.as_ref().map_or(0, |received| received.len)
        };
        let len = match self.served.get() {
            Some(served) => served.read_with(tail, read),
            None => read(&mut [IoSliceMut::new(tail)]),
        };
        let lost = |error| {
            self.served.get().into_iter().fold(error, |error, served| served.explain(error))
        };
        let mut received = match outcome {
            Ok(Received { len: 0, .. }) => {
                return Err(lost(Error::peer_lost("its process closed the connection or died")));
            }
            Ok(received) => received,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(lost(Error::peer_lost(&error).caused_by(error))),
        };
        // A read stops at the message that has descriptors. An offer whose files were lost is served instead.
        let has_more = len == room || received.truncated || !received.descriptors.0.is_empty();
        let files = self.is_same_user.then(|| received.descriptors.take_harmless()).flatten();
        if files.is_none() && !received.descriptors.0.is_empty() && !received.truncated {
            return Err(Error::violation(STRAY_FILES));
        }
        unparsed.len += len;
        self.parse(unparsed, files)?;
        self.outbox.wake_writers();
        if self.is_feeding.load(Relaxed) {
            self.lifecycle.announce();
        }
        Ok(has_more)
    }

    /// Acts on the messages that are whole. `files` came with the last that has begun.
    fn parse(
        &self,
        Unparsed { bytes, len, files: held }: &mut Unparsed,
        mut files: Option<Vec<OwnedFd>>,
    ) -> Result<()> {
        let mut rest = &bytes[..*len];
        loop {
            if let Some(served) = self.served.get().filter(|served| served.is_in_chunk()) {
                rest = &rest[served.feed(rest)?..];
            }
            let whole_len = match Notice::starts(rest) {
                true => Notice::LEN,
                false => Control::decode(rest).map_or(CONTROL_LEN, |control| control.whole_len()),
            };
            let Some(message) = rest.split_off(..whole_len) else { break };
            let mut its_files = || held.take().or(files.take_if(|_| rest.is_empty()));
            match Notice::decode(message) {
                Some(Notice::Chunk(len)) => self.served().begin_chunk(len),
                Some(Notice::Offer(offer)) => self
                    .served()
                    .take_offer(offer, its_files().and_then(|files| files.try_into().ok())),
                Some(Notice::Feed(offer)) => {
                    self.subscribe(offer, its_files().unwrap_or_default())?
                }
                None => self.receive(message)?,
            }
        }
        if files.is_some() && (!Notice::starts(rest) || std::mem::replace(held, files).is_some()) {
            return Err(Error::violation(STRAY_FILES));
        }
        let start = *len - rest.len();
        bytes.copy_within(start..*len, 0);
        *len -= start;
        Ok(())
    }

    fn subscribe(&self, offer: FeedOffer, files: Vec<OwnedFd>) -> Result<()> {
        let Ok([feed, cursor, presence]) = <[_; 3]>::try_from(files) else {
            return Err(Error::io("cannot take the feed's memory", Errno::MFILE));
        };
        let mut state = lock(&self.state);
        let credit_bell = state.feed_bell.take().ok_or_else(|| {
            Error::violation(Violation("it offered a feed that was not asked for"))
        })?;
        state.subscription = Some(Box::new(Subscription::new(
            Follower::open(offer, &feed, &cursor, credit_bell)?,
            presence,
        )));
        self.tell_receiver();
        Ok(())
    }

    pub(super) fn take_subscription(&self) -> Option<Box<Subscription>> {
        lock(&self.state).subscription.take()
    }

    /// Returns whether the peer is trusted with a feed, and the offer has gone.
    pub(super) fn offer_feed(&self, offer: FeedOffer, files: &[BorrowedFd<'_>]) -> bool {
        self.is_feeding.store(self.shares_memory, Relaxed);
        let (state, notice) = (lock(&self.state), Notice::Feed(offer).encode());
        self.shares_memory
            && state.unsent.is_empty()
            && send_with_descriptors(&self.socket, &[IoSlice::new(&notice)], files).is_ok()
    }

    pub(super) fn served(&self) -> &Arc<Served> {
        self.served.get_or_init(|| Served::new(REQUEST_LEN, self.shares_memory))
    }

    fn has_remote_output(&self) -> bool {
        self.served.get().is_some_and(|served| served.has_output())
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
        !lock(&self.state).unsent.is_empty() || self.has_remote_output()
    }

    /// Writes what is due, and at most one chunk of remote memory. Fails only if the socket is full.
    pub(super) fn write_unsent(&self) -> io::Result<()> {
        let state = &mut *lock(&self.state);
        self.write(state)?;
        let Some(served) = self.served.get() else { return Ok(()) };
        let mut is_full = false;
        served.send_offers(|offer, files| {
            // So few bytes go whole. An offer that cannot be passed is served instead.
            let sent = send_with_descriptors(
                &self.socket,
                &[IoSlice::new(&Notice::Offer(offer).encode())],
                files,
            );
            is_full = sent.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
            !is_full
        });
        if is_full {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let send = |slices: &mut [IoSlice<'_>]| {
            Ok(send_with_descriptors(&self.socket, slices, &[]).unwrap_or(0))
        };
        state.unsent = served.write_chunk(|len| Notice::Chunk(len).encode(), send)?;
        self.write(state)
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
        self.served.get().inspect(|served| served.close());
        if !self.owes_reason() {
            self.hang_up();
        }
    }

    /// The socket had no room for our last word.
    pub(super) fn owes_reason(&self) -> bool {
        let state = lock(&self.state);
        !state.session.reason().is_empty() && !state.unsent.is_empty()
    }

    pub(super) fn hang_up(&self) {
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
