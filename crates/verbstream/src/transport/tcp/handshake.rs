//! Connecting, and exchanging hellos. The client's comes first.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use verbstream_proto::{HELLO_LEN, HandshakeError, Hello, Link, Role, may_start_hello};

use super::carrier;
use super::fabric::TcpFabric;
use super::outbound::broken;
use super::window::{LEAST_DEPTH, Window};
use crate::addr::{AddrKind, HostPort};
use crate::bulk::Terms;
use crate::connection::{PeerPermit, Place, Watch};
use crate::driver::Lifecycle;
use crate::link::{self, Loans, PeerLoans, Setup};
use crate::listener::Admission;
use crate::{Addr, Config, Connection, Error, PeerInfo, Result, Transport, Wait};

/// TCP waits at least 200 ms before it repeats a segment, so a shorter timeout would end a link for
/// one or two losses.
const LEAST_LINK_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) async fn connect(config: &Config, endpoint: &HostPort) -> Result<Connection> {
    let mut stream = dial(config, endpoint, AddrKind::Tcp).await?;
    send(&mut stream, &config.hello().encode()).await?;
    let hello = receive_hello(&mut stream).await?;
    start(config, stream, Role::Active, hello, Place::default())
}

/// Tries each of the host's addresses. `kind` says which scheme an error names.
pub(crate) async fn dial(
    config: &Config,
    endpoint: &HostPort,
    kind: fn(HostPort) -> AddrKind,
) -> Result<TcpStream> {
    let attempt = async |peer: SocketAddr| {
        let socket = new_socket(config, peer)?;
        config.local_addr.map_or(Ok(()), |ip| socket.bind(SocketAddr::new(ip, 0)))?;
        let stream = socket.connect(peer).await?;
        // A free port of this host may be given to the very socket that connects to it.
        if stream.local_addr()? == peer {
            return Err(rustix::io::Errno::CONNREFUSED.into());
        }
        stream.set_nodelay(true).map(|()| stream)
    };
    let explained = async |peer| {
        attempt(peer).await.map_err(|error: io::Error| Error::io("cannot connect", error))
    };
    endpoint.first_success(config.local_addr, kind, explained).await
}

pub(super) fn new_socket(config: &Config, address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    config.network.mark(&socket, address.is_ipv6()).map(|()| socket)
}

/// Answers a client that has sent `hello`.
pub(crate) async fn accept(
    config: &Config,
    admission: &Admission,
    mut stream: TcpStream,
    hello: Hello,
) -> Result<Connection> {
    let place = admission.admit(config).await.map_err(|error| refuse(&stream, error))?;
    send(&mut stream, &Hello { depth: first_depth(config, &place), ..config.hello() }.encode())
        .await?;
    start(config, stream, Role::Passive, hello, place)
}

fn first_depth(config: &Config, place: &Place) -> usize {
    if place.ticket.is_some() { config.queue_depth.min(LEAST_DEPTH) } else { config.queue_depth }
}

/// Tells the client that its handshake has failed with `error`, if the socket has room.
pub(crate) fn refuse(stream: &TcpStream, error: Error) -> Error {
    let flags = rustix::net::SendFlags::DONTWAIT | rustix::net::SendFlags::NOSIGNAL;
    let _ = rustix::net::send(stream, &error.refusal().encode(), flags);
    error
}

pub(crate) async fn send(stream: &mut TcpStream, bytes: &[u8]) -> Result<()> {
    stream.write_all(bytes).await.map_err(broken)
}

pub(crate) async fn receive<const N: usize>(stream: &mut TcpStream) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await.map(|_| bytes).map_err(broken)
}

/// Reads the listener's hello or refusal, and nothing after it.
pub(crate) async fn receive_hello(stream: &mut TcpStream) -> Result<Hello> {
    let (mut bytes, mut filled) = ([0; HELLO_LEN], 0);
    loop {
        match stream.read(&mut bytes[filled..]).await.map_err(broken)? {
            0 => return Err(Error::peer_lost("it hung up during the handshake")),
            len => filled += len,
        }
        if let Some(hello) = decode_hello(&bytes[..filled])? {
            return Ok(hello);
        }
    }
}

/// `None` if it needs more bytes.
pub(super) fn decode_hello(bytes: &[u8]) -> Result<Option<Hello>> {
    if !may_start_hello(bytes) {
        return Err(Error::handshake(HandshakeError::OtherProtocol));
    }
    (bytes.len() == HELLO_LEN).then(|| Hello::decode(bytes)).transpose().map_err(Error::handshake)
}

/// Makes a connection of `stream`, whose peer has sent `hello`.
pub(crate) fn start(
    config: &Config,
    stream: TcpStream,
    role: Role,
    hello: Hello,
    place: Place,
) -> Result<Connection> {
    let mut config = config.clone().link_timeout(config.link_timeout.max(LEAST_LINK_TIMEOUT));
    if place.ticket.is_some() {
        // The queue spins as its user asked. A task for each peer must not.
        config.wait = Wait::Sleep;
    }
    let [local_addr, addr] = [stream.local_addr(), stream.peer_addr()]
        .map(|address| address.ok().map(|address| Addr(AddrKind::Tcp(HostPort::Ip(address)))));
    let socket = stream.into_std().map_err(|error| Error::io("cannot wait on a socket", error))?;
    let socket = Arc::new(OwnedFd::from(socket));
    let (account, depth) = (place.account(Lifecycle::new()), first_depth(&config, &place));
    let pool_len = config.pool_shared_with(&hello);
    let terms =
        Terms { pool_len, is_unlimited: role == Role::Passive, streams: true, ..Terms::default() };
    let incoming = PeerLoans::new(pool_len, terms.paging, &account);
    let (window, pool) =
        (Window::new(depth, &config, &account), incoming.as_ref().map(|it| it.pool.clone()));
    let setup = Setup {
        fabric: TcpFabric::new(socket.clone(), &config, &hello, window, pool)?,
        link: Link::new(role, depth, hello.depth),
        hello,
        peer: PeerInfo { transport: Transport::Tcp, addr, cred: None },
        watch: Watch::Descriptor(socket),
        ticket: place.ticket.clone(),
        account,
        loans: incoming.map(|incoming| Loans { incoming, terms, carrier: carrier::new }),
        open_remote: None,
    };
    Ok(Connection {
        local_addr,
        ..link::start(&config, setup, PeerPlace { _ticket: place.ticket })?
    })
}

/// Keeps a peer's place in its fan-in queue until the socket is shut.
struct PeerPlace {
    _ticket: Option<PeerPermit>,
}

impl link::Monitor<TcpFabric> for PeerPlace {}
