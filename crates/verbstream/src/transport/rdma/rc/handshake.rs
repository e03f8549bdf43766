//! Connecting and accepting. The hellos travel as rdma_cm's private data.

use std::sync::Arc;
use std::time::Duration;

use verbstream_proto::{Beacon, HELLO_LEN, HandshakeError, Hello, Link, Role};
use verbstream_verbs::{CmId, ConnectParams, RemoteAddress};

use super::fabric::RcFabric;
use super::monitor::RcMonitor;
use super::remote;
use crate::connection::{PeerPermit, Watch};
use crate::link::{self, Setup};
use crate::listener::Admission;
use crate::nic::{Cm, Events, dial};
use crate::transport::rdma::cm::{RETRY_FOR_EVER, ack_timeout, rdma_addr, reject};
use crate::transport::rdma::srq::SrqRegistry;
use crate::{Config, Connection, Error, PeerInfo, Result, Transport, Wait, blocking};

/// A peer that overspends takes receives that it shares with others. They then repeat their sends
/// after this time, for as long as it takes.
const SHARED_RNR_TIMER: Duration = Duration::from_millis(1);

/// Where the token of `auto://` is in the private data, with or without a beacon.
const TOKEN_OFFSET: usize = HELLO_LEN + Beacon::LEN;

/// What one end says in the handshake.
#[derive(Clone, Copy)]
struct Greeting {
    hello: Hello,
    beacon: Option<Beacon>,
}

impl Greeting {
    fn decode(private_data: &[u8]) -> Result<Self> {
        let hello = Hello::decode(private_data).map_err(Error::handshake)?;
        Ok(Self { hello, beacon: Beacon::offered(&hello, private_data) })
    }
}

fn beacon_of(fabric: &RcFabric) -> Option<Beacon> {
    let RemoteAddress { address, key } = fabric.queues.beacon()?.remote_address();
    Some(Beacon { address, key })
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

/// `cm` has a route to the peer.
pub(crate) async fn connect(config: &Config, cm: Cm) -> Result<Connection> {
    let (fabric, events) = prepare(config, cm, Role::Active, None).await?;
    let mut hello = Beacon::offer(beacon_of(&fabric), config.hello());
    if let token @ [_, ..] = config.token.given() {
        hello.resize(TOKEN_OFFSET, 0);
        hello.extend(token);
    }
    let (fabric, mut events) = dial(fabric, events, hello, params).await?;
    let peer = Greeting::decode(&events.established(explain_rejection).await?)?;
    start(config, fabric, events, Role::Active, peer, None)
}

pub(crate) async fn accept(
    mut config: Config,
    admission: &Admission,
    srqs: Arc<SrqRegistry>,
    cm: Cm,
    private_data: &[u8],
) -> Result<Connection> {
    let peer = Greeting::decode(private_data).map_err(|error| refuse(&cm.id, error))?;
    let ticket = admission.admit(&config).await.map_err(|error| refuse(&cm.id, error))?;
    let sharing = ticket.clone().map(|ticket| (srqs, ticket));
    let (fabric, mut events) = prepare(&config, cm, Role::Passive, sharing).await?;
    let id = &events.cm.id;
    let offer = |hello| Beacon::offer(peer.beacon.and(beacon_of(&fabric)), hello);
    let failed = |error| refuse(id, Error::verbs(error));
    if let Some(member) = fabric.queues.member() {
        let ours =
            Hello { depth: Link::POOLED_DEPTH, packet_len: member.packet_len(), ..config.hello() };
        id.accept(&params(&offer(ours)).rnr_retry_count(RETRY_FOR_EVER)).map_err(failed)?;
        // iWARP has no such timer.
        let _ = fabric.qp.control.set_min_rnr_timer(SHARED_RNR_TIMER);
        // The queue spins as its user asked. A task for each peer must not.
        config.wait = Wait::Sleep;
    } else {
        id.accept(&params(&offer(config.hello()))).map_err(failed)?;
    }
    events.established(explain_rejection).await?;
    let token = private_data.iter().skip(TOKEN_OFFSET).take(config.token.expected_len());
    let connection = start(&config, fabric, events, Role::Passive, peer, ticket)?;
    Ok(Connection { private_data: token.copied().collect(), ..connection })
}

pub(crate) fn refuse(id: &CmId, error: Error) -> Error {
    reject(id, &error.refusal().encode(), error)
}

/// Makes one end, with its receives posted, before the peer can send.
async fn prepare(
    config: &Config,
    cm: Cm,
    role: Role,
    sharing: Option<(Arc<SrqRegistry>, PeerPermit)>,
) -> Result<(RcFabric, Events)> {
    let config = config.clone();
    blocking(move || {
        let build = || {
            cm.id.set_ack_timeout(ack_timeout(&config)).map_err(Error::verbs)?;
            let Some((srqs, ticket)) = sharing else {
                return RcFabric::new(&cm.id, config.queue_depth);
            };
            let srq = srqs.on(&cm.id.device().map_err(Error::verbs)?, &config)?;
            RcFabric::sharing(&cm.id, srq, ticket)
        };
        let fabric = build().map_err(|error| match role {
            Role::Passive => refuse(&cm.id, error),
            Role::Active => error,
        })?;
        Events::new(&fabric.qp.control, cm).map(|events| (fabric, events))
    })
    .await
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
    fabric.choose_proof(beacon.map(|Beacon { address, key }| RemoteAddress { address, key }))?;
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
    let monitor = RcMonitor::new(&fabric, events);
    let setup = Setup { fabric, link, hello, peer, watch, ticket, open_remote: Some(remote::open) };
    Ok(Connection { device, local_addr, ..link::start(config, setup, monitor)? })
}
