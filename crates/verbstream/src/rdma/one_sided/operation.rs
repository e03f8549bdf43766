//! One read, write or atomic, from its submission until the device has finished with it.

use std::fmt;

use tokio::sync::oneshot;
use verbstream_proto::Link;
use verbstream_verbs::MemoryRegion;
use verbstream_verbs::raw::SendRequest;

use crate::rdma::poster::Poster;
use crate::remote::{Access, Buffer, Descriptor};
use crate::send::FlushTicket;
use crate::{Error, ErrorKind, Result};

/// A transfer goes in requests of this size, so that at most 8 MiB is ahead of a message, and the
/// keepalive hears of progress. A guess.
const PIECE_LEN: usize = 256 * 1024;

pub(crate) enum Work {
    Read(Buffer),
    /// With its immediate data, if it has any.
    Write(Buffer, Option<u32>),
    CompareAndSwap {
        expected: u64,
        new: u64,
    },
    FetchAdd(u64),
}

impl Work {
    pub(super) fn buffer(&self) -> Option<&Buffer> {
        match self {
            Self::Read(buffer) | Self::Write(buffer, _) => Some(buffer),
            Self::CompareAndSwap { .. } | Self::FetchAdd(_) => None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.buffer().map_or(size_of::<u64>(), Buffer::selected_len)
    }
}

/// The work, handed back, and the old value if it was an atomic.
pub(super) type Outcome = Result<(Work, u64)>;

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
    /// Dropped unused, it sends the caller to look at the connection's fault.
    reply: Option<oneshot::Sender<Outcome>>,
}

impl Operation {
    pub(super) fn new(
        id: u64,
        work: Work,
        (target, offset): (Descriptor, u64),
        poster: &mut Poster,
    ) -> (Self, oneshot::Receiver<Outcome>) {
        let after = matches!(work, Work::Write(_, Some(_))).then(|| Box::new(poster.start_flush()));
        let (reply, outcome) = oneshot::channel();
        let reply = Some(reply);
        let operation =
            Self { id, work, target, offset, after, next: Some(0), pieces_in_flight: 0, reply };
        (operation, outcome)
    }

    pub(super) fn registration(&self) -> Option<u64> {
        self.work.buffer().map(|buffer| buffer.registration().id)
    }

    pub(super) fn has_unposted(&self) -> bool {
        self.next.is_some()
    }

    pub(super) fn is_over(&self) -> bool {
        self.next.is_none() && self.pieces_in_flight == 0
    }

    /// Whether the next piece may go. If it carries immediate data, this spends its credit.
    pub(super) fn clear_next_piece(&self, link: &mut Link, poster: &Poster) -> Result<bool> {
        let Some(messages) = &self.after else { return Ok(true) };
        if poster.closing {
            let text = "this direction was shut down, so no immediate data can be sent; write before `shutdown`";
            return Err(Error::fatal(ErrorKind::Closed, text));
        }
        if link.session.peer_gone() {
            let text = "the peer dropped its receive queue, so no immediate data can be sent; use a plain `write`";
            return Err(Error::fatal(ErrorKind::PeerClosed, text));
        }
        let is_last = self.work.len() - self.next.unwrap_or(0) <= PIECE_LEN;
        Ok(!is_last || poster.is_flushed(messages) && link.send_immediate())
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

    /// What to mend after the peer has refused this. Its device gives no reason.
    pub(super) fn advice(&self) -> String {
        let (len, right) = (self.target.len(), self.name_and_right().1);
        if self.offset.checked_add(self.work.len() as u64).is_none_or(|end| end > len) {
            format!("stay within the region's {len} bytes")
        } else if !self.target.access().contains(right) {
            format!("have the peer expose the region with `Access::{right:?}`")
        } else {
            "check that the descriptor came from this peer and that it has not revoked the region"
                .into()
        }
    }

    fn name_and_right(&self) -> (&'static str, Access) {
        match self.work {
            Work::Read(_) => ("read", Access::READ),
            Work::Write(..) => ("write", Access::WRITE),
            Work::CompareAndSwap { .. } => ("compare-and-swap", Access::ATOMIC),
            Work::FetchAdd(_) => ("fetch-add", Access::ATOMIC),
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "a {} of {} bytes at offset {}",
            self.name_and_right().0,
            self.work.len(),
            self.offset
        )
    }
}
