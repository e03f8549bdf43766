//! The sending direction: one SEND for each message, posted in chains.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll};

use verbstream_proto::PIECE_PREFIX;
use verbstream_ring::{BLOCK, MAX_CLAIM_BLOCKS};
use verbstream_verbs::raw::{SendQueue, SendRequest};
use verbstream_verbs::{Memory, ProtectionDomain, Transport};

use super::prober::ArrivalReads;
use super::shared::PlainShared;
use crate::datagram::{CONTEXT_LEN, Datagram, Transmitter};
use crate::nic::{Completions, SendRegions, post_error};
use crate::{Error, ErrorKind, Result};

/// Sends in flight, as in perftest.
pub(super) const DEPTH: usize = 128;
/// Larger requests make every slot of the send queue larger.
pub(super) const INLINE_SIZE: u32 = 128;
/// The id of a probe. Every message has 0.
const PROBE: u64 = 1;
/// A message is one claim, with room for its immediate data.
const MAX_SEND_LEN: usize = MAX_CLAIM_BLOCKS * BLOCK - BLOCK;
/// A context holds at least this many of the largest message, less the padding at its wrap.
const MESSAGES_PER_CONTEXT: usize = 4;

pub(super) fn context_len(max_len: usize) -> usize {
    let message = max_len.min(MAX_SEND_LEN) + PIECE_PREFIX;
    CONTEXT_LEN.max((MESSAGES_PER_CONTEXT * message).next_power_of_two())
}

fn lost_messages() -> Error {
    let text = "the connection ended before the peer was known to have every message; check that it \
                is running and posts a long enough receive for each, and connect again";
    Error::fatal(ErrorKind::PeerLost, text)
}

pub(super) struct PlainSender {
    queue: SendQueue,
    completions: Completions,
    regions: SendRegions,
    carries_immediates: bool,
    shared: Arc<PlainShared>,
    pub(super) max_len: usize,
    in_flight: usize,
    /// A message came too late to be posted.
    has_held_back: bool,
    has_heard_of_stop: bool,
    /// Only on iWARP, and only if the peer allows reads.
    pub(super) receipts: Option<ArrivalReads>,
}

impl PlainSender {
    /// Registers the first context, so it blocks.
    pub(super) fn new(
        domain: &ProtectionDomain,
        (queue, completions): (SendQueue, Completions),
        shared: Arc<PlainShared>,
        max_len: usize,
    ) -> Result<Self> {
        Ok(Self {
            queue,
            completions,
            regions: SendRegions::new(domain, context_len(max_len))?,
            carries_immediates: domain.device().transport() == Transport::InfiniBand,
            shared,
            max_len: max_len.min(MAX_SEND_LEN),
            in_flight: 0,
            has_held_back: false,
            has_heard_of_stop: false,
            receipts: None,
        })
    }

    /// Counts the messages that have left. A probe may be among the completions, or due.
    fn reap(&mut self) -> Result<usize> {
        let (mut count, mut is_answered) = (0, false);
        self.completions.drain(|completion| {
            if completion.status().is_success() {
                let is_probe = completion.id() == PROBE;
                count += self.queue.complete(completion) - usize::from(is_probe);
                is_answered |= is_probe;
            } else {
                self.shared.note_failure(completion.status(), false);
            }
            Ok(())
        })?;
        self.in_flight -= count;
        let Some(receipts) = &mut self.receipts else { return Ok(count) };
        receipts.complete(count, is_answered, &self.shared);
        if receipts.take_turn(self.in_flight, self.queue.free_slots() > 0, &self.shared) {
            // SAFETY: it names no memory.
            let posted = unsafe { self.queue.post([SendRequest::empty_read(PROBE)]) };
            posted.map_err(post_error).inspect_err(|error| self.shared.stop(Err(error.clone())))?;
        }
        Ok(count)
    }

