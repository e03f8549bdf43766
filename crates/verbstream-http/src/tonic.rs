//! Both ends of tonic.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use tonic::transport::server::Connected;
use tonic::transport::{Channel, Endpoint};
use verbstream::{Incoming, Listener, PeerInfo, Result, ToAddr};

use crate::{Connector, Io};

/// The connections of `listener`, for tonic's `serve_with_incoming`. Each request has its client's
/// [`PeerInfo`] as an extension.
///
/// tonic passes over the errors of a listener, so they are logged here. If the listener fails for
/// good, the server returns.
pub fn tonic_incoming(listener: Listener) -> TonicIncoming {
    TonicIncoming(listener.into_incoming())
}

/// A channel to the server at `addr`, for a generated client's `new`.
///
/// It connects at the first call, and again after it has lost its connection. A call fails if it
/// was under way then, or finds no server. For timeouts and other settings, give a [`Connector`]
/// to an [`Endpoint`].
///
/// # Errors
///
/// [`InvalidAddress`](verbstream::ErrorKind::InvalidAddress) if `addr` is malformed.
///
/// # Panics
///
/// Outside a Tokio runtime.
pub fn tonic_channel(addr: impl ToAddr) -> Result<Channel> {
    Ok(Endpoint::from_static("http://localhost").connect_with_connector_lazy(Connector::new(addr)?))
}

/// The `Stream` of [`tonic_incoming`].
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct TonicIncoming(Incoming);

impl Stream for TonicIncoming {
    type Item = io::Result<Io>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let accepted = ready!(Pin::new(&mut self.0).poll_next(cx));
        if let Some(Err(error)) = &accepted {
            tracing::warn!(%error, "cannot accept a client");
        }
        Poll::Ready(accepted.map(|accepted| accepted.map(Io::from)))
    }
}

impl Connected for Io {
    type ConnectInfo = PeerInfo;

    fn connect_info(&self) -> PeerInfo {
        self.peer_info()
    }
}
