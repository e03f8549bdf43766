//! Listening at an `rdma://` address, and finding the route to one.

use std::net::SocketAddr;

use super::listening::Listening;
use super::{plain, rc};
use crate::addr::{AddrKind, HostPort, race};
use crate::listener::{BACKLOG, Bound};
use crate::nic::Cm;
use crate::{Config, Connection, Error, ErrorKind, Result, blocking};

pub(crate) async fn listen(config: &Config, address: SocketAddr) -> Result<Bound> {
    if is_loopback(address) {
        route(&Config::new(), address).await?;
    }
    let config = config.clone();
    blocking(move || {
        let cm = Cm::new()?;
        cm.set_traffic_class(&config)?;
        cm.id.bind(address).and_then(|()| cm.id.listen(BACKLOG as u32)).map_err(Error::verbs)?;
        let bound = cm.id.local_addr().unwrap_or(address);
        Ok((Box::new(Listening::new(cm, address)) as _, bound))
    })
    .await
}

/// `token` is empty unless the connection moves from TCP.
pub(crate) async fn connect(
    config: &Config,
    endpoint: &HostPort,
    token: &[u8],
) -> Result<Connection> {
    let addresses = endpoint.resolve(config.handshake_timeout).await?;
    race(
        &addresses,
        config.local_addr,
        AddrKind::Rdma,
        |peer| route(config, peer),
        |cm| connect_by(config, cm, token),
    )
    .await
}

/// rdma_cm binds to such an address as to a wildcard, whether or not a device serves it.
fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// A new id on the device that reaches `peer`.
async fn resolve(source: Option<SocketAddr>, peer: SocketAddr) -> Result<Cm> {
    let mut cm = blocking(Cm::new).await?;
    cm.resolve_addr(source, peer).await.map(|()| cm).map_err(|error| blame_loopback(error, peer))
}

fn blame_loopback(error: Error, peer: SocketAddr) -> Error {
    // The kernel gives the second where it has only iWARP devices.
    if !is_loopback(peer) || !matches!(error.kind(), ErrorKind::NoDevice | ErrorKind::InvalidInput)
    {
        return error;
    }
    let text = "no RDMA device serves the loopback interface, so nothing can connect there; \
                use the address of an interface that `rdma link` lists, or shm:// within one host";
    Error::new(ErrorKind::NoDevice, text)
}

/// A new id that has a route to `peer`.
async fn route(config: &Config, peer: SocketAddr) -> Result<Cm> {
    let source = config.local_addr.map(|ip| SocketAddr::new(ip, 0));
    let mut cm = resolve(source, peer).await?;
    cm.resolve_route(config).await.map_err(|error| blame_loopback(error, peer))?;
    // An id's path cannot change once it has one, so another service level takes a second id.
    if let Some((path, level)) = cm.id.path().zip(config.network.service_level) {
        cm = resolve(source, peer).await?;
        cm.set_path(&path.with_service_level(level)).await?;
    }
    Ok(cm)
}

async fn connect_by(config: &Config, cm: Cm, token: &[u8]) -> Result<Connection> {
    match config.plain.is_on {
        true => plain::connect(config, cm).await,
        false => rc::connect(config, cm, token).await,
    }
}
