//! The one place that turns an address into a transport.

use tracing::Instrument;

use crate::addr::AddrKind;
use crate::connection::within_handshake_timeout;
use crate::transport::rdma::{self, ud};
use crate::transport::{auto, shm, tcp, udp};
use crate::{Addr, Config, Connection, Listener, RecvQueue, Result, SendQueue, ToAddr, listener};

async fn listen(config: Config, addr: Addr) -> Result<Listener> {
    check_plain(&config, &addr)?;
    let admission = listener::Admission::new(&config);
    let (acceptor, addr) = match &addr.0 {
        AddrKind::Shm(name) => (shm::listen(name)?, addr),
        AddrKind::ShmUnix(path) => (shm::listen_at_file(&config, path)?, addr),
        AddrKind::Rdma(endpoint) => rdma::listen(&config, endpoint).await?,
        AddrKind::Tcp(endpoint) => tcp::listen(&config, endpoint).await?,
        AddrKind::Auto(endpoint) => auto::listen(&config, endpoint, &admission).await?,
        _ => return Err(addr.wrong_call("RecvQueue::bind", "bind")),
    };
    Ok(listener::start(config, addr, acceptor, admission))
}

/// Of the transports that have connections, only RDMA has a plain mode.
fn check_plain(config: &Config, addr: &Addr) -> Result<()> {
    match addr.0 {
        AddrKind::Rdma(_) | AddrKind::RdmaUd(_) | AddrKind::Udp(_) | AddrKind::Pcap(_) => Ok(()),
        _ => config.plain.refuse(),
    }
}

async fn connect(config: Config, addr: Addr) -> Result<Connection> {
    let attempt = async {
        check_plain(&config, &addr)?;
        match &addr.0 {
            AddrKind::Shm(name) => shm::connect(&config, name, &[]).await,
            AddrKind::ShmUnix(path) => shm::connect_to_file(&config, path).await,
            AddrKind::Rdma(endpoint) => rdma::connect(&config, endpoint, &[]).await,
            AddrKind::Tcp(endpoint) => tcp::connect(&config, endpoint).await,
            AddrKind::Auto(endpoint) => auto::connect(&config, endpoint).await,
            _ => Err(addr.wrong_call("SendQueue::connect", "sender")),
        }
    };
    let span = tracing::info_span!("connection", %addr, role = "connect");
    within_handshake_timeout(&config, Box::pin(attempt)).instrument(span).await
}

async fn bind(config: Config, addr: Addr) -> Result<RecvQueue> {
    let span = tracing::info_span!("datagrams", %addr, role = "receive");
    match &addr.0 {
        AddrKind::RdmaUd(endpoint) => ud::bind(&config, endpoint).instrument(span).await,
        AddrKind::Udp(targets) => udp::bind(&config, targets).instrument(span).await,
        #[cfg(feature = "pcap")]
        AddrKind::Pcap(path) => crate::transport::pcap::bind(&config, path).instrument(span).await,
        #[cfg(not(feature = "pcap"))]
        AddrKind::Pcap(_) => {
            let text =
                "this program was built without capture files; turn on verbstream's `pcap` feature";
            Err(crate::Error::new(crate::ErrorKind::Unsupported, text).at(&addr))
        }
        _ => Err(addr.wrong_call("Listener::bind", "listen")),
    }
}

async fn sender(config: Config, addr: Addr) -> Result<SendQueue> {
    let span = tracing::info_span!("datagrams", %addr, role = "send");
    match &addr.0 {
        AddrKind::RdmaUd(endpoint) => ud::connect(&config, endpoint).instrument(span).await,
        AddrKind::Udp(targets) => udp::connect(&config, targets).instrument(span).await,
        _ => Err(addr.wrong_call("Connection::connect", "connect")),
    }
}

// Each future holds the state of every transport. Boxed, it does not swell the caller's task.
impl Config {
    /// [`Listener::bind`] with these settings, which also apply to each accepted connection.
    pub fn listen<A: ToAddr>(
        &self,
        addr: A,
    ) -> impl Future<Output = Result<Listener>> + Send + use<A> {
        let (config, addr) = (self.clone(), addr.to_addr());
        async move { Box::pin(listen(config.for_address()?, addr?)).await }
    }

