//! Connecting and accepting. The hellos travel as rdma_cm's private data.

use std::sync::Arc;
use std::time::Duration;

use verbstream_proto::{Beacon, HELLO_LEN, HandshakeError, Hello, Link, Refusal, Role};
use verbstream_verbs::{CmId, ConnectParams, LockBudget, RemoteAddress};

use super::fabric::RcFabric;
use super::monitor::RcMonitor;
use super::remote;
use crate::connection::{PeerPermit, Watch};
use crate::link::{self, Setup};
use crate::listener::Admission;
use crate::nic::{Cm, Events, dial, if_spare};
use crate::transport::rdma::cm::{
    READ_DEPTH, RETRY_FOR_EVER, check_path, negotiate, rdma_addr, reject,
};
use crate::transport::rdma::requests::Depths;
use crate::transport::rdma::srq::SrqRegistry;
use crate::{Config, Connection, Error, ErrorKind, PeerInfo, Result, Transport, Wait, blocking};

/// A peer that overspends takes receives that it shares with others. They then repeat their sends
/// after this time, for as long as it takes.
const SHARED_RNR_TIMER: Duration = Duration::from_millis(1);

/// What a connection with the wide defaults locks, with a card's rings.
const WIDE_LEN: usize = 4608 << 10;

/// Where the token of `auto://` is in the private data.
const TOKEN_OFFSET: usize = HELLO_LEN + Beacon::LEN;

/// For a peer of a fan-in queue, the queue's shared receives and the peer's place.
type Sharing = Option<(Arc<SrqRegistry>, PeerPermit)>;

/// What one end says in the handshake.
#[derive(Clone, Copy)]
struct Greeting {
    hello: Hello,
    beacon: Beacon,
}

impl Greeting {
    fn decode(private_data: &[u8]) -> Result<Self> {
        let hello = Hello::decode(private_data).map_err(Error::handshake)?;
        let beacon = Beacon::after_hello(private_data);
        Ok(Self {
            hello,
            beacon: beacon.ok_or_else(|| Error::handshake(HandshakeError::OtherProtocol))?,
        })
    }
}

/// `hello`, and the beacon of `fabric`.
fn greeting(hello: Hello, fabric: &RcFabric) -> Vec<u8> {
    let address = fabric.queues.beacon().map(|beacon| beacon.remote_address());
    let beacon = address.map(|RemoteAddress { address, key }| Beacon { address, key });
    [&hello.encode()[..], &beacon.unwrap_or_default().encode()].concat()
}

/// `cm` has a route to the peer.
pub(crate) async fn connect(config: &Config, cm: Cm) -> Result<Connection> {
    let settings = config.clone();
    let prepared = blocking(move || {
        let (config, fabric, params) = prepare(&settings, &cm.id, None)?;
        Events::new(&fabric.qp.control, cm).map(|events| (config, fabric, events, params))
    });
    let (config, fabric, events, params) = prepared.await?;
    let hello = [&greeting(config.hello(), &fabric), config.token.given()].concat();
    let (fabric, mut events) = dial(fabric, events, hello, params).await?;
    let peer = Greeting::decode(&events.established(explain_rejection).await?)?;
    start(&config, fabric, events, Role::Active, peer, None)
}

pub(crate) async fn accept(
    config: Config,
    admission: &Admission,
    srqs: Arc<SrqRegistry>,
    cm: Cm,
    private_data: &[u8],
) -> Result<Connection> {
    let peer = Greeting::decode(private_data).map_err(|error| refuse(&cm.id, error))?;
    let ticket = admission.admit(&config).await.map_err(|error| refuse(&cm.id, error))?;
    // A queue spins as its user asked. A task for each peer must not.
    let config = if ticket.is_some() { config.wait(Wait::Sleep) } else { config };
    let sharing = ticket.clone().map(|ticket| (srqs, ticket));
    let (config, fabric, mut events) = blocking(move || answer(&config, cm, sharing)).await?;
    events.established(explain_rejection).await?;
    let token = private_data.iter().skip(TOKEN_OFFSET).take(config.token.expected_len());
    let connection = start(&config, fabric, events, Role::Passive, peer, ticket)?;
    Ok(Connection { private_data: token.copied().collect(), ..connection })
}

