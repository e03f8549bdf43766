//! Binding, and the choice of path.

use std::net::{IpAddr, SocketAddr};

use verbstream_udp::socket::{Interface, RecvSocket};

use super::errors::socket_error;
use super::{Target, Targets, UdpBinding, UdpPath, kernel, settings, verbs};
use crate::addr::{Endpoint, Place};
use crate::{Addr, Config, RecvQueue, Result, blocking};

/// One address or group of a queue. Either path keeps its socket, which holds the port and the
/// membership.
pub(super) struct Destination {
    pub(super) socket: RecvSocket,
    /// The only sender that a group is joined for.
    pub(super) source: Option<IpAddr>,
    /// The one that the user chose, if any.
    pub(super) interface: Option<Interface>,
}

pub(crate) async fn bind(config: &Config, targets: &Targets) -> Result<RecvQueue> {
    let mut destinations = Vec::new();
    for &Target { ref endpoint, source } in &targets.0 {
        let bind = |address| {
            let config = config.clone();
            blocking(move || Destination::bind(&config, address, source))
        };
        destinations.push(endpoint.first_success(None, Place::udp, bind).await?);
    }
    let config = config.clone();
    blocking(move || open(&config, destinations)).await
}

/// Picks the path. This blocks.
fn open(config: &Config, mut destinations: Vec<Destination>) -> Result<RecvQueue> {
    let local = Addr(Place::Udp(Targets(destinations.iter().map(Destination::target).collect())));
    let addresses = destinations.iter().map(|each| each.socket.local_addr()).collect();
    let verbs = match config.udp.path {
        Some(UdpPath::Kernel) => Err("`Config::udp_path` asks for it".to_owned()),
        insisted => match verbs::open(config, &mut destinations) {
            Err(error) if insisted.is_some() => return Err(error.at(local)),
            tried => tried.map_err(|error| format!("the verbs path cannot be had: {error}")),
        },
    };
    let (mut queue, path, reason, socket_buffer) = match verbs {
        Ok((queue, reason)) => (queue, UdpPath::Verbs, reason, None),
        Err(reason) => {
            let sockets = destinations.into_iter().map(|each| each.socket).collect();
            let (queue, granted) =
                kernel::open(config, sockets).map_err(|error| error.at(&local))?;
            (queue, UdpPath::Kernel, reason, Some(granted))
        }
    };
    let binding = UdpBinding { path, reason, destinations: addresses, socket_buffer };
    tracing::debug!(%local, "receiving on {binding}");
    queue.1.local_addr = Some(local);
    queue.1.udp = Some(binding);
    Ok(queue)
}

impl Destination {
    /// This blocks.
    fn bind(config: &Config, address: SocketAddr, source: Option<IpAddr>) -> Result<Self> {
        let interface = settings::interface(config, address)?;
        let doing = if address.ip().is_multicast() { "cannot join" } else { "cannot bind" };
        let socket = RecvSocket::bind(address, source, interface.as_ref(), config.udp.buffer())
            .map_err(|error| socket_error(doing, error))?;
        Ok(Self { socket, source, interface })
    }

    fn target(&self) -> Target {
        Target { endpoint: Endpoint::Ip(self.socket.local_addr()), source: self.source }
    }
}
