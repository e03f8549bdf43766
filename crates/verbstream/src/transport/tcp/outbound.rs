//! Writes requests to the stream from where they lie. One completes once the kernel has all of it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, send, sendmsg};
use verbstream_pages::Memory;
use verbstream_proto::{
    CONTROL_LEN, MAX_CONTEXTS, PREFIX_LEN, length_prefix, loan_prefix, progress_prefix,
};

use crate::error::{Error, ErrorKind, Result};
use crate::link::{Body, Request};
use crate::send::Outgoing;

/// Enough for half of the default window in one write, with the link's control messages.
pub(super) const SEND_DEPTH: usize = 40;
/// A lone packet of up to this length is copied behind its prefix, since the kernel takes one buffer
/// more cheaply than two. A guess.
const SMALL_LEN: usize = 256;
const FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

struct Unwritten {
    prefix: [u8; PREFIX_LEN],
    /// `None` for a prefix that stands alone, or for the bytes of the pool that are `loan`.
    request: Option<Request>,
    loan: Range<usize>,
    /// The data of a piece that is no longer borrowed.
    copy: Option<Box<[u8]>>,
}

#[derive(Default)]
pub(super) struct Outbound {
    contexts: [Option<Arc<Memory>>; MAX_CONTEXTS],
    pool: Option<Arc<Memory>>,
    queue: VecDeque<Unwritten>,
    /// The bytes of the first in `queue` that the kernel has.
    written: usize,
    /// The latest signalled request that is written, until it is reported.
    completed: Option<u64>,
    /// A packet is written and not yet covered by a signalled request.
    has_uncovered_packet: bool,
    /// The link waits for `completed`, as it never does for control messages alone.
    is_awaited: bool,
    /// The bytes of all that has left `queue`.
    total: u64,
}

impl Outbound {
    pub(super) fn open_context(&mut self, index: usize, len: usize) -> Result<Arc<Memory>> {
        let memory = Memory::new(len).map_err(Error::mapping)?;
        Ok(self.contexts[index].insert(Arc::new(memory)).clone())
    }

    /// Queues a request, or with `None` a keepalive.
    ///
    /// # Safety
    ///
    /// A packet lies in its context, and is not written until its completion is taken. Borrowed
    /// bytes last until [`copy_borrowed`](Self::copy_borrowed).
    pub(super) unsafe fn push(&mut self, request: Option<Request>) {
        let len = match request.map(|request| request.body) {
            Some(Body::Packet(packet)) => packet.len,
            Some(Body::Piece { head, data } | Body::LastWord { head, data }) => {
                head.len() + data.0.len()
            }
            Some(Body::Control { .. }) => CONTROL_LEN,
            _ => 0,
        };
        self.queue.push_back(Unwritten {
            prefix: length_prefix(len),
            request,
            loan: 0..0,
            copy: None,
        });
    }

    /// Queues a report of how much has arrived.
    pub(super) fn push_progress(&mut self, received: u64) {
        let prefix = progress_prefix(received);
        self.queue.push_back(Unwritten { prefix, request: None, loan: 0..0, copy: None });
    }

    /// Queues the bytes of a loan. If they are not in the pool yet, it writes what the socket takes
    /// from where they lie, and copies only the rest.
    ///
    /// # Safety
    ///
    /// The pool is the same each time. Nothing else uses the loan's range until the peer has it.
    pub(super) unsafe fn push_loan(&mut self, socket: BorrowedFd<'_>, loan: &Outgoing<'_>) {
        let &Outgoing { pool, offset, frame, uncopied } = loan;
        let (pool, prefix) = (
            self.pool.get_or_insert_with(|| pool.memory.clone()),
            loan_prefix(frame.first, frame.len),
        );
        if let Some(mut rest) = uncopied.map(|bytes| &bytes[..frame.len]) {
            if self.queue.is_empty() {
                let slices = [&prefix, rest].map(IoSlice::new);
                // A failure shows again in the write that follows.
                self.written = sendmsg(socket, &slices, &mut SendAncillaryBuffer::default(), FLAGS)
                    .unwrap_or(0);
                rest = &rest[self.written.saturating_sub(PREFIX_LEN)..];
            }
            // SAFETY: the caller's promise, and this is the end of that range.
            unsafe {
                pool.as_ptr()
                    .add(offset + frame.len - rest.len())
                    .copy_from(rest.as_ptr(), rest.len())
            };
        }
        self.queue.push_back(Unwritten {
            prefix,
            request: None,
            loan: offset..offset + frame.len,
            copy: None,
        });
    }

    /// Copies the borrowed bytes that the socket has not taken.
    #[inline]
    pub(super) fn copy_borrowed(&mut self) {
        for Unwritten { request, copy, .. } in &mut self.queue {
            if let Some(Request {
                body: Body::Piece { data, .. } | Body::LastWord { data, .. },
                ..
            }) = request
            {
                // SAFETY: the promise of `push`.
                copy.get_or_insert_with(|| unsafe { data.0.as_ref() }.into());
            }
        }
    }

