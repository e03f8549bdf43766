//! The sockets that hold the ports and the memberships, and the packets that stray to them.
//!
//! No rule matches a fragment that has no UDP header, nor a packet from this machine. The kernel
//! gets those, and they would vanish in a socket that nobody reads.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::task::{Context, Poll};

use rustix::event::{Timespec, epoll};
use rustix::net::RecvFlags;
use verbstream_cq::Notifier;
use verbstream_udp::socket::RecvSocket;

/// The sockets that one sweep reads, and the packets that it reads from each. A guess.
const SWEEP_LEN: usize = 64;
/// A queue that never sleeps hears no notification, so it sweeps after this many polls and frames.
/// A guess, at which the system call is lost in their cost.
const SWEEP_INTERVAL: usize = 4096;
/// More packets than the default socket buffer holds.
const MAX_EARLY: usize = 1 << 16;

pub(super) struct StraySockets {
    /// On an epoll set of the sockets.
    notifier: Notifier,
    sockets: Vec<RecvSocket>,
    until_sweep: usize,
    has_warned: bool,
}

impl StraySockets {
    /// Watches `sockets`, which the caller keeps until nothing else can fail.
    pub(super) fn new<'a>(sockets: impl Iterator<Item = &'a RecvSocket>) -> io::Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for (index, socket) in (0..).zip(sockets) {
            epoll::add(&set, socket, epoll::EventData::new_u64(index), epoll::EventFlags::IN)?;
        }
        let notifier = Notifier::new(set)?;
        Ok(Self { notifier, sockets: Vec::new(), until_sweep: SWEEP_INTERVAL, has_warned: false })
    }

    /// Takes the same sockets, in the same order. What they hold came before the rules did, while
    /// the queue was being bound, and is not counted.
    pub(super) fn take_over(&mut self, sockets: impl Iterator<Item = RecvSocket>) {
        self.sockets.extend(sockets);
        for socket in &self.sockets {
            throw_away(socket, MAX_EARLY);
        }
    }

    /// Whether there are strays, for which the next [`count`](Self::count) then sweeps.
    pub(super) fn poll_notified(&mut self, cx: &mut Context<'_>) -> bool {
        let is_notified = matches!(self.notifier.poll_notified(cx, || Ok(())), Poll::Ready(Ok(())));
        if is_notified {
            self.until_sweep = 0;
        }
        is_notified
    }

    /// Call it after each poll of the card, which gave `frames`. Says how many strays it threw away.
    #[inline]
    pub(super) fn count(&mut self, frames: usize) -> u64 {
        self.until_sweep = self.until_sweep.saturating_sub(frames + 1);
        if self.until_sweep > 0 { 0 } else { self.sweep() }
    }

    #[cold]
    fn sweep(&mut self) -> u64 {
        let mut events = [MaybeUninit::<epoll::Event>::uninit(); SWEEP_LEN];
        let ready = epoll::wait(self.notifier.as_fd(), &mut events, Some(&Timespec::default()));
        let mut count = 0;
        for event in ready.iter().flat_map(|(events, _)| events.iter()) {
            count += throw_away(&self.sockets[event.data.u64() as usize], SWEEP_LEN);
        }
        // More may be left, which would bring no notification.
        self.until_sweep = if count > 0 { 0 } else { SWEEP_INTERVAL };
        if count > 0 && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "dropping packets that went past the card's queue, as fragments and packets from \
                 this machine do; to receive them, choose the kernel path with `Config::udp_path`"
            );
        }
        count
    }
}

/// Reads up to `most` packets, and says how many there were.
fn throw_away(socket: &RecvSocket, most: usize) -> u64 {
    let read = || rustix::net::recv(socket, &mut [0; 0], RecvFlags::DONTWAIT).ok();
    std::iter::from_fn(read).take(most).count() as u64
}
