//! Finding the peer, and exchanging hellos. With its hello each end sends the memory and the
//! eventfd that it receives through.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use verbstream_cq::Notifier;
use verbstream_proto::{HELLO_LEN, HandshakeError, Hello, Refusal, Violation};

use super::channel::Channel;
use super::segment::Segment;
use super::source::ShmSource;
use super::{driver, wire};
use crate::fan_in::{Admission, Fitting, Ticket, Watch};
use crate::listener::{Acceptor, Handshake};
use crate::recv::Inbox;
use crate::send::Outbox;
use crate::{Config, Connection, Error, ErrorKind, RecvQueue, Result};

/// One direction: what its receiver can take, its memory, and the eventfd that wakes it.
struct Direction {
    hello: Hello,
    segment: Arc<Segment>,
    eventfd: OwnedFd,
}

impl Direction {
    fn create(config: &Config) -> Result<(Self, OwnedFd)> {
        let (segment, file) = Segment::create(config.queue_depth)?;
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let eventfd = eventfd.map_err(|error| Error::io("cannot make an eventfd", error))?;
        Ok((Self { hello: config.hello(), segment, eventfd }, file))
    }

    fn open(hello: Hello, file: &OwnedFd, eventfd: OwnedFd) -> Result<Self> {
        // Whatever the peer sent, writing to it must not block.
        rustix::io::ioctl_fionbio(&eventfd, true)
            .map_err(|_| Error::violation(Violation("its eventfd is unusable")))?;
        Ok(Self { hello, segment: Segment::open(file, hello.depth)?, eventfd })
    }
}

/// An abstract name, so that a dead process leaves nothing behind.
fn socket_path(name: &str) -> String {
    format!("\0verbstream/{name}")
}

pub(crate) fn listen(name: &str) -> Result<Box<dyn Acceptor>> {
    let listener = UnixListener::bind(socket_path(name));
    Ok(Box::new(
        listener
            .map_err(|error| Error::io(format_args!("cannot listen at shm://{name}"), error))?,
    ))
}

impl Acceptor for UnixListener {
    fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
        config: &Config,
        admission: &Arc<Admission>,
    ) -> Poll<Result<Handshake>> {
        let (socket, _) = ready!(self.poll_accept(cx))
            .map_err(|error| Error::io("cannot accept a peer", error))?;
        Poll::Ready(Ok(Box::pin(accept(config.clone(), admission.clone(), socket))))
    }
}

pub(crate) async fn connect(config: &Config, name: &str) -> Result<Connection> {
    let socket = UnixStream::connect(socket_path(name)).await;
    let socket =
        socket.map_err(|error| Error::io(format_args!("cannot connect to shm://{name}"), error))?;
    check_user(&socket)?;
    let (inbound, file) = Direction::create(config)?;
    // A listener that refuses may have hung up already, and its answer says why.
    let sent =
        send_hello(&socket, inbound.hello.encode(), &[file.as_fd(), inbound.eventfd.as_fd()]).await;
    let outbound = match sent {
        Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
        _ => receive_hello(&socket).await?,
    };
    assemble(config, socket, inbound, outbound, None)
}

async fn accept(
    config: Config,
    admission: Arc<Admission>,
    socket: UnixStream,
) -> Result<Connection> {
    let prepared = async {
        check_user(&socket)?;
        let outbound = receive_hello(&socket).await?;
        Ok::<_, Error>((outbound, admission.admit(&config).await?, Direction::create(&config)?))
    };
    match prepared.await {
        Ok((outbound, ticket, (inbound, file))) => {
            send_hello(&socket, inbound.hello.encode(), &[file.as_fd(), inbound.eventfd.as_fd()])
                .await?;
            assemble(&config, socket, inbound, outbound, ticket)
        }
        Err(error) => {
            let _ = send_hello(&socket, error.refusal().encode(), &[]).await;
            Err(error)
        }
    }
}

