//! All that the suite knows about a transport: how to get two connected ends.

use std::process;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use verbstream::{Config, Connection, Listener, RecvQueue, SendQueue};

use crate::{lab, tls, unlocked};

/// A transport under test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// `shm://`.
    Shm,
    /// `rdma://`, between the lab's two devices.
    Rdma,
    /// `tcp://`, on loopback.
    Tcp,
    /// The same under TLS.
    Tls,
}

/// One end of a connection.
#[derive(Debug)]
pub struct End {
    /// Its receiving half.
    pub rx: RecvQueue,
    /// Its sending half.
    pub tx: SendQueue,
}

impl From<Connection> for End {
    fn from(connection: Connection) -> Self {
        let (rx, tx) = connection.into_split();
        Self { rx, tx }
    }
}

/// The default settings, but with no keepalive while a test lasts. Its probe would find what nobody
/// was woken for, and so hide a lost wake-up.
pub fn usual() -> Config {
    Config::new().link_timeout(Duration::from_secs(3600))
}

/// A window of 128 KiB, which a test can fill and lap cheaply. Large messages go through it too.
pub fn narrow() -> Config {
    usual().queue_depth(8).loan_pool(0)
}

impl Transport {
    /// An address to listen on that no other test uses.
    pub fn free_address(self) -> String {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        match self {
            Self::Shm => {
                format!("shm://test-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
            }
            Self::Rdma => format!("rdma://{}:0", lab::server_ip()),
            Self::Tcp | Self::Tls => "tcp://127.0.0.1:0".to_owned(),
        }
    }

    /// Waits until a test's earlier rounds have let go of the device, since the lab's 8 MiB of
    /// locked memory may not hold another beside them.
    pub async fn vacated(self) {
        if self == Self::Rdma {
            unlocked().await;
        }
    }

    /// Adapts `config` for the end that connects.
    pub fn client(self, config: Config) -> Config {
        match self {
            Self::Shm | Self::Tcp => config,
            Self::Tls => config
                .tls_client(tls::client(None, tls::AUTHORITY.certificate()))
                .tls_server_name("127.0.0.1"),
            // Without a source address it would land on the server's device.
            Self::Rdma => config.local_addr(lab::client_ip().into()),
        }
    }

    /// Adapts `config` for the end that listens.
    pub fn server(self, config: Config) -> Config {
        match self {
            Self::Tls => {
                config.tls_server(tls::server(tls::AUTHORITY.issue("127.0.0.1", 3000), None))
            }
            _ => config,
        }
    }

    /// A listener with the [`usual`] settings.
    pub async fn listen(self) -> Listener {
        self.server(usual()).listen(self.free_address().as_str()).await.unwrap()
    }

    /// A client and a server, each with settings of its own.
    pub async fn connect(self, client: Config, server: Config) -> (End, End) {
        let listener = self.server(server).listen(self.free_address().as_str()).await.unwrap();
        let client = self.client(client).connect(listener.local_addr()).await.unwrap();
        let server = listener.accept().await.unwrap();
        let devices = match self {
            Self::Shm | Self::Tcp | Self::Tls => (None, None),
            Self::Rdma => (Some(lab::client_device()), Some(lab::server_device())),
        };
        assert_eq!((client.device(), server.device()), devices);
        (client.into(), server.into())
    }

    /// A client and a server with the same settings.
    pub async fn pair_with(self, config: Config) -> (End, End) {
        self.connect(config.clone(), config).await
    }

    /// A client and a server with the [`usual`] settings.
    pub async fn pair(self) -> (End, End) {
        self.pair_with(usual()).await
    }

    /// The direction from client to server. The other two halves are dropped.
    pub async fn one_way_with(self, config: Config) -> (SendQueue, RecvQueue) {
        let (client, server) = self.pair_with(config).await;
        (client.tx, server.rx)
    }

    /// [`one_way_with`](Self::one_way_with) the [`usual`] settings.
    pub async fn one_way(self) -> (SendQueue, RecvQueue) {
        self.one_way_with(usual()).await
    }
}
