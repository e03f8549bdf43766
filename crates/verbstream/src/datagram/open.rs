//! Picks the transport for an address.

use tracing::Instrument;

use crate::addr::Place;
use crate::{Addr, Config, Error, ErrorKind, RecvQueue, Result, SendQueue, ud, udp};

pub(crate) async fn bind(config: Config, addr: Addr) -> Result<RecvQueue> {
    let span = tracing::info_span!("datagrams", %addr, role = "receive");
    match &addr.0 {
        Place::RdmaUd(endpoint) => ud::bind(&config, endpoint).instrument(span).await,
        Place::Udp(targets) => udp::bind(&config, targets).instrument(span).await,
        #[cfg(feature = "pcap")]
        Place::Pcap(path) => crate::pcap::bind(&config, path).instrument(span).await,
        #[cfg(not(feature = "pcap"))]
        Place::Pcap(_) => {
            let text =
                "this program was built without capture files; turn on verbstream's `pcap` feature";
            Err(Error::new(ErrorKind::Unsupported, text).at(&addr))
        }
        Place::Shm(_) | Place::Rdma(_) => Err(addr.wrong_call("Listener::bind", "listen")),
    }
}

pub(crate) async fn connect(config: Config, addr: Addr) -> Result<SendQueue> {
    let span = tracing::info_span!("datagrams", %addr, role = "send");
    match &addr.0 {
        Place::RdmaUd(endpoint) => ud::connect(&config, endpoint).instrument(span).await,
        Place::Udp(targets) => udp::connect(&config, targets).instrument(span).await,
        Place::Shm(_) | Place::Rdma(_) | Place::Pcap(_) => {
            Err(addr.wrong_call("Connection::connect", "connect"))
        }
    }
}

pub(crate) fn wildcard_peer() -> Error {
    let text = "a wildcard address or port 0 cannot be sent to; give one of the receiver's \
                addresses, and the port of its `local_addr()`";
    Error::new(ErrorKind::InvalidAddress, text)
}