    /// [`Connection::connect`] with these settings.
    pub fn connect<A: ToAddr>(
        &self,
        addr: A,
    ) -> impl Future<Output = Result<Connection>> + Send + use<A> {
        let (config, addr) = (self.clone(), addr.to_addr());
        async move { Box::pin(connect(config.for_address()?, addr?)).await }
    }

    /// [`RecvQueue::bind`] with these settings.
    pub fn bind<A: ToAddr>(
        &self,
        addr: A,
    ) -> impl Future<Output = Result<RecvQueue>> + Send + use<A> {
        let (config, addr) = (self.clone(), addr.to_addr());
        async move { Box::pin(bind(config.for_address()?, addr?)).await }
    }

    /// [`SendQueue::connect`] with these settings.
    pub fn sender<A: ToAddr>(
        &self,
        addr: A,
    ) -> impl Future<Output = Result<SendQueue>> + Send + use<A> {
        let (config, addr) = (self.clone(), addr.to_addr());
        async move { Box::pin(sender(config.for_address()?, addr?)).await }
    }

    /// [`Connection::pair`] with these settings at both ends.
    pub fn pair(&self) -> Result<(Connection, Connection)> {
        self.plain.refuse()?;
        let (near, far) = shm::pair(&self.clone().for_address()?)?;
        Ok((near.established(self), far.established(self)))
    }

    /// The settings, checked for a call whose address decides the device.
    fn for_address(self) -> Result<Self> {
        let (device, gid_index) = (self.plain.device.as_deref(), self.plain.gid_index);
        if device.is_some() || gid_index.is_some() {
            tracing::warn!(
                device,
                gid_index,
                "`Config::device` and `gid_index` are ignored except by `Config::endpoint`; choose \
                 the device by its address, with `Config::local_addr`"
            );
        }
        self.checked()
    }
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
}

impl Listener {
    /// Listens at `addr`, with the default [`Config`]. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// A bad address or one in use, or over `rdma://` a missing library or device.
    pub fn bind<A: ToAddr>(addr: A) -> impl Future<Output = Result<Self>> + Send + use<A> {
        Config::new().listen(addr)
    }
}

impl RecvQueue {
    /// A receiver of the datagrams that are [sent](crate::SendQueue::connect) to `addr`, which may be
    /// a multicast group, with the default [`Config`]. Port 0 picks a free port.
    ///
    /// The queue never ends, and nothing slows its senders: what finds no free slot is lost.
    /// `pcap://PATH` differs: it gives the UDP packets of a capture file at the pace of the receive
    /// calls, and then ends.
    ///
    /// ```no_run
    /// # async fn run() -> verbstream::Result<()> {
    /// let mut rx = verbstream::RecvQueue::bind("rdma-ud://0.0.0.0:7471").await?;
    /// while let Some(batch) = rx.next_batch(64).await? {
    ///     for message in &batch {
    ///         println!("{} bytes from {:?}", message.len(), message.source());
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Cancelling it frees all that it took.
    ///
    /// # Errors
    ///
    /// A bad address, one in use or one for connections, a missing library or device, or too little
    /// locked memory. A file that cannot be opened, or is not a capture.
    pub fn bind<A: ToAddr>(addr: A) -> impl Future<Output = Result<Self>> + Send + use<A> {
        Config::new().bind(addr)
    }
}

impl SendQueue {
    /// A sender of datagrams to a [bound](crate::RecvQueue::bind) receiver or a multicast group, with
    /// the default [`Config`].
    ///
    /// Each message is one datagram, of up to [`max_message_size`](Self::max_message_size), and may
    /// be lost. [`flush`](Self::flush) and [`shutdown`](Self::shutdown) wait only until all have left.
    ///
    /// # Cancel safety
    ///
    /// Cancelling it frees all that it took.
    ///
    /// # Errors
    ///
    /// A bad address or one for connections, no receiver, a timeout, a missing library or device, or
    /// too little locked memory.
    pub fn connect<A: ToAddr>(addr: A) -> impl Future<Output = Result<Self>> + Send + use<A> {
        Config::new().sender(addr)
    }
}

#[cfg(all(test, not(feature = "pcap")))]
#[tokio::test]
async fn a_capture_names_the_feature_that_it_needs() {
    let error = RecvQueue::bind("pcap://run.pcap").await.unwrap_err();
    assert_eq!(error.kind(), crate::ErrorKind::Unsupported);
    assert!(error.to_string().contains("`pcap` feature"), "{error}");
}
