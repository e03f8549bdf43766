//! The steps that binding and connecting share.

use std::net::SocketAddr;
use std::time::Duration;

use verbstream_verbs::{CmEvent, CmId};

use crate::addr::{Endpoint, Place};
use crate::rdma::{Cm, device_removed, verbs_error};
use crate::{Addr, Config, Error, ErrorKind, Result};

/// For a new neighbour, the kernel may report success only as this ends. A timeout is retried.
const RESOLVE_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) fn ud_addr(socket: SocketAddr) -> Addr {
    Addr(Place::RdmaUd(Endpoint::Ip(socket)))
}

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(Error::runtime_gone()))
}

/// Tries each address of `endpoint` in turn, all within the handshake timeout, and gives the first
/// error if all fail.
pub(super) async fn open<T, F: Future<Output = Result<T>>>(
    config: &Config,
    endpoint: &Endpoint,
    attempt: impl Fn(SocketAddr) -> F,
) -> Result<T> {
    let attempts = async {
        let mut first_error = None;
        for address in endpoint.resolve().await? {
            match attempt(address).await {
                Ok(opened) => return Ok(opened),
                Err(error) => first_error.get_or_insert_with(|| error.at(ud_addr(address))),
            };
        }
        Err(first_error.expect("a host has at least one address"))
    };
    let limit = config.handshake_timeout;
    tokio::time::timeout(limit, attempts).await.unwrap_or_else(|_| {
        let error = Error::timed_out("no answer came", limit, "handshake_timeout");
        Err(error.at(Addr(Place::RdmaUd(endpoint.clone()))))
    })
}

/// An id bound to `address`. This blocks.
pub(super) fn bound(address: SocketAddr) -> Result<Cm> {
    let cm = Cm::with(CmId::for_datagrams)?;
    cm.id.bind(address).map_err(verbs_error)?;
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
    match step(&mut cm, |id| id.resolve_addr(source, peer, RESOLVE_TIMEOUT)).await {
        Ok(_) if is_group => Ok(cm),
        Ok(_) => step(&mut cm, |id| id.resolve_route(RESOLVE_TIMEOUT)).await.map(|_| cm),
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

/// Starts a step of resolving, again each time that it times out.
async fn step(cm: &mut Cm, start: impl Fn(&CmId) -> verbstream_verbs::Result<()>) -> Result<()> {
    let timed_out = Some(rustix::io::Errno::TIMEDOUT.raw_os_error());
    loop {
        start(&cm.id).map_err(verbs_error)?;
        match outcome(cm).await? {
            Err(error) if error.raw_os_error() == timed_out => {}
            outcome => return outcome.map(drop).map_err(verbs_error),
        }
    }
}

/// The event that ends the step under way, or that step's failure.
pub(super) async fn outcome(cm: &mut Cm) -> Result<verbstream_verbs::Result<CmEvent>> {
    loop {
        return match cm.event().await? {
            CmEvent::Other(_) => continue,
            CmEvent::DeviceRemoved => Err(device_removed()),
            CmEvent::Failed(error) | CmEvent::Rejected { error, .. } => Ok(Err(error)),
            event => Ok(Ok(event)),
        };
    }
}
