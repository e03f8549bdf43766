//! What a listener needs from a transport.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::admission::Admission;
use crate::{Config, Connection, Error, Result};

pub(crate) type Handshake = Pin<Box<dyn Future<Output = Result<Connection>> + Send>>;

pub(crate) type Refresh = Arc<dyn Fn() + Send + Sync>;

/// A transport's listening socket.
pub(crate) trait Acceptor: Send {
    /// The handshake with the next peer. A fatal error ends the listener.
    fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
        config: &Config,
        admission: &Arc<Admission>,
    ) -> Poll<Result<Handshake>>;

    /// The default of `Config::max_peers`.
    fn max_peers(&self) -> usize;

    /// What hands idle peers their completions, if they share a completion queue.
    fn shared_completions(&self) -> Option<Refresh> {
        None
    }

    /// Polled in its place while the backlog is full, for a fault that cannot wait.
    fn poll_fault(&mut self, _: &mut Context<'_>) -> Poll<Error> {
        Poll::Pending
    }
}
