//! One message of a copy that several owned messages share.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use super::run::{Backing, Run};

/// Its fields are whole words: a caller that moves narrower ones, which were just written, stalls.
#[derive(Clone)]
pub(super) struct ChunkPart {
    _chunk: Arc<[u8]>,
    payload: NonNull<[u8]>,
}

// SAFETY: it is a shared reference into the chunk that it holds.
unsafe impl Send for ChunkPart {}
// SAFETY: as above.
unsafe impl Sync for ChunkPart {}

impl ChunkPart {
    /// `payload` lies in `original`, of which `chunk` is a copy.
    #[inline(always)]
    pub(super) fn new(chunk: &Arc<[u8]>, original: &[u8], payload: &[u8]) -> Self {
        let start = payload.as_ptr().addr() - original.as_ptr().addr();
        Self { payload: NonNull::from(&chunk[start..][..payload.len()]), _chunk: chunk.clone() }
    }

    /// Message `index` of `run`, if that is a chunk, whose messages all lie in it.
    #[inline(always)]
    pub(super) fn of(run: &Run, index: usize) -> Option<Self> {
        let Backing::Chunk(chunk) = &run.backing else { return None };
        Some(Self { payload: run.message(index)?.into(), _chunk: chunk.clone() })
    }
}

impl AsRef<[u8]> for ChunkPart {
    #[inline(always)]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: it lies in the chunk, which nobody writes.
        unsafe { self.payload.as_ref() }
    }
}
