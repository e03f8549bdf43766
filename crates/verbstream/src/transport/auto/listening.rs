//! The listener: a TCP port, and beside it a listener of each better transport that it can have.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustix::rand::{GetRandomFlags, getrandom};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use tokio::time::timeout;
use verbstream_proto::{Choice, Hello, Offer, Token};

use super::terms::{LOG, hello, shm_name};
use crate::addr::{AddrKind, HostPort};

use crate::listener::{self, Acceptor, Admission, Handshake, Refresh, Unaccepted};
use crate::transport::tcp::{self, TcpAcceptor};
use crate::transport::{rdma, shm};
use crate::{Addr, Config, Connection, Error, ErrorKind, Listener, Result, Transport};

struct AutoAcceptor {
    tcp: TcpAcceptor,
    /// With what names it.
    shm: Option<(Token, Listener)>,
    /// With its port.
    rdma: Option<(u16, Listener)>,
    /// The TCP handshake that waits for each token.
    waiting: HashMap<(Transport, Token), oneshot::Sender<Unaccepted>>,
}

pub(crate) async fn listen(
    config: &Config,
    endpoint: &HostPort,
    admission: &Arc<Admission>,
) -> Result<(Box<dyn Acceptor>, Addr)> {
    let (tcp, address) = TcpAcceptor::bind(config, endpoint, AddrKind::Auto).await?;
    let id = random()?;
    let shm = open(config, Transport::Shm, async { Ok((id, shm::listen(&shm_name(&id))?)) }).await;
    let rdma = open(config, Transport::Rdma, listen_for_rdma(config, address)).await;
    let (shm, rdma) = match (shm, rdma) {
        (Err(shm), Err(rdma)) if !config.transports.contains(&Transport::Tcp) => {
            let text = format!(
                "no transport that is allowed can listen (shm: {shm}. rdma: {rdma}); mend one, or \
                 add `Transport::Tcp` to `Config::transports`"
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        (shm, rdma) => (shm.ok(), rdma.ok()),
    };
    let addr = Addr(AddrKind::Auto(HostPort::Ip(address)));
    let start =
        |acceptor| listener::start(config.clone(), addr.clone(), acceptor, admission.clone());
    let (shm, rdma) =
        (shm.map(|(id, it)| (id, start(it))), rdma.map(|(port, it)| (port, start(it))));
    Ok((Box::new(AutoAcceptor { tcp, shm, rdma, waiting: HashMap::new() }), addr))
}

/// Gives the listener of `transport`, or the reason that there is none.
async fn open<T>(
    config: &Config,
    transport: Transport,
    listen: impl Future<Output = Result<T>>,
) -> Result<T, String> {
    let opened = match config.transports.contains(&transport) {
        true => match timeout(config.handshake_timeout, listen).await {
            Ok(opened) => opened.map_err(|error| error.to_string()),
            Err(elapsed) => Err(elapsed.to_string()),
        },
        false => Err("`Config::transports` leaves it out".to_owned()),
    };
    opened.inspect_err(|reason| tracing::info!(target: LOG, "not offering {transport}: {reason}"))
}

/// On iWARP an RDMA port is a TCP port, so it cannot be the same one.
async fn listen_for_rdma(
    config: &Config,
    mut address: SocketAddr,
) -> Result<(u16, Box<dyn Acceptor>)> {
    address.set_port(0);
    let (acceptor, addr) = rdma::listen(config, &HostPort::Ip(address)).await?;
    Ok((addr.port().unwrap_or_default(), acceptor))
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
            if let Some(waiter) = key.and_then(|key| self.waiting.remove(&key)) {
                let _ = waiter.send(moved);
            }
        }
    }

    fn expect(&mut self, transport: Transport) -> Result<(Token, oneshot::Receiver<Unaccepted>)> {
        let (token, (waiter, moved)) = (random()?, oneshot::channel());
        self.waiting.retain(|_, waiter| !waiter.is_closed());
        self.waiting.insert((transport, token), waiter);
        Ok((token, moved))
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
        let (stream, theirs) = ready!(self.tcp.poll_greeted(cx, config))?;
        let mut offer =
            Offer { tcp: config.transports.contains(&Transport::Tcp), ..Offer::default() };
        let mut moves = [None, None];
        if let Some((id, _)) = self.shm {
            let (token, moved) = self.expect(Transport::Shm)?;
            (offer.shm, moves[0]) = (Some((id, token)), Some(moved));
        }
        if let Some((port, _)) = self.rdma {
            let (token, moved) = self.expect(Transport::Rdma)?;
            (offer.rdma, moves[1]) = (Some((port, token)), Some(moved));
        }
        let handshake = accept(config.clone(), admission.clone(), (stream, theirs), offer, moves);
        Poll::Ready(Ok(Box::pin(handshake)))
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

/// `moves` give the connections that come with the offer's tokens: over shared memory, and over RDMA.
async fn accept(
    config: Config,
    admission: Arc<Admission>,
    (mut stream, theirs): (TcpStream, Hello),
    offer: Offer,
    moves: [Option<oneshot::Receiver<Unaccepted>>; 2],
) -> Result<Connection> {
    let choice = if theirs.moves {
        tcp::send(&mut stream, &[&hello(&config).encode()[..], &offer.encode()].concat()).await?;
        let [byte] = tcp::receive(&mut stream).await?;
        offer.choice(byte).map_err(|violation| tcp::refuse(&stream, Error::violation(violation)))?
    } else if offer.tcp {
        Choice::Tcp
    } else {
        let text = "the peer speaks only TCP; connect to auto://, or add `Transport::Tcp` to `Config::transports`";
        return Err(tcp::refuse(&stream, Error::new(ErrorKind::Incompatible, text)));
    };
    // An attempt that the client gave up may hold a place in the queue, so the others go now.
    let moved = moves.into_iter().zip([Choice::Shm, Choice::Rdma]).find(|it| it.1 == choice);
    let connection = match moved.and_then(|(moved, _)| moved) {
        None => tcp::accept(&config, &admission, stream, theirs).await?,
        Some(moved) => {
            let closed = |_| Error::new(ErrorKind::ConnectionRefused, "the listener was closed");
            let connection = moved.await.map_err(|error| tcp::refuse(&stream, closed(error)))?;
            tcp::send(&mut stream, &config.hello().encode()).await?;
            connection.take()
        }
    };
    tracing::info!(target: LOG, "using {}", connection.transport());
    Ok(connection)
}
