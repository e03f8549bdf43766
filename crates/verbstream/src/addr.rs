//! Addresses.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::udp::Targets;
use crate::{Error, ErrorKind, Result};

/// With our prefix, a name this long fits a Unix socket's address.
const MAX_NAME_LEN: usize = 96;
/// The limit of DNS.
const MAX_HOST_LEN: usize = 253;

/// A parsed address: `shm://NAME`, `rdma://HOST:PORT`, `rdma-ud://HOST:PORT`, `udp://HOST:PORT` or
/// `pcap://PATH`.
///
/// A name has 1 to 96 bytes and no control characters. A host is a name, an IPv4 address, or an
/// IPv6 address in brackets. White space around the address and the case of the scheme are ignored.
/// So is a slash after a port, but one after a name is part of that name.
///
/// A path is taken as written, with no escapes: `pcap://run.pcap` is relative,
/// `pcap:///data/run.pcap` absolute, and `pcap://-` the standard input.
///
/// To receive, `udp://` takes up to 256 destinations with commas between them, and a multicast
/// group may name its only sender: `udp://0.0.0.0:7000,192.0.2.1@232.1.1.1:7001`.
///
/// ```
/// let addr: verbstream::Addr = "rdma://[fd00::1]:7471".parse()?;
/// assert_eq!(addr.port(), Some(7471));
/// # Ok::<(), verbstream::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Addr(pub(crate) Place);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Shm(String),
    Rdma(Endpoint),
    RdmaUd(Endpoint),
    Udp(Targets),
    Pcap(String),
}

impl Place {
    pub(crate) fn udp(endpoint: Endpoint) -> Self {
        Self::Udp(endpoint.into())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Endpoint {
    Ip(SocketAddr),
    Host(String, u16),
}

impl Addr {
    /// The part before `://`, in lower case.
    pub fn scheme(&self) -> &'static str {
        match self.0 {
            Place::Shm(_) => "shm",
            Place::Rdma(_) => "rdma",
            Place::RdmaUd(_) => "rdma-ud",
            Place::Udp(_) => "udp",
            Place::Pcap(_) => "pcap",
        }
    }

    /// The port, if the transport has ports. Of several, the first.
    pub fn port(&self) -> Option<u16> {
        match self.endpoint()? {
            Endpoint::Ip(socket) => Some(socket.port()),
            Endpoint::Host(_, port) => Some(*port),
        }
    }

    /// The IP address, if the host is given as one. Of several, the first.
    pub fn ip(&self) -> Option<IpAddr> {
        match self.endpoint()? {
            Endpoint::Ip(socket) => Some(socket.ip()),
            Endpoint::Host(..) => None,
        }
    }

    fn endpoint(&self) -> Option<&Endpoint> {
        match &self.0 {
            Place::Shm(_) | Place::Pcap(_) => None,
            Place::Rdma(endpoint) | Place::RdmaUd(endpoint) => Some(endpoint),
            Place::Udp(targets) => targets.0.first().map(|target| &target.endpoint),
        }
    }

    /// The address is for another `call`, which `Config` has as `method`.
    pub(crate) fn wrong_call(&self, call: &str, method: &str) -> Error {
        let (kind, call, method) = match self.0 {
            Place::Shm(_) | Place::Rdma(_) => ("connections, not datagrams", call, method),
            Place::RdmaUd(_) | Place::Udp(_) => ("datagrams, not connections", call, method),
            Place::Pcap(_) => ("reading a capture", "RecvQueue::bind", "bind"),
        };
        let text = format!("{self} is for {kind}; open it with `{call}` or `Config::{method}`");
        Error::new(ErrorKind::InvalidAddress, text)
    }
}

impl Endpoint {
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
        if host.contains([':', '[', ']']) {
            return Err(
                "its IPv6 host is malformed; write it in brackets, as in [fd00::1]:7471, with any scope as a number",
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

    /// Tries each of the host's addresses that `local` can reach, and gives the first error if all
    /// fail. `place` says which transport that error names.
    pub(crate) async fn first_success<T, F: Future<Output = Result<T>>>(
        &self,
        local: Option<IpAddr>,
        place: fn(Self) -> Place,
        attempt: impl Fn(SocketAddr) -> F,
    ) -> Result<T> {
        let mut first_error = None;
        for address in self.resolve().await? {
            if local.is_some_and(|local| local.is_ipv4() != address.is_ipv4()) {
                continue;
            }
            match attempt(address).await {
                Ok(done) => return Ok(done),
                Err(error) => {
                    first_error.get_or_insert_with(|| error.at(Addr(place(Self::Ip(address)))))
                }
            };
        }
        let text = "the host has no address of the same IP version as `Config::local_addr`; change one of them";
        Err(first_error.unwrap_or_else(|| Error::new(ErrorKind::InvalidAddress, text)))
    }

    /// The lookup of a name runs on a blocking thread. The list is never empty.
    pub(crate) async fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let (host, port) = match self {
            Self::Ip(socket) => return Ok(vec![*socket]),
            Self::Host(host, port) => (host.as_str(), *port),
        };
        let cause = match tokio::net::lookup_host((host, port)).await.map(Vec::from_iter) {
            Ok(found) if found.is_empty() => "it has no address".to_owned(),
            Ok(found) => return Ok(found),
            Err(error) => error.to_string(),
        };
        let text = format!(
            "cannot resolve the host {host:?}: {cause}; check the name, or give an IP address"
        );
        Err(Error::new(ErrorKind::InvalidAddress, text))
    }
}

fn parse_name(name: &str) -> Result<Place, &'static str> {
    if name.is_empty() || name.len() > MAX_NAME_LEN || name.contains(char::is_control) {
        return Err(
            "its name must have 1 to 96 bytes and no control characters, as in shm://orders",
        );
    }
    Ok(Place::Shm(name.to_owned()))
}

fn parse_path(path: &str) -> Result<Place, &'static str> {
    if path.is_empty() || path.contains(char::is_control) {
        return Err("it must have a path, with no control characters; write pcap://run.pcap");
    }
    Ok(Place::Pcap(path.to_owned()))
}

impl FromStr for Addr {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // An address read from a file may start with a byte-order mark.
        let place = match text.trim_start_matches('\u{feff}').trim().split_once("://") {
            Some((scheme, name)) if scheme.eq_ignore_ascii_case("shm") => parse_name(name),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("rdma") => {
                Endpoint::parse(rest).map(Place::Rdma)
            }
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("rdma-ud") => {
                Endpoint::parse(rest).map(Place::RdmaUd)
            }
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("udp") => {
                Targets::parse(rest).map(Place::Udp)
            }
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("pcap") => parse_path(path),
            Some(_) => Err(
                "its scheme is unknown; write shm://NAME, rdma://HOST:PORT, rdma-ud://HOST:PORT, udp://HOST:PORT or pcap://PATH",
            ),
            None => Err(
                "it has no scheme; write shm://NAME, rdma://HOST:PORT, rdma-ud://HOST:PORT, udp://HOST:PORT or pcap://PATH",
            ),
        };
        place.map(Self).map_err(|why| {
            Error::new(ErrorKind::InvalidAddress, format_args!("bad address {text:?}: {why}"))
        })
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rest: &dyn fmt::Display = match &self.0 {
            Place::Shm(text) | Place::Pcap(text) => text,
            Place::Rdma(endpoint) | Place::RdmaUd(endpoint) => endpoint,
            Place::Udp(targets) => targets,
        };
        write!(f, "{}://{rest}", self.scheme())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(socket) => write!(f, "{socket}"),
            Self::Host(host, port) => write!(f, "{host}:{port}"),
        }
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
