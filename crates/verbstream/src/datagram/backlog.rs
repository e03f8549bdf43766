//! Reads the send contexts, and keeps track of each message from its commit until it has left.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::NonNull;

use verbstream_proto::{Frame, Frames, MAX_CONTEXTS};
use verbstream_ring::Reader;

use super::Datagram;
use crate::send::FlushTicket;

/// Records are read until this many bursts wait: enough to fill a send queue with lone messages.
const READ_AHEAD: usize = 256;

/// Messages of one length, back to back in a context. With none, it only gives blocks back.
#[derive(Clone, Copy)]
struct Burst {
    context: usize,
    start: NonNull<u8>,
    offset: usize,
    len: usize,
    count: usize,
    immediate: Option<u32>,
    /// The position below which nothing is needed once these have left.
    release: u64,
}

// SAFETY: the pointer is into the memory of a reader, with which a burst stays.
unsafe impl Send for Burst {}

#[derive(Default)]
pub(super) struct Backlog {
    readers: [Option<Reader>; MAX_CONTEXTS],
    /// Oldest first, as is `in_flight`.
    waiting: VecDeque<Burst>,
    in_flight: VecDeque<Burst>,
    next_context: usize,
}

impl Backlog {
    pub(super) fn add_context(&mut self, index: usize, reader: Reader) {
        self.readers[index] = Some(reader);
    }

    /// Reads committed records, one from each context in turn.
    pub(super) fn gather(&mut self) {
        let open = self.readers.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let mut idle = 0;
        while idle < open && self.waiting.len() < READ_AHEAD {
            self.next_context = (self.next_context + 1) % open;
            idle = if self.read_record(self.next_context) { 0 } else { idle + 1 };
        }
        self.accepted(0);
    }

    fn read_record(&mut self, context: usize) -> bool {
        let Some(reader) = &mut self.readers[context] else { return false };
        // Only this process writes the commit words and the frames, so they are never corrupt.
        let Ok(Some(record)) = reader.peek() else { return false };
        reader.advance(&record);
        let (start, offset) = (record.bytes.cast::<u8>(), reader.offset(record.start));
        let whole = Burst {
            context,
            start,
            offset,
            len: 0,
            count: 0,
            immediate: None,
            release: record.end,
        };
        // A voided permit may still be writing to skipped blocks.
        let Some(tag) = record.tag else {
            self.waiting.push_back(whole);
            return true;
        };
        // SAFETY: a committed record is the reader's until it is released.
        let mut frames = Frames::new(tag, unsafe { record.bytes.as_ref() });
        while let Some(Ok(frame)) = frames.next() {
            let (within, len, count, immediate) = match frame {
                Frame::Messages { offset, len, count } => (offset, len, count, None),
                Frame::Piece(piece, data) => (data.start, data.len(), 1, Some(piece.id)),
                Frame::Loan(_) | Frame::Sequence(_) => {
                    unreachable!("a datagram sender writes only messages")
                }
            };
            let release = if frames.is_done() { record.end } else { record.start };
            // SAFETY: the frame lies inside the record.
            let (start, offset) = (unsafe { start.add(within) }, offset + within);
            self.waiting.push_back(Burst {
                context,
                start,
                offset,
                len,
                count,
                immediate,
                release,
            });
        }
        true
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// What was gathered and not yet accepted, oldest first.
    pub(super) fn waiting(&self) -> impl Iterator<Item = Datagram<'_>> + Clone {
        self.waiting.iter().flat_map(|burst| {
            (0..burst.count).map(|index| {
                let skip = index * burst.len;
                // SAFETY: the message is inside a committed record that is not released yet.
                let bytes = unsafe {
                    std::slice::from_raw_parts(burst.start.as_ptr().add(skip), burst.len)
                };
                Datagram {
                    context: burst.context,
                    offset: burst.offset + skip,
                    bytes,
                    immediate: burst.immediate,
                }
            })
        })
    }

    /// The transmitter took the first `count` of those waiting.
    pub(super) fn accepted(&mut self, mut count: usize) {
        while let Some(burst) = self.waiting.front_mut() {
            if burst.count <= count {
                count -= burst.count;
                self.in_flight.extend(self.waiting.pop_front());
                continue;
            }
            if count > 0 {
                self.in_flight.push_back(Burst { count, release: 0, ..*burst });
                let skip = count * burst.len;
                // SAFETY: the burst has more messages than that.
                burst.start = unsafe { burst.start.add(skip) };
                burst.offset += skip;
                burst.count -= count;
            }
            break;
        }
    }

    /// The oldest `count` in flight have left. Returns whether blocks may have been freed.
    pub(super) fn completed(&mut self, mut count: usize) -> bool {
        let before = self.in_flight.len();
        while let Some(burst) = self.in_flight.front_mut() {
            if burst.count > count {
                burst.count -= count;
                break;
            }
            count -= burst.count;
            self.readers[burst.context].iter_mut().for_each(|reader| reader.release(burst.release));
            self.in_flight.pop_front();
        }
        self.in_flight.len() < before
    }

    /// Whether all that was gathered has left.
    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.in_flight.is_empty()
    }

    pub(super) fn has_unread(&self) -> bool {
        self.readers.iter().flatten().any(|reader| matches!(reader.peek(), Ok(Some(_))))
    }

    /// Whether every context is closed, and all of it has left.
    pub(super) fn is_finished(&self) -> bool {
        self.is_idle() && self.readers.iter().flatten().all(Reader::is_finished)
    }

    pub(super) fn start_flush(&self) -> FlushTicket {
        self.readers.each_ref().map(|reader| reader.as_ref().map_or(0, Reader::committed_end))
    }

    /// How far each context has left.
    pub(super) fn released(&self) -> FlushTicket {
        self.readers.each_ref().map(|reader| reader.as_ref().map_or(0, Reader::released))
    }
}
