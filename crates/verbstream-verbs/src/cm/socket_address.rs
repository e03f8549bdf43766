//! Conversion between Rust's socket addresses and C's.

#![allow(unsafe_code)]

use std::net::{SocketAddr, SocketAddrV6};
use std::{mem, ptr};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage};

pub(crate) struct SocketAddress(pub(super) sockaddr_storage);

impl SocketAddress {
    pub(crate) fn new(address: SocketAddr) -> Self {
        // SAFETY: the storage is plain integers.
        let mut storage: sockaddr_storage = unsafe { mem::zeroed() };
        match address {
            SocketAddr::V4(address) => {
                // SAFETY: the storage is sized and aligned for any address, and initialised.
                let raw = unsafe { &mut *ptr::from_mut(&mut storage).cast::<sockaddr_in>() };
                raw.sin_family = libc::AF_INET as libc::sa_family_t;
                raw.sin_port = address.port().to_be();
                raw.sin_addr.s_addr = address.ip().to_bits().to_be();
            }
            SocketAddr::V6(address) => {
                // SAFETY: as above.
                let raw = unsafe { &mut *ptr::from_mut(&mut storage).cast::<sockaddr_in6>() };
                raw.sin6_family = libc::AF_INET6 as libc::sa_family_t;
                raw.sin6_port = address.port().to_be();
                raw.sin6_flowinfo = address.flowinfo();
                raw.sin6_addr.s6_addr = address.ip().octets();
                raw.sin6_scope_id = address.scope_id();
            }
        }
        Self(storage)
    }

    pub(crate) fn as_mut_ptr(&mut self) -> *mut sockaddr {
        ptr::from_mut(&mut self.0).cast()
    }

    /// `None` if the address is unset, or is not an IP address.
    pub(super) fn to_std(&self) -> Option<SocketAddr> {
        match self.0.ss_family.into() {
            libc::AF_INET => {
                // SAFETY: the family says what the storage holds.
                let raw = unsafe { &*ptr::from_ref(&self.0).cast::<sockaddr_in>() };
                Some((raw.sin_addr.s_addr.to_ne_bytes(), u16::from_be(raw.sin_port)).into())
            }
            libc::AF_INET6 => {
                // SAFETY: as above.
                let raw = unsafe { &*ptr::from_ref(&self.0).cast::<sockaddr_in6>() };
                let (ip, port) = (raw.sin6_addr.s6_addr.into(), u16::from_be(raw.sin6_port));
                Some(SocketAddrV6::new(ip, port, raw.sin6_flowinfo, raw.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_survive_the_round_trip() {
        for text in ["192.0.2.1:7471", "[fd00::1]:1", "[fe80::1%3]:65535"] {
            let address = text.parse().unwrap();
            assert_eq!(SocketAddress::new(address).to_std(), Some(address));
        }
    }
}
