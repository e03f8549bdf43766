//! One read, write or atomic, from its submission until the device has finished with it.

use std::fmt;

use tokio::sync::oneshot;
use verbstream_proto::Link;
use verbstream_verbs::raw::SendRequest;
use verbstream_verbs::{MemoryRegion, RemoteAddress};

use crate::link::SendContexts;
use crate::remote::{Access, Descriptor, Outcome, Work};
use crate::send::FlushTicket;
use crate::{Error, ErrorKind, Result};

/// A transfer goes in requests of this size, so that at most 8 MiB is ahead of a message, and the
/// keepalive hears of progress. A guess.
const PIECE_LEN: usize = 256 * 1024;
const SMALLEST_MTU: usize = 256;

pub(super) struct Operation {
    pub(super) id: u64,
    work: Work,
    target: Descriptor,
    offset: u64,
    /// The messages that its immediate data must not overtake.
    after: Option<Box<FlushTicket>>,
    /// Where the next piece starts, if there is to be one.
    next: Option<usize>,
    pieces_in_flight: usize,
    /// The peer has carried out a piece.
    pub(super) was_accepted: bool,
    /// Dropped unused, it sends the caller to look at the connection's fault.
    reply: Option<oneshot::Sender<Outcome>>,
}

impl Operation {
    pub(super) fn new(
        id: u64,
        work: Work,
        (target, offset): (Descriptor, u64),
        contexts: &mut SendContexts,
    ) -> (Self, oneshot::Receiver<Outcome>) {
        let after =
            matches!(work, Work::Write(_, Some(_))).then(|| Box::new(contexts.start_flush()));
        let (reply, outcome) = oneshot::channel();
        let reply = Some(reply);
        let operation = Self {
            id,
            work,
            target,
            offset,
            after,
            next: Some(0),
            pieces_in_flight: 0,
            was_accepted: false,
            reply,
        };
        (operation, outcome)
    }

    pub(super) fn registration(&self) -> Option<u64> {
        self.work.buffer().map(|buffer| buffer.registration().id)
    }

    pub(super) fn is_write(&self) -> bool {
        matches!(self.work, Work::Write(..))
    }

    /// Whether it is a read whose answer may take several packets.
    pub(super) fn is_long_read(&self) -> bool {
        matches!(self.work, Work::Read(_)) && self.work.len() > SMALLEST_MTU
    }

    /// A byte of its region, if the peer lets us read that.
    pub(super) fn readable_byte(&self) -> Option<RemoteAddress> {
        self.target.access().contains(Access::READ).then_some(self.target.start)
    }

    pub(super) fn has_unposted(&self) -> bool {
        self.next.is_some()
    }

    pub(super) fn is_over(&self) -> bool {
        self.next.is_none() && self.pieces_in_flight == 0
    }

    /// Whether the next piece may go. If it carries immediate data, this spends its credit.
    pub(super) fn clear_next_piece(
        &self,
        link: &mut Link,
        contexts: &SendContexts,
    ) -> Result<bool> {
        let Some(messages) = &self.after else { return Ok(true) };
        if contexts.ending.is_some() {
            let text = "this direction was shut down, so no immediate data can be sent; write before `shutdown`";
            return Err(Error::fatal(ErrorKind::Closed, text));
        }
        if link.session.peer_gone() {
            let text = "the peer dropped its receive queue, so no immediate data can be sent; use a plain `write`";
            return Err(Error::fatal(ErrorKind::PeerClosed, text));
        }
        let is_last = self.work.len() - self.next.unwrap_or(0) <= PIECE_LEN;
        Ok(!is_last || contexts.have_completed(messages) && link.send_immediate())
    }

    /// The next piece, which counts as posted. `region` is the buffer's, or for an atomic has room
    /// for the result at `result`.
    pub(super) fn take_piece<'a>(
        &mut self,
        id: u64,
        region: &'a MemoryRegion,
        result: usize,
    ) -> SendRequest<'a> {
        let start = self.next.unwrap_or(0);
        let len = (self.work.len() - start).min(PIECE_LEN);
        self.next = Some(start + len).filter(|&next| next < self.work.len());
        self.pieces_in_flight += 1;
        let remote = self.target.start.offset(self.offset).offset(start as u64);
        match self.work {
            Work::Read(ref buffer) => {
                SendRequest::read(id, region, buffer.offset() + start, len, remote)
            }
            Work::Write(ref buffer, immediate) => {
                SendRequest::new(id, region, buffer.offset() + start, len)
                    .write_to(remote, immediate.filter(|_| self.next.is_none()))
            }
            Work::CompareAndSwap { expected, new } => {
                SendRequest::compare_and_swap(id, region, result, remote, expected, new)
            }
            Work::FetchAdd(addend) => SendRequest::fetch_add(id, region, result, remote, addend),
        }
    }

    pub(super) fn complete_piece(&mut self) {
        self.pieces_in_flight -= 1;
        self.was_accepted = true;
    }

    /// Posts no more pieces, and tells the caller why if there is one to tell.
    pub(super) fn stop(&mut self, refusal: Option<Error>) {
        self.next = None;
        if let Some((reply, refusal)) = self.reply.take().zip(refusal) {
            let _ = reply.send(Err(refusal));
        }
    }

    pub(super) fn abandon(&mut self) {
        self.reply = None;
    }

    pub(super) fn finish(self, result: u64) {
        // If the caller has gone, the buffer goes back to its pool.
        let _ = self.reply.map(|reply| reply.send(Ok((self.work, result))));
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.work.describe(self.offset))
    }
}
