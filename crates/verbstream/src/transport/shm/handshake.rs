//! Finding the peer, and exchanging hellos. With its hello each end sends the memory that it
//! receives through.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::io::Errno;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use verbstream_proto::{HELLO_LEN, Hello, TOKEN_LEN, Token, Violation};

use super::carrier::ShmCarrier;
use super::control::ControlSocket;
use super::pools::Pools;
use super::process::PeerProcess;
use super::segment::Segment;
use super::socket::{Socket, identify_senders, send_with_descriptors};
use super::socket_file::SocketFile;
use super::source::ShmSource;
use super::{driver, user, wire};
use crate::bulk::{Paging, Terms};
use crate::connection::{JoinState, Place, Watch};
use crate::driver::Lifecycle;
use crate::listener::{Acceptor, Admission, Handshake};
use crate::send::Outbox;
use crate::{Config, Connection, Error, ErrorKind, PeerCred, PeerInfo, RecvQueue, Result};

/// The longest pause between tries at a full backlog. A guess.
const MAX_DIAL_PAUSE: Duration = Duration::from_millis(64);

/// What this end receives through.
struct OwnSegment {
    segment: Arc<Segment>,
    pools: Option<Arc<Pools>>,
    file: OwnedFd,
}

impl OwnSegment {
    fn create(config: &Config, pool_len: usize) -> Result<Self> {
        let ((segment, pools), file) = Segment::create(config.queue_depth, pool_len)?;
        Ok(Self { segment, pools, file })
    }

    async fn offer(&self, config: &Config, socket: &Socket, token: &[u8]) -> Result<()> {
        send_hello(socket, &[&config.hello().encode(), token].concat(), &[self.file.as_fd()]).await
    }
}

/// What the peer receives through, and what came with it.
struct PeerSegment {
    segment: Arc<Segment>,
    pools: Option<Arc<Pools>>,
    hello: Hello,
    token: Option<Token>,
    process: PeerProcess,
    cred: PeerCred,
}

/// An abstract name, so that a dead process leaves nothing behind.
fn socket_path(name: &str) -> String {
    format!("\0verbstream/{name}")
}

pub(crate) fn listen(name: &str) -> Result<Box<dyn Acceptor>> {
    // It could admit nobody.
    user::own_uid()?;
    let listener = UnixListener::bind(socket_path(name))
        .map_err(|error| Error::io(format_args!("cannot listen at shm://{name}"), error))?;
    Ok(ShmAcceptor::boxed(None, listener))
}

pub(crate) async fn listen_at_file(config: &Config, path: &str) -> Result<Box<dyn Acceptor>> {
    user::own_uid()?;
    let (file, listener) =
        SocketFile::bind(path, !config.allowed_uids.is_empty(), config.handshake_timeout).await?;
    Ok(ShmAcceptor::boxed(Some(file), listener))
}

struct ShmAcceptor {
    /// Goes before the socket, so that nobody finds it dead and replaces it meanwhile.
    _file: Option<SocketFile>,
    listener: UnixListener,
}

impl ShmAcceptor {
    fn boxed(_file: Option<SocketFile>, listener: UnixListener) -> Box<dyn Acceptor> {
        identify_senders(&listener, true);
        Box::new(Self { _file, listener })
    }
}

impl Acceptor for ShmAcceptor {
    /// Each peer takes two descriptors.
    fn max_peers(&self) -> usize {
        4096
    }

    fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
        config: &Config,
        admission: &Arc<Admission>,
    ) -> Poll<Result<Handshake>> {
        let (socket, _) = ready!(self.listener.poll_accept(cx))
            .map_err(|error| Error::io("cannot accept a peer", error))?;
        Poll::Ready(Ok(Box::pin(accept(config.clone(), admission.clone(), Socket::new(socket)))))
    }
}

/// Waits for room in the listener's backlog, of which the kernel gives no notice. The caller's
/// timeout ends that.
async fn dial(path: &str) -> io::Result<UnixStream> {
    let mut pause = Duration::from_millis(1);
    loop {
        match UnixStream::connect(path).await {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::time::sleep(pause).await
            }
            outcome => return outcome,
        }
        pause = MAX_DIAL_PAUSE.min(2 * pause);
    }
}

/// `token` is empty unless the connection moves from TCP.
pub(crate) async fn connect(config: &Config, name: &str, token: &[u8]) -> Result<Connection> {
    match dial(&socket_path(name)).await {
        Ok(stream) => greet(config, Socket::new(stream), token).await,
        Err(error) => Err(connect_error(name, error).await),
    }
}

