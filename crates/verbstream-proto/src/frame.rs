//! The frames inside a record. The header of the first is the record's tag; others precede their
//! payloads. A header is `count:12 more:1 kind:2 len:21`, down to bit 0.

use std::ops::Range;

use crate::{LOAN_FRAME_LEN, LoanFrame, Violation, read_once, read_u32};

pub(crate) const HEADER_LEN: usize = 8;
pub(crate) const MAX_COUNT: usize = (1 << 12) - 1;
pub(crate) const MAX_LEN: usize = (1 << KIND_SHIFT) - 1;
/// Another frame follows this one.
pub(crate) const MORE: u64 = 1 << 23;
const KIND_SHIFT: u32 = 21;
const COUNT_SHIFT: u32 = 24;
const MESSAGES: u64 = 0;
const FIRST_PIECE: u64 = 1;
const NEXT_PIECE: u64 = 2;
/// Any later kind, which its first byte names.
const ESCAPE: u64 = 3;

/// The tag of a record that is one [`LoanFrame`].
pub const LOAN_TAG: u64 = 1 << COUNT_SHIFT | ESCAPE << KIND_SHIFT | LOAN_FRAME_LEN as u64;
/// The tag of a record that is one [`Frame::Sequence`], whose body is that number.
pub const SEQUENCE_TAG: u64 = 1 << COUNT_SHIFT | ESCAPE << KIND_SHIFT | 8;

/// The bytes before a piece's data: its message's id and total length.
pub const PIECE_PREFIX: usize = 8;

/// A piece of a large message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Counts the large messages of a context, and wraps.
    pub id: u32,
    /// The length of the whole message.
    pub total: usize,
    /// Whether the message starts here.
    pub first: bool,
}

/// Where one message lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// Its first byte.
    pub offset: u32,
    /// Its length.
    pub len: u32,
}

/// One frame. Its offsets are within the record's body, and were checked against its length.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// Messages of one length, back to back.
    Messages {
        /// Where the first starts.
        offset: usize,
        /// The length of each.
        len: usize,
        /// How many: at least one.
        count: usize,
    },
    /// A piece, and where its data is.
    Piece(Piece, Range<usize>),
    /// A message in a pool, against which it is not checked yet.
    Loan(LoanFrame),
    /// The number of the next message, from a publisher. Later ones count on from it.
    Sequence(u64),
}

#[inline]
pub(crate) fn messages_header(len: usize, count: usize) -> u64 {
    (count as u64) << COUNT_SHIFT | MESSAGES << KIND_SHIFT | len as u64
}

/// The tag of a record whose body is one message of `len` bytes, below 2 MiB.
#[inline]
pub fn lone_message_tag(len: usize) -> u64 {
    messages_header(len, 1)
}

/// The inverse of [`lone_message_tag`], if `tag` is one and its length is at most `room`.
#[inline]
pub fn lone_message_within(tag: u64, room: usize) -> Option<usize> {
    let len = tag ^ lone_message_tag(0);
    (len <= room.min(MAX_LEN) as u64).then_some(len as usize)
}

/// The length and the count of the messages of a record that has no other frame, if they fit `room`.
#[inline]
pub fn alike_messages_within(tag: u64, room: usize) -> Option<(usize, usize)> {
    let (len, count) = (tag as usize & MAX_LEN, (tag >> COUNT_SHIFT) as usize & MAX_COUNT);
    (tag == messages_header(len, count) && count > 0 && len * count <= room).then_some((len, count))
}

/// Writes a piece to the start of `body`, which must have room. Returns the bytes used and the tag.
pub fn write_piece(body: &mut [u8], piece: Piece, data: &[u8]) -> (usize, u64) {
    let len = PIECE_PREFIX + data.len();
    body[..4].copy_from_slice(&piece.id.to_le_bytes());
    body[4..8].copy_from_slice(&(piece.total as u32).to_le_bytes());
    body[PIECE_PREFIX..len].copy_from_slice(data);
    let kind = if piece.first { FIRST_PIECE } else { NEXT_PIECE };
    (len, 1 << COUNT_SHIFT | kind << KIND_SHIFT | len as u64)
}

/// The frames of one record. It ends after the first violation.
#[derive(Debug)]
pub struct Frames<'a> {
    body: &'a [u8],
    offset: usize,
    header: Option<Result<u64, Violation>>,
}

impl<'a> Frames<'a> {
    /// The frames of the record with this tag and body.
    #[inline]
    pub fn new(tag: u64, body: &'a [u8]) -> Self {
        Self { body, offset: 0, header: Some(Ok(tag)) }
    }

    /// Whether the frame given last was the record's last.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.header.is_none()
    }

    /// Passes the next frames for as long as each holds one message and has another frame behind
    /// it. Fills `spans` with where those messages lie, `base` added, and says how many there were.
    #[inline]
    pub fn take_lone(&mut self, spans: &mut [Span], base: u32) -> usize {
        let Some(Ok(mut header)) = self.header else { return 0 };
        let (mut offset, mut taken) = (self.offset, 0);
        for span in spans {
            let len = header ^ (lone_message_tag(0) | MORE);
            let end = offset.wrapping_add(len as usize);
            let Some(next) = (len <= MAX_LEN as u64).then(|| read_once(self.body, end)).flatten()
            else {
                break;
            };
            *span = Span { offset: base + offset as u32, len: len as u32 };
            (header, offset, taken) = (u64::from_le_bytes(next), end + HEADER_LEN, taken + 1);
        }
        (self.header, self.offset) = (Some(Ok(header)), offset);
        taken
    }

    #[inline]
    fn frame(&mut self, header: u64) -> Result<Frame, Violation> {
        const OVERRUN: Violation = Violation("a frame runs past the end of its record");
        const UNKNOWN: Violation = Violation("a frame has an unknown kind or an impossible count");
        let (offset, len) = (self.offset, header as usize & MAX_LEN);
        let count = (header >> COUNT_SHIFT) as usize & MAX_COUNT;
        let end = offset.saturating_add(len.saturating_mul(count));
        if end > self.body.len() {
            return Err(OVERRUN);
        }
        let frame = match header >> KIND_SHIFT & 3 {
            MESSAGES if count > 0 => Frame::Messages { offset, len, count },
            kind @ (FIRST_PIECE | NEXT_PIECE) if count == 1 && len >= PIECE_PREFIX => {
                let id = read_u32(self.body, offset).ok_or(OVERRUN)?;
                let total = read_u32(self.body, offset + 4).ok_or(OVERRUN)? as usize;
                Frame::Piece(
                    Piece { id, total, first: kind == FIRST_PIECE },
                    offset + PIECE_PREFIX..end,
                )
            }
            _ if header == SEQUENCE_TAG => Frame::Sequence(
                read_once(self.body, offset).map(u64::from_le_bytes).ok_or(OVERRUN)?,
            ),
            _ if header == LOAN_TAG => {
                Frame::Loan(LoanFrame::decode(&self.body[offset..]).ok_or(UNKNOWN)?)
            }
            _ => return Err(UNKNOWN),
        };
        if header & MORE != 0 {
            self.header = Some(read_once(self.body, end).map(u64::from_le_bytes).ok_or(OVERRUN));
            self.offset = end + HEADER_LEN;
        }
        Ok(frame)
    }
}

impl Iterator for Frames<'_> {
    type Item = Result<Frame, Violation>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        Some(self.header.take()?.and_then(|header| self.frame(header)))
    }
}
