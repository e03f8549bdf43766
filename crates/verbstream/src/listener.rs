//! Accepting connections, on any transport.

mod acceptor;
mod addresses;
mod admission;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;
use std::{fmt, io};

use futures_core::Stream;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc};
use tokio::task::{AbortHandle, JoinSet};
use tracing::Instrument;

pub(crate) use self::acceptor::{Acceptor, Handshake, Refresh};
pub(crate) use self::addresses::{Bound, bind_all};
pub(crate) use self::admission::Admission;
use crate::connection::within_handshake_timeout;
use crate::{Addr, ByteStream, Config, Connection, Error, ErrorKind, Result, lock};

/// Connections in their handshake or waiting for `accept`; the usual backlog of a socket.
pub(crate) const BACKLOG: usize = 128;
/// Nothing signals that a descriptor is free again, so a failed accept is retried after a pause.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

/// Emptied when the listener is dropped, which frees the address at once.
type SharedAcceptor = Arc<Mutex<Result<Box<dyn Acceptor>>>>;

/// Empties it too if the listener's task is dropped with its runtime.
struct AcceptorGuard(SharedAcceptor);

impl AcceptorGuard {
    fn fail(&self, error: Error) {
        let mut acceptor = lock(&self.0);
        if acceptor.is_ok() {
            *acceptor = Err(error);
        }
    }
}

impl Drop for AcceptorGuard {
    fn drop(&mut self) {
        self.fail(Error::runtime_gone());
    }
}

/// Accepts connections.
///
/// A task, which ends when the listener is dropped, runs up to 128 handshakes at a time, so a slow
/// peer holds up no other. A peer that fails its handshake is logged and never seen by `accept`.
/// Dropping the listener aborts the connections that were not accepted.
///
/// ```
/// use verbstream::{Connection, Listener};
///
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// let listener = Listener::bind("shm://front-desk").await?;
/// let (_, tx) = Connection::connect(listener.local_addr()).await?.into_split();
/// tx.send(b"hello").await?;
/// let (mut rx, _) = listener.accept().await?.into_split();
/// assert_eq!(rx.recv().await?.unwrap(), "hello");
/// # Ok(()) }
/// ```
pub struct Listener {
    pub(crate) addr: Addr,
    pub(crate) config: Config,
    pub(crate) listen_guard: ListenGuard,
    pub(crate) accept_queue: AcceptQueue,
}

// No user code runs while its state is half changed.
impl std::panic::UnwindSafe for Listener {}
impl std::panic::RefUnwindSafe for Listener {}

/// Keeps a listener open.
pub(crate) struct ListenGuard {
    pub(crate) admission: Arc<Admission>,
    pub(crate) runtime: Handle,
    pub(crate) max_peers: usize,
    pub(crate) shared_completions: Option<Refresh>,
    pub(crate) closer: Closer,
    /// Aborting it ends the handshakes under way too.
    pub(crate) task: AbortHandle,
}

/// Closes a listener's socket, and lets the handshakes under way finish.
#[derive(Clone)]
pub(crate) struct Closer {
    acceptor: SharedAcceptor,
    closed: Arc<Notify>,
}

impl Closer {
    pub(crate) fn close(&self) {
        let mut acceptor = lock(&self.acceptor);
        if acceptor.is_ok() {
            *acceptor = Err(Error::fatal(ErrorKind::Closed, "the listener was closed"));
        }
        self.closed.notify_one();
    }
}

/// The `Stream` of [`Listener::into_incoming`]. It yields a fatal error once, and then ends.
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct Incoming(Option<Listener>);

impl Stream for Incoming {
    type Item = io::Result<ByteStream>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(listener) = &self.0 else { return Poll::Ready(None) };
        let accepted = ready!(listener.accept_queue.poll_accept(cx));
        self.0.take_if(|_| accepted.as_ref().is_err_and(Error::is_fatal));
        Poll::Ready(Some(accepted.map(|it| it.take().accepted().into_io()).map_err(Into::into)))
    }
}

/// A connection that the program has yet to take. If it never does, the peer must not think so.
pub(crate) struct Unaccepted(Option<Connection>);

impl Unaccepted {
    pub(crate) fn connection(&self) -> &Connection {
        self.0.as_ref().expect("it is emptied only as it goes")
    }

    pub(crate) fn take(mut self) -> Connection {
        self.0.take().expect("it is emptied only here")
    }
}

impl Drop for Unaccepted {
    fn drop(&mut self) {
        if let Some(connection) = &self.0 {
            connection.tx.abort_with("its listener closed without accepting this connection");
        }
    }
}

/// The connections whose handshakes are over.
pub(crate) struct AcceptQueue {
    acceptor: SharedAcceptor,
    accepted: Mutex<mpsc::Receiver<Result<Unaccepted>>>,
    arrivals: Arc<AcceptWaker>,
}

/// Wakes every call of `accept`, so that one which is left unpolled holds up no other.
#[derive(Default)]
struct AcceptWaker(Notify);

impl Wake for AcceptWaker {
    fn wake(self: Arc<Self>) {
        self.0.notify_waiters();
    }
}

impl Listener {
    /// The next connection.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    ///
    /// # Errors
    ///
    /// This end could not take a peer, such as for want of descriptors or locked memory. Unless
    /// the error [is fatal](Error::is_fatal), the listener goes on.
    pub async fn accept(&self) -> Result<Connection> {
        Ok(self.accept_queue.accept().await?.take().accepted())
    }

    /// A `Stream` of byte streams, for servers that take one. An error that is not
    /// [fatal](Error::is_fatal) is about one peer, and more may follow.
    pub fn into_incoming(self) -> Incoming {
        Incoming(Some(self))
    }

