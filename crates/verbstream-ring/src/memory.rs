//! Where a context lives: control words, one commit word for each block, then the blocks.
//!
//! A context may end with a small *hot area*. A record goes there, and not to its place in the
//! ring, if the reader is less than [`HOT_BLOCKS`] behind its end. So a connection that keeps up
//! uses the same few pages again, and still has the whole ring when it needs it.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::BLOCK;
use crate::sync::AtomicU64;

/// Credit and the end position each get 128 bytes, since some processors fetch lines in pairs.
const CONTROL_WORDS: usize = if cfg!(verbstream_loom) { 2 } else { 32 };

/// Two hot records can overlap only if their positions are this far apart. The area is twice as
/// long, so that a record never wraps.
pub(crate) const HOT_BLOCKS: u64 = 256;
/// Far above any limit.
const NEVER_HOT: u64 = 1 << 61;

type Owner = Arc<dyn Any + Send + Sync>;

/// The memory of one context. Positions count blocks from the start of time, and never wrap.
#[derive(Debug)]
pub struct Memory {
    words: NonNull<AtomicU64>,
    payload: NonNull<u8>,
    /// One less than the number of blocks.
    mask: u64,
    lap_shift: u32,
    /// How far a hot record must end below the writers' limit.
    hot_lead: u64,
    owners: Arc<[Owner]>,
    /// Lets loom see races on the payload, which is plain memory.
    #[cfg(verbstream_loom)]
    probes: Arc<Vec<loom::cell::UnsafeCell<()>>>,
}

