//! Binding, and the choice of path.

use std::net::SocketAddr;

use super::binding::UdpBinding;
use super::destination::Destination;
use super::link_monitor::LinkMonitor;
use super::{kernel, verbs};
use crate::addr::{AddrKind, MAX_TARGETS, Target, Targets, first_success};
use crate::{Addr, Config, ErrorKind, RecvQueue, Result, UdpPath, blocking};

pub(crate) async fn bind(config: &Config, targets: &Targets) -> Result<RecvQueue> {
    let (mut destinations, mut further) = (Vec::new(), Vec::new());
    for &Target { ref endpoint, source } in &targets.0 {
        let bind = |address| {
            let config = config.clone();
            blocking(move || Destination::bind(&config, address, source))
        };
        let addresses = endpoint.resolve().await?;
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
fn open(config: &Config, local: Addr, mut destinations: Vec<Destination>) -> Result<RecvQueue> {
    let monitor = LinkMonitor::start(destinations.iter().map(|each| &each.socket));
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
                kernel::open(config, sockets, monitor).map_err(|error| error.at(&local))?;
            (queue, UdpPath::Kernel, reason, Some(granted))
        }
    };
    let binding = UdpBinding { path, reason, destinations: addresses, socket_buffer };
    tracing::debug!(%local, "receiving on {binding}");
    queue.local_addr = Some(local);
    queue.extension = Some(Box::new(binding));
    Ok(queue)
}
