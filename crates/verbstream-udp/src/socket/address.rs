//! Socket addresses, in the kernel's form.
#![allow(unsafe_code)]

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

/// The address at `raw`, if it is of either IP version.
///
/// # Safety
///
/// `raw` points to an initialised address that is as long as its family says.
#[inline]
pub(super) unsafe fn read(raw: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: the caller's promise, and the family tells the type.
    unsafe {
        match i32::from((&raw const (*raw).sa_family).read_unaligned()) {
            libc::AF_INET => {
                let v4 = raw.cast::<libc::sockaddr_in>().read_unaligned();
                let ip = Ipv4Addr::from(v4.sin_addr.s_addr.to_ne_bytes());
                Some((ip, u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = raw.cast::<libc::sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Some(SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}

pub(super) fn storage(address: SocketAddr) -> libc::sockaddr_storage {
    let address = socket2::SockAddr::from(address);
    // SAFETY: zeros are a valid storage, which has room for the bytes of any address.
    unsafe {
        let mut storage: libc::sockaddr_storage = std::mem::zeroed();
        let to = (&raw mut storage).cast::<u8>();
        to.copy_from_nonoverlapping(address.as_ptr().cast(), address.len() as usize);
        storage
    }
}
