//! The socket options that `socket2` lacks.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use libc::c_int;
use socket2::Socket;

pub(super) fn set<T: Copy>(socket: &Socket, level: c_int, name: c_int, value: T) -> io::Result<()> {
    let (start, len) = ((&raw const value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads at most `len` bytes of `value`.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, start, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Word `index` of `SO_MEMINFO`.
pub(super) fn memory_info(socket: &Socket, index: c_int) -> io::Result<u32> {
    let mut words = [0_u32; 16];
    let (start, mut len) = (words.as_mut_ptr().cast(), size_of_val(&words) as libc::socklen_t);
    let fd = socket.as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes of `words`.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, start, &mut len) } {
        0 => Ok(words[index as usize]),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Asks for a buffer of `bytes`: by the option `forced`, which needs `CAP_NET_ADMIN`, or else by
/// `plain`, which the kernel cuts to its limit.
pub(super) fn set_buffer(
    socket: &Socket,
    [forced, plain]: [c_int; 2],
    bytes: usize,
) -> io::Result<()> {
    let bytes = c_int::try_from(bytes).unwrap_or(c_int::MAX);
    set(socket, libc::SOL_SOCKET, forced, bytes)
        .or_else(|_| set(socket, libc::SOL_SOCKET, plain, bytes))
}

/// Whether `socket` has joined `group` on `interface`. Only then does it have a source filter there.
pub(super) fn is_member(
    socket: &Socket,
    level: c_int,
    group: libc::sockaddr_storage,
    interface: u32,
) -> bool {
    /// The kernel's `group_filter`, with room for no source.
    #[repr(C)]
    struct Filter(libc::group_req, [u32; 2]);

    let mut filter = Filter(libc::group_req { gr_interface: interface, gr_group: group }, [0; 2]);
    let (start, mut len) = ((&raw mut filter).cast(), size_of::<Filter>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes of `filter`, since it asks for no sources.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, libc::MCAST_MSFILTER, start, &mut len) == 0
    }
}
