//! Picks the transport for an address.

use tracing::Instrument;

use crate::addr::Place;
use crate::{Addr, Config, RecvQueue, Result, SendQueue, ud};

pub(crate) async fn bind(config: Config, addr: Addr) -> Result<RecvQueue> {
    let span = tracing::info_span!("datagrams", %addr, role = "receive");
    match &addr.0 {
        Place::RdmaUd(endpoint) => ud::bind(&config, endpoint).instrument(span).await,
        Place::Shm(_) | Place::Rdma(_) => Err(addr.wrong_call("Listener::bind", "listen")),
    }
}

pub(crate) async fn connect(config: Config, addr: Addr) -> Result<SendQueue> {
    let span = tracing::info_span!("datagrams", %addr, role = "send");
    match &addr.0 {
        Place::RdmaUd(endpoint) => ud::connect(&config, endpoint).instrument(span).await,
        Place::Shm(_) | Place::Rdma(_) => Err(addr.wrong_call("Connection::connect", "connect")),
    }
}
