//! Accepting connections, on any transport.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tracing::Instrument;

use crate::addr::Place;
use crate::connection::within_handshake_timeout;
use crate::{Addr, Config, Connection, Error, ErrorKind, Result, ToAddr, lock, rdma, shm};

/// Connections in their handshake or waiting for `accept`; the usual backlog of a socket.
pub(crate) const BACKLOG: usize = 128;
/// Nothing signals that a descriptor is free again, so a failed accept is retried after a pause.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

pub(crate) type Handshake = Pin<Box<dyn Future<Output = Result<Connection>> + Send>>;

/// A transport's listening socket.
pub(crate) trait Acceptor: Send {
    /// The handshake with the next peer. A fatal error ends the listener.
    fn poll_request(&mut self, cx: &mut Context<'_>, config: &Config) -> Poll<Result<Handshake>>;
}

/// Emptied when the listener is dropped, which frees the address at once.
type SharedAcceptor = Arc<Mutex<Result<Box<dyn Acceptor>>>>;

/// Accepts connections.
///
/// A task, which ends when the listener is dropped, runs up to 128 handshakes at a time, so a slow
/// peer holds up no other. A peer that fails its handshake is logged and never seen by `accept`.
pub struct Listener {
    addr: Addr,
    acceptor: SharedAcceptor,
    accepted: tokio::sync::Mutex<mpsc::Receiver<Result<Connection>>>,
    task: AbortHandle,
}

impl Listener {
    /// Listens at `addr`, with the default [`Config`]. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// A bad address or one in use, or over `rdma://` a missing library or device.
    pub fn bind<A: ToAddr>(addr: A) -> impl Future<Output = Result<Self>> + Send + use<A> {
        Config::new().listen(addr)
    }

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
        let accepted = self.accepted.lock().await.recv().await;
        accepted.unwrap_or_else(|| {
            Err(lock(&self.acceptor).as_ref().err().cloned().unwrap_or_else(Error::runtime_gone))
        })
    }

    /// The address that it listens at, with the port that was picked.
    pub fn local_addr(&self) -> Addr {
        self.addr.clone()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        *lock(&self.acceptor) = Err(Error::fatal(ErrorKind::Closed, "the listener was dropped"));
        self.task.abort();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("addr", &self.addr).finish_non_exhaustive()
    }
}

pub(crate) async fn bind(config: Config, addr: Addr) -> Result<Listener> {
    let (acceptor, addr) = match &addr.0 {
        Place::Shm(name) => (shm::listen(name)?, addr),
        Place::Rdma(endpoint) => rdma::listen(endpoint).await?,
        Place::RdmaUd(_) => return Err(addr.wrong_call("RecvQueue::bind", "bind")),
    };
    tracing::debug!(%addr, "listening");
    let acceptor = Arc::new(Mutex::new(Ok(acceptor)));
    let (results, accepted) = mpsc::channel(BACKLOG);
    let task = tokio::spawn(run(config, addr.clone(), acceptor.clone(), results)).abort_handle();
    Ok(Listener { addr, acceptor, accepted: accepted.into(), task })
}

async fn run(
    config: Config,
    addr: Addr,
    acceptor: SharedAcceptor,
    results: mpsc::Sender<Result<Connection>>,
) {
    let mut handshakes = JoinSet::new();
    let mut failing = false;
    while let Ok(place) = results.clone().reserve_owned().await {
        let request = poll_fn(|cx| match &mut *lock(&acceptor) {
            Ok(acceptor) => acceptor.poll_request(cx, &config),
            Err(error) => Poll::Ready(Err(error.clone())),
        });
        match request.await {
            Ok(handshake) => {
                failing = false;
                while handshakes.try_join_next().is_some() {}
                let config = config.clone();
                let finish = async move {
                    let outcome = within_handshake_timeout(&config, handshake).await;
                    if !outcome.as_ref().is_err_and(is_the_peers_fault) {
                        place.send(outcome);
                    }
                };
                handshakes.spawn(
                    finish.instrument(tracing::info_span!("connection", %addr, role = "accept")),
                );
            }
            Err(error) if error.is_fatal() => {
                tracing::warn!(%addr, %error, "the listener failed");
                *lock(&acceptor) = Err(error);
                return;
            }
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    place.send(Err(error));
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