    /// The address that it listens at, with the port that was picked.
    pub fn local_addr(&self) -> Addr {
        self.addr.clone()
    }
}

impl AcceptQueue {
    pub(crate) async fn accept(&self) -> Result<Unaccepted> {
        let waker = Waker::from(self.arrivals.clone());
        loop {
            let arrival = self.arrivals.0.notified();
            let polled = self.poll_accept(&mut Context::from_waker(&waker));
            match polled {
                Poll::Ready(accepted) => return accepted,
                Poll::Pending => arrival.await,
            }
        }
    }

    /// Only the waker of the latest call is kept.
    pub(crate) fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<Result<Unaccepted>> {
        let accepted = ready!(lock(&self.accepted).poll_recv(cx));

        Poll::Ready(accepted.unwrap_or_else(|| {
            Err(lock(&self.acceptor).as_ref().err().cloned().unwrap_or_else(Error::runtime_gone))
        }))
    }
}

impl Drop for ListenGuard {
    fn drop(&mut self) {
        self.closer.close();
        self.task.abort();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("addr", &self.addr).finish_non_exhaustive()
    }
}

/// Starts the task that takes the requests of `acceptor`, which listens at `addr`.
pub(crate) fn start(
    config: Config,
    addr: Addr,
    acceptor: Box<dyn Acceptor>,
    admission: Arc<Admission>,
) -> Listener {
    tracing::debug!(%addr, "listening");
    let max_peers = config.max_peers.unwrap_or(acceptor.max_peers());
    let shared_completions = acceptor.shared_completions();
    let acceptor = Arc::new(Mutex::new(Ok(acceptor)));
    let (results, accepted) = mpsc::channel(BACKLOG);

    let closer = Closer { acceptor: acceptor.clone(), closed: Arc::default() };
    let task = {
        let (config, addr, admission) = (config.clone(), addr.clone(), admission.clone());
        let (guard, closed) = (AcceptorGuard(acceptor.clone()), closer.closed.clone());
        async move {
            let mut handshakes = JoinSet::new();
            tokio::select! {
                () = take_requests(config, addr, guard, &mut handshakes, admission, results) => {}
                () = closed.notified() => {}
            }
            // The `connect` of such a peer may have returned already.
            while handshakes.join_next().await.is_some() {}
        }
    };
    let task = tokio::spawn(task).abort_handle();
    let accept_queue = AcceptQueue {
        acceptor: acceptor.clone(),
        accepted: accepted.into(),
        arrivals: Arc::default(),
    };
    Listener {
        addr,
        config,
        listen_guard: ListenGuard {
            admission,
            runtime: Handle::current(),
            max_peers,
            shared_completions,
            closer,
            task,
        },
        accept_queue,
    }
}

async fn take_requests(
    config: Config,
    addr: Addr,
    guard: AcceptorGuard,
    handshakes: &mut JoinSet<()>,
    admission: Arc<Admission>,
    results: mpsc::Sender<Result<Unaccepted>>,
) {
    let mut failing = false;
    loop {
        let fault = poll_fn(|cx| match &mut *lock(&guard.0) {
            Ok(acceptor) => acceptor.poll_fault(cx),
            Err(error) => Poll::Ready(error.clone()),
        });
        let request = poll_fn(|cx| match &mut *lock(&guard.0) {
            Ok(acceptor) => acceptor.poll_request(cx, &config, &admission),
            Err(error) => Poll::Ready(Err(error.clone())),
        });
        let place = tokio::select! {
            biased;
            place = results.clone().reserve_owned() => match place {
                Ok(place) => Ok(place),
                Err(_) => return,
            },
            error = fault => Err(error),
        };
        let next = match place {
            Ok(place) => request.await.map(|handshake| (place, handshake)),
            Err(error) => Err(error),
        };
        match next {
            Ok((place, handshake)) => {
                failing = false;
                while handshakes.try_join_next().is_some() {}
                let (config, local, admission) = (config.clone(), addr.clone(), admission.clone());
                let finish = async move {
                    let mut outcome = within_handshake_timeout(
                        &config,
                        verbstream_proto::Role::Passive,
                        handshake,
                    )
                    .await;
                    if let Ok(connection) = &mut outcome {
                        connection.local_addr.get_or_insert(local);
                    }
                    // A queue has events for refusals, whereas an error of `accept` ends most servers.
                    let is_news = |error: &Error| {
                        !is_the_peers_fault(error)
                            || (error.is_of_identity() && admission.is_limited())
                    };
                    if outcome.as_ref().err().is_none_or(is_news) {
                        let outcome = outcome.map(|connection| Unaccepted(Some(connection)));
                        place.send(outcome.map_err(Error::into_passing));
                    }
                };
                handshakes.spawn(
                    finish.instrument(tracing::info_span!("connection", %addr, role = "accept")),
                );
            }
            Err(error) if error.is_fatal() => {
                if error.kind() != ErrorKind::Closed {
                    tracing::warn!(%addr, %error, "the listener failed");
                    handshakes.abort_all();
                }
                return guard.fail(error);
            }
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    // With the backlog full, `accept` has enough to do.
                    let _ = results.try_send(Err(error));
                }
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }
}

fn is_the_peers_fault(error: &Error) -> bool {
    use ErrorKind::{
        ConnectionRefused, Incompatible, PeerLost, PermissionDenied, Protocol, TimedOut,
    };
    matches!(
        error.kind(),
        ConnectionRefused | Incompatible | PeerLost | PermissionDenied | Protocol | TimedOut
    )
}
