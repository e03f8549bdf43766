//! Network interfaces.

use std::io;
use std::net::IpAddr;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::if_nametoindex;

/// A network interface of this network namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    name: String,
    index: u32,
}

/// Whether an interface can carry packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkState {
    /// It can.
    Up,
    /// It is switched on, but has no link.
    NoCarrier,
    /// It is switched off.
    Down,
    /// It was deleted, or moved to another network namespace.
    Removed,
}

impl LinkState {
    /// The state that the kernel's `IFF_` flags describe.
    pub fn from_flags(flags: u32) -> Self {
        match [libc::IFF_UP, libc::IFF_LOWER_UP].map(|flag| flags & flag as u32 != 0) {
            [true, true] => Self::Up,
            [true, false] => Self::NoCarrier,
            [false, _] => Self::Down,
        }
    }
}

/// An interface, or one of its addresses.
struct Entry {
    name: String,
    address: Option<IpAddr>,
    flags: u32,
}

fn entries() -> io::Result<Vec<Entry>> {
    Ok(Vec::from_iter(getifaddrs()?.map(|entry| Entry {
        // A second IPv4 address may be labelled `eth0:1`.
        name: entry.interface_name.split(':').next().unwrap_or_default().to_owned(),
        address: entry.address.and_then(|address| {
            let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
            v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
        }),
        flags: entry.flags.bits() as u32,
    })))
}

impl Interface {
    /// The interface called `name`.
    ///
    /// # Errors
    ///
    /// `ENODEV` if there is none.
    pub fn named(name: &str) -> io::Result<Self> {
        let index = if_nametoindex(name).map_err(|error| {
            if error == nix::Error::EINVAL { nix::Error::ENODEV } else { error }
        })?;
        Ok(Self { name: name.to_owned(), index })
    }

    /// The interface that has the address `ip`.
    ///
    /// # Errors
    ///
    /// `EADDRNOTAVAIL` if there is none.
    pub fn with_address(ip: IpAddr) -> io::Result<Self> {
        let found = entries()?.into_iter().find(|entry| entry.address == Some(ip));
        Self::named(&found.ok_or(io::Error::from_raw_os_error(libc::EADDRNOTAVAIL))?.name)
    }

    /// The interface that has the number `index`, as in the scope of an IPv6 address.
    pub fn with_index(index: u32) -> Option<Self> {
        Self::all().find(|each| each.index == index)
    }

    /// None, if they cannot be listed.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let links =
            entries().unwrap_or_default().into_iter().filter(|entry| entry.address.is_none());
        links.filter_map(|link| Self::named(&link.name).ok())
    }

    /// Whether it can carry packets now.
    ///
    /// # Errors
    ///
    /// If the interfaces cannot be listed.
    pub fn state(&self) -> io::Result<LinkState> {
        let is_this = |name| Self::named(name).is_ok_and(|named| named.index == self.index);
        let entries = entries()?;
        let link = entries.iter().find(|entry| is_this(&entry.name));
        Ok(link.map_or(LinkState::Removed, |link| LinkState::from_flags(link.flags)))
    }

    /// Its name, such as `eth0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The kernel's number for it.
    pub fn index(&self) -> u32 {
        self.index
    }
}
