//! The sockets of one queue: which are readable, and what they have dropped.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::task::{Context, Poll};

use rustix::event::{Timespec, epoll};
use verbstream_cq::{Drops, Notifier};
use verbstream_udp::socket::{MAX_ARRIVAL_LEN, RecvSocket};

use super::gro::{Scatter, ScatterGuess};
use crate::addr::MAX_TARGETS;
use crate::{Config, Error, Result};

/// Besides its bytes, an arrival takes at least this much of a socket's buffer for the kernel's
/// record of it.
const LEAST_OVERHEAD: usize = 256;
/// And at most this much, on a card that gives every frame room for a jumbo one.
const MOST_OVERHEAD: usize = 16 * 1024;

pub(super) struct BoundSocket {
    pub(super) inner: RecvSocket,
    pub(super) guess: ScatterGuess,
    /// What the kernel granted.
    buffer: usize,
    /// The kernel may join packets (GRO).
    is_coalescing: bool,
    /// The kernel's count of drops, when it was last asked.
    drops: u32,
    /// At most this much of the buffer was read since then.
    unchecked: usize,
}

impl BoundSocket {
    #[inline]
    pub(super) fn took(&mut self, len: usize) {
        self.unchecked += 2 * len + MOST_OVERHEAD;
    }

    /// Counts drops if enough was read that the buffer may have been full. A count that came with
    /// each packet would miss the drops after the last, and asking at every read costs a call.
    #[inline]
    pub(super) fn count_drops_if_due(&mut self, drops: &mut Drops) {
        if self.unchecked >= self.buffer {
            self.count_drops(drops);
        }
    }

    pub(super) fn count_drops(&mut self, drops: &mut Drops) {
        self.unchecked = 0;
        // A kernel that cannot tell leaves them uncounted.
        if let Ok(now) = self.inner.drops() {
            drops.no_room += u64::from(now.wrapping_sub(std::mem::replace(&mut self.drops, now)));
            drops.is_lower_bound |= self.is_coalescing && drops.no_room > 0;
        }
    }

    /// A bound on the sum of [`least_charge`](Self::least_charge) over what the socket holds.
    pub(super) fn most_held(&self) -> usize {
        2 * self.buffer + MAX_ARRIVAL_LEN
    }

    pub(super) fn least_charge(len: usize) -> usize {
        len + LEAST_OVERHEAD
    }
}

pub(super) struct Sockets {
    /// On the only socket, or on an epoll set of them all.
    notifier: Notifier,
    pub(super) all: Vec<BoundSocket>,
}

impl Sockets {
    pub(super) fn new(config: &Config, sockets: Vec<RecvSocket>) -> io::Result<Self> {
        let descriptor = if let [only] = &sockets[..] {
            only.as_fd().try_clone_to_owned()?
        } else {
            let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            for (index, socket) in (0..).zip(&sockets) {
                epoll::add(&set, socket, epoll::EventData::new_u64(index), epoll::EventFlags::IN)?;
            }
            set
        };
        let prepare = |inner: RecvSocket| {
            let is_coalescing = config.udp.offload
                && inner.coalesce().inspect_err(|error| tracing::debug!(%error, "no GRO")).is_ok();
            let guess = ScatterGuess::new(Scatter::one_slot(config.udp.slot_size));
            Ok(BoundSocket {
                buffer: inner.buffer()?,
                inner,
                guess,
                is_coalescing,
                drops: 0,
                unchecked: 0,
            })
        };
        let all = sockets.into_iter().map(prepare).collect::<io::Result<_>>()?;
        Ok(Self { notifier: Notifier::new(descriptor)?, all })
    }

    /// Adds the sockets that may be readable to `ready`, with one system call at most. Only later
    /// arrivals notify.
    #[inline]
    pub(super) fn find_ready(&self, ready: &mut impl Extend<usize>) -> io::Result<()> {
        self.notifier.clear();
        if self.all.len() == 1 {
            ready.extend([0]);
            return Ok(());
        }
        let mut events = [MaybeUninit::<epoll::Event>::uninit(); MAX_TARGETS];
        let (events, _) = epoll::wait(&self.notifier, &mut events, Some(&Timespec::default()))?;
        ready.extend(events.iter().map(|event| event.data.u64() as usize));
        Ok(())
    }

    /// Every arrival notifies, so there is nothing to arm.
    pub(super) fn poll_notified(&self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.notifier.poll_notified(cx, || Ok(())).map_err(|_| Error::runtime_gone())
    }
}
