//! Packs messages into one record.

use crate::frame::{HEADER_LEN, MAX_COUNT, MAX_LEN, MORE, messages_header};

/// After this many neighbours of one length, more are expected. A guess.
const ALIKE_STREAK: usize = 8;
/// Once lengths vary, this many bytes are packed before the next look for a streak. A guess.
const MIXED_STRETCH: usize = 8 << 10;

/// Fills a record's body. A streak of one length shares one header.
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
        let (mut taken, mut is_mixed) = (0, false);
        loop {
            let (more, next) = if is_mixed {
                self.extend_mixed(messages, max_len)
            } else {
                self.extend_alike(messages)
            };
            taken += more;
            let Some(next) = next else { return (taken, None) };
            let message = next.as_ref();
            is_mixed = message.len() != self.len && self.count < ALIKE_STREAK;
            if message.len() > max_len || !self.push(message) {
                return (taken, Some(next));
            }
            taken += 1;
        }
    }

    #[inline]
    fn extend_alike<T: AsRef<[u8]>>(
        &mut self,
        messages: &mut impl Iterator<Item = T>,
    ) -> (usize, Option<T>) {
        let most = MAX_COUNT - self.count;
        let (count, next) = pack_alike(&mut self.body[self.used..], self.len, most, messages);
        self.used += count * self.len;
        self.count += count;
        (count, next)
    }

    #[inline]
    fn extend_mixed<T: AsRef<[u8]>>(
        &mut self,
        messages: &mut impl Iterator<Item = T>,
        max_len: usize,
    ) -> (usize, Option<T>) {
        // No message that fits the stretch is too long.
        let room = &mut self.body[self.used..];
        let stretch = room.len().min(MIXED_STRETCH.min(max_len) + HEADER_LEN);
        let (Lone { count, used, last_len }, next) = pack_lone(&mut room[..stretch], messages);
        if count > 0 {
            self.close_frame(MORE);
            self.closed_bytes += self.len * self.count + used - count * HEADER_LEN - last_len;
            (self.used, self.len, self.count) = (self.used + used, last_len, 1);
            self.header_at = Some(self.used - last_len - HEADER_LEN);
        }
        (count, next)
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

/// What [`pack_lone`] wrote.
struct Lone {
    count: usize,
    used: usize,
    last_len: usize,
}

/// The loop for lengths that vary: a frame for each message, and each says that more follow.
#[inline(never)]
fn pack_lone<T: AsRef<[u8]>>(
    mut room: &mut [u8],
    messages: &mut impl Iterator<Item = T>,
) -> (Lone, Option<T>) {
    let (capacity, mut count, mut last_len) = (room.len(), 0, 0);
    let next = loop {
        let Some(message) = messages.next() else { break None };
        let bytes = message.as_ref();
        if bytes.len() + HEADER_LEN > room.len() {
            break Some(message);
        }
        let frame;
        (frame, room) = room.split_at_mut(bytes.len() + HEADER_LEN);
        let (header, slot) = frame.split_at_mut(HEADER_LEN);
        header.copy_from_slice(&(messages_header(bytes.len(), 1) | MORE).to_le_bytes());
        copy_message(slot, bytes);
        (count, last_len) = (count + 1, bytes.len());
    };
    (Lone { count, used: capacity - room.len(), last_len }, next)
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
    if len == 0 {
        let mut count = 0;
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
        let (bytes, left) = (message.as_ref(), room.len());
        let Some((slot, rest)) = room.split_at_mut_checked(len).filter(|_| bytes.len() == len)
        else {
            return ((usable - left) / len, Some(message));
        };
        copy_message(slot, bytes);
        room = rest;
    }
    ((usable - room.len()) / len, None)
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
