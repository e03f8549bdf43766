//! Binding, and the choice of path.

use std::net::SocketAddr;

use super::binding::UdpBinding;
use super::destination::Destination;
use super::kernel::SocketDevice;
use super::link_monitor::LinkMonitor;
use super::{driver, verbs};
use crate::addr::{AddrKind, MAX_TARGETS, Target, Targets, first_success};
use crate::{Addr, Config, Error, ErrorKind, RecvQueue, Result, UdpPath, blocking};

pub(crate) async fn bind(config: &Config, targets: &Targets) -> Result<RecvQueue> {
    let (mut destinations, mut further) = (Vec::new(), Vec::new());
    for &Target { ref endpoint, source } in &targets.0 {
        let bind = |address| {
            let config = config.clone();
            blocking(move || Destination::bind(&config, address, source))
        };
        let addresses = endpoint.resolve(config.handshake_timeout).await?;
        let first = first_success(&addresses, None, AddrKind::udp, bind).await?;
        let port = first.socket.local_addr().port();
        further.extend(
            addresses
                .into_iter()
                .map(|mut address| {
                    address.set_port(port);
                    address
                })
                .filter(|_| endpoint.ip().is_none()),
        );
        destinations.push(first);
    }
    let config = config.clone();
    blocking(move || {
        let local =
            Addr(AddrKind::Udp(Targets(destinations.iter().map(Destination::target).collect())));
        bind_further(&config, further, &mut destinations);
        open(&config, local, destinations)
    })
    .await
}

/// Binds the other `addresses` of host names, since a sender may pick any. Those that this machine
/// lacks are left out. This blocks.
fn bind_further(config: &Config, addresses: Vec<SocketAddr>, destinations: &mut Vec<Destination>) {
    for address in addresses {
        let is_bound = destinations.iter().any(|each| each.socket.local_addr() == address);
        if is_bound || destinations.len() == MAX_TARGETS {
            continue;
        }
        match Destination::bind(config, address, None) {
            Ok(destination) => destinations.push(destination),
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                tracing::warn!(target: "verbstream::udp", "not receiving on {address}: {error}");
            }
            Err(error) => tracing::debug!(%address, %error, "left out"),
        }
    }
}

/// Picks the path. This blocks.
fn open(config: &Config, local: Addr, destinations: Vec<Destination>) -> Result<RecvQueue> {
    let monitor = LinkMonitor::start(destinations.iter().map(|each| &each.socket));
    let addresses = Vec::from_iter(destinations.iter().map(|each| each.socket.local_addr()));
    let card = match config.udp.path {
        Some(UdpPath::Kernel) => Err("`Config::udp_path` asks for it".to_owned()),
        Some(UdpPath::Verbs) => {
            Ok(verbs::open(config, &destinations).map_err(|error| error.at(&local))?)
        }
        // The kernel never sees what a flow rule matches.
        None if addresses.iter().any(|address| address.ip().is_multicast()) => Err(
            "the verbs path would take a group from other programs; `Config::udp_path` allows that"
                .to_owned(),
        ),
        None => verbs::open(config, &destinations)
            .map_err(|error| format!("the verbs path cannot be had: {error}")),
    };
    let granted = destinations[0]
        .socket
        .buffer()
        .map_err(|error| Error::io("cannot query a UDP socket", error))?;
    if let Some(asked) = config.udp.socket_buffer.filter(|&asked| granted < asked) {
        tracing::warn!(asked, granted, "the socket buffer was cut; raise net.core.rmem_max");
    }
    let sockets = destinations.into_iter().map(|each| each.socket).collect();
    let sockets = SocketDevice::new(config, sockets, monitor).map_err(|error| error.at(&local))?;
    let (mut queue, path, reason, socket_buffer) = match card {
        Ok((card, reason)) => {
            let slots = card.slots.pool.slots();
            let device = verbs::PacketDevice::new(card, sockets);
            (driver::start(config, device, slots), UdpPath::Verbs, reason, None)
        }
        Err(reason) => {
            sockets.populate();
            let queue = driver::start(config, sockets, config.udp.slot_count());
            (queue, UdpPath::Kernel, reason, Some(granted))
        }
    };
    let binding = UdpBinding { path, reason, destinations: addresses, socket_buffer };
    tracing::debug!(%local, "receiving on {binding}");
    queue.local_addr = Some(local);
    queue.extension = Some(Box::new(binding));
    Ok(queue)
}
