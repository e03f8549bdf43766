//! The receive queue's view of its sockets.

use std::collections::VecDeque;
use std::io;
use std::task::{Context, Poll};

use verbstream_cq::{Discarded, Drained, Prefetch, Signal};
use verbstream_udp::socket::RecvSocket;

use super::reader::SocketReader;
use super::sockets::Sockets;
use crate::recv::{Run, SlotDevice, SlotPool};
use crate::transport::udp::link_monitor::LinkMonitor;
use crate::{Config, Error, Result, Wait};

pub(in crate::transport::udp) struct SocketDevice {
    /// `None` once it is unbound.
    sockets: Option<Sockets>,
    monitor: Option<LinkMonitor>,
    /// The sockets that this drain has yet to see empty, in their turn.
    ready: VecDeque<usize>,
    /// The socket whose turn is first, so that none starves another of slots.
    next: usize,
    /// The last drain saw every socket empty, and no notification was consumed since.
    quiet: bool,
    /// Nobody consumes notifications, so `quiet` says nothing about what has come since.
    is_busy_polled: bool,
    /// The last drain ran out of slots. A socket that has filled up since gives no notification.
    is_starved: bool,
    /// Notifies when a slot is free again after that.
    fed: Signal,
    reader: SocketReader,
}

impl SocketDevice {
    /// This blocks.
    pub(in crate::transport::udp) fn new(
        config: &Config,
        sockets: Vec<RecvSocket>,
        monitor: Option<LinkMonitor>,
    ) -> Result<Self> {
        Ok(Self {
            ready: VecDeque::with_capacity(sockets.len()),
            sockets: Some(
                Sockets::new(config, sockets)
                    .map_err(|error| Error::io("cannot wait on a UDP socket", error))?,
            ),
            monitor,
            next: 0,
            quiet: false,
            is_busy_polled: config.wait == Wait::Busy,
            is_starved: false,
            fed: Signal::new(),
            reader: SocketReader::new(config)?,
        })
    }

    /// Gives the slots their pages before the first burst. This blocks.
    pub(in crate::transport::udp) fn populate(&self) {
        self.reader.populate();
    }

    /// Like [`SlotDevice::drain`], but it always asks the kernel.
    pub(in crate::transport::udp) fn sweep(
        &mut self,
        buffer: &mut Prefetch<Run>,
    ) -> Result<Drained> {
        let links = self.check_links();
        let drained = self.read(buffer).map_err(read_error)?;
        // What had arrived comes first.
        if self.quiet { links.map(|()| drained) } else { Ok(drained) }
    }

    #[inline]
    fn check_links(&self) -> Result<()> {
        self.monitor.as_ref().map_or(Ok(()), LinkMonitor::check)
    }

    fn read(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        let Some(sockets) = &mut self.sockets else { return Ok(Drained::Empty) };
        self.quiet = false;
        self.ready.clear();
        sockets.find_ready(&mut self.ready)?;
        if self.ready.is_empty() && self.reader.store.has_parked() {
            self.ready.push_back(0);
        }
        self.ready.make_contiguous().sort_unstable_by_key(|&index| index.wrapping_sub(self.next));
        // Packets that are dropped take no slot, so the slots alone would not end a drain.
        let mut allowance = self.reader.store.pool.slots();
        while let Some(index) = self.ready.pop_front() {
            let socket = &mut sockets.all[index];
            let Some((count, more)) = self.reader.read(socket, buffer)? else {
                // A slot that comes back, or `make_room`, leads to another drain.
                self.is_starved = true;
                socket.count_drops(buffer.drops());
                self.ready.drain(..).for_each(|rest| sockets.all[rest].count_drops(buffer.drops()));
                return Ok(Drained::Empty);
            };
            socket.count_drops_if_due(buffer.drops());
            self.next = index + 1;
            self.ready.extend(more.then_some(index));
            allowance = allowance.saturating_sub(count);
            if (allowance == 0 || buffer.is_full()) && !self.ready.is_empty() {
                return Ok(Drained::More);
            }
        }
        self.quiet = !self.reader.store.has_parked();
        Ok(Drained::Empty)
    }
}

impl SlotDevice for SocketDevice {
    fn pools(&mut self) -> impl Iterator<Item = &mut SlotPool> {
        std::iter::once(&mut self.reader.store.pool)
    }

    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> Result<Drained> {
        // The driver wants no message: it stops at `Config::prefetch`, and waits for a notification.
        if !buffer.is_short() && (buffer.is_full() || (self.is_quiet() && !self.is_busy_polled)) {
            return Ok(Drained::Empty);
        }
        self.sweep(buffer)
    }

    #[inline]
    fn refill(&mut self, _: bool) -> Result<()> {
        if self.is_starved && self.reader.store.pool.room() > 0 {
            self.is_starved = false;
            self.fed.notify();
        }
        Ok(())
    }

    fn discard(&mut self, buffer: &mut Prefetch<Run>, total: &mut Discarded) -> Result<bool> {
        self.reader.discard_parked(total);
        for socket in self.sockets.iter_mut().flat_map(|sockets| &mut sockets.all) {
            self.reader.discard(socket, total).map_err(read_error)?;
            socket.count_drops(buffer.drops());
        }
        Ok(true)
    }

    fn is_quiet(&self) -> bool {
        self.quiet && self.check_links().is_ok()
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(sockets) = &self.sockets else { return Poll::Pending };
        let notified = match &self.monitor {
            Some(monitor) if monitor.poll_notified(cx).is_ready() => Poll::Ready(Ok(())),
            _ if self.fed.poll_notified(cx).is_ready() => Poll::Ready(Ok(())),
            _ => sockets.poll_notified(cx),
        };
        self.quiet &= notified.is_pending();
        notified
    }

    fn unbind(&mut self) {
        (self.sockets, self.monitor) = (None, None);
    }
}

fn read_error(error: io::Error) -> Error {
    Error::io("cannot read a UDP socket", error)
}
