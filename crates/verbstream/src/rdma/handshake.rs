//! Connecting and accepting. The hellos travel as rdma_cm's private data.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use verbstream_proto::{Beacon, HandshakeError, Hello, Link, Role};
use verbstream_verbs::{
    CmId, ConnectParams, MemoryRegion, RemoteAddress, Transport, WorkCompletion,
};

use super::driver::{self};
use super::engine::{Engine, POLL_LEN, SharedEngine};
use super::hardware::Hardware;
use super::hub::{Hubs, Seat};
use super::listening::Listening;
use super::poster::Poster;
use super::prober::{Method, Prober};
use super::slots::Slots;
use super::source::RdmaSource;
use super::wire::{self, RdmaWire};
use crate::addr::{AddrKind, HostPort};
use crate::connection::JoinState;
use crate::connection::PeerPermit;
use crate::connection::Watch;
use crate::listener::Admission;
use crate::listener::{Acceptor, BACKLOG};
use crate::nic::Cm;
use crate::nic::Events;
use crate::nic::dial;
use crate::recv::Inbox;
use crate::send::Outbox;
use crate::{
    Addr, Config, Connection, Error, ErrorKind, PeerInfo, RecvQueue, Result, SendQueue, Wait,
    blocking, plain,
};

/// Seven tries, each rounded up to a power of two, must fit the link timeout with a probe's delay.
const ACK_TIMEOUTS_PER_LINK_TIMEOUT: u32 = 24;

/// A peer that overspends takes the receives of others in its hub. They then repeat their sends
/// after this time, for as long as it takes.
const HUB_RNR_TIMER: Duration = Duration::from_millis(1);
pub(crate) const RETRY_FOR_EVER: u8 = 7;

/// One end, with its receives posted, before the peer can send.
struct Prepared {
    hardware: Hardware,
    slots: Slots,
    first_context: Option<MemoryRegion>,
}

impl Prepared {
    fn beacon(&self) -> Option<Beacon> {
        let RemoteAddress { address, key } = self.hardware.queues.beacon()?.remote_address();
        Some(Beacon { address, key })
    }
}

/// What the other end said in the handshake.
struct Peer {
    hello: Hello,
    beacon: Option<Beacon>,
}

impl Peer {
    fn decode(private_data: &[u8]) -> Result<Self> {
        let hello = Hello::decode(private_data).map_err(Error::handshake)?;
        Ok(Self { hello, beacon: Beacon::offered(&hello, private_data) })
    }

    fn prober(&self, hardware: &Hardware) -> Result<Prober> {
        let allows_reads = hardware.qp.control.initiator_depth().map_err(Error::verbs)? > 0;
        Ok(Prober::new(match self.beacon.filter(|_| allows_reads) {
            Some(Beacon { address, key }) => Method::Beacon(RemoteAddress { address, key }),
            None => Method::Echo { allows_reads },
        }))
    }
}

/// Credits make receiver-not-ready retries needless, so none is allowed. Reads and atomics go as
/// deep as the two devices allow.
fn params(hello: &[u8]) -> ConnectParams<'_> {
    ConnectParams::new()
        .initiator_depth(u8::MAX)
        .responder_resources(u8::MAX)
        .rnr_retry_count(0)
        .private_data(hello)
}

pub(crate) fn ack_timeout(config: &Config) -> Duration {
    config.link_timeout / ACK_TIMEOUTS_PER_LINK_TIMEOUT
}

pub(crate) async fn listen(endpoint: &HostPort) -> Result<(Box<dyn Acceptor>, Addr)> {
    endpoint
        .first_success(None, AddrKind::Rdma, async |address| {
            if is_loopback(address) {
                route(None, address).await?;
            }
            blocking(move || {
                let cm = Cm::new()?;
                cm.id
                    .bind(address)
                    .and_then(|()| cm.id.listen(BACKLOG as u32))
                    .map_err(Error::verbs)?;
                let addr = rdma_addr(cm.id.local_addr().unwrap_or(address));
                Ok((Box::new(Listening::new(cm, address)) as Box<dyn Acceptor>, addr))
            })
            .await
        })
        .await
}

