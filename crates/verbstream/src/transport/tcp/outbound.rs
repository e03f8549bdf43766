//! Writes requests to the stream from where they lie. One completes once the kernel has all of it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use verbstream_proto::{CONTROL_LEN, MAX_CONTEXTS, PREFIX_LEN, length_prefix};
use verbstream_verbs::Memory;

use crate::error::{Error, Result};
use crate::link::{Body, CONTEXT_LEN, Request};

/// Enough for a context of full packets and then some, with the link's control messages.
pub(super) const SEND_DEPTH: usize = 40;

struct Unwritten {
    prefix: [u8; PREFIX_LEN],
    /// `None` for a keepalive.
    request: Option<Request>,
}

#[derive(Default)]
pub(super) struct Outbound {
    contexts: [Option<Arc<Memory>>; MAX_CONTEXTS],
    queue: VecDeque<Unwritten>,
    /// The bytes of the first in `queue` that the kernel has.
    written: usize,
    /// The latest signalled request that is written, until it is reported.
    completed: Option<u64>,
    /// A packet is written and not yet covered by a signalled request.
    has_uncovered_packet: bool,
    /// The link waits for `completed`, as it never does for control messages alone.
    is_awaited: bool,
}

impl Outbound {
    pub(super) fn open_context(&mut self, index: usize) -> Result<Arc<Memory>> {
        let memory = Memory::new(CONTEXT_LEN).map_err(Error::verbs)?;
        Ok(self.contexts[index].insert(Arc::new(memory)).clone())
    }

    /// Queues a request, or with `None` a keepalive.
    ///
    /// # Safety
    ///
    /// A packet lies in its context, and is not written until its completion is taken.
    pub(super) unsafe fn push(&mut self, request: Option<Request>) {
        let len = match request.map(|request| request.body) {
            Some(Body::Packet(packet)) => packet.len,
            Some(Body::Control { .. }) => CONTROL_LEN,
            _ => 0,
        };
        self.queue.push_back(Unwritten { prefix: length_prefix(len), request });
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

    /// Writes as much as the socket takes, in one system call.
    pub(super) fn write(&mut self, socket: BorrowedFd<'_>) -> Result<()> {
        let mut slices = [IoSlice::new(&[]); 2 * (SEND_DEPTH + 1)];
        let parts = self.queue.iter().flat_map(|unwritten| self.parts(unwritten));
        let count = slices.iter_mut().zip(parts).map(|(to, part)| *to = IoSlice::new(part)).count();
        let mut slices = &mut slices[..count];
        IoSlice::advance_slices(&mut slices, self.written);
        if !slices.is_empty() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match sendmsg(socket, slices, &mut SendAncillaryBuffer::default(), flags) {
                Ok(len) => self.written += len,
                Err(Errno::AGAIN) => {}
                Err(error) => return Err(broken(error)),
            }
        }
        while let Some(first) = self.queue.front() {
            let len = self.parts(first).iter().map(|part| part.len()).sum();
            let Some(rest) = self.written.checked_sub(len) else { break };
            if let Some(Request { id, body, signalled }) = first.request {
                self.has_uncovered_packet |= matches!(body, Body::Packet(_));
                if signalled {
                    self.completed = Some(id);
                    self.is_awaited |= std::mem::take(&mut self.has_uncovered_packet);
                }
            }
            self.written = rest;
            self.queue.pop_front();
        }
        Ok(())
    }

    fn parts<'a>(&'a self, unwritten: &'a Unwritten) -> [&'a [u8]; 2] {
        match unwritten.request.as_ref().map(|request| &request.body) {
            Some(Body::Packet(packet)) => {
                let context = self.contexts[packet.context].as_ref().expect("it was opened");
                // SAFETY: the promise of `push`.
                [&unwritten.prefix, unsafe { packet.bytes(context) }]
            }
            Some(Body::Control { bytes, .. }) => [&unwritten.prefix, bytes],
            Some(Body::Nothing | Body::Read { .. }) => [&[], &[]],
            None => [&unwritten.prefix, &[]],
        }
    }
}

#[cold]
pub(super) fn broken(error: impl Into<io::Error>) -> Error {
    let error = error.into();
    Error::peer_lost(&error).caused_by(error)
}
