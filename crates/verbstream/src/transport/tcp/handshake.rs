//! Connecting, and exchanging hellos. The client's comes first.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use tokio::net::{TcpSocket, TcpStream};
use verbstream_proto::{
    HELLO_LEN, HandshakeError, Hello, Link, Refusal, Role, SLOT_PAYLOAD, may_start_hello,
};

use super::fabric::TcpFabric;
use super::stream::{Protection, Stream};
use super::window::{LEAST_DEPTH, Window};
use super::{carrier, remote};
use crate::addr::{AddrKind, HostPort, race};
use crate::bulk::Terms;
use crate::connection::{PeerPermit, Place, Watch};
use crate::driver::Lifecycle;
use crate::link::{self, Loans, PeerLoans, Setup};
use crate::listener::Admission;
use crate::{Addr, Config, Connection, Error, ErrorKind, Result, Wait};

/// TCP waits at least 200 ms before it repeats a segment, so a shorter timeout would end a link for
/// one or two losses.
const LEAST_LINK_TIMEOUT: Duration = Duration::from_secs(2);

/// The first byte of a TLS client.
const TLS_HANDSHAKE: u8 = 0x16;

pub(crate) async fn connect(config: &Config, endpoint: &HostPort) -> Result<Connection> {
    let (stream, hello) = greet(config, endpoint, AddrKind::Tcp, config.hello()).await?;
    start(config, stream, Role::Active, hello, Place::default())
}

/// Dials, sends `ours`, and gives the listener's hello. `kind` says which scheme an error names.
pub(crate) async fn greet(
    config: &Config,
    endpoint: &HostPort,
    kind: fn(HostPort) -> AddrKind,
    ours: Hello,
) -> Result<(Stream, Hello)> {
    let attempt = || async {
        let protection = Protection::new(config, Some(endpoint))?;
        let addresses = endpoint.resolve(config.handshake_timeout).await?;
        let dial = async |peer| {
            dial(config, peer).await.map_err(|error| Error::io("cannot connect", error))
        };
        let (socket, peer) =
            race(&addresses, config.local_addr, kind, dial, async |dialled| Ok(dialled)).await?;
        let mut stream = Stream::new(socket, peer, protection)?;
        // A listener that refuses may have hung up already, and its answer says why.
        let _ = stream.write_all(&ours.encode()).await;
        match receive_hello(&mut stream).await {
            Ok(theirs) => Ok((stream, theirs)),
            // In the middle of TLS, a listener has no other way to say so.
            Err(error) if error.kind() == ErrorKind::PeerLost && stream.has_heard_tls() => {
                Err(Error::refused(Refusal::Late))
            }
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                let text = "the port was open, but it hung up before it answered; if it is forwarded, start the listener behind it";
                Err(Error::new(ErrorKind::ConnectionRefused, text)
                    .at(Addr(kind(HostPort::Ip(peer)))))
            }
            Err(error) => Err(error),
        }
    };
    // A crowded listener turns slow clients away, and many that start at once are all slow. The larger the
    // crowd, the more rounds it takes. Half of the timeout is left so that the last refusal is what is reported.
    let pauses = ExponentialBuilder::new()
        .with_jitter()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_millis(500))
        .with_total_delay(Some(config.handshake_timeout / 2))
        .without_max_times();
    attempt.retry(pauses).when(|error| error.refusal() == Refusal::Late).await
}

async fn dial(config: &Config, peer: SocketAddr) -> io::Result<(TcpStream, SocketAddr)> {
    let socket = new_socket(config, peer)?;
    config.local_addr.map_or(Ok(()), |ip| socket.bind(SocketAddr::new(ip, 0)))?;
    let stream = socket.connect(peer).await?;
    // A free port of this host may be given to the very socket that connects to it.
    if stream.local_addr()? == peer {
        // A reset leaves nothing on that port.
        stream.set_zero_linger()?;
        return Err(rustix::io::Errno::CONNREFUSED.into());
    }
    Ok((stream, peer))
}

/// Accepted sockets inherit its options.
pub(super) fn new_socket(config: &Config, address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On a client too, so that the port that it was given never keeps a listener from binding.
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    config.network.mark(&socket, address.is_ipv6()).map(|()| socket)
}

/// Answers a client that has sent `hello`.
pub(crate) async fn accept(
    config: &Config,
    admission: &Admission,
    mut stream: Stream,
    hello: Hello,
) -> Result<Connection> {
    let place =
        admission.admit(config, &stream.peer_info()).await.map_err(|error| stream.refuse(error))?;
    stream
        .write_all(
            &Hello {
                depth: first_depth(config, &place),
                publishes: place.publishes,
                ..config.hello()
            }
            .encode(),
        )
        .await?;
    start(config, stream, Role::Passive, hello, place)
}

fn first_depth(config: &Config, place: &Place) -> usize {
    if place.ticket.is_some() { config.queue_depth.min(LEAST_DEPTH) } else { config.queue_depth }
}

/// Reads the peer's hello or refusal, and nothing after it. A stranger is known by its first wrong byte.
pub(crate) async fn receive_hello(stream: &mut Stream) -> Result<Hello> {
    let (mut bytes, mut filled) = ([0; HELLO_LEN], 0);
    while filled < HELLO_LEN {
        filled += stream.read(&mut bytes[filled..]).await?;
        if bytes[0] == TLS_HANDSHAKE && !stream.has_heard_tls() {
            return Err(Error::refused(Refusal::NoTls));
        } else if !may_start_hello(&bytes[..filled]) {
            return Err(Error::handshake(HandshakeError::OtherProtocol));
        }
    }
    Hello::decode(&bytes).map_err(Error::handshake)
}

/// Makes a connection of `stream`, whose peer has sent `hello`.
pub(crate) fn start(
    config: &Config,
    stream: Stream,
    role: Role,
    hello: Hello,
    place: Place,
) -> Result<Connection> {
    let mut config = config.clone().link_timeout(config.link_timeout.max(LEAST_LINK_TIMEOUT));
    if place.ticket.is_some() {
        // The queue spins as its user asked. A task for each peer must not.
        config.wait = Wait::Sleep;
    }
    let (local_addr, peer, socket) = (
        Some(Addr(AddrKind::Tcp(HostPort::Ip(stream.local)))),
        stream.peer_info(),
        stream.socket.get_ref().clone(),
    );
    let (account, depth) = (place.account(Lifecycle::new()), first_depth(&config, &place));
    let pool_len = config.pool_shared_with(&hello);
    let window = Window::new(depth, &config, &account);
    let (is_unlimited, path_len) = (role == Role::Passive, window.most * SLOT_PAYLOAD);
    let terms = Terms { pool_len, is_unlimited, streams: true, path_len, ..Terms::default() };
    let incoming = PeerLoans::new(pool_len, terms.paging, &account);
    let pool = incoming.as_ref().map(|it| it.pool.clone());
    let setup = Setup {
        fabric: TcpFabric::new(stream, &config, &hello, window, pool)?,
        link: Link::new(role, depth, hello.depth),
        hello,
        peer,
        watch: Watch::Descriptor(socket),
        place: place.clone(),
        account,
        loans: incoming.map(|incoming| Loans { incoming, terms, carrier: carrier::new }),
        open_remote: remote::open,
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
