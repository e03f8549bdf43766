//! Plain connections whose details the user exchanges.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use tracing::Instrument;
use verbstream_verbs::{Device, Gid, GidKind, Port, Route, raw};

use super::RNR_TIMER;
use super::driver::Prepared;
use crate::nic::{Cm, Events};
use crate::{Config, Connection, Error, ErrorKind, Result, blocking};

/// What one queue pair must know of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Details {
    /// The queue pair's number, of 24 bits.
    pub qp_num: u32,
    /// The port's local identifier on InfiniBand; 0 on RoCE.
    pub lid: u16,
    /// The port's global identifier. A peer on InfiniBand may leave it all zeros.
    pub gid: [u8; 16],
    /// The sequence number of its first packet, of 24 bits. Ours is 0.
    pub psn: u32,
    /// The largest path MTU that it can use, in bytes. The smaller of the two is used, and both
    /// ends must use the same, so set this for a peer that has a fixed one.
    pub mtu: Option<u32>,
}

impl Details {
    /// A peer whose sequence numbers start at 0, and whose MTU is ours.
    pub fn new(qp_num: u32, lid: u16, gid: [u8; 16]) -> Self {
        Self { qp_num, lid, gid, psn: 0, mtu: None }
    }
}

/// A queue pair with its receives posted, which waits to be told its peer. It comes from
/// [`Config::endpoint`].
///
/// ```no_run
/// use verbstream::Config;
/// use verbstream::plain::Details;
///
/// # async fn exchange(ours: Details) -> Details { ours }
/// # async fn run() -> verbstream::Result<()> {
/// let endpoint = Config::new().max_message_size(4096).endpoint().await?;
/// let theirs = exchange(endpoint.details()).await; // over TCP, say
/// let (rx, tx) = endpoint.connect(theirs).await?.into_split();
/// # Ok(()) }
/// ```
pub struct Endpoint {
    config: Config,
    end: Prepared,
    events: Events,
    local: Local,
}

struct Local {
    device: Device,
    port: Port,
    gid: Gid,
}

impl Endpoint {
    /// What the peer needs.
    pub fn details(&self) -> Details {
        let Local { port, gid, .. } = &self.local;
        Details {
            mtu: Some(port.mtu),
            ..Details::new(self.end.control.number(), port.lid, gid.address.octets())
        }
    }

    /// Connects this end. Nothing is sent, so it does not show whether the peer is there; a peer
    /// that is not connected within about a third of [`Config::link_timeout`] fails the first send.
    ///
    /// # Cancel safety
    ///
    /// Cancelling it destroys the queue pair.
    ///
    /// # Errors
    ///
    /// Details that are out of range, or a GID that cannot be reached from ours.
    pub async fn connect(self, peer: Details) -> Result<Connection> {
        let Self { config, end, events, local } = self;
        let route = Route::new(&local.port, &local.gid, peer.qp_num, peer.lid, peer.gid.into())
            .peer_psn(peer.psn)
            .mtu(peer.mtu.unwrap_or(u32::MAX).min(local.port.mtu))
            .traffic_class(config.network.traffic_class.unwrap_or(0))
            .service_level(config.network.service_level.unwrap_or(0))
            .timeouts(config.device_ack_timeout(), RNR_TIMER);
        // The kernel looks the neighbour up meanwhile.
        let connected =
            blocking(move || end.control.connect(&route).map(|()| end).map_err(Error::verbs));
        let span = tracing::info_span!("connection", peer.qp_num, role = "plain");
        async { connected.await?.start(&config, events, Default::default()) }.instrument(span).await
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.local.device.name();
        f.debug_struct("Endpoint")
            .field("device", &device)
            .field("details", &self.details())
            .finish()
    }
}

impl Config {
    /// A [plain](Self::plain) queue pair, for a peer that does not use rdma_cm.
    ///
    /// It takes the best GID of an active port that [`device`](Self::device),
    /// [`gid_index`](Self::gid_index) and [`local_addr`](Self::local_addr) allow: one that is not
    /// link-local, then RoCE v2 before v1, then IPv4 before IPv6, then the first.
    ///
    /// # Errors
    ///
    /// A missing library, no such GID, or too little locked memory.
    pub fn endpoint(&self) -> impl Future<Output = Result<Endpoint>> + Send + use<> {
        let config = self.clone().plain();
        async move {
            config.refuse_tls("a plain endpoint")?;
            open(config.checked()?).await
        }
    }
}

async fn open(config: Config) -> Result<Endpoint> {
    blocking(move || {
        let local = choose(&config)?;
        let end = Prepared::new(&config, &local.device, |domain, [sent, received], capacity| {
            raw::QueuePair::unconnected(domain, &local.port, sent, received, capacity)
        })?;
        // Only an id that is bound to the device hears of its removal. That needs an IP address.
        let cm = Cm::new()?;
        if local.gid.kind != GidKind::InfiniBand {
            let ip = IpAddr::from(local.gid.address).to_canonical();
            let _ = cm.id.bind(SocketAddr::new(ip, 0));
        }
        let events = Events::new(&end.control, cm)?;
        Ok(Endpoint { config, end, events, local })
    })
    .await
}

/// Lower is better: what crosses routers, and then what a peer is most likely to have picked.
fn rank(gid: &Gid) -> impl Ord + use<> {
    let address = gid.address;
    let is_local = gid.kind != GidKind::InfiniBand && address.is_unicast_link_local();
    (is_local, gid.kind == GidKind::RoceV1, address.to_ipv4_mapped().is_none())
}

/// The best GID of an active port that the settings allow; among equals, the first.
fn choose(config: &Config) -> Result<Local> {
    let names = match &config.plain.device {
        Some(name) => vec![name.clone()],
        None => Device::names().map_err(Error::verbs)?,
    };
    let allows = |gid: &Gid| {
        config.plain.gid_index.is_none_or(|index| index == gid.index)
            && config
                .local_addr
                .is_none_or(|ip| ip.to_canonical() == IpAddr::from(gid.address).to_canonical())
    };
    let mut found = Vec::new();
    for name in names {
        let device = Device::open(&name).map_err(Error::verbs)?;
        for number in 1..=device.limits().map_err(Error::verbs)?.ports {
            let port = device.port(number).map_err(Error::verbs)?;
            let gids =
                device.gid_table(number).into_iter().filter(|gid| port.is_active && allows(gid));
            found.extend(gids.map(|gid| Local { device: device.clone(), port, gid }));
        }
    }
    found.into_iter().min_by_key(|local| rank(&local.gid)).ok_or_else(|| {
        let text = "no active RDMA port has a GID that fits; check `rdma link`, and any `Config::device`, \
                    `gid_index` or `local_addr`";
        Error::new(ErrorKind::NoDevice, text)
    })
}
