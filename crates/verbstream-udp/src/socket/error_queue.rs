//! A socket's queue of errors. Without it, the kernel hides some ICMP errors and merges the others.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::{io, mem};

use socket2::Socket;

use super::option;

/// Bounds one look under a flood. The default receive buffer holds fewer.
const MAX_TAKEN: usize = 1024;

pub(super) fn enable(socket: &Socket, is_ipv6: bool) -> io::Result<()> {
    if is_ipv6 {
        option::set(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVERR, 1)?;
    }
    // An IPv6 socket may carry IPv4 too.
    option::set(socket, libc::IPPROTO_IP, libc::IP_RECVERR, 1)
}

/// Empties the queue, and says how many of its errors came by ICMP.
pub(super) fn take_icmp_errors(socket: &Socket) -> u64 {
    /// The only control message, without the sender's address at its end.
    #[repr(C)]
    struct Report(libc::cmsghdr, libc::sock_extended_err);

    let take = || {
        // SAFETY: both are made of integers and raw pointers, for which zeros are valid.
        let (mut header, mut report): (libc::msghdr, Report) = unsafe { mem::zeroed() };
        header.msg_control = (&raw mut report).cast();
        header.msg_controllen = size_of::<Report>() as _;
        // SAFETY: the kernel writes only `header`, and at most that many bytes of `report`.
        let taken = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut header, libc::MSG_ERRQUEUE) };
        (taken >= 0).then_some(report.1.ee_origin)
    };
    let origins = std::iter::from_fn(take).take(MAX_TAKEN);
    origins
        .filter(|&origin| matches!(origin, libc::SO_EE_ORIGIN_ICMP | libc::SO_EE_ORIGIN_ICMP6))
        .count() as u64
}