pub(crate) async fn connect_to_file(config: &Config, path: &str) -> Result<Connection> {
    let explain = |error: io::Error| {
        let (kind, remedy) = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => (
                ErrorKind::ConnectionRefused,
                "start the listener first, in a folder that both ends see",
            ),
            io::ErrorKind::PermissionDenied => (
                ErrorKind::PermissionDenied,
                "check this user's rights to the folder, and the listener's `Config::allow_uids`",
            ),
            _ => return Error::io(format_args!("cannot connect to shm+unix://{path}"), error),
        };
        Error::new(kind, format_args!("cannot connect to shm+unix://{path}: {error}; {remedy}"))
            .caused_by(error)
    };
    greet(config, Socket::new(dial(path).await.map_err(explain)?), &[]).await
}

async fn greet(config: &Config, socket: Socket, token: &[u8]) -> Result<Connection> {
    let config = &user::trust(config, user::check_peer(&socket, &config.allowed_uids)?);
    identify_senders(&socket, true);
    let inbound = OwnSegment::create(config, 0)?;
    // A listener that refuses may have hung up already, and its answer says why.
    let outbound = match inbound.offer(config, &socket, token).await {
        Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
        _ => {
            receive_hello(config, &socket, &mut [0; HELLO_LEN], |hello| {
                config.pool_shared_with(hello)
            })
            .await?
        }
    };
    assemble(config, socket, inbound, outbound, Place::default(), false)
}

async fn connect_error(name: &str, error: io::Error) -> Error {
    let doing = format!("cannot connect to shm://{name}");
    if error.kind() != io::ErrorKind::ConnectionRefused {
        return Error::io(doing, error);
    }
    const SLASH: &str = "a trailing slash is part of the name";
    let bare = name.trim_end_matches('/');
    let remedy = if bare != name && !bare.is_empty() {
        format!("{SLASH}, so try shm://{bare}, or start the listener first")
    } else if UnixStream::connect(socket_path(&format!("{name}/"))).await.is_ok() {
        format!("{SLASH}, and there is a listener at shm://{name}/")
    } else {
        "check the address, and start the listener first; if it is in another network namespace, as \
         in another container, use shm+unix://PATH in a folder that both share".to_owned()
    };
    Error::new(ErrorKind::ConnectionRefused, format_args!("{doing}: {error}; {remedy}"))
        .caused_by(error)
}

async fn accept(config: Config, admission: Arc<Admission>, socket: Socket) -> Result<Connection> {
    // Our hello makes the peer's `connect` succeed, so all that can fail comes before it.
    let prepared = async {
        user::check_peer(&socket, &config.allowed_uids)?;
        identify_senders(&socket, true);
        let outbound =
            receive_hello(&config, &socket, &mut [0; HELLO_LEN + TOKEN_LEN], |_| 0).await?;
        let mut config = user::trust(&config, outbound.cred.uid);
        let place = admission.admit(&config, &PeerInfo::of_process(outbound.cred)).await?;
        config.publishes = place.publishes;
        let inbound = OwnSegment::create(&config, config.pool_shared_with(&outbound.hello))?;
        inbound.offer(&config, &socket, &[]).await?;
        Ok::<_, Error>((config, inbound, outbound, place))
    };
    match prepared.await {
        Ok((config, inbound, outbound, place)) => {
            assemble(&config, socket, inbound, outbound, place, true)
        }
        Err(error) => {
            let _ = send_hello(&socket, &error.refusal().encode(), &[]).await;
            Err(error)
        }
    }
}

pub(crate) fn pair(config: &Config) -> Result<(Connection, Connection)> {
    let failed = |error| Error::io("cannot make a pair of connections", error);
    let (near, far) = UnixStream::pair().map_err(failed)?;
    let cred = user::peer_of(&near)?;
    let direction = |pool_len| {
        let inbound = OwnSegment::create(config, pool_len)?;
        let (segment, pools) = Segment::open(&inbound.file, config.queue_depth, pool_len)?;
        let (hello, process) = (config.hello(), PeerProcess::Unwatched);
        Ok::<_, Error>((inbound, PeerSegment { segment, pools, hello, token: None, process, cred }))
    };
    let pool_len = config.pool_shared_with(&config.hello());
    let ((near_in, far_out), (far_in, near_out)) = (direction(0)?, direction(pool_len)?);
    Ok((
        assemble(config, Socket::new(near), near_in, near_out, Place::default(), true)?,
        assemble(config, Socket::new(far), far_in, far_out, Place::default(), true)?,
    ))
}

