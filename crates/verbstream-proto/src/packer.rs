//! Packs messages into one record.

use crate::frame::{HEADER_LEN, MAX_COUNT, MAX_LEN, MORE, messages_header};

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
}

impl<'a> Packer<'a> {
    /// An empty record. It uses at most 2 MiB of `body`.
    #[inline]
    pub fn new(body: &'a mut [u8]) -> Self {
        let usable = body.len().min(MAX_LEN);
        Self { body: &mut body[..usable], used: 0, tag: 0, header_at: None, len: 0, count: 0 }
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
            self.header_at = Some(self.used);
            self.count = 0;
        }
        self.used = start + message.len();
        self.len = message.len();
        self.count += 1;
        true
    }

    /// Appends messages for as long as they fit and are at most `max_len`. Returns how many, and the
    /// first that was not taken.
    #[inline]
    pub fn extend<T: AsRef<[u8]>>(
        &mut self,
        messages: &mut impl Iterator<Item = T>,
        max_len: usize,
    ) -> (usize, Option<T>) {
        let mut taken = 0;
        loop {
            let (alike, next) = if self.count > 0 && self.len > 0 {
                let room = (self.body.len() - self.used).min((MAX_COUNT - self.count) * self.len);
                pack_alike(&mut self.body[self.used..][..room], self.len, messages)
            } else {
                (0, messages.next())
            };
            self.used += alike * self.len;
            self.count += alike;
            taken += alike;
            match next.as_ref().map(T::as_ref) {
                Some(message) if message.len() <= max_len && self.push(message) => taken += 1,
                _ => return (taken, next),
            }
        }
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

/// The inner loop, apart so that the optimiser knows that the iterator and `room` do not overlap.
#[inline(never)]
fn pack_alike<T: AsRef<[u8]>>(
    mut room: &mut [u8],
    len: usize,
    messages: &mut impl Iterator<Item = T>,
) -> (usize, Option<T>) {
    let mut count = 0;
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
