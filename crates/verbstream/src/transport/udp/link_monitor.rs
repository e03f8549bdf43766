//! Watches the interfaces that a queue's sockets are tied to.
//!
//! A socket is told nothing when its interface goes, and stays deaf even if another takes the name. So
//! a task listens to the kernel's announcements. It starts with the queue, and ends with it or at the
//! first removal.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use tokio::task::AbortHandle;
use tracing::Instrument;
use verbstream_cq::{Notifier, Signal};
use verbstream_udp::socket::{Interface, LinkState, RecvSocket};

use super::interface::{obstacle, warn_unless_up};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
struct Removal {
    error: OnceLock<Error>,
    signal: Signal,
}

pub(super) struct LinkMonitor {
    removal: Arc<Removal>,
    task: AbortHandle,
}

impl LinkMonitor {
    /// `None` if no socket is tied to an interface, or a sandbox forbids netlink. This blocks.
    pub(super) fn start<'a>(sockets: impl Iterator<Item = &'a RecvSocket>) -> Option<Self> {
        let mut interfaces = Vec::from_iter(sockets.filter_map(RecvSocket::interface));
        interfaces.sort_unstable_by_key(Interface::index);
        interfaces.dedup();
        interfaces.first()?;
        let announcements = subscribe().and_then(Notifier::new).inspect_err(|error| {
            tracing::warn!(target: "verbstream::udp", %error, "cannot watch the interfaces");
        });
        let announcements = announcements.ok()?;
        let links = interfaces.into_iter().map(|interface| (interface, LinkState::Up)).collect();
        let mut watched = Watched { links, removal: Arc::default() };
        watched.look_at_all();
        let removal = watched.removal.clone();
        let task = tokio::spawn(watched.follow(announcements).in_current_span()).abort_handle();
        Some(Self { removal, task })
    }

    /// Fails once an interface is removed.
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        self.removal.error.get().cloned().map_or(Ok(()), Err)
    }

    /// Ready when [`check`](Self::check) starts to fail.
    pub(super) fn poll_notified(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.removal.signal.poll_notified(cx)
    }
}

impl Drop for LinkMonitor {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn subscribe() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32))?;
    Ok(socket)
}

struct Watched {
    links: Vec<(Interface, LinkState)>,
    removal: Arc<Removal>,
}

impl Watched {
    async fn follow(mut self, announcements: Notifier) {
        while self.removal.error.get().is_none() {
            let read = |cx: &mut Context<'_>| {
                announcements.poll_notified(cx, || self.read(&announcements))
            };
            if let Err(error) = std::future::poll_fn(read).await {
                return tracing::debug!(%error, "stopped watching the interfaces");
            }
        }
    }

    fn read(&mut self, announcements: &Notifier) -> io::Result<()> {
        loop {
            // An `nlmsghdr` and an `ifinfomsg`. The attributes after them are cut off.
            let mut head = [0; 32];
            match rustix::net::recv(announcements, &mut head, RecvFlags::empty()) {
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(()),
                // Some were lost.
                Err(Errno::NOBUFS) => self.look_at_all(),
                Err(error) => return Err(error.into()),
            }
            let word = |at: usize| u32::from_ne_bytes(head.as_chunks().0[at / 4]);
            // A bridge announces its ports in a family of its own.
            let state = match (u16::from_ne_bytes([head[4], head[5]]), head[16].into()) {
                (libc::RTM_NEWLINK, libc::AF_UNSPEC) => LinkState::from_flags(word(24)),
                (libc::RTM_DELLINK, libc::AF_UNSPEC) => LinkState::Removed,
                _ => continue,
            };
            self.update(|interface| (interface.index() == word(20)).then_some(state));
        }
    }

    fn look_at_all(&mut self) {
        self.update(|interface| interface.state().ok());
    }

    fn update(&mut self, state_of: impl Fn(&Interface) -> Option<LinkState>) {
        for (interface, known) in &mut self.links {
            let Some(state) = state_of(interface).filter(|state| state != known) else { continue };
            if let (LinkState::Removed, Some(text)) = (state, obstacle(interface, state)) {
                self.removal.error.get_or_init(|| Error::fatal(ErrorKind::Io, text));
                self.removal.signal.notify();
            } else if *known == LinkState::Up {
                warn_unless_up(interface, state);
            }
            *known = state;
        }
    }
}
