//! Holds a doubtful packet back until it is confirmed or withdrawn, and those after it for order.

use std::collections::VecDeque;

use super::Packet;
use super::reassembly::Ends;

/// How many more frames may withdraw a packet. It bounds what is held to 4 MiB.
const MAX_FRAMES: u64 = 64;

/// Why a reassembled packet has to wait.
#[derive(Clone, Copy)]
pub(super) struct Doubt {
    pub(super) ticket: u64,
    pub(super) ends: Ends,
    /// The number of the frame that completed it.
    pub(super) frame: u64,
    /// How many pieces it has, if its checksum is bad. It then waits for as long as it may.
    pub(super) bad_pieces: Option<u64>,
}

#[derive(Default)]
pub(super) struct Held(VecDeque<(Packet<'static>, Vec<u8>, Option<Doubt>)>);

impl Held {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn push(&mut self, packet: Packet<'static>, payload: &[u8], doubt: Option<Doubt>) {
        self.0.push_back((packet, payload.to_vec(), doubt));
    }

    /// Returns whether the packet was held.
    pub(super) fn withdraw(&mut self, ticket: u64) -> bool {
        let index =
            self.0.iter().position(|(.., doubt)| doubt.is_some_and(|doubt| doubt.ticket == ticket));
        index.and_then(|index| self.0.remove(index)).is_some()
    }

    /// These hosts have got on to another packet.
    pub(super) fn confirm(&mut self, ends: Ends) {
        for (.., doubt) in &mut self.0 {
            doubt.take_if(|doubt| doubt.ends == ends && doubt.bad_pieces.is_none());
        }
    }

    /// The oldest packet, its payload and its doubt, unless it has to wait for frames after number `frame`.
    pub(super) fn pop(&mut self, frame: u64) -> Option<(Packet<'static>, Vec<u8>, Option<Doubt>)> {
        self.0
            .front()
            .filter(|(.., doubt)| doubt.is_none_or(|doubt| frame - doubt.frame >= MAX_FRAMES))?;
        self.0.pop_front()
    }
}