    /// Why nothing more can be sent, once the link has stopped or hung up.
    fn refusal(&self) -> Error {
        if let Some(Err(error)) = self.shared.lifecycle.outcome().cloned() {
            return error;
        }
        let is_unconfirmed = self.receipts.as_ref().is_some_and(|it| !it.unconfirmed().is_empty());
        if self.shared.is_iwarp && (self.in_flight > 0 || self.has_held_back || is_unconfirmed) {
            return lost_messages();
        }
        let text = "the peer has disconnected, so nothing more can be sent; stop sending, or connect again";
        Error::fatal(ErrorKind::PeerClosed, text)
    }
}

// SAFETY: each context is a zeroed mapping of its own, of which the device reads only what is posted.
unsafe impl Transmitter for PlainSender {
    fn context_len(&self) -> usize {
        context_len(self.max_len)
    }

    fn carries_immediates(&self) -> bool {
        self.carries_immediates
    }

    fn open_context(&mut self, index: usize) -> Result<Arc<Memory>> {
        self.regions.open(index)
    }

    fn transmit<'a>(
        &mut self,
        messages: impl Iterator<Item = Datagram<'a>> + Clone,
    ) -> Result<usize> {
        // The driver finds the cause, and `poll_notified` then reports it.
        if !self.shared.is_live() {
            self.has_held_back = true;
            return Ok(0);
        }
        let mut messages = messages.peekable();
        let requests = std::iter::from_fn(|| {
            let Datagram { context, offset, bytes, immediate } = messages.next()?;
            let send = self.regions.request(context, offset, bytes.len());
            // A chain that fills the queue is cut short, and its last request signalled for us.
            Some(send.with_immediate(immediate).signalled(messages.peek().is_none()))
        });
        // SAFETY: blocks are reused only after `completed` has counted their messages. A region's
        // memory stays mapped until it is deregistered.
        let posted = unsafe { self.queue.post(requests) }.map_err(post_error);
        let posted = posted.inspect_err(|error| self.shared.stop(Err(error.clone())))?;
        self.in_flight += posted;
        Ok(posted)
    }

    fn completed(&mut self) -> Result<usize> {
        self.reap()
    }

    fn needs_receipts(&self) -> bool {
        self.receipts.is_some()
    }

    fn unconfirmed(&mut self) -> Result<Range<u64>> {
        // With nothing in flight nobody calls `completed`, which then has nothing to count.
        if self.in_flight == 0 {
            self.reap()?;
        }
        Ok(self.receipts.as_ref().map_or(0..0, ArrivalReads::unconfirmed))
    }

    fn ask_for_receipt(&mut self) {
        self.receipts.iter_mut().for_each(|receipts| receipts.ask(&self.shared));
    }

    fn arm(&mut self) -> Result<()> {
        self.completions.arm()
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if !self.has_heard_of_stop {
            if self.shared.sender.poll_notified(cx).is_pending() {
                return self.completions.poll_notified(cx);
            }
            let outcome = self.shared.lifecycle.outcome().cloned();
            outcome.clone().unwrap_or(Ok(()))?;
            self.has_heard_of_stop = outcome.is_some() || self.shared.read(|state| state.hung_up);
            // What completed before a disconnect still counts, so look once more.
            return Poll::Ready(Ok(()));
        }
        Poll::Ready(Err(self.refusal()))
    }

    fn too_large(len: usize, limit: usize) -> String {
        format!(
            "the message has {len} bytes, and this plain connection sends {limit}; split it, or raise \
             `Config::max_message_size`, up to {MAX_SEND_LEN} for sends"
        )
    }
}

impl Drop for PlainSender {
    fn drop(&mut self) {
        if self.in_flight > 0 || self.receipts.as_ref().is_some_and(ArrivalReads::is_probing) {
            let text =
                "sends were abandoned, which ends a plain connection; see the sender's error";
            // A request of ours may be what ended it, and cut off the peer's messages.
            let hung_up = self.shared.read(|state| state.hung_up);
            let error = if hung_up { lost_messages() } else { Error::new(ErrorKind::Closed, text) };
            self.shared.stop(Err(error));
        }
        self.shared.change(|state| state.sending_over = true);
    }
}
