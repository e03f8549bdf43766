//! The receive queue's view of a connection.

use std::io;
use std::task::{Context, Poll};

use verbstream_cq::{CompletionSource, Drained, Prefetch, Room};
use verbstream_proto::Gone;

use super::engine::SharedEngine;
use crate::recv::Run;

pub(super) struct RdmaSource {
    pub(super) engine: SharedEngine,
    pub(super) depth: usize,
}

impl CompletionSource for RdmaSource {
    type Item = Run;

    /// Takes all that is there, whatever the pre-fetch setting, so that credit and control
    /// messages are never stuck behind unread data.
    fn drain(&mut self, buffer: &mut Prefetch<Run>) -> io::Result<Drained> {
        Ok(self.engine.lock().drain(buffer)?)
    }

    fn arm(&mut self) -> io::Result<()> {
        Ok(self.engine.lock().hardware.as_ref().map_or(Ok(()), |hardware| hardware.queues.arm())?)
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // The hardware goes only after a drain has given the outcome, which wakes every reader.
        let Some(hardware) = &self.engine.lock().hardware else { return Poll::Pending };
        hardware.queues.poll_notified(cx)
    }

    fn release(&mut self, runs: &mut dyn Iterator<Item = Run>) {
        let engine = &mut *self.engine.lock();
        for lease in runs.filter_map(|mut run| engine.inbox.release(&mut run)) {
            engine.slots.unlease(lease, &mut engine.link);
        }
        engine.advance();
    }

    fn make_room(&mut self, buffer: &mut Prefetch<Run>) -> Room {
        let engine = &mut *self.engine.lock();
        let crowded = engine.link.is_crowded();
        let room = engine
            .inbox
            .make_room(buffer, crowded, |lease| engine.slots.unlease(lease, &mut engine.link));
        engine.advance();
        room
    }

    fn lookahead(&self) -> usize {
        crate::recv::lookahead(self.depth)
    }

    fn capacity(&self) -> usize {
        self.depth
    }

    fn close(&mut self, unread: usize) {
        let mut engine = self.engine.lock();
        let gone = Gone { read_all: unread == 0, packets: engine.link.packets_received() };
        engine.link.session.drop_receiver(gone);
        engine.advance();
    }
}
