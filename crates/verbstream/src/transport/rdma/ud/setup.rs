//! The steps that binding and connecting share.

use std::net::SocketAddr;

use verbstream_verbs::CmId;

use crate::addr::{AddrKind, HostPort, first_success};
use crate::nic::Cm;
use crate::{Addr, Config, Error, ErrorKind, Result, blocking};

pub(super) fn ud_addr(socket: SocketAddr) -> Addr {
    Addr(AddrKind::RdmaUd(HostPort::Ip(socket)))
}

/// Tries each address of `endpoint` in turn, all within the handshake timeout, and gives the first
/// error if all fail.
pub(super) async fn open<T, F: Future<Output = Result<T>>>(
    config: &Config,
    endpoint: &HostPort,
    attempt: impl Fn(SocketAddr) -> F,
) -> Result<T> {
    let limit = config.handshake_timeout;
    let attempts = async {
        first_success(&endpoint.resolve(limit).await?, None, AddrKind::RdmaUd, attempt).await
    };
    tokio::time::timeout(limit, attempts).await.unwrap_or_else(|_| {
        let error = Error::timed_out("no answer came", limit, "handshake_timeout");
        Err(error.at(Addr(AddrKind::RdmaUd(endpoint.clone()))))
    })
}

/// An id bound to `address`. This blocks.
pub(super) fn bound(address: SocketAddr) -> Result<Cm> {
    let cm = Cm::with(CmId::for_datagrams)?;
    cm.id.bind(address).map_err(Error::verbs)?;
    Ok(cm)
}

/// An id on the device that reaches `peer`, which may be a group.
pub(super) async fn towards(config: &Config, peer: SocketAddr) -> Result<Cm> {
    let source = config.local_addr.map(|ip| SocketAddr::new(ip, 0));
    if source.is_some_and(|source| source.is_ipv4() != peer.is_ipv4()) {
        let text = "`Config::local_addr` is of the other IP version; change one of them";
        return Err(Error::new(ErrorKind::InvalidAddress, text));
    }
    let is_group = peer.ip().is_multicast();
    if let Some(source) = source.filter(|source| is_group && !source.ip().is_unspecified()) {
        return blocking(move || bound(source)).await;
    }
    let mut cm = blocking(|| Cm::with(CmId::for_datagrams)).await?;
    match cm.resolve_addr(source, peer).await {
        Ok(_) if is_group => Ok(cm),
        Ok(_) => cm.resolve_route(config).await.map(|_| cm),
        Err(error) if is_group => {
            let text = format!(
                "no route leads to the group through an RDMA device ({error}); name the device's \
                 address with `Config::local_addr`"
            );
            Err(Error::new(ErrorKind::NoDevice, text))
        }
        Err(error) => Err(error),
    }
}
