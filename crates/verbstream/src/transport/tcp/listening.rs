//! A listening socket, and the newcomers whose handshakes still wait for them.
//!
//! Anybody can reach the port, so a client takes a place in the listener's backlog only after its own last step.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use verbstream_proto::Hello;

use super::crowd::{Crowd, Patience};
use super::handshake::{accept, new_socket, receive_hello};
use super::stream::{Protection, Stream};
use crate::listener::{Acceptor, Admission, Bound, Handshake};
use crate::{Config, Error, ErrorKind, Result};

/// Clients that the kernel holds for us: its own default limit.
const KERNEL_BACKLOG: u32 = 4096;
/// Newcomers take a quarter of the limit on descriptors, and are at most so many.
const MAX_NEWCOMERS: u64 = 1024;
/// How long one may take over its hello, which an honest one sends at once. It covers a few losses.
const HELLO_LIMIT: Duration = Duration::from_secs(3);
/// While all their places are taken and the line ahead of it stands still, a newcomer has so long for its first
/// byte, and then for the rest. So thousands of silent sockets a second are turned away. An honest client
/// that is among them tries again.
const CROWDED_SILENCE: Duration = Duration::from_millis(50);
const CROWDED_HELLO: Duration = Duration::from_millis(500);
/// The default of `Config::max_peers`. Each takes one descriptor.
pub(crate) const MAX_PEERS: usize = 4096;

pub(crate) struct TcpAcceptor {
    socket: TcpListener,
    newcomers: JoinSet<Result<Handshake>>,
    most: usize,
    crowd: Crowd,
}

pub(crate) fn listen(config: &Config, address: SocketAddr) -> Result<Bound> {
    TcpAcceptor::bind(config, address).map(|(acceptor, bound)| (Box::new(acceptor) as _, bound))
}

async fn hello(patience: &mut Patience, config: &Config, stream: &mut Stream) -> Result<Hello> {
    let limit = HELLO_LIMIT.min(config.handshake_timeout);
    let first_byte =
        async { stream.socket.readable().await.map(drop).map_err(|_| Error::runtime_gone()) };
    patience.allow(CROWDED_SILENCE, limit, first_byte).await?;
    let limit = if config.port.requires_tls() { config.handshake_timeout } else { limit };
    patience.allow(CROWDED_HELLO, limit, receive_hello(stream)).await
}

impl TcpAcceptor {
    pub(crate) fn bind(config: &Config, address: SocketAddr) -> Result<(Self, SocketAddr)> {
        // Settings that every client would fail on fail now.
        Protection::new(config, None)?;
        let bind = || {
            let socket = new_socket(config, address)?;
            socket.bind(address)?;
            let socket = socket.listen(KERNEL_BACKLOG)?;
            socket.local_addr().map(|bound| (socket, bound))
        };
        let (socket, bound) = bind().map_err(|error: io::Error| match error.kind() {
            io::ErrorKind::AddrNotAvailable => {
                let text =
                    "no interface has that address; use one that `ip address` lists, or 0.0.0.0";
                Error::new(ErrorKind::InvalidAddress, text).caused_by(error)
            }
            _ => Error::io("cannot listen", error),
        })?;
        let most = (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4)
            .clamp(1, MAX_NEWCOMERS) as usize;
        Ok((Self { socket, newcomers: JoinSet::new(), most, crowd: Crowd::default() }, bound))
    }

    /// The next handshake that waits for its client no more. `negotiator` gives what takes a client from its hello
    /// to that point.
    pub(crate) fn poll_newcomers<N, F>(
        &mut self,
        cx: &mut Context<'_>,
        config: &Config,
        negotiator: impl Fn() -> N,
    ) -> Poll<Result<Handshake>>
    where
        N: FnOnce(Config, Stream, Hello, Patience) -> F + Send + 'static,
        F: Future<Output = Result<Handshake>> + Send,
    {
        loop {
            while let Poll::Ready(Some(greeted)) = self.newcomers.poll_join_next(cx) {
                match greeted.unwrap_or_else(|error| Err(Error::peer_lost(error))) {
                    Ok(handshake) => {
                        self.crowd.advance();
                        return Poll::Ready(Ok(handshake));
                    }
                    Err(error) if error.is_of_identity() => {
                        return Poll::Ready(Ok(Box::pin(async { Err(error) })));
                    }
                    // Strangers decide how often this happens, so it is no warning.
                    Err(error) => tracing::debug!(%error, "refused a stranger"),
                }
            }
            let is_crowded = self.newcomers.len() >= self.most;
            self.crowd.set_full(is_crowded);
            if is_crowded {
                return Poll::Pending;
            }
            let (socket, peer) = match ready!(self.socket.poll_accept(cx)) {
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                accepted => accepted.map_err(|error| Error::io("cannot accept a peer", error))?,
            };
            let mut stream = Stream::new(socket, peer, Protection::new(config, None)?)?;
            let (config, negotiate, mut patience) =
                (config.clone(), negotiator(), self.crowd.join(self.newcomers.len()));
            self.newcomers.spawn(async move {
                let hello = hello(&mut patience, &config, &mut stream)
                    .await
                    .map_err(|error| stream.refuse(error).at(peer))?;
                negotiate(config, stream, hello, patience).await.map_err(|error| error.at(peer))
            });
        }
    }
}

impl Acceptor for TcpAcceptor {
    fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
        config: &Config,
        admission: &Arc<Admission>,
    ) -> Poll<Result<Handshake>> {
        self.poll_newcomers(cx, config, || {
            let admission = admission.clone();
            move |config: Config, stream, hello, _| async move {
                Ok(Box::pin(async move { accept(&config, &admission, stream, hello).await })
                    as Handshake)
            }
        })
    }

    fn max_peers(&self) -> usize {
        MAX_PEERS
    }
}
