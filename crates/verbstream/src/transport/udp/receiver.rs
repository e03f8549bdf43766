//! Binding, and the choice of path.

use super::binding::UdpBinding;
use super::destination::Destination;
use super::{kernel, verbs};
use crate::addr::{AddrKind, Target, Targets};
use crate::{Addr, Config, RecvQueue, Result, UdpPath, blocking};

pub(crate) async fn bind(config: &Config, targets: &Targets) -> Result<RecvQueue> {
    let mut destinations = Vec::new();
    for &Target { ref endpoint, source } in &targets.0 {
        let bind = |address| {
            let config = config.clone();
            blocking(move || Destination::bind(&config, address, source))
        };
        destinations.push(endpoint.first_success(None, AddrKind::udp, bind).await?);
    }
    let config = config.clone();
    blocking(move || open(&config, destinations)).await
}

/// Picks the path. This blocks.
fn open(config: &Config, mut destinations: Vec<Destination>) -> Result<RecvQueue> {
    let local =
        Addr(AddrKind::Udp(Targets(destinations.iter().map(Destination::target).collect())));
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
    queue.local_addr = Some(local);
    queue.extension = Some(Box::new(binding));
    Ok(queue)
}
