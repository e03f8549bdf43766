//! Finds out what has arrived on iWARP, where a send completes as soon as TCP has it.
//!
//! A probe follows the packets in their stream, so its answer shows that they are in the peer's
//! memory, and that the link works.

use std::collections::VecDeque;

use verbstream_proto::Link;
use verbstream_verbs::RemoteAddress;

use super::feed::Feed;
use crate::send::FlushTicket;

/// A probe follows each this many bytes, so that a slow link keeps answering however much is queued.
/// A guess: two full packets.
const PROBE_EVERY: usize = 32 << 10;
/// Reads in flight. They let a whole send context be on its way.
const MAX_READS: usize = 8;

/// How a peer can be made to answer.
#[derive(Clone, Copy)]
pub(super) enum Method {
    /// By a read of its beacon, which its device answers alone.
    Beacon(RemoteAddress),
    /// By an echo, which its program answers. An empty read would need no beacon, but a Soft-iWARP
    /// peer ends the connection if one arrives while it is sending. So that is kept for a peer that
    /// has fallen silent, as a stopped process does.
    Echo { allows_reads: bool },
}

/// A probe that the poster must send.
pub(super) enum Probe {
    Read(Option<RemoteAddress>),
    /// The link has queued it.
    Echo,
}

pub(super) struct Prober {
    method: Method,
    /// The request id of each read in flight, and how far each context was posted before it.
    reads: VecDeque<(u64, FlushTicket)>,
    /// The same for the echo that is awaited, by its mark.
    echo: Option<(u64, FlushTicket)>,
    /// How far each context was posted at the latest probe, and at the latest that was answered.
    probed: FlushTicket,
    arrived: FlushTicket,
    unprobed_bytes: usize,
    requested: bool,
    peer_is_silent: bool,
    covers_last_word: bool,
}

impl Prober {
    pub(super) fn new(method: Method) -> Self {
        Self {
            method,
            reads: VecDeque::with_capacity(MAX_READS),
            echo: None,
            probed: FlushTicket::default(),
            arrived: FlushTicket::default(),
            unprobed_bytes: 0,
            requested: false,
            peer_is_silent: false,
            covers_last_word: false,
        }
    }

    pub(super) fn beacon(&self) -> Option<RemoteAddress> {
        match self.method {
            Method::Beacon(at) => Some(at),
            Method::Echo { .. } => None,
        }
    }

    /// Asks for a probe, whatever was sent.
    pub(super) fn request(&mut self) {
        self.requested = true;
    }

    /// Reports whether the peer has sent nothing for longer than an echo should take.
    pub(super) fn set_silent(&mut self, is_silent: bool) {
        self.peer_is_silent = is_silent && self.echo.is_some();
    }

    pub(super) fn count_packet(&mut self, len: usize) {
        self.unprobed_bytes += len;
    }

    /// Whether no packet may go before the next probe has.
    pub(super) fn holds_data(&self) -> bool {
        self.unprobed_bytes >= PROBE_EVERY
    }

    /// The slots of the send queue that probes hold.
    pub(super) fn slots(&self) -> usize {
        self.reads.len()
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.requested || self.echo.is_some() || !self.reads.is_empty()
    }

    pub(super) fn has_arrived(&self, ticket: &FlushTicket) -> bool {
        self.arrived.iter().zip(ticket).all(|(arrived, end)| arrived >= end)
    }

    /// Closing a socket can discard what TCP still holds, so the last message needs an answer too.
    /// Returns whether that has just made a probe due.
    pub(super) fn probes_close(&mut self, link: &Link) -> bool {
        let is_due =
            link.session.is_finished() && !std::mem::replace(&mut self.covers_last_word, true);
        self.requested |= is_due;
        is_due
    }

    /// The probe that is due, if one may go. A read must be posted as request `id`.
    pub(super) fn next_probe(
        &mut self,
        id: u64,
        feeds: &[Option<Feed>],
        link: &mut Link,
    ) -> Option<Probe> {
        let flush_waits = |(feed, &probed): (&Option<Feed>, &u64)| {
            feed.as_ref().is_some_and(|feed| feed.flush_end().min(feed.posted()) > probed)
        };
        let is_due =
            self.requested || self.holds_data() || feeds.iter().zip(&self.probed).any(flush_waits);
        let probe = match self.method {
            Method::Beacon(at) if is_due && self.reads.len() < MAX_READS => Probe::Read(Some(at)),
            Method::Echo { allows_reads: true } if self.peer_is_silent && self.reads.is_empty() => {
                Probe::Read(None)
            }
            Method::Echo { .. } if is_due && self.echo.is_none() => Probe::Echo,
            _ => return None,
        };
        for (probed, feed) in self.probed.iter_mut().zip(feeds) {
            *probed = feed.as_ref().map_or(0, Feed::posted);
        }
        (self.unprobed_bytes, self.requested, self.peer_is_silent) = (0, false, false);
        match probe {
            Probe::Read(_) => {
                self.reads.push_back((id, self.probed));
                // The read will show all that it would.
                self.echo = None;
            }
            Probe::Echo => self.echo = Some((link.ask_for_echo(), self.probed)),
        }
        Some(probe)
    }

    /// Takes the completion of any request. Reads complete in their order.
    pub(super) fn complete(&mut self, id: u64) {
        if let Some(&(_, posted)) = self.reads.front().filter(|(read, _)| *read == id) {
            self.reads.pop_front();
            self.note_arrival(&posted);
        }
    }

    /// Returns whether the echo has just come.
    pub(super) fn take_echo(&mut self, link: &Link) -> bool {
        let answered = self.echo.take_if(|(mark, _)| link.has_echoed(*mark));
        answered.inspect(|(_, posted)| self.note_arrival(posted)).is_some()
    }

    fn note_arrival(&mut self, posted: &FlushTicket) {
        for (arrived, &posted) in self.arrived.iter_mut().zip(posted) {
            *arrived = posted.max(*arrived);
        }
        self.peer_is_silent = false;
    }
}