pub(crate) async fn connect(config: &Config, endpoint: &HostPort) -> Result<Connection> {
    endpoint
        .first_success(config.local_addr, AddrKind::Rdma, |address| connect_to(config, address))
        .await
}

/// rdma_cm binds to such an address as to a wildcard, whether or not a device serves it.
fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// A new id that has a route to `peer`.
async fn route(source: Option<SocketAddr>, peer: SocketAddr) -> Result<Cm> {
    let mut cm = blocking(Cm::new).await?;
    match cm.resolve_addr(source, peer).await {
        // The kernel gives the second where it has only iWARP devices.
        Err(error)
            if is_loopback(peer)
                && matches!(error.kind(), ErrorKind::NoDevice | ErrorKind::InvalidInput) =>
        {
            let text = "no RDMA device serves the loopback interface, so nothing can connect there; \
                        use the address of an interface that `rdma link` lists, or shm:// within one host";
            return Err(Error::new(ErrorKind::NoDevice, text));
        }
        resolved => resolved?,
    }
    cm.resolve_route().await?;
    Ok(cm)
}

async fn connect_to(config: &Config, peer: SocketAddr) -> Result<Connection> {
    let cm = route(config.local_addr.map(|ip| SocketAddr::new(ip, 0)), peer).await?;
    if config.plain.is_on {
        return plain::connect(config, cm).await;
    }
    let (end, events) = prepare(config, cm, Role::Active, None).await?;
    let hello = Beacon::offer(end.beacon(), config.hello());
    let (end, mut events) = dial(end, events, hello, params).await?;
    let peer = Peer::decode(&events.established(explain_rejection).await?)?;
    assemble(config, end, events, Role::Active, peer, None)
}

pub(super) async fn accept(
    mut config: Config,
    admission: Arc<Admission>,
    hubs: Arc<Hubs>,
    cm: Cm,
    private_data: Vec<u8>,
) -> Result<Connection> {
    if config.plain.is_on {
        return plain::accept(&config, cm, private_data, admission.admit(&config).await?).await;
    }
    let peer = Peer::decode(&private_data).map_err(|error| refuse(&cm.id, error))?;
    let ticket = admission.admit(&config).await.map_err(|error| refuse(&cm.id, error))?;
    let hub = ticket.clone().map(|ticket| (hubs, ticket));
    let (end, mut events) = prepare(&config, cm, Role::Passive, hub).await?;
    let id = &events.cm.id;
    let offer = |hello| Beacon::offer(peer.beacon.and(end.beacon()), hello);
    let failed = |error| refuse(id, Error::verbs(error));
    if let Some(seat) = end.hardware.seat() {
        let ours =
            Hello { depth: Link::POOLED_DEPTH, packet_len: seat.packet_len(), ..config.hello() };
        id.accept(&params(&offer(ours)).rnr_retry_count(RETRY_FOR_EVER)).map_err(failed)?;
        // iWARP has no such timer.
        let _ = end.hardware.qp.control.set_min_rnr_timer(HUB_RNR_TIMER);
        // The queue spins as its user asked. A task for each peer must not.
        config.wait = Wait::Sleep;
    } else {
        id.accept(&params(&offer(config.hello()))).map_err(failed)?;
    }
    events.established(explain_rejection).await?;
    assemble(&config, end, events, Role::Passive, peer, ticket)
}

pub(super) fn refuse(id: &CmId, error: Error) -> Error {
    reject(id, &error.refusal().encode(), error)
}

/// Rejects a request that failed with `error`, and gives the failure's true cause. Once its peer has
/// given up, a request takes no call, not even this one, and each says only that it is invalid.
pub(crate) fn reject(id: &CmId, private_data: &[u8], error: Error) -> Error {
    match id.reject(private_data) {
        Err(_) if error.kind() == ErrorKind::InvalidInput => {
            Error::peer_lost("it hung up during the handshake")
        }
        // If it failed, dropping the id rejects the peer without a reason.
        _ => error,
    }
}

