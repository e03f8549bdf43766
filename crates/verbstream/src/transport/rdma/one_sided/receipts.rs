//! Finds out that a write is in place on iWARP, where it completes as soon as TCP has it.
//!
//! The peer handles its stream in order, and ends it at a write that it refuses. So its answer to
//! anything behind a write is a receipt for it. That is a read of one byte where there is one to read,
//! and otherwise an echo. An empty read would end a connection to a busy Soft-iWARP peer.

use std::collections::VecDeque;
use std::sync::Arc;

use verbstream_proto::Link;
use verbstream_verbs::raw::SendRequest;
use verbstream_verbs::{Memory, MemoryRegion, ProtectionDomain, RemoteAccess, RemoteAddress};

use crate::Result;
use crate::error::Error;

/// Marks the id of a write, whose completion says only that TCP has it. Its receipt has the bare id.
pub(super) const HANDOVER: u64 = 1 << 61;

pub(super) struct Receipts {
    /// The byte that they fill.
    sink: MemoryRegion,
    /// The id and the mark of each that waits for an echo, oldest first.
    unechoed: VecDeque<(u64, u64)>,
    /// The latest write that TCP has taken.
    handed_over: u64,
}

impl Receipts {
    pub(super) fn new(domain: &ProtectionDomain) -> Result<Self> {
        let sink = Memory::new(1)
            .map_err(Into::into)
            .and_then(|memory| domain.register_remote(Arc::new(memory), RemoteAccess::WRITE))
            .map_err(Error::verbs)?;
        Ok(Self { sink, unechoed: VecDeque::new(), handed_over: 0 })
    }

    /// Starts receipt `id`, for all that is posted before it. Gives the read to post, if it is one.
    pub(super) fn follow(
        &mut self,
        id: u64,
        readable: Option<RemoteAddress>,
        link: &mut Link,
    ) -> Option<SendRequest<'_>> {
        if readable.is_none() {
            self.unechoed.push_back((id, link.ask_for_echo()));
        }
        readable.map(|from| SendRequest::read(id, &self.sink, 0, 1, from))
    }

    /// Returns whether `id` was that of a write, which still lacks its receipt.
    pub(super) fn take_handover(&mut self, id: u64) -> bool {
        let is_handover = id & HANDOVER != 0;
        if is_handover {
            self.handed_over = id & !HANDOVER;
        }
        is_handover
    }

    /// Whether TCP is known to have taken request `id`.
    pub(super) fn has_left(&self, id: u64) -> bool {
        id <= self.handed_over
    }

    /// The next receipt that an echo has given.
    pub(super) fn next_echoed(&mut self, link: &Link) -> Option<u64> {
        let &(id, _) = self.unechoed.front().filter(|(_, mark)| link.has_echoed(*mark))?;
        self.unechoed.pop_front();
        Some(id)
    }
}