/// Takes no further descriptor or mapping. The loan window `is_unlimited` unless the peer is a listener.
fn assemble(
    config: &Config,
    socket: Socket,
    inbound: OwnSegment,
    outbound: PeerSegment,
    place: Place,
    is_unlimited: bool,
) -> Result<Connection> {
    let PeerSegment { segment, pools, hello, token, process, cred } = outbound;
    let (config, pools) = (&user::trust(config, cred.uid), inbound.pools.or(pools));
    let (account, pool_len) =
        (place.account(Lifecycle::new()), pools.as_ref().map_or(0, |pools| pools.pool_len()));
    let outbox = Outbox::new(config, account.clone());
    let is_same_user = cred.uid == rustix::process::geteuid().as_raw();
    let control_socket = ControlSocket::new(
        socket,
        outbox.clone(),
        &inbound.segment,
        pool_len,
        is_same_user,
        is_same_user && config.copy_payloads != Some(true),
        !is_unlimited,
    );
    let tx = wire::send_queue(
        &control_socket,
        segment.clone(),
        config.max_message_size.min(hello.max_message_size),
    )?;
    if let Some(pools) = pools.clone() {
        let carrier = ShmCarrier {
            pools,
            segment: segment.clone(),
            control_socket: Arc::downgrade(&control_socket),
        };
        outbox.loans.start(
            Terms { pool_len, paging: Paging::Shared, is_unlimited, ..Terms::default() },
            Arc::new(carrier),
        );
    }
    let rx = RecvQueue::new(
        ShmSource::new(config, control_socket.clone(), inbound.segment, pools),
        config,
    );
    driver::spawn(control_socket.clone(), process, segment, config, place.ticket.clone());
    let (pool, watch) = (control_socket.peer_pool.clone(), Watch::Descriptor(control_socket));
    let join_state = JoinState { account, pool, watch, place };
    let peer = PeerInfo::of_process(cred);
    Ok(Connection { token, ..Connection::new(rx, tx, join_state, peer).greeted_by(&hello) })
}

async fn send_hello(
    socket: &UnixStream,
    hello: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> Result<()> {
    // A new socket has room for so few bytes, so they go whole.
    let sent = socket.async_io(Interest::WRITABLE, || {
        send_with_descriptors(socket, &[io::IoSlice::new(hello)], descriptors)
    });
    sent.await.map(drop).map_err(socket_error)
}

/// `pool_len` gives the size of the pools that the peer's memory may have.
async fn receive_hello(
    config: &Config,
    socket: &Socket,
    bytes: &mut [u8],
    pool_len: impl FnOnce(&Hello) -> usize,
) -> Result<PeerSegment> {
    // A hello is sent in one call, so it comes in one.
    let received = socket
        .async_io(Interest::READABLE, || socket.receive(&mut [io::IoSliceMut::new(bytes)]))
        .await;
    let mut received = received.map_err(socket_error)?;
    identify_senders(socket, false);
    if received.len == 0 {
        return Err(socket_error(io::ErrorKind::BrokenPipe.into()));
    }
    let hello = Hello::decode(&bytes[..received.len]).map_err(Error::handshake)?;
    let token = bytes[HELLO_LEN..received.len].try_into().ok();
    let cred = user::identify(socket, received.sender, &config.allowed_uids)?;
    if received.descriptors.0.is_empty() && received.truncated {
        return Err(Error::io("cannot take the peer's shared memory", Errno::MFILE));
    }
    let missing = || Error::violation(Violation("its hello came without its memory, or with more"));
    let [file] = received
        .descriptors
        .take_harmless()
        .and_then(|files| files.try_into().ok())
        .ok_or_else(missing)?;
    let process = PeerProcess::new(received.sender.map_or(0, |sender| sender.pid), received.pidfd)?;
    let (segment, pools) = Segment::open(file, hello.depth, pool_len(&hello))?;
    Ok(PeerSegment { segment, pools, hello, token, process, cred })
}

fn socket_error(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
            Error::peer_lost("it hung up during the handshake")
        }
        _ => Error::io("the handshake failed", error),
    }
}