/// Accepts or refuses a request, and gives the settings that it offered. This blocks.
fn answer(config: &Config, cm: Cm, sharing: Sharing) -> Result<(Config, RcFabric, Events)> {
    check_path(&cm.id, config, &Refusal::Mtu.encode())?;
    let (config, fabric, params) =
        prepare(config, &cm.id, sharing).map_err(|error| refuse(&cm.id, error))?;
    let events = Events::new(&fabric.qp.control, cm)?;
    let (id, member) = (&events.cm.id, fabric.queues.member());
    let hello = member.map_or(config.hello(), |member| Hello {
        depth: Link::POOLED_DEPTH,
        packet_len: member.packet_len(),
        ..config.hello()
    });
    let hello = greeting(hello, &fabric);
    id.accept(&params.private_data(&hello)).map_err(|error| refuse(id, Error::verbs(error)))?;
    if member.is_some() {
        // iWARP has no such timer.
        let _ = fabric.qp.control.set_min_rnr_timer(SHARED_RNR_TIMER);
    }
    Ok((config, fabric, events))
}

pub(crate) fn refuse(id: &CmId, error: Error) -> Error {
    reject(id, &error.refusal().encode(), error)
}

/// Makes one end, with its receives posted, before the peer can send, and gives the settings that it
/// offers. This blocks.
fn prepare(
    config: &Config,
    id: &CmId,
    sharing: Sharing,
) -> Result<(Config, RcFabric, ConnectParams<'static>)> {
    let Some((srqs, ticket)) = sharing else {
        // Credits make receiver-not-ready retries needless, so none is allowed.
        let params = negotiate(id, config, READ_DEPTH)?.rnr_retry_count(0);
        let (config, mut fabric) = with_own_queues(config, id)?;
        let config = fabric.offer_loans(id, &config)?;
        tracing::debug!(
            locked_memory = %LockBudget::now(),
            queue_depth = config.queue_depth,
            send_window = config.network.context_len(0),
            loan_pool = config.pool_shared_with(&config.hello()),
            "sized the connection"
        );
        return Ok((config, fabric, params));
    };
    let params =
        negotiate(id, config, Depths::SHARED.remote as u8)?.rnr_retry_count(RETRY_FOR_EVER);
    let srq = srqs.on(&id.device().map_err(Error::verbs)?, config)?;
    let mut fabric = RcFabric::sharing(id, srq, ticket)?;
    Ok((fabric.offer_loans(id, config)?, fabric, params))
}

/// Takes the wide defaults if their memory can be spared, and really is granted.
fn with_own_queues(config: &Config, id: &CmId) -> Result<(Config, RcFabric)> {
    let wide = config.clone().widened();
    if wide.queue_depth != config.queue_depth {
        match if_spare(WIDE_LEN, || RcFabric::new(id, &wide)) {
            Err(error) if error.kind() == ErrorKind::LockedMemory => {
                tracing::info!(%error, "taking the small windows; raise `ulimit -l` for more speed");
            }
            made => return Ok((wide, made?)),
        }
    }
    Ok((config.clone(), RcFabric::new(id, config)?))
}

fn explain_rejection(error: verbstream_verbs::Error, private_data: &[u8]) -> Error {
    match Hello::decode(private_data) {
        Ok(_) | Err(HandshakeError::OtherProtocol) => Error::verbs(error),
        Err(reason) => Error::handshake(reason),
    }
}

fn start(
    config: &Config,
    mut fabric: RcFabric,
    events: Events,
    role: Role,
    Greeting { mut hello, beacon }: Greeting,
    ticket: Option<PeerPermit>,
) -> Result<Connection> {
    fabric.choose_proof(RemoteAddress { address: beacon.address, key: beacon.key })?;
    fabric.offers_fetch = config.fetches;
    fabric.fetches_loans = fabric.offers_fetch && hello.fetches;
    let (link, watch) = match fabric.queues.member() {
        Some(member) => {
            // Our packets leave from buffers of that length.
            hello.packet_len = hello.packet_len.min(member.packet_len());
            (Link::pooled(hello.depth), Watch::SharedQueue)
        }
        None => (Link::new(role, config.queue_depth, hello.depth), Watch::Itself),
    };
    let device = Some(fabric.domain.device().name().to_owned());
    let [local_addr, addr] =
        [events.cm.id.local_addr(), events.cm.id.peer_addr()].map(|addr| addr.map(rdma_addr));
    let peer = PeerInfo { transport: Transport::Rdma, addr, cred: None };
    let monitor = RcMonitor::new(events);
    let setup = Setup { fabric, link, hello, peer, watch, ticket, open_remote: Some(remote::open) };
    Ok(Connection { device, local_addr, ..link::start(config, setup, monitor)? })
}
