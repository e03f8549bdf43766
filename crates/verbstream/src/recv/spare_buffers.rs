//! The buffers of large messages that were read, kept for the next ones.
//!
//! An allocator returns blocks of this size to the system, so each new one would be faulted in again.

use bytes::Bytes;

#[derive(Debug, Default)]
pub(super) struct SpareBuffers {
    buffers: Vec<Vec<u8>>,
    held: usize,
    /// No further buffer is kept once they hold this many bytes.
    limit: usize,
}

impl SpareBuffers {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Keeps the buffer of `message`, unless an owned message still has it.
    pub(super) fn keep(&mut self, message: Bytes) {
        if self.held < self.limit && message.is_unique() {
            let buffer = Vec::from(message);
            self.held += buffer.capacity();
            self.buffers.push(buffer);
        }
    }

    /// The newest buffer, if it suits a message of `len` bytes. A message that is kept must not hold
    /// much more than its own length.
    pub(super) fn take(&mut self, len: usize) -> Option<Vec<u8>> {
        let buffer = self.buffers.pop()?;
        self.held -= buffer.capacity();
        (len..=2 * len).contains(&buffer.capacity()).then_some(buffer)
    }

    pub(super) fn clear(&mut self) {
        *self = Self::new(self.limit);
    }
}