pub(crate) fn pair(config: &Config) -> Result<(Connection, Connection)> {
    let failed = |error| Error::io("cannot make a pair of connections", error);
    let direction = || {
        let (inbound, file) = Direction::create(config)?;
        let outbound =
            Direction::open(inbound.hello, &file, inbound.eventfd.try_clone().map_err(failed)?)?;
        Ok::<_, Error>((inbound, outbound))
    };
    let (near, far) = UnixStream::pair().map_err(failed)?;
    let ((near_in, far_out), (far_in, near_out)) = (direction()?, direction()?);
    Ok((
        assemble(config, near, near_in, near_out, None)?,
        assemble(config, far, far_in, far_out, None)?,
    ))
}

fn assemble(
    config: &Config,
    socket: UnixStream,
    inbound: Direction,
    outbound: Direction,
    ticket: Option<Ticket>,
) -> Result<Connection> {
    let notifier = inbound.eventfd.try_clone().and_then(Notifier::new);
    let notifier = notifier.map_err(|error| Error::io("cannot wait on an eventfd", error))?;
    let (inbox, eventfd) = (Inbox::new(config), Arc::new(inbound.eventfd));
    let tie = inbox.tie.clone();
    let channel =
        Arc::new(Channel::new(socket, Outbox::new(config.wait), eventfd.clone(), tie.clone()));
    let max_message = config.max_message_size.min(outbound.hello.max_message_size);
    let tx = wire::send_queue(channel.clone(), outbound.segment, outbound.eventfd, max_message)?;
    let rx = RecvQueue::new(
        ShmSource::new(config, channel.clone(), inbound.segment, notifier, inbox),
        config,
    );
    driver::spawn(channel, config.close_timeout, ticket.clone());
    let fitting = Fitting { tie, watch: Watch::Descriptor(eventfd), ticket };
    Ok(Connection { rx, tx, device: None, peer_addr: None, private_data: Vec::new(), fitting })
}

fn check_user(socket: &UnixStream) -> Result<()> {
    let peer = socket.peer_cred().map_err(|error| Error::io("cannot identify the peer", error))?;
    if peer.uid() == rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    Err(Error::handshake(HandshakeError::Refused(Refusal::OtherUser)))
}

async fn send_hello(
    socket: &UnixStream,
    hello: [u8; HELLO_LEN],
    descriptors: &[BorrowedFd<'_>],
) -> Result<()> {
    // A new socket has room for so few bytes, so they go whole.
    let sent = socket.async_io(Interest::WRITABLE, || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        Ok(rustix::net::sendmsg(
            socket,
            &[IoSlice::new(&hello)],
            &mut ancillary,
            SendFlags::NOSIGNAL,
        )?)
    });
    sent.await.map(drop).map_err(socket_error)
}

async fn receive_hello(socket: &UnixStream) -> Result<Direction> {
    let (mut hello, mut descriptors) = ([0; HELLO_LEN], Vec::new());
    // A hello is sent in one call, so it comes in one.
    let received = socket.async_io(Interest::READABLE, || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::net::recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut hello)],
            &mut ancillary,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        Ok(received)
    });
    let received = received.await.map_err(socket_error)?;
    if received.bytes == 0 {
        return Err(socket_error(io::ErrorKind::BrokenPipe.into()));
    }
    let hello = Hello::decode(&hello[..received.bytes]).map_err(Error::handshake)?;
    if descriptors.len() < 2 && received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Error::io("cannot take the peer's shared memory", rustix::io::Errno::MFILE));
    }
    let missing = |_| Error::violation(Violation("its hello came without its memory and eventfd"));
    let [file, eventfd] = <[OwnedFd; 2]>::try_from(descriptors).map_err(missing)?;
    Direction::open(hello, &file, eventfd)
}

fn socket_error(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
            Error::peer_lost("it hung up during the handshake")
        }
        _ => Error::io("the handshake failed", error),
    }
}
