//! Network interfaces.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::io;
use std::net::IpAddr;

use super::address;

/// A network interface of this network namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    name: String,
    index: u32,
}

impl Interface {
    /// The interface called `name`.
    ///
    /// # Errors
    ///
    /// `ENODEV` if there is none.
    pub fn named(name: &str) -> io::Result<Self> {
        let text = CString::new(name).map_err(|_| io::Error::from_raw_os_error(libc::ENODEV))?;
        // SAFETY: `text` ends with a zero.
        match unsafe { libc::if_nametoindex(text.as_ptr()) } {
            0 => Err(io::Error::last_os_error()),
            index => Ok(Self { name: name.to_owned(), index }),
        }
    }

    /// The interface that has the address `ip`.
    ///
    /// # Errors
    ///
    /// `EADDRNOTAVAIL` if there is none.
    pub fn with_address(ip: IpAddr) -> io::Result<Self> {
        let mut list = std::ptr::null_mut();
        // SAFETY: `list` is valid for a write.
        if unsafe { libc::getifaddrs(&mut list) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the entries, with their names and addresses, live until the list is freed.
        let label = unsafe {
            let label = std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref())
                .filter(|entry| !entry.ifa_addr.is_null())
                .find(|entry| address::read(entry.ifa_addr).is_some_and(|own| own.ip() == ip))
                .map(|entry| CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned());
            libc::freeifaddrs(list);
            label
        };
        let label = label.ok_or(io::Error::from_raw_os_error(libc::EADDRNOTAVAIL))?;
        // A second IPv4 address may be labelled `eth0:1`.
        Self::named(label.split_once(':').map_or(&label, |(name, _)| name))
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
