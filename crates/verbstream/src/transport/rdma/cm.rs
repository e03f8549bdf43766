//! What both kinds of connection need of rdma_cm.

use std::net::SocketAddr;
use std::time::Duration;

use verbstream_verbs::CmId;

use crate::addr::{Addr, AddrKind, HostPort};
use crate::config::Config;
use crate::error::{Error, ErrorKind};

/// The count of receiver-not-ready retries that means no limit.
pub(super) const RETRY_FOR_EVER: u8 = 7;
/// Seven tries, each rounded up to a power of two, must fit the link timeout with a probe's delay.
const ACK_TIMEOUTS_PER_LINK_TIMEOUT: u32 = 24;

pub(super) fn ack_timeout(config: &Config) -> Duration {
    config.link_timeout / ACK_TIMEOUTS_PER_LINK_TIMEOUT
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
