//! One read, write or atomic, the checks that it must pass, and its cutting into pieces.

use std::fmt;
use std::sync::Arc;

use verbstream_verbs::RemoteAddress;

use super::{Access, Buffer, Descriptor};
use crate::error::{Error, ErrorKind, Result};

/// One range of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    pub(super) remote: u64,
    pub(super) local: usize,
    pub(super) len: usize,
}

impl Span {
    /// `len` bytes, at offset `remote` in the peer's region and at `local` in the buffer.
    pub const fn new(remote: u64, local: usize, len: usize) -> Self {
        Self { remote, local, len }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Read,
    /// With its immediate data, if it has any.
    Write(Option<u32>),
    CompareAndSwap {
        expected: u64,
        new: u64,
    },
    FetchAdd(u64),
}

impl Verb {
    pub(super) fn right(self) -> Access {
        match self {
            Self::Read => Access::READ,
            Self::Write(_) => Access::WRITE,
            Self::CompareAndSwap { .. } | Self::FetchAdd(_) => Access::ATOMIC,
        }
    }

    fn describe(self, Span { remote, len, .. }: Span) -> String {
        let name = match self {
            Self::Read => "read",
            Self::Write(_) => "write",
            Self::CompareAndSwap { .. } => "compare-and-swap",
            Self::FetchAdd(_) => "fetch-add",
        };
        format!("a {name} of {len} bytes at offset {remote}")
    }
}

/// Part of a span, as a device names it.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub(crate) remote: RemoteAddress,
    /// Its offset in the memory that the buffer is part of.
    pub(crate) local: usize,
    pub(crate) len: usize,
}

pub(crate) struct Work {
    pub(crate) verb: Verb,
    pub(crate) target: Descriptor,
    /// Where each part of the target starts, if it has parts.
    pub(super) parts: Option<Arc<[RemoteAddress]>>,
    /// An atomic has none.
    pub(crate) buffer: Option<Buffer>,
    /// All are checked, and none adjoins the one before it.
    pub(super) spans: Vec<Span>,
    /// The span of the next piece, and the bytes of it that were taken.
    next: (usize, usize),
}

impl Work {
    pub(super) fn new(verb: Verb, target: Descriptor, buffer: Option<Buffer>) -> Self {
        Self { verb, target, parts: None, buffer, spans: Vec::new(), next: (0, 0) }
    }

    /// Refuses what the peer would, since that would end the connection.
    #[inline]
    pub(super) fn add(&mut self, span: Span) -> Result<()> {
        let (right, room) =
            (self.verb.right(), self.buffer.as_ref().map_or(span.len, Buffer::selected_len));
        let refuse = |kind, problem: fmt::Arguments<'_>| {
            Err(Error::new(kind, format_args!("{} {problem}", self.verb.describe(span))))
        };
        if span.remote.checked_add(span.len as u64).is_none_or(|end| end > self.target.len) {
            return refuse(
                ErrorKind::RemoteAccess,
                format_args!(
                    "is out of bounds; stay within the region's {} bytes",
                    self.target.len
                ),
            );
        } else if !self.target.access.contains(right) {
            return refuse(
                ErrorKind::RemoteAccess,
                format_args!(
                    "is not allowed; have the peer expose the region with `Access::{right:?}`"
                ),
            );
        } else if span.local > room || span.len > room - span.local {
            return refuse(
                ErrorKind::InvalidInput,
                format_args!(
                    "does not fit at {} in its buffer; stay within that buffer's {room} bytes",
                    span.local
                ),
            );
        } else if right == Access::ATOMIC
            && !self.locate(span.remote).0.address.is_multiple_of(size_of::<u64>() as u64)
        {
            return refuse(
                ErrorKind::InvalidInput,
                format_args!("is not aligned; use a multiple of 8, in a region that starts at one"),
            );
        }
        match self.spans.last_mut() {
            Some(last)
                if (last.remote + last.len as u64, last.local + last.len)
                    == (span.remote, span.local) =>
            {
                last.len += span.len
            }
            // An empty read could end the connection: Soft-iWARP fails it while it is sending.
            _ if span.len == 0 && !matches!(self.verb, Verb::Write(Some(_))) => {}
            _ => self.spans.push(span),
        }
        Ok(())
    }

    /// The address of `offset` in the target, and the bytes from there to the end of its part.
    #[inline]
    fn locate(&self, offset: u64) -> (RemoteAddress, usize) {
        let Some(parts) = &self.parts else {
            return (self.target.start.offset(offset), usize::MAX);
        };
        let index = (parts.len() as u64 - 1).min(offset >> self.target.part_shift);
        let within = offset - (index << self.target.part_shift);
        (parts[index as usize].offset(within), ((1 << self.target.part_shift) - within) as usize)
    }

    /// The next piece, of at most `most` bytes. It stays so until it is [passed](Self::pass).
    #[inline]
    pub(crate) fn peek(&self, most: usize) -> Option<Piece> {
        let (span, taken) = (self.spans.get(self.next.0)?, self.next.1);
        let (remote, in_part) = self.locate(span.remote + taken as u64);
        let local = self.buffer.as_ref().map_or(0, Buffer::offset) + span.local + taken;
        Some(Piece { remote, local, len: (span.len - taken).min(most).min(in_part) })
    }

    #[inline]
    pub(crate) fn pass(&mut self, piece: Piece) {
        self.next = if self.ends_span(piece) {
            (self.next.0 + 1, 0)
        } else {
            (self.next.0, self.next.1 + piece.len)
        };
    }

    /// Whether `piece`, which is the next, is the last of its span.
    #[inline]
    pub(crate) fn ends_span(&self, piece: Piece) -> bool {
        self.next.1 + piece.len == self.spans[self.next.0].len
    }

    /// Passes and gives pieces, until they have `most` bytes in all.
    pub(crate) fn take(&mut self, mut most: usize) -> impl Iterator<Item = Piece> {
        std::iter::from_fn(move || {
            let piece = self.peek(most).filter(|_| most > 0)?;
            self.pass(piece);
            most -= piece.len;
            Some(piece)
        })
    }

    /// Where in the target the span after the next piece's starts, or 0.
    #[inline]
    pub(super) fn offset_after(&self) -> u64 {
        self.spans.get(self.next.0 + 1).map_or(0, |span| span.remote)
    }

    /// The spans that are not wholly taken.
    pub(crate) fn spans_left(&self) -> usize {
        self.spans.len() - self.next.0
    }

    /// Gives no more pieces.
    pub(crate) fn stop(&mut self) {
        self.next = (self.spans.len(), 0);
    }

    /// A byte of the target, if the peer lets us read that.
    pub(crate) fn readable_byte(&self) -> Option<RemoteAddress> {
        self.target.access.contains(Access::READ).then_some(self.target.start)
    }

    /// The error for a peer that has refused it, which says `how`. The range and the right were checked first.
    pub(crate) fn refusal(&self, how: impl fmt::Display) -> Error {
        let advice = "check that the descriptor came from this peer and that it has not revoked the region, and connect again";
        let what = match self.spans[..] {
            [span] => self.verb.describe(span),
            _ => format!("a transfer of {} spans", self.spans.len()),
        };
        Error::fatal(
            ErrorKind::RemoteAccess,
            format_args!("the peer refused {what}: {how}; {advice}"),
        )
    }
}

/// The work, handed back, and the old value if it was an atomic.
pub(crate) type Outcome = Result<(Work, u64)>;
