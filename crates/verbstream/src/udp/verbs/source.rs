//! The receive queue's view of the card.

use std::io;
use std::task::{Context, Poll};

use verbstream_cq::{CompletionSource, Discarded, Drained, Prefetch, Room, Signal};

use super::station::Station;
use super::strays::Strays;
use crate::datagram::Spill;
use crate::recv::Run;
use crate::{Config, Error, Result};

pub(super) struct VerbsSource {
    /// Given up with the queue, or once the fault is reported, although watchers keep the source.
    open: Option<(Station, Strays)>,
    /// The first failure. Nothing is posted after it, and it is reported by the next drain.
    fault: Option<Error>,
    /// Wakes those who sleep, to make that drain.
    failed: Signal,
    spill: Spill,
    slots: usize,
}

impl VerbsSource {
    pub(super) fn new(station: Station, strays: Strays, config: &Config) -> Self {
        Self {
            slots: station.pool.slots(),
            open: Some((station, strays)),
            fault: None,
            failed: Signal::new(),
            spill: Spill::new(config),
        }
    }

    /// Does `work`, unless there has been a fault.
    #[inline]
    fn attempt(&mut self, work: impl FnOnce(&mut Station) -> Result<()>) {
        if let (Some((station, _)), None) = (&mut self.open, &self.fault)
            && let Err(error) = work(station)
        {
            self.fail(error);
        }
    }

    #[cold]
    fn fail(&mut self, error: Error) {
        if self.fault.is_none() {
            tracing::warn!(%error, "failed");
            self.fault = Some(error);
            self.failed.notify();
        }
    }

    /// Empties the card, and fills it again.
    fn read(&mut self, buffer: &mut Prefetch<Run>, discarded: Option<&mut Discarded>) {
        let Some((station, strays)) = &mut self.open else { return };
        match station.drain(buffer, discarded) {
            Ok(frames) => buffer.drops().fragment += strays.count(frames),
            // What follows a failed completion is only flushed.
            Err(error) => return self.fail(error),
        }
        self.attempt(Station::refill);
    }

    /// Frees the addresses at once, so that they can be bound again, and the rest soon.
    fn shut(&mut self) {
        let Some((mut station, _)) = self.open.take() else { return };
        station.remove_rules();
        // Destroying a queue pair and its region can take milliseconds.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(station));
        }
    }
}

impl CompletionSource for VerbsSource {
    type Item = Run;

    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        // A fault counts only if it was known before the poll, which then finds all that came first.
        self.attempt(Station::check);
        let fault = self.fault.clone();
        self.read(buffer, None);
        match fault {
            Some(fault) => {
                self.shut();
                Err(fault.into())
            }
            None if self.fault.is_some() => Ok(Drained::More),
            None => Ok(Drained::Empty),
        }
    }

    fn discard(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Option<Discarded>> {
        let mut total = Discarded::default();
        self.attempt(Station::check);
        self.read(buffer, Some(&mut total));
        match self.fault {
            // The stream drains, and so comes to the fault.
            Some(_) if total.messages == 0 => Ok(None),
            _ => Ok(Some(total)),
        }
    }

    fn arm(&mut self) -> io::Result<()> {
        self.attempt(|station| station.arm());
        Ok(())
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some((station, strays)) = &mut self.open else { return Poll::Pending };
        let has_strays = strays.poll_notified(cx);
        let polled = station.poll_notified(cx).map(|taken| taken.unwrap_or_else(|e| self.fail(e)));
        if has_strays || polled.is_ready() {
            return Poll::Ready(Ok(()));
        }
        self.failed.poll_notified(cx).map(Ok)
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        for lease in runs.filter_map(|run| self.spill.release(run)) {
            if let Some((station, _)) = &mut self.open {
                station.pool.release(lease);
            }
        }
        self.attempt(Station::refill);
    }

    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        let Some((station, _)) = &mut self.open else { return Room::Enough };
        let room = self.spill.make_room(&mut station.pool, buffer);
        self.attempt(Station::refill);
        room
    }

    fn capacity(&self) -> usize {
        self.slots
    }

    fn close(&mut self, _: usize) {
        self.shut();
    }
}
