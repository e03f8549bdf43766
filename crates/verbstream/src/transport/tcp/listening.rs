//! A listening socket, and the clients that have yet to send a hello.
//!
//! Anybody can reach the port, so a client takes a place in the listener's backlog only after that.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, Sleep, sleep};
use verbstream_proto::{HELLO_LEN, Hello};

use super::handshake::{accept, decode_hello, new_socket, refuse};
use super::outbound::broken;
use crate::addr::{AddrKind, HostPort};
use crate::listener::{Acceptor, Admission, Handshake};
use crate::{Addr, Config, Error, ErrorKind, Result};

/// Clients that the kernel holds for us: its own default limit.
const KERNEL_BACKLOG: u32 = 4096;
/// Clients without a hello: a quarter of the usual limit on descriptors.
const MAX_NEWCOMERS: usize = 256;
/// How long one may take over its hello, which an honest one sends at once. It covers a few losses.
const HELLO_LIMIT: Duration = Duration::from_secs(3);
/// The same while all those places are taken. So 5,000 silent sockets a second are turned away.
const CROWDED_HELLO_LIMIT: Duration = Duration::from_millis(50);
/// The default of `Config::max_peers`. Each takes one descriptor.
pub(crate) const MAX_PEERS: usize = 4096;

pub(crate) struct TcpAcceptor {
    socket: TcpListener,
    /// Oldest first.
    newcomers: VecDeque<Newcomer>,
    /// For the oldest.
    timer: Pin<Box<Sleep>>,
}

struct Newcomer {
    stream: TcpStream,
    since: Instant,
    bytes: [u8; HELLO_LEN],
    filled: usize,
}

pub(crate) async fn listen(
    config: &Config,
    endpoint: &HostPort,
) -> Result<(Box<dyn Acceptor>, Addr)> {
    let (acceptor, address) = TcpAcceptor::bind(config, endpoint, AddrKind::Tcp).await?;
    Ok((Box::new(acceptor), Addr(AddrKind::Tcp(HostPort::Ip(address)))))
}

impl TcpAcceptor {
    /// `kind` says which scheme an error names.
    pub(crate) async fn bind(
        config: &Config,
        endpoint: &HostPort,
        kind: fn(HostPort) -> AddrKind,
    ) -> Result<(Self, SocketAddr)> {
        let bind = |address| {
            let socket = new_socket(config, address)?;
            socket.set_reuseaddr(true)?;
            // Accepted sockets inherit it, and the traffic class.
            socket.set_nodelay(true)?;
            socket.bind(address)?;
            let socket = socket.listen(KERNEL_BACKLOG)?;
            socket.local_addr().map(|bound| (socket, bound))
        };
        let explain = |error: io::Error| match error.kind() {
            io::ErrorKind::AddrNotAvailable => {
                let text =
                    "no interface has that address; use one that `ip address` lists, or 0.0.0.0";
                Error::new(ErrorKind::InvalidAddress, text).caused_by(error)
            }
            _ => Error::io("cannot listen", error),
        };
        let attempt = async |address| bind(address).map_err(explain);
        let (socket, bound) = endpoint.first_success(None, kind, attempt).await?;
        Ok((
            Self { socket, newcomers: VecDeque::new(), timer: Box::pin(sleep(HELLO_LIMIT)) },
            bound,
        ))
    }

    /// The next client that has sent a hello.
    pub(crate) fn poll_greeted(
        &mut self,
        cx: &mut Context<'_>,
        config: &Config,
    ) -> Poll<Result<(TcpStream, Hello)>> {
        let mut index = 0;
        loop {
            while let Some(newcomer) = self.newcomers.get_mut(index) {
                match newcomer.poll_hello(cx) {
                    Poll::Pending => index += 1,
                    Poll::Ready(hello) => {
                        let newcomer = self.newcomers.remove(index);
                        if let Some(greeted) = newcomer.and_then(|it| it.leave(hello)) {
                            return Poll::Ready(Ok(greeted));
                        }
                    }
                }
            }
            let is_crowded = self.newcomers.len() >= MAX_NEWCOMERS;
            let limit = if is_crowded { CROWDED_HELLO_LIMIT } else { HELLO_LIMIT };
            let limit = limit.min(config.handshake_timeout);
            if let Some(mut oldest) = self.take_overdue(cx, limit) {
                index -= 1;
                // The runtime may not have heard of its hello yet.
                let late = || {
                    Error::fatal(
                        ErrorKind::TimedOut,
                        format_args!("no hello came within {limit:?}"),
                    )
                };
                let hello = oldest.read().and_then(|hello| hello.ok_or_else(late));
                match oldest.leave(hello) {
                    Some(greeted) => return Poll::Ready(Ok(greeted)),
                    None => continue,
                }
            }
            if is_crowded {
                return Poll::Pending;
            }
            match ready!(self.socket.poll_accept(cx)) {
                Ok((stream, _)) => {
                    let (since, bytes) = (Instant::now(), [0; HELLO_LEN]);
                    self.newcomers.push_back(Newcomer { stream, since, bytes, filled: 0 });
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => return Poll::Ready(Err(Error::io("cannot accept a peer", error))),
            }
        }
    }

    /// Takes out the oldest newcomer if it has waited for `limit`, or has `cx` woken when it has.
    fn take_overdue(&mut self, cx: &mut Context<'_>, limit: Duration) -> Option<Newcomer> {
        let deadline = self.newcomers.front()?.since + limit;
        if deadline > Instant::now() {
            if self.timer.deadline() != deadline {
                self.timer.as_mut().reset(deadline);
            }
            if self.timer.as_mut().poll(cx).is_pending() {
                return None;
            }
        }
        self.newcomers.pop_front()
    }
}

impl Newcomer {
    fn poll_hello(&mut self, cx: &mut Context<'_>) -> Poll<Result<Hello>> {
        loop {
            ready!(self.stream.poll_read_ready(cx)).map_err(broken)?;
            // Readiness is cleared before the read, so that no byte can come unnoticed.
            let would_block = || Err::<(), _>(io::ErrorKind::WouldBlock.into());
            let _ = self.stream.try_io(Interest::READABLE, would_block);
            if let Some(hello) = self.read()? {
                return Poll::Ready(Ok(hello));
            }
        }
    }

    fn read(&mut self) -> Result<Option<Hello>> {
        match recv(&self.stream, &mut self.bytes[self.filled..], RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Err(Error::peer_lost("it hung up during the handshake")),
            Ok((len, _)) => self.filled += len,
            Err(Errno::AGAIN) => {}
            Err(error) => return Err(broken(error)),
        }
        decode_hello(&self.bytes[..self.filled])
    }

    /// Refuses it, unless it has sent a hello.
    fn leave(self, hello: Result<Hello>) -> Option<(TcpStream, Hello)> {
        let refused = |error| {
            // Strangers decide how often this happens, so it is no warning.
            let (peer, error) = (self.stream.peer_addr().ok(), refuse(&self.stream, error));
            tracing::debug!(?peer, %error, "refused a stranger");
        };
        hello.map_err(refused).ok().map(|hello| (self.stream, hello))
    }
}

impl Acceptor for TcpAcceptor {
    fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
        config: &Config,
        admission: &Arc<Admission>,
    ) -> Poll<Result<Handshake>> {
        let (stream, hello) = ready!(self.poll_greeted(cx, config))?;
        let (config, admission) = (config.clone(), admission.clone());
        Poll::Ready(Ok(Box::pin(async move { accept(&config, &admission, stream, hello).await })))
    }

    fn max_peers(&self) -> usize {
        MAX_PEERS
    }
}
