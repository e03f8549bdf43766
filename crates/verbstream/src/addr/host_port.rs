//! The `HOST:PORT` of an address.

use std::collections::HashSet;
use std::net::ToSocketAddrs;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;
use std::{fmt, io};

use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;
use verbstream_udp::socket::Interface;

use crate::error::{Error, ErrorKind, Result};

/// The limit of DNS.
const MAX_HOST_LEN: usize = 253;
/// Lookups at once, in a process. One that was given up keeps its thread until the resolver does too.
const MAX_LOOKUPS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum HostPort {
    Ip(SocketAddr),
    /// An IPv6 address whose scope is an interface's name, which is looked up at each use.
    Scoped(SocketAddrV6, String),
    Host(String, u16),
}

impl HostPort {
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        // Whatever handles URLs tends to add one.
        let text = text.trim_end_matches('/');
        if text.contains('/') {
            return Err(
                "it has a slash before its end; write HOST:PORT, with one scheme and no path",
            );
        }
        if let Ok(socket) = text.parse() {
            return Ok(Self::Ip(socket));
        }
        let split = text.rsplit_once(':').filter(|_| !text.ends_with(']'));
        let (host, port) = split.ok_or("it has no port; write HOST:PORT")?;
        let digits = port.bytes().all(|byte| byte.is_ascii_digit());
        let port = port
            .parse()
            .ok()
            .filter(|_| digits)
            .ok_or("its port is not a number from 0 to 65535")?;
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        if let Some((ip, scope)) = bracketed.and_then(|host| host.split_once('%'))
            && let Ok(ip) = ip.parse()
            && !scope.is_empty()
            && !scope.contains(|c: char| c.is_whitespace() || c.is_control() || ":[]".contains(c))
        {
            return Ok(Self::Scoped(SocketAddrV6::new(ip, port, 0, 0), scope.to_owned()));
        }
        if host.contains([':', '[', ']']) {
            return Err(
                "its IPv6 host is malformed; write it in brackets, as in [fd00::1]:7471 or [fe80::1%eth0]:7471",
            );
        }
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        if host.is_empty() || host.len() > MAX_HOST_LEN || !host.bytes().all(allowed) {
            return Err("its host is not a name or an IP address; 0.0.0.0 listens on every device");
        }
        // The resolver would take 192.0.2.010 as octal, and 192.0.2 as 192.0.0.2.
        if host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
            return Err(
                "its IPv4 host is malformed; write four numbers up to 255, without leading zeros",
            );
        }
        Ok(Self::Host(host.to_owned(), port))
    }

    pub(crate) fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::Ip(socket) => Some(socket.ip()),
            Self::Scoped(socket, _) => Some((*socket.ip()).into()),
            Self::Host(..) => None,
        }
    }

    pub(crate) fn port(&self) -> u16 {
        match self {
            Self::Ip(socket) => socket.port(),
            Self::Scoped(socket, _) => socket.port(),
            Self::Host(_, port) => *port,
        }
    }

    /// The list is never empty, and has no address twice. It takes a little less than `limit`, so that a timeout
    /// of that length around it does not take the blame.
    pub(crate) async fn resolve(&self, limit: Duration) -> Result<Vec<SocketAddr>> {
        let (host, port) = match self {
            Self::Ip(socket) => return Ok(vec![*socket]),
            Self::Scoped(socket, scope) => return Ok(vec![scoped(*socket, scope)?]),
            Self::Host(host, port) => (host.as_str(), *port),
        };
        let (kind, cause) = match timeout(limit - limit / 50, look_up(host.to_owned(), port)).await
        {
            Ok(Ok(found)) if found.is_empty() => {
                (ErrorKind::InvalidAddress, "it has no address".to_owned())
            }
            Ok(Ok(found)) => return Ok(found),
            Ok(Err(error)) => (ErrorKind::InvalidAddress, error.to_string()),
            Err(_) => (
                ErrorKind::TimedOut,
                format!("no name server answered its lookup within {limit:?}"),
            ),
        };
        Err(Error::lookup(
            kind,
            format_args!(
                "cannot resolve the host {host:?}: {cause}; check the name, or give an IP address"
            ),
        ))
    }
}

/// It has a thread of its own, since a runtime's shutdown would wait for one of Tokio's.
async fn look_up(host: String, port: u16) -> io::Result<Vec<SocketAddr>> {
    static THREADS: Semaphore = Semaphore::const_new(MAX_LOOKUPS);
    let (thread, (tell, told)) = (THREADS.acquire().await, oneshot::channel());
    std::thread::Builder::new().name("verbstream-dns".into()).spawn(move || {
        let (_thread, mut seen) = (thread, HashSet::new());
        let _ = tell.send(
            (host, port)
                .to_socket_addrs()
                .map(|found| found.filter(|it| seen.insert(*it)).collect()),
        );
    })?;
    told.await.map_err(io::Error::other)?
}

fn scoped(mut socket: SocketAddrV6, scope: &str) -> Result<SocketAddr> {
    // A URL writes the percent sign as `%25`.
    let unescaped = |error| Interface::named(scope.strip_prefix("25").ok_or(error)?);
    let interface = Interface::named(scope).or_else(unescaped).map_err(|error| {
        let text = format!("cannot find the interface {scope:?}: {error}; `ip address` lists them");
        Error::new(ErrorKind::InvalidAddress, text)
    })?;
    socket.set_scope_id(interface.index());
    Ok(socket.into())
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(socket) => write!(f, "{socket}"),
            Self::Scoped(socket, scope) => write!(f, "[{}%{scope}]:{}", socket.ip(), socket.port()),
            Self::Host(host, port) => write!(f, "{host}:{port}"),
        }
    }
}
