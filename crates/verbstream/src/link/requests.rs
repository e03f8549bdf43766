//! The requests of a link that are planned or in flight, and which of them are signalled.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::fabric::{Body, Fabric, Request};
use super::packetizer::Packet;
use crate::error::Result;

/// A request is known to be complete only once it, or a later one, has given a completion.
pub(super) struct Requests {
    /// Oldest first. The last `planned` are not posted yet.
    queue: VecDeque<Request>,
    planned: usize,
    pub(super) next_id: u64,
    /// The posted ones since the last that was signalled.
    pub(super) unsignalled: usize,
    /// The calls to the fabric that posted any.
    pub(super) doorbells: u64,
}

impl Requests {
    pub(super) fn new(depth: usize) -> Self {
        Self {
            queue: VecDeque::with_capacity(depth),
            planned: 0,
            next_id: 0,
            unsignalled: 0,
            doorbells: 0,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.queue.len()
    }

    /// Whether a completion is on its way.
    pub(super) fn awaits_completion(&self) -> bool {
        self.queue.len() > self.unsignalled
    }

    #[inline]
    pub(super) fn plan(&mut self, body: Body) {
        self.queue.push_back(Request { id: self.next_id, body, signalled: false });
        (self.next_id, self.planned) = (self.next_id + 1, self.planned + 1);
    }

    /// What is planned, oldest first.
    #[inline]
    pub(super) fn planned(&self) -> impl ExactSizeIterator<Item = &Request> {
        self.queue.range(self.queue.len() - self.planned..)
    }

    /// Posts what is planned, which is something, as one chain.
    #[inline]
    pub(super) fn post_chain(
        &mut self,
        fabric: &mut impl Fabric,
        signals_last: bool,
    ) -> Result<()> {
        self.queue.back_mut().into_iter().for_each(|last| last.signalled = signals_last);
        self.count_post(signals_last);
        let first = self.queue.len() - std::mem::take(&mut self.planned);
        // SAFETY: a packet's blocks are released only after `complete` has given it.
        unsafe { fabric.post(self.queue.range(first..)) }
    }

    /// Plans and posts `packet` alone, with no chain built. Returns whether it has left already.
    #[inline(always)]
    pub(super) fn post_packet(
        &mut self,
        fabric: &mut impl Fabric,
        packet: Packet,
        signalled: bool,
    ) -> Result<bool> {
        let id = self.next_id;
        // SAFETY: as above.
        if unsafe { fabric.post_packet(id, packet, signalled) }? {
            self.doorbells += 1;
            return Ok(true);
        }
        self.queue.push_back(Request { id, body: Body::Packet(packet), signalled });
        self.next_id += 1;
        self.count_post(signalled);
        Ok(false)
    }

    #[inline(always)]
    fn count_post(&mut self, signalled: bool) {
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
        self.doorbells += 1;
    }

    /// Takes out request `id`, and every request before it.
    pub(super) fn complete(&mut self, id: u64) -> impl Iterator<Item = Body> {
        let done = self.queue.front().map_or(0, |oldest| (id + 1).saturating_sub(oldest.id));
        self.queue.drain(..self.queue.len().min(done as usize)).map(|request| request.body)
    }
}
