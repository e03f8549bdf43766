//! The receive queue's view of a link.

use std::io;

use std::task::{Context, Poll};

use verbstream_cq::{CompletionSource, Drained, Prefetch, Room};
use verbstream_proto::Gone;

use super::engine::SharedEngine;
use super::fabric::Fabric;
use super::protocol::Protocol;
use super::sleepers::Sleeper;
use crate::recv::{Run, lookahead};

pub(super) struct LinkSource<F> {
    pub(super) engine: SharedEngine<F>,

    pub(super) depth: usize,
}

impl<F: Fabric> LinkSource<F> {
    #[inline]
    fn change<R>(&self, change: impl FnOnce(&mut Protocol) -> R) -> R {
        let mut engine = self.engine.lock();

        engine.protocol.lifecycle.note_use();
        let result = change(&mut engine.protocol);
        engine.advance();
        result
    }
}

impl<F: Fabric> CompletionSource for LinkSource<F> {
    type Item = Run;

    /// Takes all that is there, whatever the pre-fetch setting, so that credit and control
    /// messages are never stuck behind unread data.
    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        Ok(self.engine.lock().drain(buffer)?)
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
        Ok(self.engine.lock().arm()?)
    }

    fn is_quiet(&self) -> bool {
        F::CAN_BE_QUIET && self.engine.lock().is_quiet()
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.engine.lock().poll_notified(Sleeper::Receiver, cx).map_err(Into::into)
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

    fn capacity(&self) -> usize {
        self.depth
    }

    fn close(&mut self, unread: usize) {
        let mut engine = self.engine.lock();
        let early = Vec::from_iter(engine.early.take().iter_mut().flat_map(Prefetch::take_all));
        let protocol = &mut engine.protocol;
        let gone =
            Gone { read_all: unread + early.len() == 0, packets: protocol.link.packets_received() };
        early.into_iter().for_each(|mut run| protocol.release(&mut run));
        protocol.link.session.drop_receiver(gone);
        engine.advance();
    }
}
