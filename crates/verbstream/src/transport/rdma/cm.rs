//! What both kinds of connection need of rdma_cm.

use std::net::SocketAddr;

use verbstream_proto::{HandshakeError, Hello};
use verbstream_verbs::{CmId, ConnectParams};

use crate::PeerInfo;
use crate::addr::{Addr, AddrKind, HostPort};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};

/// The count of receiver-not-ready retries that means no limit.
pub(super) const RETRY_FOR_EVER: u8 = 7;
/// Reads in flight each way. Some cards draw them from one small pool, so no connection takes the
/// most. A guess: NVIDIA's cards allow no more.
pub(super) const READ_DEPTH: u8 = 16;

/// Readies `id` for its handshake, with reads and atomics up to `read_depth` deep.
pub(super) fn negotiate(
    id: &CmId,
    config: &Config,
    read_depth: u8,
) -> Result<ConnectParams<'static>> {
    match id.set_ack_timeout(config.device_ack_timeout()).map_err(Error::verbs) {
        // Before Linux 5.1 the path's own timeout must do.
        Err(error)
            if error.kind() == ErrorKind::Unsupported && config.network.ack_timeout.is_none() => {}
        outcome => outcome?,
    }
    let (initiator, responder) = id.max_read_depths().map_err(Error::verbs)?;
    Ok(ConnectParams::new()
        .initiator_depth(initiator.min(read_depth))
        .responder_resources(responder.min(read_depth)))
}

/// A listener must take the path that a request comes with. If that cannot work, rejects it with
/// `refusal`.
pub(super) fn check_path(id: &CmId, config: &Config, refusal: &[u8]) -> Result<()> {
    let (Some(path), Ok(port)) = (id.path(), id.port()) else { return Ok(()) };
    if path.mtu() > port.mtu {
        let text = format!(
            "the peer's RDMA MTU is {} and this port's is {}, so long messages would fail; give both \
             interfaces the same MTU, with `ip link set INTERFACE mtu BYTES`",
            path.mtu(),
            port.mtu
        );
        return Err(reject(id, refusal, Error::new(ErrorKind::Incompatible, text)));
    }
    let (wanted, class) = (config.network.traffic_class, path.traffic_class());
    // Only a port on Ethernet has no LID.
    if port.lid == 0 && wanted.is_some_and(|wanted| wanted != class) {
        tracing::warn!(
            wanted,
            class,
            "on RoCE the peer that connects sets the traffic class; set it there too"
        );
    }
    Ok(())
}

/// Rejects a request that failed with `error`, and gives the failure's true cause. Once its peer has
/// given up, a request takes no call, not even this one, and each says only that it is invalid.
pub(super) fn reject(id: &CmId, private_data: &[u8], error: Error) -> Error {
    match id.reject(private_data) {
        Err(_) if error.kind() == ErrorKind::InvalidInput => {
            Error::peer_lost("it hung up during the handshake")
        }
        // If it failed, dropping the id rejects the peer without a reason.
        _ => error,
    }
}

pub(super) fn rdma_addr(socket: SocketAddr) -> Addr {
    Addr(AddrKind::Rdma(HostPort::Ip(socket)))
}

pub(super) fn peer_info(id: &CmId) -> PeerInfo {
    PeerInfo::new(crate::Transport::Rdma, id.peer_addr().map(rdma_addr))
}

pub(super) fn explain_rejection(error: verbstream_verbs::Error, private_data: &[u8]) -> Error {
    match Hello::decode(private_data) {
        Ok(_) | Err(HandshakeError::OtherProtocol) => Error::verbs(error),
        Err(reason) => Error::handshake(reason),
    }
}