// SAFETY: the words are atomic, the claim protocol gives each block one user at a time, and the
// owners are `Send + Sync`.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// The bytes that [`Memory::shared`] needs for `blocks`.
    pub const fn shared_len(blocks: usize) -> usize {
        (CONTROL_WORDS + blocks) * size_of::<u64>() + blocks * BLOCK + Self::hot_len(blocks)
    }

    /// A context wholly inside a mapping, which another process may share.
    ///
    /// # Safety
    ///
    /// `start` must be aligned to 64 and valid for reads and writes of
    /// [`shared_len(blocks)`](Self::shared_len) bytes while `owner` lives. In this process, only
    /// the one [`Context`](crate::Context) or [`Reader`](crate::Reader) made from it may use them.
    ///
    /// # Panics
    ///
    /// Unless `blocks` is a power of two, and at least 8.
    pub unsafe fn shared(
        start: NonNull<u8>,
        blocks: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        assert!(blocks >= 8, "the blocks would not be aligned");
        // SAFETY: the offset is below `shared_len`.
        let payload = unsafe { start.add((CONTROL_WORDS + blocks) * size_of::<u64>()) };
        let memory = Self::new(start.cast(), payload, blocks, Arc::new([owner]));
        // SAFETY: `shared_len` includes it.
        unsafe { memory.with_hot_area() }
    }

    /// A context whose blocks are at `payload`, such as registered memory, and whose words are on
    /// the heap.
    ///
    /// # Safety
    ///
    /// `payload` must be valid for reads and writes of `blocks * 64` initialised bytes while
    /// `owner` lives, and be used only as the claims and records of this context allow.
    ///
    /// # Panics
    ///
    /// Unless `blocks` is a power of two.
    pub unsafe fn private(
        payload: NonNull<u8>,
        blocks: usize,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        let words: Arc<Vec<_>> =
            Arc::new((0..CONTROL_WORDS + blocks).map(|_| AtomicU64::new(0)).collect());
        Self::new(
            NonNull::from(&words[..]).cast(),
            payload,
            blocks,
            Arc::new([owner, words as Owner]),
        )
    }

    /// The bytes of the hot area of a context of `blocks`. A small one has none.
    pub const fn hot_len(blocks: usize) -> usize {
        if blocks >= 4 * HOT_BLOCKS as usize { 2 * HOT_BLOCKS as usize * BLOCK } else { 0 }
    }

    /// The same context, with a hot area.
    ///
    /// # Safety
    ///
    /// [`hot_len`](Self::hot_len) more bytes follow the blocks, on the same terms.
    pub unsafe fn with_hot_area(self) -> Self {
        let has_area = Self::hot_len(self.blocks() as usize) > 0;
        Self { hot_lead: if has_area { self.blocks() - HOT_BLOCKS } else { NEVER_HOT }, ..self }
    }

    pub(crate) fn on_heap(blocks: usize) -> Self {
        // Atomics, since the bytes are written through a shared owner.
        let bytes: Arc<Vec<_>> =
            Arc::new((0..blocks * BLOCK).map(|_| std::sync::atomic::AtomicU8::new(0)).collect());
        // SAFETY: `bytes` has that length, and nothing else can reach it.
        unsafe { Self::private(NonNull::from(&bytes[..]).cast(), blocks, bytes) }
    }

    fn new(
        words: NonNull<AtomicU64>,
        payload: NonNull<u8>,
        blocks: usize,
        owners: Arc<[Owner]>,
    ) -> Self {
        assert!(blocks.is_power_of_two() && blocks > 1, "a context has a power of two of blocks");
        Self {
            words,
            payload,
            mask: blocks as u64 - 1,
            lap_shift: blocks.trailing_zeros(),
            hot_lead: NEVER_HOT,
            owners,
            #[cfg(verbstream_loom)]
            #[expect(clippy::arc_with_non_send_sync, reason = "loom checks each access to them")]
            probes: Arc::new((0..blocks).map(|_| loom::cell::UnsafeCell::new(())).collect()),
        }
    }

    /// A second view, for the reader of the same context.
    pub(crate) fn alias(&self) -> Self {
        Self {
            owners: self.owners.clone(),
            #[cfg(verbstream_loom)]
            probes: self.probes.clone(),
            ..*self
        }
    }

    #[inline]
    pub(crate) fn blocks(&self) -> u64 {
        self.mask + 1
    }

    #[inline]
    pub(crate) fn index(&self, position: u64) -> u64 {
        position & self.mask
    }

    #[inline]
    pub(crate) fn lap(&self, position: u64) -> u64 {
        position >> self.lap_shift
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: every constructor provides this many words, kept alive by `owners`.
        unsafe {
            NonNull::slice_from_raw_parts(self.words, CONTROL_WORDS + self.blocks() as usize)
                .as_ref()
        }
    }

    /// The position below which the reader needs no block.
    #[inline]
    pub(crate) fn released(&self) -> &AtomicU64 {
        &self.words()[0]
    }

    /// One more than the last position, once the context is closed; until then 0.
    #[inline]
    pub(crate) fn end(&self) -> &AtomicU64 {
        &self.words()[CONTROL_WORDS / 2]
    }

    #[inline]
    pub(crate) fn word(&self, position: u64) -> &AtomicU64 {
        // SAFETY: `index` is below `blocks`.
        unsafe { self.words().get_unchecked(CONTROL_WORDS + self.index(position) as usize) }
    }

    /// The words of `count` blocks from `position`, which do not wrap.
    #[inline]
    pub(crate) fn words_from(&self, position: u64, count: u64) -> &[AtomicU64] {
        &self.words()[CONTROL_WORDS + self.index(position) as usize..][..count as usize]
    }

    /// Whether a record that ends at `end` can be hot, given the writers' `limit`.
    #[inline]
    pub(crate) fn fits_hot(&self, end: u64, limit: u64) -> bool {
        end + self.hot_lead <= limit
    }

    /// Where a record at `position` starts. It may be hot only if it [fits](Self::fits_hot) for some limit.
    #[inline]
    pub(crate) fn block(&self, position: u64, is_hot: bool) -> NonNull<u8> {
        let index =
            if is_hot { self.blocks() + position % HOT_BLOCKS } else { self.index(position) };
        // SAFETY: `index` is below `blocks`, or inside a hot area that exists.
        unsafe { self.payload.add(index as usize * BLOCK) }
    }

    /// The position up to which records like that one lie end to end.
    #[inline]
    pub(crate) fn wrap_after(&self, position: u64, is_hot: bool) -> u64 {
        (position | if is_hot { HOT_BLOCKS - 1 } else { self.mask }) + 1
    }

    pub(crate) fn hot_area(&self) -> Option<NonNull<[u8]>> {
        let len = Self::hot_len(self.blocks() as usize);
        (self.hot_lead != NEVER_HOT)
            .then(|| NonNull::slice_from_raw_parts(self.block(0, true), len))
    }

    /// The blocks at `positions`, which are in one lap, and then their words.
    pub(crate) fn bytes_of(&self, positions: Range<u64>) -> [NonNull<[u8]>; 2] {
        let count = (positions.end - positions.start) as usize;
        let word =
            NonNull::from(&self.words()[CONTROL_WORDS + self.index(positions.start) as usize..]);
        [(self.block(positions.start, false), BLOCK), (word.cast(), size_of::<u64>())]
            .map(|(start, len)| NonNull::slice_from_raw_parts(start, count * len))
    }

    /// Tells loom that the block at `position` is being used.
    #[inline]
    pub(crate) fn probe(&self, _position: u64) {
        #[cfg(verbstream_loom)]
        self.probes[self.index(_position) as usize].with_mut(|_| ());
    }
}

/// Asks for the cache line at an address, to read it soon.
#[inline]
pub fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}

/// Asks for the cache line `OFFSET` bytes after `address`, to write it soon.
#[inline]
pub(crate) fn prefetch_to_write<const OFFSET: usize>(_address: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch never faults, and x86-64 processors without this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{} + {}]", in(reg) _address, const OFFSET, options(nostack, readonly, preserves_flags));
    }
}
