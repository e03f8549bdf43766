//! Both directions to one peer.

use tracing::Instrument;

use crate::addr::Place;
use crate::fan_in::Fitting;
use crate::{Addr, ByteStream, Config, Error, RecvQueue, Result, SendQueue, ToAddr, rdma, shm};

/// A reliable connection: messages arrive once, whole and in order.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> verbstream::Result<()> {
/// let (near, far) = verbstream::Connection::pair()?;
/// let ((_, tx), (mut rx, _)) = (near.into_split(), far.into_split());
/// tx.send(b"hello").await?;
/// assert_eq!(rx.recv().await?.unwrap(), b"hello");
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Connection {
    pub(crate) rx: RecvQueue,
    pub(crate) tx: SendQueue,
    pub(crate) device: Option<String>,
    pub(crate) peer_addr: Option<Addr>,
    pub(crate) private_data: Vec<u8>,
    pub(crate) fitting: Fitting,
}

impl Connection {
    /// Connects to a [`Listener`](crate::Listener), with the default [`Config`]. It does not wait
    /// for the listener to call `accept`.
    ///
    /// # Cancel safety
    ///
    /// Cancelling it frees all that it took. The listener may see a connection that fails at once.
    ///
    /// # Errors
    ///
    /// A bad address, no listener, an incompatible peer, a timeout, or over `rdma://` a missing
    /// library or device, or too little locked memory.
    pub fn connect<A: ToAddr>(addr: A) -> impl Future<Output = Result<Self>> + Send + use<A> {
        Config::new().connect(addr)
    }

    /// Two ends joined by shared memory, with no name: for tests.
    ///
    /// # Errors
    ///
    /// Outside a Tokio runtime, or when descriptors or memory run out.
    pub fn pair() -> Result<(Self, Self)> {
        Config::new().pair()
    }

    /// The two directions. Each lives and ends by itself.
    pub fn into_split(self) -> (RecvQueue, SendQueue) {
        (self.rx, self.tx)
    }

    /// The connection as a stream of bytes.
    pub fn into_io(self) -> ByteStream {
        ByteStream::new(self.rx, self.tx)
    }

    /// The name of the local RDMA device, over `rdma://`.
    pub fn device(&self) -> Option<&str> {
        self.device.as_deref()
    }

    /// What a [plain](Config::plain) peer sent through rdma_cm while connecting. Devices pad it
    /// with zeros, so its length says nothing.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// The peer's address, over `rdma://`.
    pub fn peer_addr(&self) -> Option<&Addr> {
        self.peer_addr.as_ref()
    }
}

pub(crate) async fn connect(config: Config, addr: Addr) -> Result<Connection> {
    let attempt = async {
        match &addr.0 {
            Place::Shm(name) => {
                config.plain.refuse()?;
                shm::connect(&config, name).await
            }
            Place::Rdma(endpoint) => rdma::connect(&config, endpoint).await,
            Place::RdmaUd(_) | Place::Udp(_) | Place::Pcap(_) => {
                Err(addr.wrong_call("SendQueue::connect", "sender"))
            }
        }
    };
    let span = tracing::info_span!("connection", %addr, role = "connect");
    within_handshake_timeout(&config, attempt).instrument(span).await
}

pub(crate) async fn within_handshake_timeout(
    config: &Config,
    handshake: impl Future<Output = Result<Connection>>,
) -> Result<Connection> {
    let limit = config.handshake_timeout;
    let timed_out =
        |_| Err(Error::timed_out("the handshake did not finish", limit, "handshake_timeout"));
    let outcome = tokio::time::timeout(limit, handshake).await.unwrap_or_else(timed_out);
    match &outcome {
        Ok(connection) => tracing::debug!(device = connection.device(), "connected"),
        Err(error) => tracing::warn!(%error, "handshake failed"),
    }
    outcome
}
