//! Registered memory: receive slots, and the send contexts of a datagram sender.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex, Once};

use verbstream_proto::MAX_CONTEXTS;
use verbstream_verbs::raw::{ReceiveRequest, SendRequest};
use verbstream_verbs::{Device, LockBudget, Memory, MemoryRegion, ProtectionDomain};

use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::recv::SlotPool;

/// The largest page of a supported machine. Memory is locked in whole pages.
const MAX_PAGE_LEN: usize = 64 << 10;

/// Runs `lock`, which locks `len` bytes only for speed, if the limit can [spare](LockBudget::spare) them.
pub(crate) fn if_spare<T>(len: usize, lock: impl FnOnce() -> Result<T>) -> Result<T> {
    /// Keeps two callers from counting on the same bytes.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = LockBudget::now().room().map(|_| crate::lock(&TURN));
    let budget = LockBudget::now();
    if budget.spare() < len {
        let text = format!("{len} more bytes would lock over half of the limit, which is {budget}");
        return Err(Error::new(ErrorKind::LockedMemory, text));
    }
    lock()
}

/// A protection domain whose buffers are placed as `config` asks.
pub(crate) fn domain(device: &Device, config: &Config) -> Result<ProtectionDomain> {
    ProtectionDomain::with_placement(device, config.network.placement).map_err(Error::verbs)
}

/// Locks `len` new bytes, so it blocks.
pub(crate) fn register(domain: &ProtectionDomain, len: usize) -> Result<MemoryRegion> {
    static MISPLACED: Once = Once::new();
    let region = domain.allocate(len).map_err(Error::verbs)?;
    if let Some(error) = region.memory().placement_error() {
        MISPLACED.call_once(|| {
            tracing::warn!(%error, "buffers may lie off the card's NUMA node; a container needs `--cap-add SYS_NICE`");
        });
    }
    Ok(region)
}

/// Adds to an error about locked memory the `setting` that decides how much is locked.
pub(crate) fn or_lower(error: Error, setting: &str) -> Error {
    match error.kind() {
        ErrorKind::LockedMemory => {
            error.reworded(format_args!("{error}; or lower `Config::{setting}`"))
        }
        _ => error,
    }
}

/// Adds to an error about locked memory how much `who` takes, in regions of these lengths.
pub(crate) fn needing(error: Error, who: &str, regions: &[usize]) -> Error {
    if error.kind() != ErrorKind::LockedMemory {
        return error;
    }
    let pages = regions.iter().map(|len| len.div_ceil(MAX_PAGE_LEN));
    let total = pages.sum::<usize>().saturating_mul(MAX_PAGE_LEN);
    let error = error.reworded(format_args!("{who} needs {total} bytes of locked memory: {error}"));
    or_lower(error, "queue_depth")
}

/// Slots that a queue pair receives into. A request's id is its slot.
pub(crate) struct ReceiveSlots {
    pub(crate) pool: SlotPool,
    region: MemoryRegion,
    slot_len: usize,
    /// The bytes of each slot that the device may fill.
    filled: Range<usize>,
}

impl ReceiveSlots {
    /// Registers the slots, so it blocks.
    pub(crate) fn new(
        domain: &ProtectionDomain,
        slots: usize,
        slot_len: usize,
        filled: Range<usize>,
    ) -> Result<Self> {
        let region = register(domain, slots.saturating_mul(slot_len))?;
        // SAFETY: the memory is new, and the device writes only the slots of `requests`.
        let pool = unsafe { SlotPool::new(region.memory().clone(), slots, slot_len) };
        Ok(Self { pool, region, slot_len, filled })
    }

    /// Takes a free slot for each step of the iterator. Nothing points into it until it is delivered.
    #[inline]
    pub(crate) fn requests(&mut self) -> impl Iterator<Item = ReceiveRequest<'_>> {
        let Self { ref mut pool, ref region, slot_len, ref filled } = *self;
        pool.take().map(move |slot| {
            ReceiveRequest::new(slot as u64, region, slot * slot_len + filled.start, filled.len())
        })
    }
}

/// The send contexts of a queue pair that sends each message from where its writer left it.
pub(crate) struct SendRegions {
    regions: [Option<MemoryRegion>; MAX_CONTEXTS],
    domain: ProtectionDomain,
    context_len: usize,
}

impl SendRegions {
    /// Registers the first context, so that a lack of memory shows while connecting. This blocks.
    pub(crate) fn new(domain: &ProtectionDomain, context_len: usize) -> Result<Self> {
        let (regions, domain) = (Default::default(), domain.clone());
        let mut this = Self { regions, domain, context_len };
        this.open(0).map(|_| this)
    }

    pub(crate) fn open(&mut self, context: usize) -> Result<Arc<Memory>> {
        let region = match &mut self.regions[context] {
            Some(region) => region,
            empty => empty.insert(register(&self.domain, self.context_len)?),
        };
        Ok(region.memory().clone())
    }

    /// A request for the `len` bytes at `offset` in `context`.
    #[inline]
    pub(crate) fn request(&self, context: usize, offset: usize, len: usize) -> SendRequest<'_> {
        let region = self.regions[context].as_ref().expect("it was opened");
        SendRequest::new(0, region, offset, len).inline_if_small()
    }
}
