//! The settings of a port: who may connect, with what protection, and how long a peer may keep us waiting.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::PeerInfo;

#[derive(Clone, Default)]
pub(crate) struct PortSettings {
    #[expect(clippy::type_complexity, reason = "it is the setter's own argument")]
    pub(crate) admit: Option<Arc<dyn Fn(&PeerInfo) -> bool + Send + Sync>>,
    /// Its peers are admitted by the `auto://` listener that they move from.
    pub(crate) takes_moves: bool,
    pub(crate) retry_connect: Duration,
    pub(crate) peer_timeout: Option<Duration>,
    #[cfg(feature = "tls")]
    pub(crate) tls_server: Option<Arc<rustls::ServerConfig>>,
    #[cfg(feature = "tls")]
    pub(crate) tls_client: Option<Arc<rustls::ClientConfig>>,
    #[cfg(feature = "tls")]
    pub(crate) tls_server_name: Option<String>,
}

// Its parts are never changed, only called.
impl std::panic::UnwindSafe for PortSettings {}
impl std::panic::RefUnwindSafe for PortSettings {}

impl PortSettings {
    /// Whether nothing may cross a network in plain text.
    pub(crate) fn requires_tls(&self) -> bool {
        #[cfg(feature = "tls")]
        return self.tls_server.is_some()
            || self.tls_client.is_some()
            || self.tls_server_name.is_some();
        #[cfg(not(feature = "tls"))]
        false
    }
}

impl fmt::Debug for PortSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PortSettings")
            .field("retry_connect", &self.retry_connect)
            .field("peer_timeout", &self.peer_timeout)
            .field("requires_tls", &self.requires_tls())
            .finish_non_exhaustive()
    }
}
