//! The memory of a feed's messages, apart from loans.

use std::ops::Range;
use std::sync::Arc;

/// The length of the smallest blocks, which many small records share.
pub(super) const CHUNK_LEN: usize = 64 << 10;

/// Where a block starts. It is in use while any clone is left besides the arena's own.
pub(super) type Block = Arc<usize>;

/// Blocks whose lengths are powers of two. A block that a subscriber keeps is passed over, so it delays nothing.
pub(super) struct Arena {
    /// For each length, those that were ever used.
    blocks: [Vec<Block>; usize::BITS as usize],
    unused: Range<usize>,
}

impl Arena {
    pub(super) fn new(unused: Range<usize>) -> Self {
        Self { blocks: std::array::from_fn(|_| Vec::new()), unused }
    }

    /// The first free block that holds `len` bytes, so that few pages are in use.
    pub(super) fn take(&mut self, len: usize) -> Option<Block> {
        let len = len.next_power_of_two().max(CHUNK_LEN);
        let blocks = &mut self.blocks[len.ilog2() as usize];
        if let Some(free) = blocks.iter().find(|block| Arc::strong_count(block) == 1) {
            return Some(free.clone());
        }
        let block = (len <= self.unused.len()).then(|| Arc::new(self.unused.start))?;
        self.unused.start += len;
        blocks.push(block.clone());
        Some(block)
    }
}
