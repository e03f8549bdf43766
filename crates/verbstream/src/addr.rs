//! Addresses.

mod host_port;
mod udp_targets;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

pub(crate) use self::host_port::HostPort;
pub(crate) use self::udp_targets::{MAX_TARGETS, Target, Targets};
use crate::{Error, ErrorKind, Result};

/// With our prefix, a name this long fits a Unix socket's address.
const MAX_NAME_LEN: usize = 96;
/// What a Unix socket's address holds.
const MAX_SOCKET_PATH_LEN: usize = 107;
/// What RFC 8305 advises.
const HEAD_START: std::time::Duration = std::time::Duration::from_millis(250);
const FORMS: &str = "shm://NAME, shm+unix://PATH, rdma://HOST:PORT, tcp://HOST:PORT, \
                     auto://HOST:PORT, rdma-ud://HOST:PORT, udp://HOST:PORT or pcap://PATH";

/// A parsed address: `shm://NAME`, `shm+unix://PATH`, `rdma://HOST:PORT`, `tcp://HOST:PORT`,
/// `auto://HOST:PORT`, `rdma-ud://HOST:PORT`, `udp://HOST:PORT` or `pcap://PATH`.
///
/// A name has 1 to 96 bytes and no control characters. A host is a name, an IPv4 address, or an
/// IPv6 address in brackets, with any scope as an interface's name or number: `[fe80::1%eth0]`.
/// White space around the address and the case of the scheme are ignored.
/// So is a slash after a port, but one after a name is part of that name.
///
/// A path is taken as written, with no escapes: `pcap://run.pcap` is relative,
/// `pcap:///data/run.pcap` absolute, and `pcap://-` the standard input. That of a socket file has at
/// most 107 bytes.
///
/// To receive, `udp://` takes up to 256 destinations with commas between them, and a multicast
/// group may name its only sender: `udp://0.0.0.0:7000,192.0.2.1@232.1.1.1:7001`. As media players
/// write it, `udp://@GROUP:PORT` takes any sender.
///
/// ```
/// let addr: verbstream::Addr = "rdma://[fd00::1]:7471".parse()?;
/// assert_eq!(addr.port(), Some(7471));
/// # Ok::<(), verbstream::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Addr(pub(crate) AddrKind);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AddrKind {
    Shm(String),
    ShmUnix(String),
    Rdma(HostPort),
    Tcp(HostPort),
    Auto(HostPort),
    RdmaUd(HostPort),
    Udp(Targets),
    Pcap(String),
}

impl AddrKind {
    pub(crate) fn udp(endpoint: HostPort) -> Self {
        Self::Udp(endpoint.into())
    }
}

impl Addr {
    /// The part before `://`, in lower case.
    pub fn scheme(&self) -> &'static str {
        match self.0 {
            AddrKind::Shm(_) => "shm",
            AddrKind::ShmUnix(_) => "shm+unix",
            AddrKind::Rdma(_) => "rdma",
            AddrKind::Tcp(_) => "tcp",
            AddrKind::Auto(_) => "auto",
            AddrKind::RdmaUd(_) => "rdma-ud",
            AddrKind::Udp(_) => "udp",
            AddrKind::Pcap(_) => "pcap",
        }
    }

    /// The port, if the transport has ports. Of several, the first.
    pub fn port(&self) -> Option<u16> {
        self.endpoint().map(HostPort::port)
    }

    /// The IP address, if the host is given as one. Of several, the first.
    pub fn ip(&self) -> Option<IpAddr> {
        self.endpoint()?.ip()
    }

    fn endpoint(&self) -> Option<&HostPort> {
        match &self.0 {
            AddrKind::Shm(_) | AddrKind::ShmUnix(_) | AddrKind::Pcap(_) => None,
            AddrKind::Rdma(endpoint)
            | AddrKind::Tcp(endpoint)
            | AddrKind::Auto(endpoint)
            | AddrKind::RdmaUd(endpoint) => Some(endpoint),
            AddrKind::Udp(targets) => targets.0.first().map(|target| &target.endpoint),
        }
    }

    /// The address is for another `call`, which `Config` has as `method`.
    pub(crate) fn wrong_call(&self, call: &str, method: &str) -> Error {
        let (kind, call, method) = match self.0 {
            AddrKind::Shm(_)
            | AddrKind::ShmUnix(_)
            | AddrKind::Rdma(_)
            | AddrKind::Tcp(_)
            | AddrKind::Auto(_) => ("connections, not datagrams", call, method),
            AddrKind::RdmaUd(_) | AddrKind::Udp(_) => ("datagrams, not connections", call, method),
            AddrKind::Pcap(_) => ("reading a capture", "RecvQueue::bind", "bind"),
        };
        let text = format!("{self} is for {kind}; open it with `{call}` or `Config::{method}`");
        Error::new(ErrorKind::InvalidAddress, text)
    }
}

/// Tries each of `addresses` that `local` can reach, and gives the first error if all fail. One that is taken
/// ends the search. `kind` says which transport an error names.
pub(crate) async fn first_success<T, F: Future<Output = Result<T>>>(
    addresses: &[SocketAddr],
    local: Option<IpAddr>,
    kind: fn(HostPort) -> AddrKind,
    attempt: impl Fn(SocketAddr) -> F,
) -> Result<T> {
    let mut first_error = None;
    for address in reachable(addresses, local) {
        match attempt(address).await.map_err(|error| error.at(Addr(kind(HostPort::Ip(address))))) {
            Err(error) if error.kind() != ErrorKind::AddrInUse => first_error.get_or_insert(error),
            outcome => return outcome,
        };
    }
    Err(first_error.unwrap_or_else(none_reachable))
}

