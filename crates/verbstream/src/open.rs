//! The one place that turns an address into a transport.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use tokio::time::Instant;
use tracing::Instrument;

use crate::addr::AddrKind;
use crate::connection::within_handshake_timeout;
use crate::listener::bind_all;
use crate::transport::rdma::{self, ud};
use crate::transport::{auto, shm, tcp, udp};
use crate::{
    Addr, Config, Connection, Error, ErrorKind, Listener, RecvQueue, Result, SendQueue, ToAddr,
    listener,
};

async fn listen(config: Config, addr: Addr) -> Result<Listener> {
    check_modes(&config, &addr)?;
    let admission = listener::Admission::new(&config);
    let (acceptor, addr) = match &addr.0 {
        AddrKind::Shm(name) => (shm::listen(name)?, addr),
        AddrKind::ShmUnix(path) => (shm::listen_at_file(&config, path).await?, addr),
        AddrKind::Rdma(endpoint) => {
            bind_all(&config, endpoint, AddrKind::Rdma, |at| rdma::listen(&config, at)).await?
        }
        AddrKind::Tcp(endpoint) => {
            bind_all(&config, endpoint, AddrKind::Tcp, async |at| tcp::listen(&config, at)).await?
        }
        AddrKind::Auto(endpoint) => {
            bind_all(&config, endpoint, AddrKind::Auto, |at| auto::listen(&config, at, &admission))
                .await?
        }
        _ => return Err(addr.wrong_call("RecvQueue::bind", "bind")),
    };
    Ok(listener::start(config, addr, acceptor, admission))
}

/// Only RDMA has a plain mode, and only TCP has TLS, which what stays on this host does not need.
fn check_modes(config: &Config, addr: &Addr) -> Result<()> {
    match addr.0 {
        AddrKind::Rdma(_) if config.plain.is_on && config.port.peer_timeout.is_some() => {
            let text = "a plain peer answers no ping; leave out `Config::peer_timeout`, or `Config::plain`";
            Err(Error::new(ErrorKind::Unsupported, text))
        }
        AddrKind::Rdma(_) | AddrKind::RdmaUd(_) | AddrKind::Udp(_) => config.refuse_tls(addr),
        AddrKind::Pcap(_) => Ok(()),
        _ => config.plain.refuse(),
    }
}

/// Makes `attempt` again for as long as [`Config::retry_connect`] says.
async fn retrying<T, F: Future<Output = Result<T>>>(
    config: &Config,
    attempt: impl FnMut() -> F,
) -> Result<T> {
    let (start, pauses) =
        (Instant::now(), ExponentialBuilder::new().with_jitter().without_max_times());
    let pauses =
        pauses.with_min_delay(Duration::from_millis(10)).with_max_delay(Duration::from_millis(250));
    let left =
        || config.port.retry_connect.checked_sub(start.elapsed()).filter(|left| !left.is_zero());
    attempt.retry(pauses).when(Error::may_pass).adjust(|_, pause| pause.min(left())).await
}

async fn connect(config: Config, addr: Addr) -> Result<Connection> {
    check_modes(&config, &addr)?;
    let attempt = || async {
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
    retrying(&config, || {
        within_handshake_timeout(&config, verbstream_proto::Role::Active, Box::pin(attempt()))
    })
    .instrument(span)
    .await
}

async fn bind(config: Config, addr: Addr) -> Result<RecvQueue> {
    check_modes(&config, &addr)?;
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
            Err(Error::new(ErrorKind::Unsupported, text).at(&addr))
        }
        _ => Err(addr.wrong_call("Listener::bind", "listen")),
    }
}

async fn sender(config: Config, addr: Addr) -> Result<SendQueue> {
    check_modes(&config, &addr)?;
    let span = tracing::info_span!("datagrams", %addr, role = "send");
    match &addr.0 {
        AddrKind::RdmaUd(endpoint) => {
            retrying(&config, || ud::connect(&config, endpoint)).instrument(span).await
        }
        AddrKind::Udp(targets) => {
            retrying(&config, || udp::connect(&config, targets)).instrument(span).await
        }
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
    /// Listens at `addr`, with the default [`Config`]. Port 0 picks a free port. A name stands for all of its
    /// addresses that this host has.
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
