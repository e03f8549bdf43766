//! One read, write or atomic, from its submission until the device has finished with it.

use tokio::sync::oneshot;
use verbstream_proto::Link;
use verbstream_verbs::MemoryRegion;
use verbstream_verbs::raw::SendRequest;

use crate::link::SendContexts;
use crate::remote::{Outcome, Verb, Work};
use crate::send::FlushTicket;
use crate::{Error, ErrorKind, Result};

/// A transfer goes in chains of at most this size, so that at most 8 MiB is ahead of a message, and the
/// keepalive hears of progress. A guess.
const CHAIN_LEN: usize = 256 * 1024;
/// Marks the id of a request that is not the last of its chain, whose completion says nothing.
pub(super) const INNER: u64 = 1 << 59;

pub(super) struct Operation {
    pub(super) id: u64,
    pub(super) work: Work,
    /// The messages that its immediate data must not overtake.
    after: Option<Box<FlushTicket>>,
    chains_in_flight: usize,
    /// The peer has carried out a chain.
    pub(super) was_accepted: bool,
    /// Dropped unused, it sends the caller to look at the connection's fault.
    reply: Option<oneshot::Sender<Outcome>>,
}

impl Operation {
    pub(super) fn new(
        id: u64,
        work: Work,
        contexts: &mut SendContexts,
    ) -> (Self, oneshot::Receiver<Outcome>) {
        let after =
            matches!(work.verb, Verb::Write(Some(_))).then(|| Box::new(contexts.start_flush()));
        let (reply, outcome) = oneshot::channel();
        (
            Self { id, work, after, chains_in_flight: 0, was_accepted: false, reply: Some(reply) },
            outcome,
        )
    }

    pub(super) fn registration(&self) -> Option<u64> {
        self.work.buffer.as_ref().map(|buffer| buffer.registration().id)
    }

    pub(super) fn has_unposted(&self) -> bool {
        self.work.spans_left() > 0
    }

    pub(super) fn is_over(&self) -> bool {
        !self.has_unposted() && self.chains_in_flight == 0
    }

    /// Whether the next chain may go. If it carries immediate data, this spends its credit.
    pub(super) fn clear_next_chain(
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
        // Such a write has one span, of which a chain takes one piece.
        let is_last = self.work.peek(CHAIN_LEN).is_some_and(|piece| self.work.ends_span(piece));
        Ok(!is_last || contexts.have_completed(messages) && link.send_immediate())
    }

    /// Adds the next chain to `chain`, in at most `most` requests, which count as posted. The last is `id`.
    /// `region` is the buffer's, or for an atomic has room for the result at `result`. Gives the last one's length.
    #[inline]
    pub(super) fn take_chain<'a>(
        &mut self,
        chain: &mut Vec<SendRequest<'a>>,
        (id, most): (u64, usize),
        region: &'a MemoryRegion,
        result: usize,
    ) -> usize {
        self.chains_in_flight += 1;
        let mut room = CHAIN_LEN;
        while let Some(piece) = self.work.peek(room) {
            self.work.pass(piece);
            room -= piece.len;
            let is_last = room == 0 || chain.len() + 1 == most || !self.has_unposted();
            let id = if is_last { id } else { id | INNER };
            chain.push(match self.work.verb {
                Verb::Read => SendRequest::read(id, region, piece.local, piece.len, piece.remote),
                Verb::Write(immediate) => SendRequest::new(id, region, piece.local, piece.len)
                    .write_to(piece.remote, immediate.filter(|_| !self.has_unposted())),
                Verb::CompareAndSwap { expected, new } => {
                    SendRequest::compare_and_swap(id, region, result, piece.remote, expected, new)
                }
                Verb::FetchAdd(addend) => {
                    SendRequest::fetch_add(id, region, result, piece.remote, addend)
                }
            });
            if is_last {
                return piece.len;
            }
        }
        0
    }

    pub(super) fn complete_chain(&mut self) {
        self.chains_in_flight -= 1;
        self.was_accepted = true;
    }

    /// Posts no more pieces, and tells the caller why if there is one to tell.
    pub(super) fn stop(&mut self, refusal: Option<Error>) {
        self.work.stop();
        if let Some((reply, refusal)) = self.reply.take().zip(refusal) {
            let _ = reply.send(Err(refusal));
        }
    }

    pub(super) fn abandon(&mut self) {
        self.reply = None;
    }

    pub(super) fn finish(self, result: u64) {
        // If the caller has gone, the buffer goes back to its pool.
        if let Some(reply) = self.reply {
            let _ = reply.send(Ok((self.work, result)));
        }
    }
}