/// [`first_success`], but the attempts overlap until they have a path: each starts once the last has failed, or
/// has been silent for [`HEAD_START`]. Paths are then given to `finish` one at a time, so that no listener sees two
/// connections.
pub(crate) async fn race<P, T, F: Future<Output = Result<P>>, G: Future<Output = Result<T>>>(
    addresses: &[SocketAddr],
    local: Option<IpAddr>,
    kind: fn(HostPort) -> AddrKind,
    find_path: impl Fn(SocketAddr) -> F,
    finish: impl Fn(P) -> G,
) -> Result<T> {
    // The IP versions take turns, since it is often a whole version that is silent.
    let mut counts = [0; 2];
    let mut waiting = Vec::from_iter(reachable(addresses, local).map(|address| {
        let count = &mut counts[usize::from(address.is_ipv4())];
        *count += 1;
        (*count, address)
    }));
    waiting.sort_by_key(|(turn, _)| *turn);
    let (mut waiting, mut attempts, mut first_error) =
        (waiting.into_iter(), FuturesUnordered::new(), None);
    loop {
        attempts.extend(
            waiting.next().map(|(_, address)| find_path(address).map(move |path| (address, path))),
        );
        let (address, path) = tokio::select! {
        biased;
        ended = attempts.next() => match ended { Some(ended) => ended, None => return Err(first_error.unwrap_or_else(none_reachable)) },
        () = tokio::time::sleep(HEAD_START), if waiting.len() > 0 => continue,
        };
        match async { finish(path?).await }.await {
            Ok(done) => return Ok(done),
            Err(error) => first_error.get_or_insert(error.at(Addr(kind(HostPort::Ip(address))))),
        };
    }
}

fn reachable(addresses: &[SocketAddr], local: Option<IpAddr>) -> impl Iterator<Item = SocketAddr> {
    addresses
        .iter()
        .copied()
        .filter(move |address| local.is_none_or(|local| local.is_ipv4() == address.is_ipv4()))
}

fn none_reachable() -> Error {
    let text = "the host has no address of the same IP version as `Config::local_addr`; change one of them";
    Error::new(ErrorKind::InvalidAddress, text)
}

fn parse_name(name: &str) -> Result<AddrKind, &'static str> {
    if name.is_empty() || name.len() > MAX_NAME_LEN || name.contains(char::is_control) {
        return Err(
            "its name must have 1 to 96 bytes and no control characters, as in shm://orders",
        );
    }
    Ok(AddrKind::Shm(name.to_owned()))
}

fn parse_socket_file(path: &str) -> Result<AddrKind, &'static str> {
    if path.is_empty() || path.len() > MAX_SOCKET_PATH_LEN || path.contains(char::is_control) {
        return Err(
            "its path must have 1 to 107 bytes and no control characters, as in shm+unix:///run/agent.sock",
        );
    }
    if path.ends_with('/') {
        return Err("its path ends in a slash; name the socket file, not its folder");
    }
    if path.starts_with("~/") {
        return Err("a `~` in its path is not expanded; write the home folder out");
    }
    Ok(AddrKind::ShmUnix(path.to_owned()))
}

fn parse_path(path: &str) -> Result<AddrKind, &'static str> {
    if path.is_empty() || path.contains(char::is_control) {
        return Err("it must have a path, with no control characters; write pcap://run.pcap");
    }
    Ok(AddrKind::Pcap(path.to_owned()))
}

impl FromStr for Addr {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |why: &str| {
            Error::new(ErrorKind::InvalidAddress, format_args!("bad address {text:?}: {why}"))
        };
        // An address read from a file may start with a byte-order mark.
        let parts = text.trim_start_matches('\u{feff}').trim().split_once("://");
        let (scheme, rest) =
            parts.ok_or_else(|| bad(&format!("it has no scheme; write {FORMS}")))?;
        let kind = match scheme.to_ascii_lowercase().as_str() {
            "shm" => parse_name(rest),
            "shm+unix" => parse_socket_file(rest),
            "rdma" => HostPort::parse(rest).map(AddrKind::Rdma),
            "tcp" => HostPort::parse(rest).map(AddrKind::Tcp),
            "auto" => HostPort::parse(rest).map(AddrKind::Auto),
            "rdma-ud" => HostPort::parse(rest).map(AddrKind::RdmaUd),
            "udp" => Targets::parse(rest).map(AddrKind::Udp),
            "pcap" => parse_path(rest),
            _ => return Err(bad(&format!("its scheme is unknown; write {FORMS}"))),
        };
        kind.map(Self).map_err(bad)
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rest: &dyn fmt::Display = match &self.0 {
            AddrKind::Shm(text) | AddrKind::ShmUnix(text) | AddrKind::Pcap(text) => text,
            AddrKind::Rdma(endpoint)
            | AddrKind::Tcp(endpoint)
            | AddrKind::Auto(endpoint)
            | AddrKind::RdmaUd(endpoint) => endpoint,
            AddrKind::Udp(targets) => targets,
        };
        write!(f, "{}://{rest}", self.scheme())
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Addr({self})")
    }
}

/// A string or an [`Addr`].
pub trait ToAddr {
    /// The address.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidAddress`] if it is malformed.
    fn to_addr(&self) -> Result<Addr>;
}

impl ToAddr for Addr {
    fn to_addr(&self) -> Result<Addr> {
        Ok(self.clone())
    }
}

impl ToAddr for str {
    fn to_addr(&self) -> Result<Addr> {
        self.parse()
    }
}

impl ToAddr for String {
    fn to_addr(&self) -> Result<Addr> {
        self.parse()
    }
}

impl<T: ToAddr + ?Sized> ToAddr for &T {
    fn to_addr(&self) -> Result<Addr> {
        T::to_addr(self)
    }
}
