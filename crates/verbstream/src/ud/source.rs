//! The receive queue's view of its stations.

use std::io;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use tokio::sync::Notify;
use verbstream_cq::{CompletionSource, Drained, Prefetch, Room, Signal};

use super::station::Station;
use crate::datagram::Spill;
use crate::rdma::Cm;
use crate::recv::Run;
use crate::{Error, ErrorKind, Result, lock};

/// What the receive queue and the driver share. Locked after the receive queue's lock.
#[derive(Default)]
pub(super) struct Receiver {
    /// Holds the port, and hears senders' lookups. A member of a group has none.
    pub(super) listener: Option<Cm>,
    /// A lease's mark is its index here. The driver takes them when the receiver is over.
    pub(super) stations: Vec<Station>,
    /// A station was added, whose completion queue is not armed yet.
    pub(super) grown: Signal,
    /// The first failure, or the dropping of the queue. Nothing is posted after it.
    pub(super) fault: Option<Error>,
    /// Wakes the driver, to see the fault.
    pub(super) attention: Arc<Notify>,
}

impl Receiver {
    /// Waiters learn of it at the next drain, which the driver sees to.
    pub(super) fn fail(&mut self, error: Error) {
        self.fault.get_or_insert_with(|| error.into_fatal());
        self.attention.notify_one();
    }

    /// Does `work` on every station, even after one has failed.
    fn each(&mut self, mut work: impl FnMut(&mut Station) -> Result<()>) {
        for index in 0..self.stations.len() {
            if let Err(error) = work(&mut self.stations[index]) {
                self.fail(error);
            }
        }
    }

    fn refill(&mut self) {
        if self.fault.is_none() {
            self.each(Station::refill);
        }
    }
}

pub(super) struct UdSource {
    pub(super) receiver: Arc<Mutex<Receiver>>,
    pub(super) spill: Spill,
    pub(super) slots: usize,
}

impl CompletionSource for UdSource {
    type Item = Run;

    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        let mut receiver = lock(&self.receiver);
        receiver.each(|station| station.drain(buffer));
        receiver.refill();
        receiver.fault.clone().map_or(Ok(Drained::Empty), |fault| Err(fault.into()))
    }

    fn arm(&mut self) -> io::Result<()> {
        // The drain that follows reports a failure.
        lock(&self.receiver).each(|station| station.adapter.arm());
        Ok(())
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut receiver = lock(&self.receiver);
        let mut notified = receiver.grown.poll_notified(cx).is_ready();
        receiver.each(|station| {
            let Poll::Ready(taken) = station.adapter.poll_notified(cx) else { return Ok(()) };
            notified = true;
            taken
        });
        if notified { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        let mut receiver = lock(&self.receiver);
        for lease in runs.filter_map(|run| self.spill.release(run)) {
            if let Some(station) = receiver.stations.get_mut(lease.mark as usize) {
                station.pool.release(lease);
            }
        }
        receiver.refill();
    }

    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        let mut receiver = lock(&self.receiver);
        let mut room = Room::Enough;
        for station in &mut receiver.stations {
            match self.spill.make_room(&mut station.pool, buffer) {
                Room::Enough => {}
                _ if room == Room::Full => {}
                other => room = other,
            }
        }
        receiver.refill();
        room
    }

    fn capacity(&self) -> usize {
        self.slots
    }

    fn close(&mut self, _: usize) {
        let mut receiver = lock(&self.receiver);
        // Here and not in the driver, so that the address is free at once.
        receiver.listener = None;
        let text = "the receive queue was dropped; bind again, and make new watchers";
        receiver.fail(Error::new(ErrorKind::Closed, text));
    }
}