    pub(super) fn bytes_written(&self) -> u64 {
        self.total + self.written as u64
    }

    /// Whether the socket had no room for all of it.
    pub(super) fn is_blocked(&self) -> bool {
        !self.queue.is_empty()
    }

    pub(super) fn is_completion_awaited(&self) -> bool {
        self.is_awaited
    }

    pub(super) fn take_completion(&mut self) -> Option<u64> {
        self.is_awaited = false;
        self.completed.take()
    }

    /// Writes as much as the socket takes.
    #[inline]
    pub(super) fn write(&mut self, socket: BorrowedFd<'_>) -> Result<()> {
        loop {
            let queued = self.queue.len();
            self.write_once(socket)?;
            // Only loans can make the queue longer than one system call takes.
            if self.queue.is_empty() || queued - self.queue.len() < SEND_DEPTH {
                return Ok(());
            }
        }
    }

    #[inline]
    fn write_once(&mut self, socket: BorrowedFd<'_>) -> Result<()> {
        let small = self.queue.front().filter(|_| self.queue.len() == 1 && self.written == 0);
        let written = match small.map(|unwritten| self.parts(unwritten)) {
            Some([prefix, [], body]) if (1..=SMALL_LEN).contains(&body.len()) => {
                let mut bytes = [0; PREFIX_LEN + SMALL_LEN];
                bytes[..PREFIX_LEN].copy_from_slice(prefix);
                bytes[PREFIX_LEN..][..body.len()].copy_from_slice(body);
                send(socket, &bytes[..PREFIX_LEN + body.len()], FLAGS)
            }
            _ => self.write_vectored(socket),
        };
        match written {
            Ok(len) => self.written += len,
            Err(Errno::AGAIN) => {}
            Err(error) => return Err(broken(error)),
        }
        self.complete_written();
        Ok(())
    }

    #[inline(never)]
    fn write_vectored(&self, socket: BorrowedFd<'_>) -> rustix::io::Result<usize> {
        let mut slices = [IoSlice::new(&[]); 3 * (SEND_DEPTH + 1)];
        let parts = self.queue.iter().flat_map(|unwritten| self.parts(unwritten));
        let parts = parts.filter(|part| !part.is_empty());
        let count = slices.iter_mut().zip(parts).map(|(to, part)| *to = IoSlice::new(part)).count();
        let mut slices = &mut slices[..count];
        IoSlice::advance_slices(&mut slices, self.written);
        if slices.is_empty() {
            return Ok(0);
        }
        sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), FLAGS)
    }

    #[inline]
    fn complete_written(&mut self) {
        while let Some(first) = self.queue.front() {
            let len = self.parts(first).iter().map(|part| part.len()).sum();
            let Some(rest) = self.written.checked_sub(len) else { break };
            if let Some(Request { id, body, signalled }) = first.request {
                self.has_uncovered_packet |= matches!(body, Body::Packet(_) | Body::Piece { .. });
                if signalled {
                    self.completed = Some(id);
                    self.is_awaited |= std::mem::take(&mut self.has_uncovered_packet);
                }
            }
            (self.written, self.total) = (rest, self.total + len as u64);
            self.queue.pop_front();
        }
    }

    #[inline]
    fn parts<'a>(&'a self, unwritten: &'a Unwritten) -> [&'a [u8]; 3] {
        match unwritten.request.as_ref().map(|request| &request.body) {
            Some(Body::Packet(packet)) => {
                let context = self.contexts[packet.context].as_ref().expect("it was opened");
                // SAFETY: the promise of `push`.
                [&unwritten.prefix, &[], unsafe { packet.bytes(context) }]
            }
            Some(Body::Piece { head, data } | Body::LastWord { head, data }) => {
                match &unwritten.copy {
                    Some(copy) => [&unwritten.prefix, head, copy],
                    // SAFETY: as above.
                    None => [&unwritten.prefix, head, unsafe { data.0.as_ref() }],
                }
            }
            Some(Body::Control { bytes, .. }) => [&unwritten.prefix, &[], bytes],
            Some(Body::Nothing | Body::Read | Body::Write { .. }) => [&[]; 3],
            None => {
                let (start, len) = (unwritten.loan.start, unwritten.loan.len());
                let loan = self.pool.as_ref().map_or(&[][..], |pool| {
                    // SAFETY: the promise of `push_loan`.
                    unsafe { std::slice::from_raw_parts(pool.as_ptr().add(start), len) }
                });
                [
                    &unwritten.prefix,
                    loan,
                    &[0; PREFIX_LEN][..len.next_multiple_of(PREFIX_LEN) - len],
                ]
            }
        }
    }
}

#[cold]
pub(super) fn broken(error: impl Into<io::Error>) -> Error {
    let error = error.into();
    if error.kind() == io::ErrorKind::TimedOut {
        let text = "the kernel gave up on a link that did not answer; check that the peer runs and \
                    can be reached, or raise `Config::link_timeout`";
        return Error::fatal(ErrorKind::TimedOut, text).caused_by(error);
    }
    Error::peer_lost(&error).caused_by(error)
}
