//! The listener: a TCP port, and beside it a listener of each better transport that it can have.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use rustix::rand::{GetRandomFlags, getrandom};
use tokio::sync::oneshot;
use tokio::time::timeout;
use verbstream_proto::{Choice, Hello, Offer, Token};

use super::terms::{LOG, MOVE_LIMIT, hello, shm_name};
use crate::addr::{AddrKind, HostPort};
use crate::listener::{self, Acceptor, Admission, Bound, Handshake, Refresh, Unaccepted};
use crate::transport::tcp::{self, Patience, Stream, TcpAcceptor};
use crate::transport::{rdma, shm};
use crate::{Addr, Config, Connection, Error, ErrorKind, Listener, Result, Transport, lock};

/// The TCP handshake that waits for each token.
type Waiting = Arc<Mutex<HashMap<(Transport, Token), oneshot::Sender<Unaccepted>>>>;

struct AutoAcceptor {
    tcp: TcpAcceptor,
    /// With what names it.
    shm: Option<(Token, Listener)>,
    /// With its port.
    rdma: Option<(u16, Listener)>,
    waiting: Waiting,
}

pub(crate) async fn listen(
    config: &Config,
    address: SocketAddr,
    admission: &Arc<Admission>,
) -> Result<Bound> {
    let (tcp, address) = TcpAcceptor::bind(config, address)?;
    let id = random()?;
    let shm = open(config, Transport::Shm, async { Ok((id, shm::listen(&shm_name(&id))?)) }).await;
    let rdma = open(config, Transport::Rdma, listen_for_rdma(config, address)).await;
    let (shm, rdma) = match (shm, rdma) {
        (Err(shm), Err(rdma)) if !config.allows(Transport::Tcp) => {
            let text = format!(
                "no transport that is allowed can listen (shm: {shm}. rdma: {rdma}); mend one, or \
                 add `Transport::Tcp` to `Config::transports`"
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        (shm, rdma) => (shm.ok(), rdma.ok()),
    };
    let addr = Addr(AddrKind::Auto(HostPort::Ip(address)));
    // The program is asked only once the client has chosen, when all is known of it.
    let mut inner = config.clone();
    (inner.port.admit, inner.port.takes_moves) = (None, true);
    let start =
        |acceptor| listener::start(inner.clone(), addr.clone(), acceptor, admission.clone());
    let (shm, rdma) =
        (shm.map(|(id, it)| (id, start(it))), rdma.map(|(port, it)| (port, start(it))));
    Ok((Box::new(AutoAcceptor { tcp, shm, rdma, waiting: Waiting::default() }), address))
}

/// Gives the listener of `transport`, or the reason that there is none.
async fn open<T>(
    config: &Config,
    transport: Transport,
    listen: impl Future<Output = Result<T>>,
) -> Result<T, String> {
    let opened = match config.rules_out(transport) {
        None => match timeout(config.handshake_timeout, listen).await {
            Ok(opened) => opened.map_err(|error| error.to_string()),
            Err(elapsed) => Err(elapsed.to_string()),
        },
        Some(reason) => Err(reason.to_owned()),
    };
    opened.inspect_err(|reason| tracing::info!(target: LOG, "not offering {transport}: {reason}"))
}

/// On iWARP an RDMA port is a TCP port, so it cannot be the same one.
async fn listen_for_rdma(
    config: &Config,
    mut address: SocketAddr,
) -> Result<(u16, Box<dyn Acceptor>)> {
    address.set_port(0);
    rdma::listen(config, address).await.map(|(acceptor, bound)| (bound.port(), acceptor))
}

fn random() -> Result<Token> {
    let mut token = Token::default();
    // So few bytes come whole.
    let filled = getrandom(&mut token, GetRandomFlags::empty());
    filled.map(|_| token).map_err(|error| Error::io("cannot get random bytes", error))
}

impl AutoAcceptor {
    /// Passes each connection of the better transports to whoever waits for its token.
    fn poll_moves(&mut self, cx: &mut Context<'_>) {
        while let Some(moved) =
            next_moved(cx, &mut self.shm).or_else(|| next_moved(cx, &mut self.rdma))
        {
            let key = moved.connection().token.map(|token| (moved.connection().transport(), token));
            // One that nobody wants is aborted as it is dropped.
            if let Some(waiter) = key.and_then(|key| lock(&self.waiting).remove(&key)) {
                let _ = waiter.send(moved);
            }
        }
    }
}

/// Drops `listener` if it fails for good.
fn next_moved<T>(cx: &mut Context<'_>, listener: &mut Option<(T, Listener)>) -> Option<Unaccepted> {
    loop {
        match listener.as_ref()?.1.accept_queue.poll_accept(cx) {
            Poll::Pending => return None,
            Poll::Ready(Ok(moved)) => return Some(moved),
            Poll::Ready(Err(error)) if error.is_fatal() => {
                tracing::warn!(target: LOG, "no longer offering a transport: {error}");
                *listener = None;
            }
            Poll::Ready(Err(error)) => {
                tracing::info!(target: LOG, "a peer could not move: {error}")
            }
        }
    }
}

impl Acceptor for AutoAcceptor {
    fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
        config: &Config,
        admission: &Arc<Admission>,
    ) -> Poll<Result<Handshake>> {
        self.poll_moves(cx);
        self.tcp.poll_newcomers(cx, config, || {
            let (shm, rdma) = (self.shm.as_ref().map(|it| it.0), self.rdma.as_ref().map(|it| it.0));
            let offerer =
                Offerer { shm, rdma, waiting: self.waiting.clone(), admission: admission.clone() };
            move |config, stream, theirs, patience| {
                offerer.negotiate(config, stream, theirs, patience)
            }
        })
    }

    /// An RDMA peer beyond those that its device has places for stays on TCP.
    fn max_peers(&self) -> usize {
        tcp::MAX_PEERS
    }

    fn shared_completions(&self) -> Option<Refresh> {
        self.rdma.as_ref()?.1.listen_guard.shared_completions.clone()
    }

    fn poll_fault(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        self.poll_moves(cx);
        Poll::Pending
    }
}

/// What one client's handshake needs of the listener.
struct Offerer {
    shm: Option<Token>,
    rdma: Option<u16>,
    waiting: Waiting,
    admission: Arc<Admission>,
}

impl Offerer {
    async fn negotiate(
        self,
        config: Config,
        mut stream: Stream,
        theirs: Hello,
        mut patience: Patience,
    ) -> Result<Handshake> {
        let chosen = patience.allow(
            MOVE_LIMIT,
            config.handshake_timeout,
            self.choice(&config, &mut stream, theirs),
        );
        let moved = chosen.await.map_err(|error| stream.refuse(error))?;
        Ok(Box::pin(async move {
            let connection = match moved {
                None => tcp::accept(&config, &self.admission, stream, theirs).await?,
                Some(moved) => accept_moved(&config, &self.admission, stream, moved).await?,
            };
            tracing::info!(target: LOG, "using {}", connection.transport());
            Ok(connection)
        }))
    }

    /// The connection that the client has moved to, unless it stays.
    async fn choice(
        &self,
        config: &Config,
        stream: &mut Stream,
        theirs: Hello,
    ) -> Result<Option<Unaccepted>> {
        let tcp = config.allows(Transport::Tcp);
        if !theirs.moves {
            let text = "the peer speaks only TCP; connect to auto://, or add `Transport::Tcp` to `Config::transports`";
            return if tcp { Ok(None) } else { Err(Error::new(ErrorKind::Incompatible, text)) };
        }
        let ((shm_token, over_shm), (rdma_token, over_rdma)) =
            (self.expect(Transport::Shm)?, self.expect(Transport::Rdma)?);
        let offer = Offer {
            shm: self.shm.zip(Some(shm_token)),
            rdma: self.rdma.zip(Some(rdma_token)),
            tcp,
        };
        stream.write_all(&[&hello(config).encode()[..], &offer.encode()].concat()).await?;
        let [byte] = stream.read_array().await?;
        let choice = offer.choice(byte).map_err(Error::violation)?;
        // An attempt that the client gave up may hold a place in the queue, so the others go now.
        let chosen = [(Choice::Shm, over_shm), (Choice::Rdma, over_rdma)]
            .into_iter()
            .find(|it| it.0 == choice);
        let Some((_, moved)) = chosen else { return Ok(None) };
        moved
            .await
            .map(Some)
            .map_err(|_| Error::new(ErrorKind::ConnectionRefused, "the listener was closed"))
    }

    fn expect(&self, transport: Transport) -> Result<(Token, oneshot::Receiver<Unaccepted>)> {
        let (token, (waiter, moved), mut waiting) =
            (random()?, oneshot::channel(), lock(&self.waiting));
        waiting.retain(|_, waiter| !waiter.is_closed());
        waiting.insert((transport, token), waiter);
        Ok((token, moved))
    }
}

async fn accept_moved(
    config: &Config,
    admission: &Admission,
    mut stream: Stream,
    moved: Unaccepted,
) -> Result<Connection> {
    let mut peer = moved.connection().peer_info();
    stream.vouch_for(&mut peer);
    Admission::check(config, &peer).map_err(|error| stream.refuse(error))?;
    let bookmark = admission.bookmark();
    stream.write_all(&config.hello().encode()).await?;
    let mut connection = Connection { peer, ..moved.take() };
    connection.join_state.place.bookmark = Some(bookmark);
    Ok(connection)
}
