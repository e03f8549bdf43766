//! The receive queue's view of a link.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use verbstream_cq::{CompletionSource, Drained, Prefetch, Room};
use verbstream_proto::Gone;

use super::engine::{Protocol, SharedEngine};
use super::fabric::Fabric;
use crate::driver::Lifecycle;
use crate::recv::{Run, lookahead};

pub(super) struct LinkSource<F> {
    pub(super) engine: SharedEngine<F>,
    pub(super) lifecycle: Arc<Lifecycle>,
    pub(super) depth: usize,
}

impl<F: Fabric> LinkSource<F> {
    /// Only a receiver comes here.
    #[inline]
    fn change<R>(&self, change: impl FnOnce(&mut Protocol) -> R) -> R {
        let mut engine = self.engine.lock();
        engine.reader_polls += 1;
        let result = change(&mut engine.protocol);
        engine.advance();
        result
    }
}

impl Protocol {
    #[inline]
    fn release(&mut self, run: &mut Run) {
        if let Some(lease) = self.inbox.release(run) {
            self.slots.unlease(lease, &mut self.link);
        }
    }
}

impl<F: Fabric> CompletionSource for LinkSource<F> {
    type Item = Run;

    /// Takes all that is there, whatever the pre-fetch setting, so that credit and control
    /// messages are never stuck behind unread data.
    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        Ok(self.engine.lock().drain(&self.lifecycle, buffer)?)
    }

    fn watch(&mut self) {
        if F::CAN_PEEK {
            self.engine.lock().fabric.iter_mut().for_each(F::watch);
        }
    }

    fn exchange(&mut self, runs: &mut Vec<Run>) -> bool {
        F::CAN_PEEK && Run::is_replaceable(runs) && self.engine.lock().exchange(runs)
    }

    fn arm(&mut self) -> io::Result<()> {
        Ok(self.engine.lock().fabric.as_mut().map_or(Ok(()), F::arm)?)
    }

    fn is_quiet(&self) -> bool {
        if !F::CAN_BE_QUIET || self.lifecycle.is_over() {
            return false;
        }
        let engine = self.engine.lock();
        // A fan-in queue counts on a drain to act on its budget.
        engine.protocol.inbox.membership.peer().is_none()
            && engine.fabric.as_ref().is_some_and(F::is_quiet)
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // The fabric goes only after a drain has given the outcome, which wakes every reader.
        let Some(fabric) = &mut self.engine.lock().fabric else { return Poll::Pending };
        fabric.poll_notified(cx).map_err(Into::into)
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        self.change(|protocol| runs.for_each(|mut run| protocol.release(&mut run)));
    }

    fn release_all(&mut self, runs: &mut Vec<Run>) {
        self.change(|protocol| runs.iter_mut().for_each(|run| protocol.release(run)));
        runs.clear();
    }

    fn lookahead(&self) -> usize {
        lookahead(self.depth)
    }

    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        self.change(|Protocol { link, inbox, slots, .. }| {
            inbox.make_room(buffer, link.is_crowded(), |lease| slots.unlease(lease, link))
        })
    }

    fn shrink(&mut self) {
        self.change(|Protocol { inbox, .. }| inbox.shrink());
    }

    fn capacity(&self) -> usize {
        self.depth
    }

    fn close(&mut self, unread: usize) {
        self.change(|Protocol { link, .. }| {
            let gone = Gone { read_all: unread == 0, packets: link.packets_received() };
            link.session.drop_receiver(gone);
        });
    }
}
