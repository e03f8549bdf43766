//! Tells a dead link from a peer that is slow or stopped, by whether its kernel still answers.
//!
//! `TCP_USER_TIMEOUT` cannot, since it also ends a connection whose window stays closed. So it serves
//! only where `TCP_INFO` lacks the counters, as under gVisor.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::net::sockopt::set_tcp_user_timeout;
use verbstream_proto::{Keepalive, Tick};

/// At a closed window only the kernel's probes are answered, and it sends them up to two minutes
/// apart. It counts one as it sends it, and the peer may leave the first few quick ones unanswered.
const UNANSWERED_WINDOW_PROBES: u8 = 4;

/// The start of `struct tcp_info`, whose later fields the C libraries do not all have.
#[repr(C)]
struct TcpInfo {
    _state: [u8; 3],
    probes: u8,
    backoff: u8,
    _options: [u8; 19],
    unacked: u32,
    _estimates: [u8; 92],
    bytes_acked: u64,
    _received: [u8; 12],
    segments_in: u32,
    unsent_bytes: u32,
    _totals: [u8; 80],
    /// Since Linux 5.4.
    peer_window: u32,
}

#[derive(Default)]
pub(super) struct Liveness {
    keepalive: Keepalive,
    segments_in: u32,
    bytes_acked: u64,
    /// Segments have come since ours were last acknowledged.
    pub(super) hears_but_is_stuck: bool,
}

impl Liveness {
    pub(super) fn tick(&mut self, socket: BorrowedFd<'_>, timeout: Duration) -> io::Result<Tick> {
        // SAFETY: it is all integers.
        let mut info: TcpInfo = unsafe { std::mem::zeroed() };
        let mut len = size_of::<TcpInfo>() as libc::socklen_t;
        let (fd, out) = (socket.as_raw_fd(), (&raw mut info).cast());
        // SAFETY: `info` has room for `len` bytes.
        if unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, out, &mut len) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // The handshake's segments would have counted.
        if (info.segments_in, self.segments_in) == (0, 0) {
            // One tick passes before a probe, and one is left for the kernel's timers.
            let patience = timeout / Keepalive::TICKS * (Keepalive::TICKS - 2);
            set_tcp_user_timeout(socket, patience.as_millis().min(i32::MAX as u128) as u32)?;
            return Ok(Tick::Probe);
        }
        let is_window_closed = match len as usize == size_of::<TcpInfo>() {
            true => info.peer_window == 0,
            false => info.unacked == 0 && info.backoff > 0,
        };
        // A path that swallows large packets still carries the peer's small ones.
        let is_stuck = std::mem::replace(&mut self.bytes_acked, info.bytes_acked)
            == info.bytes_acked
            && info.unacked > 0
            && !is_window_closed;
        self.hears_but_is_stuck =
            is_stuck && (self.hears_but_is_stuck || self.segments_in != info.segments_in);
        if (std::mem::replace(&mut self.segments_in, info.segments_in) != info.segments_in
            && !is_stuck)
            || (is_window_closed && info.probes < UNANSWERED_WINDOW_PROBES)
        {
            self.keepalive.heard();
        }
        Ok(self.keepalive.tick(info.unacked > 0 || info.unsent_bytes > 0))
    }
}
