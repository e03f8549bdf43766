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
        room.copy_from_slice(message);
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