async fn prepare(
    config: &Config,
    cm: Cm,
    role: Role,
    hub: Option<(Arc<Hubs>, PeerPermit)>,
) -> Result<(Prepared, Events)> {
    let config = config.clone();
    blocking(move || {
        let build = || {
            cm.id.set_ack_timeout(ack_timeout(&config)).map_err(Error::verbs)?;
            let (first_context, mut hardware) = match hub {
                Some((hubs, ticket)) => {
                    let hub = hubs.on(&cm.id.device().map_err(Error::verbs)?, &config)?;
                    (None, Hardware::in_hub(&cm.id, hub, ticket)?)
                }
                None => {
                    let (first_context, hardware) = Hardware::new(&cm.id, config.queue_depth)?;
                    (Some(first_context), hardware)
                }
            };

            Ok((first_context, Slots::new(&mut hardware)?, hardware))
        };
        let built = build().map_err(|error| match role {
            Role::Passive => refuse(&cm.id, error),
            Role::Active => error,
        });
        let (first_context, slots, hardware) = built?;
        let events = Events::new(&hardware.qp.control, cm)?;
        Ok((Prepared { hardware, slots, first_context }, events))
    })
    .await
}

fn explain_rejection(error: verbstream_verbs::Error, private_data: &[u8]) -> Error {
    match Hello::decode(private_data) {
        Ok(_) | Err(HandshakeError::OtherProtocol) => Error::verbs(error),
        Err(reason) => Error::handshake(reason),
    }
}

fn assemble(
    config: &Config,
    end: Prepared,
    events: Events,
    role: Role,
    peer: Peer,
    ticket: Option<PeerPermit>,
) -> Result<Connection> {
    let Prepared { hardware, slots, first_context } = end;
    let device = hardware.domain.device().clone();
    let completion_means_arrival = device.transport() != Transport::Iwarp;
    let prober = (!completion_means_arrival).then(|| peer.prober(&hardware)).transpose()?;
    let mut peer = peer.hello;
    let outbox = Outbox::new(config);
    let (link, watch) = match hardware.seat().map(Seat::packet_len) {
        Some(buffer_len) => {
            peer.packet_len = peer.packet_len.min(buffer_len);
            (Link::pooled(peer.depth), Watch::Hub)
        }
        None => (Link::new(role, config.queue_depth, peer.depth), Watch::Itself),
    };
    let mut engine = Engine {
        poster: Poster::new(hardware.depths().messages, prober),
        hardware: Some(hardware),
        link,
        peer_packet_len: peer.packet_len,
        keepalive: Default::default(),

        slots,
        inbox: Inbox::new(config),
        outbox: outbox.clone(),
        attention: Arc::default(),
        fault: None,
        distrusted: false,
        completion_means_arrival,
        completions: [WorkCompletion::default(); POLL_LEN],
    };
    let first_context = wire::add_context(&mut engine, 0, first_context)?;
    engine.advance();
    let bell = engine.poster.bell.clone();
    let join_state = JoinState { membership: engine.inbox.membership.clone(), watch, ticket };
    let engine = SharedEngine::new(engine);

    let rx =
        RecvQueue::new(RdmaSource { engine: engine.clone(), depth: config.queue_depth }, config);
    let wire =
        Arc::new(RdmaWire { engine: engine.clone(), queue: rx.stream.watcher(), first_context });
    let tx = SendQueue::new(
        outbox,
        wire,
        bell,
        wire::geometry(config.max_message_size.min(peer.max_message_size), peer.packet_len),
    )?;
    let local_addr = events.cm.id.local_addr().map(rdma_addr);
    let peer_addr = events.cm.id.peer_addr().map(rdma_addr);
    driver::spawn(config.clone(), engine, rx.stream.watcher(), rx.stream.pump(), events);
    let peer = PeerInfo { transport: crate::Transport::Rdma, addr: peer_addr, cred: None };
    let device = Some(device.name().to_owned());
    Ok(Connection { device, local_addr, ..Connection::new(rx, tx, join_state, peer) })
}

pub(crate) fn rdma_addr(socket: SocketAddr) -> Addr {
    Addr(AddrKind::Rdma(HostPort::Ip(socket)))
}
