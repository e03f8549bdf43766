//! Packs messages into one record.

use crate::frame::{HEADER_LEN, MAX_COUNT, MAX_LEN, MORE, messages_header};

/// After this many neighbours of one length, more are expected. A guess.
const ALIKE_STREAK: usize = 8;

/// Fills a record's body. Neighbours of equal length share one header.
#[derive(Debug)]
pub struct Packer<'a> {
    body: &'a mut [u8],
    used: usize,
    tag: u64,
    /// The open frame. The first has its header in the tag, and none in the body.
    header_at: Option<usize>,
    len: usize,
    count: usize,
    /// The bytes of the messages in the frames before it.
    closed_bytes: usize,
}

impl<'a> Packer<'a> {
    /// An empty record. It uses at most 2 MiB of `body`.
    #[inline]
    pub fn new(body: &'a mut [u8]) -> Self {
        let usable = body.len().min(MAX_LEN);
        Self {
            body: &mut body[..usable],
            used: 0,
            tag: 0,
            header_at: None,
            len: 0,
            count: 0,
            closed_bytes: 0,
        }
    }

    /// Appends `message`, or returns `false` if it does not fit.
    #[inline]
    pub fn push(&mut self, message: &[u8]) -> bool {
        let joins = (message.len() == self.len && self.count < MAX_COUNT) || self.count == 0;
        let start = if joins { self.used } else { self.used + HEADER_LEN };
        let Some(room) = self.body.get_mut(start..start + message.len()) else { return false };
        copy_message(room, message);
        if !joins {
            self.close_frame(MORE);
            self.closed_bytes += self.len * self.count;
            self.header_at = Some(self.used);
            self.count = 0;
        }
        self.used = start + message.len();
        self.len = message.len();
        self.count += 1;
        true
    }

    /// Appends messages for as long as they fit and are at most `max_len`. Returns how many, and the
    /// first that was not taken. The record must hold a message already.
    #[inline]
    pub fn extend<T: AsRef<[u8]>>(
        &mut self,
        messages: &mut impl Iterator<Item = T>,
        max_len: usize,
    ) -> (usize, Option<T>) {
        let mut taken = 0;
        loop {
            let most = MAX_COUNT - self.count;
            let (alike, next) = pack_alike(&mut self.body[self.used..], self.len, most, messages);
            self.used += alike * self.len;
            self.count += alike;
            let Some(next) = next else { return (taken + alike, None) };
            let (mixed, stop) = self.pack_mixed(next, messages, max_len);
            taken += alike + mixed;
            if let Stop::Done(next) = stop {
                return (taken, next);
            }
        }
    }

    /// The loop for lengths that vary. It works on locals, which stay in registers.
    #[inline(never)]
    fn pack_mixed<T: AsRef<[u8]>>(
        &mut self,
        mut next: T,
        messages: &mut impl Iterator<Item = T>,
        max_len: usize,
    ) -> (usize, Stop<T>) {
        let (capacity, mut tag) = (self.body.len(), self.tag.to_le_bytes());
        let (front, mut room) = self.body.split_at_mut(self.used);
        let mut place = match self.header_at.and_then(|at| front[at..].first_chunk_mut()) {
            Some(place) => place,
            None => &mut tag,
        };
        let (mut len, mut count, mut taken, mut frames) = (self.len, self.count, 0, 0);
        let bytes_before = self.closed_bytes + len * count;
        let stop = loop {
            let message = next.as_ref();
            if message.len() == len && count < ALIKE_STREAK {
                if len > room.len() {
                    break Stop::Done(Some(next));
                }
                count += 1;
            } else {
                if message.len() > max_len || HEADER_LEN + message.len() > room.len() {
                    break Stop::Done(Some(next));
                }
                *place = (messages_header(len, count) | MORE).to_le_bytes();
                (place, room) = room.split_first_chunk_mut().expect("there is room for a header");
                (len, count, frames) = (message.len(), 1, frames + 1);
            }
            let slot;
            (slot, room) = room.split_at_mut(len);
            copy_message(slot, message);
            taken += 1;
            if count == ALIKE_STREAK {
                break Stop::Streak;
            }
            let Some(message) = messages.next() else { break Stop::Done(None) };
            next = message;
        };
        let added = capacity - room.len() - self.used - frames * HEADER_LEN;
        self.closed_bytes = bytes_before + added - len * count;
        (self.used, self.len, self.count) = (capacity - room.len(), len, count);
        self.tag = u64::from_le_bytes(tag);
        // Only a frame that was closed has `MORE`, and then the open one has a header in the body.
        if self.tag & MORE != 0 {
            self.header_at = Some(self.used - len * count - HEADER_LEN);
        }
        (taken, stop)
    }

    /// The bytes of the messages, without their headers.
    #[inline]
    pub fn payload_len(&self) -> usize {
        self.closed_bytes + self.len * self.count
    }

    /// The bytes used and the record's tag, once it holds a message.
    #[inline]
    pub fn finish(mut self) -> (usize, u64) {
        self.close_frame(0);
        (self.used, self.tag)
    }

    #[inline]
    fn close_frame(&mut self, more: u64) {
        let header = messages_header(self.len, self.count) | more;
        match self.header_at {
            Some(at) => self.body[at..at + HEADER_LEN].copy_from_slice(&header.to_le_bytes()),
            None => self.tag = header,
        }
    }
}

/// Why [`Packer::pack_mixed`] stopped.
enum Stop<T> {
    /// The record is full, and this message did not fit; or there are no more.
    Done(Option<T>),
    /// Several in a row were alike.
    Streak,
}

/// The loop for one length, apart so that the optimiser knows that the iterator and `room` do not
/// overlap. It takes at most `most` messages.
#[inline(never)]
fn pack_alike<T: AsRef<[u8]>>(
    room: &mut [u8],
    len: usize,
    most: usize,
    messages: &mut impl Iterator<Item = T>,
) -> (usize, Option<T>) {
    let mut count = 0;
    if len == 0 {
        loop {
            match messages.next() {
                Some(message) if count < most && message.as_ref().is_empty() => count += 1,
                next => return (count, next),
            }
        }
    }
    let usable = room.len().min(most * len);
    let mut room = &mut room[..usable];
    for message in messages {
        let bytes = message.as_ref();
        let Some((slot, rest)) = room.split_at_mut_checked(len).filter(|_| bytes.len() == len)
        else {
            return (count, Some(message));
        };
        copy_message(slot, bytes);
        (room, count) = (rest, count + 1);
    }
    (count, None)
}

/// Like `copy_from_slice`, but from 16 to 128 bytes it costs no call: they move as two halves,
/// which may overlap.
#[inline(always)]
pub fn copy_message(to: &mut [u8], from: &[u8]) {
    // As integers, or the optimiser would merge the arms into one call again.
    #[inline(always)]
    fn halves<const LANES: usize>(to: &mut [u8], from: &[u8]) {
        for start in [0, from.len() - 16 * LANES] {
            let (to, from) =
                (to[start..].as_chunks_mut::<16>().0, from[start..].as_chunks::<16>().0);
            for (to, from) in to[..LANES].iter_mut().zip(&from[..LANES]) {
                *to = u128::from_ne_bytes(*from).to_ne_bytes();
            }
        }
    }
    let to = &mut to[..from.len()];
    match from.len() {
        33..=64 => halves::<2>(to, from),
        65..=128 => halves::<4>(to, from),
        16..=32 => halves::<1>(to, from),
        _ => to.copy_from_slice(from),
    }
}
