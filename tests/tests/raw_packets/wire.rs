//! Sends whole frames out of an interface.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::io::Error;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SendFlags, SocketType};

/// `PACKET_QDISC_BYPASS`. A link that has just come up has no queue yet.
const BYPASS_THE_QUEUE: libc::c_int = 20;

pub(crate) struct Wire(OwnedFd);

pub(crate) fn index_of(interface: &str) -> u32 {
    let name = CString::new(interface).unwrap();
    // SAFETY: the name ends with a zero.
    let index = unsafe { libc::if_nametoindex(name.as_ptr()) };
    assert_ne!(index, 0, "there is no interface {interface}");
    index
}

impl Wire {
    pub(crate) fn new(interface: &str) -> Self {
        let socket = rustix::net::socket(AddressFamily::PACKET, SocketType::RAW, None).unwrap();
        let (fd, on) = (socket.as_raw_fd(), 1_i32);
        // SAFETY: zeroes are a valid address, and each pointer comes with its value's size.
        let results = unsafe {
            let mut address: libc::sockaddr_ll = std::mem::zeroed();
            address.sll_family = libc::AF_PACKET as u16;
            address.sll_ifindex = index_of(interface).cast_signed();
            [
                libc::bind(fd, (&raw const address).cast(), size_of_val(&address) as u32),
                libc::setsockopt(fd, libc::SOL_PACKET, BYPASS_THE_QUEUE, (&raw const on).cast(), 4),
            ]
        };
        assert_eq!(results, [0, 0], "{}", Error::last_os_error());
        Self(socket)
    }

    pub(crate) fn send(&self, frame: &[u8]) {
        rustix::net::send(&self.0, frame, SendFlags::empty()).unwrap();
    }
}
