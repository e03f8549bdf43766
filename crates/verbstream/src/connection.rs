//! Both directions to one peer.

use std::any::Any;
use std::fmt::Debug;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};

use tokio::sync::OwnedSemaphorePermit;
use verbstream_proto::{Hello, Role, Token};

use crate::PeerInfo;
use crate::bulk::{Account, Budget, PeerPool};
use crate::driver::Lifecycle;
use crate::{Addr, ByteStream, Config, Error, RecvQueue, Result, SendQueue, Transport};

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
    pub(crate) local_addr: Option<Addr>,
    pub(crate) peer: PeerInfo,
    pub(crate) private_data: Vec<u8>,
    pub(crate) peer_tag: u16,
    /// What the client gave with its hello, if it has moved from TCP.
    pub(crate) token: Option<Token>,
    pub(crate) join_state: JoinState,
}

/// One of `max_peers`. It is free once the connection is over and its messages are read.
pub(crate) type PeerPermit = Arc<OwnedSemaphorePermit>;

/// What a listener gives a peer that it admits. The end that connects has the default.
#[derive(Clone, Debug, Default)]
pub(crate) struct Place {
    /// Only once the listener is a queue.
    pub(crate) ticket: Option<PeerPermit>,
    pub(crate) budget: Option<Arc<Budget>>,
    /// If the listener is or becomes a feed: keeps all that it publishes from before `connect` returns.
    pub(crate) bookmark: Option<Bookmark>,
    /// It is one already.
    pub(crate) publishes: bool,
}

/// Only the feed knows what is in it.
pub(crate) type Bookmark = Arc<OnceLock<Box<dyn Any + Send + Sync>>>;

impl Place {
    pub(crate) fn account(&self, lifecycle: Arc<Lifecycle>) -> Arc<Account> {
        Account::new(self.budget.clone(), lifecycle)
    }
}

/// What a connection needs to join a queue, or to leave its listener.
#[derive(Debug)]
pub(crate) struct JoinState {
    pub(crate) account: Arc<Account>,
    pub(crate) pool: Option<Arc<PeerPool>>,
    pub(crate) watch: Watch,
    pub(crate) place: Place,
}

pub(crate) trait Descriptor: AsFd + Debug + Send + Sync {}

impl<T: AsFd + Debug + Send + Sync> Descriptor for T {}

/// Where a peer's first message after a sleep shows.
#[derive(Debug)]
pub(crate) enum Watch {
    /// As an edge on this descriptor.
    Descriptor(Arc<dyn Descriptor>),
    /// In a completion queue that the listener's peers share.
    SharedQueue,
    /// Only in a drain of its own.
    Itself,
}

impl Connection {
    pub(crate) fn new(rx: RecvQueue, tx: SendQueue, join_state: JoinState, peer: PeerInfo) -> Self {
        Self {
            rx,
            tx,
            device: None,
            local_addr: None,
            peer,
            private_data: Vec::new(),
            peer_tag: 0,
            token: None,
            join_state,
        }
    }

    /// Takes what the peer's hello says to the program.
    pub(crate) fn greeted_by(self, hello: &Hello) -> Self {
        if hello.publishes {
            self.tx.peer_reads_nothing();
        }
        Self { peer_tag: hello.tag, ..self }
    }

    /// Its handshake is over. Before that, dropping it never looks like a program that has finished.
    pub(crate) fn established(self, config: &Config) -> Self {
        self.tx.finish_on_drop(!config.abort_on_drop);
        self
    }

    /// The program has taken it from its listener, whose budget no longer counts it.
    pub(crate) fn accepted(self) -> Self {
        self.join_state.account.leave();
        self.join_state.pool.iter().for_each(|pool| pool.lift_window());
        self
    }

    /// The peer's `Config::tag`.
    #[doc(hidden)]
    pub fn peer_tag(&self) -> u16 {
        self.peer_tag
    }

    /// The two directions, borrowed, so that one task can receive and send at once.
    pub fn split(&mut self) -> (&mut RecvQueue, &SendQueue) {
        (&mut self.rx, &self.tx)
    }

    /// The two directions. Each lives and ends by itself.
    pub fn into_split(self) -> (RecvQueue, SendQueue) {
        (self.rx, self.tx)
    }

    /// The connection as a stream of bytes.
    pub fn into_io(self) -> ByteStream {
        ByteStream::new(self.rx, self.tx, self.peer)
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

    /// This end's address: its IP address and port over RDMA and TCP, and over `shm://` the
    /// listener's name, at the end that accepted.
    pub fn local_addr(&self) -> Option<&Addr> {
        self.local_addr.as_ref()
    }

    /// The peer's address, over RDMA and TCP.
    pub fn peer_addr(&self) -> Option<&Addr> {
        self.peer.addr()
    }

    /// Who the peer is.
    pub fn peer_info(&self) -> PeerInfo {
        self.peer.clone()
    }

    /// What the connection runs over.
    pub fn transport(&self) -> Transport {
        self.peer.transport
    }
}

pub(crate) async fn within_handshake_timeout(
    config: &Config,
    role: Role,
    handshake: impl Future<Output = Result<Connection>>,
) -> Result<Connection> {
    let limit = config.handshake_timeout;
    let timed_out =
        |_| Err(Error::timed_out("the handshake did not finish", limit, "handshake_timeout"));
    let outcome = tokio::time::timeout(limit, handshake).await.unwrap_or_else(timed_out);
    match &outcome {
        Ok(connection) => tracing::debug!(device = connection.device(), "connected"),
        Err(error) if role == Role::Passive && error.is_of_identity() => {
            tracing::warn!(target: "verbstream::refused", %error, "refused a client")
        }
        Err(error) => tracing::warn!(%error, "handshake failed"),
    }
    outcome.map(|connection| connection.established(config))
}
