//! Notices the death of a peer whose socket stays open, because a forked child has a copy.
//!
//! It watches the process that sent the hello, which need not be the one that bound the listener.
//! That process may also have left the connection to its child, so its exit only starts a test of
//! whether anybody still reads the socket.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::control::ControlSocket;
use crate::{Error, Result};

const PROBE_PERIOD: Duration = Duration::from_millis(250);
/// Periods in a row with no sign of life: 2 s, a guess at the longest stall of a working runtime.
const SILENT_PERIODS: u32 = 8;

#[derive(Debug)]
pub(super) enum PeerProcess {
    Running(AsyncFd<OwnedFd>),
    Exited,
    /// It is this process, or the system cannot tell. Only the socket's end shows a death.
    Unwatched,
}

impl PeerProcess {
    /// Takes what the kernel passed with the hello. A `pidfd` holds across PID namespaces. Without
    /// one, the `pid` could be a stranger's by now, whose exit would only start the test.
    pub(super) fn new(pid: i32, pidfd: Option<Result<OwnedFd, Errno>>) -> Result<Self> {
        let pid = Pid::from_raw(pid);
        if pid == Some(getpid()) {
            return Ok(Self::Unwatched);
        }
        let failed = |error: std::io::Error| Error::io("cannot watch the peer's process", error);
        match pidfd.or_else(|| pid.map(|pid| pidfd_open(pid, PidfdFlags::empty()))) {
            Some(Ok(pidfd)) => {
                // SAFETY: an `OwnedFd` stays open and the same for as long as the `AsyncFd` owns it.
                let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) };
                pidfd.map(Self::Running).map_err(|error| failed(error.into()))
            }
            Some(Err(Errno::SRCH | Errno::INVAL)) => Ok(Self::Exited),
            Some(Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM))) => {
                Err(failed(error.into()))
            }
            Some(Err(_)) | None => Ok(Self::Unwatched),
        }
    }

    /// Waits until the process has exited, and no other serves the connection.
    pub(super) async fn lost(self, control_socket: &ControlSocket) -> Error {
        match self {
            Self::Running(pidfd) if pidfd.readable().await.is_err() => {
                return Error::runtime_gone();
            }
            Self::Running(_) | Self::Exited => {}
            Self::Unwatched => std::future::pending().await,
        }
        let unread = || control_socket.socket.unread_by_peer().unwrap_or(0);
        let mut silent = 0;
        while silent < SILENT_PERIODS {
            if unread() == 0 {
                control_socket.nudge();
            }
            let (before, requests) = (unread(), control_socket.credit_requests());
            tokio::time::sleep(PROBE_PERIOD).await;
            // A busy peer may always have an answer of ours unread, but it has asked for that.
            let lives = unread() < before.max(1) || control_socket.credit_requests() != requests;
            silent = if lives { 0 } else { silent + 1 };
        }
        Error::peer_lost("its process has exited, though another still has its descriptors")
    }
}

/// A process that has exited and was not waited for is not.
pub(super) fn is_running(pid: i32) -> bool {
    let pidfd = Pid::from_raw(pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    pidfd.is_some_and(|pidfd| {
        poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
    })
}
