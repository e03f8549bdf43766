//! The client's end.

use std::pin::Pin;
use std::task::{Context, Poll};

use http::Uri;
use hyper_util::rt::TokioIo;
use tower_service::Service;
use verbstream::{Addr, Config, Error, Result, ToAddr};

use crate::Io;

/// Connects to one address each time that a client needs a connection. The URI's host only names the
/// service.
///
/// It suits hyper-util's `Client::builder(..).build(connector)`, and tonic's
/// `Endpoint::connect_with_connector`.
#[derive(Clone, Debug)]
pub struct Connector {
    addr: Addr,
    config: Config,
}

impl Connector {
    /// One with the default [`Config`]. It connects only when it is called.
    ///
    /// # Errors
    ///
    /// [`InvalidAddress`](verbstream::ErrorKind::InvalidAddress) if `addr` is malformed.
    pub fn new(addr: impl ToAddr) -> Result<Self> {
        Ok(Self { addr: addr.to_addr()?, config: Config::new() })
    }

    /// The settings of its connections.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }
}

impl Service<Uri> for Connector {
    type Response = TokioIo<Io>;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<TokioIo<Io>>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let connecting = self.config.connect(self.addr.clone());
        Box::pin(async { Ok(TokioIo::new(connecting.await?.into_io().into())) })
    }
}
