//! Connecting and accepting. The hellos travel as rdma_cm's private data.

use std::sync::Arc;
use std::time::Duration;

use verbstream_proto::{Beacon, HELLO_LEN, HandshakeError, Hello, Link, Refusal, Role, TOKEN_LEN};
use verbstream_verbs::{CmId, ConnectParams, LockBudget, RemoteAddress};

use super::carrier;
use super::fabric::RcFabric;
use super::loans::{Loans, MAX_UNFETCHED};
use super::monitor::RcMonitor;
use super::remote;
use crate::bulk::{Paging, Terms};
use crate::connection::{PeerPermit, Place, Watch};
use crate::driver::Lifecycle;
use crate::link::{self, PeerLoans, Setup};
use crate::listener::Admission;
use crate::nic::{Cm, Events, dial, if_spare};
use crate::transport::rdma::cm::{
    READ_DEPTH, RETRY_FOR_EVER, check_path, explain_rejection, negotiate, peer_info, rdma_addr,
    reject,
};
use crate::transport::rdma::requests::Depths;
use crate::transport::rdma::srq::SrqRegistry;
use crate::{Config, Connection, Error, ErrorKind, Result, Wait, blocking};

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

/// One end, with its receives posted, before the peer can send.
struct Prepared {
    fabric: RcFabric,
    /// The settings that it has taken.
    config: Config,
    hello: Hello,
}

/// `hello`, and the beacon of `fabric`.
fn greeting(hello: Hello, fabric: &RcFabric) -> Vec<u8> {
    let address = fabric.queues.beacon().map(|beacon| beacon.remote_address());
    let beacon = address.map(|RemoteAddress { address, key }| Beacon { address, key });
    [&hello.encode()[..], &beacon.unwrap_or_default().encode()].concat()
}

/// `cm` has a route to the peer.
pub(crate) async fn connect(config: &Config, cm: Cm, token: &[u8]) -> Result<Connection> {
    let settings = config.clone();
    let prepared = blocking(move || {
        let (end, params) = prepare(&settings, &cm.id, None)?;
        Events::new(&end.fabric.qp.control, cm).map(|events| (end, events, params))
    });
    let (end, events, params) = prepared.await?;
    let hello = [&greeting(end.hello, &end.fabric), token].concat();
    let (end, mut events) = dial(end, events, hello, params).await?;
    let peer = Greeting::decode(&events.established(explain_rejection).await?)?;
    start(end, events, Role::Active, peer, Place::default())
}

pub(crate) async fn accept(
    config: Config,
    admission: &Admission,
    srqs: Arc<SrqRegistry>,
    cm: Cm,
    private_data: &[u8],
) -> Result<Connection> {
    let peer = Greeting::decode(private_data).map_err(|error| refuse(&cm.id, error))?;
    let place = admission
        .admit(&config, &peer_info(&cm.id))
        .await
        .map_err(|error| refuse(&cm.id, error))?;
    // A queue spins as its user asked. A task for each peer must not.
    let mut config = if place.ticket.is_some() { config.wait(Wait::Sleep) } else { config };
    config.publishes = place.publishes;
    let sharing = place.ticket.clone().map(|ticket| (srqs, ticket));
    let (end, mut events) = blocking(move || answer(&config, cm, sharing)).await?;
    events.established(explain_rejection).await?;
    let token =
        private_data.get(TOKEN_OFFSET..).and_then(<[u8]>::first_chunk::<TOKEN_LEN>).copied();
    Ok(Connection { token, ..start(end, events, Role::Passive, peer, place)? })
}

/// Accepts or refuses a request. This blocks.
fn answer(config: &Config, cm: Cm, sharing: Sharing) -> Result<(Prepared, Events)> {
    check_path(&cm.id, config, &Refusal::Mtu.encode())?;
    let (end, params) = prepare(config, &cm.id, sharing).map_err(|error| refuse(&cm.id, error))?;
    let events = Events::new(&end.fabric.qp.control, cm)?;
    let (id, hello) = (&events.cm.id, greeting(end.hello, &end.fabric));
    id.accept(&params.private_data(&hello)).map_err(|error| refuse(id, Error::verbs(error)))?;
    if end.fabric.queues.member().is_some() {
        // iWARP has no such timer.
        let _ = end.fabric.qp.control.set_min_rnr_timer(SHARED_RNR_TIMER);
    }
    Ok((end, events))
}

pub(crate) fn refuse(id: &CmId, error: Error) -> Error {
    reject(id, &error.refusal().encode(), error)
}

/// This blocks.
fn prepare(
    config: &Config,
    id: &CmId,
    sharing: Sharing,
) -> Result<(Prepared, ConnectParams<'static>)> {
    let (params, (config, mut fabric)) = match sharing {
        // Credits make receiver-not-ready retries needless, so none is allowed.
        None => {
            (negotiate(id, config, READ_DEPTH)?.rnr_retry_count(0), with_own_queues(config, id)?)
        }
        Some((srqs, ticket)) => {
            let params = negotiate(id, config, Depths::SHARED.remote as u8)?;
            let srq = srqs.on(&id.device().map_err(Error::verbs)?, config)?;
            (
                params.rnr_retry_count(RETRY_FOR_EVER),
                (config.clone(), RcFabric::sharing(id, srq, ticket)?),
            )
        }
    };
    let mut hello = Hello { pool_len: fabric.offer_pool(id, &config)?, ..config.hello() };
    match fabric.queues.member() {
        Some(member) => (hello.depth, hello.packet_len) = (Link::POOLED_DEPTH, member.packet_len()),
        None => tracing::debug!(
            locked_memory = %LockBudget::now(),
            queue_depth = config.queue_depth,
            send_window = config.network.context_len(0),
            loan_pool = hello.pool_len,
            "sized the connection"
        ),
    }
    Ok((Prepared { fabric, config, hello }, params))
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

fn start(
    Prepared { mut fabric, config, hello: ours }: Prepared,
    events: Events,
    role: Role,
    Greeting { mut hello, beacon }: Greeting,
    place: Place,
) -> Result<Connection> {
    fabric.choose_proof(RemoteAddress { address: beacon.address, key: beacon.key })?;
    let (account, pool_len) = (place.account(Lifecycle::new()), ours.pool_shared_with(&hello));
    let terms = Terms {
        pool_len,
        paging: Paging::Locked,
        most_unfetched: Some(MAX_UNFETCHED),
        ..Terms::default()
    };
    let incoming = PeerLoans::new(pool_len, terms.paging, &account);
    fabric.loans = incoming.clone().map(Loans::new);
    let (link, watch) = match fabric.queues.member() {
        Some(member) => {
            // Our packets leave from buffers of that length.
            hello.packet_len = hello.packet_len.min(member.packet_len());
            (Link::pooled(hello.depth), Watch::SharedQueue)
        }
        None => (Link::new(role, config.queue_depth, hello.depth), Watch::Itself),
    };
    let device = Some(fabric.domain.device().name().to_owned());
    let (local_addr, peer) = (events.cm.id.local_addr().map(rdma_addr), peer_info(&events.cm.id));
    let monitor = RcMonitor::new(events, incoming.as_ref().map(|it| it.pool.clone()));
    let loans = incoming.map(|incoming| link::Loans { incoming, terms, carrier: carrier::new });
    let setup = Setup {
        fabric,
        link,
        hello,
        peer,
        watch,
        place,
        account,
        loans,
        open_remote: remote::open,
    };
    Ok(Connection { device, local_addr, ..link::start(&config, setup, monitor)? })
}
